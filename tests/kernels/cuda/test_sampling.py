"""Sampling in Triton, under the interpreter where there is no card."""

import dataclasses
import math
import random
from types import SimpleNamespace

import pytest
import torch

from headrace.kernels.cuda.sampling import Sampler
from headrace.kernels.interface import Count
from headrace.kernels.reference import ReferenceKernels
from support import kernel_cases as cases

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
LARGE = 20_011  # several chunks, the last one short, and more logits to a lane than it holds
ALMOST_ONE = 1 - 2**-24

# The interpreter computes both sides of a `where` in numpy, which remarks on infinities.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def triton_kernels():
    return SimpleNamespace(device=DEVICE, sample=Sampler(DEVICE).sample)


def sample(logits, **settings):
    return cases.run_sample(triton_kernels(), cases.sampling_batch(*logits.shape, **settings), logits)


def check(logits, **settings):
    tokens = sample(logits, **settings)
    assert tokens == cases.run_sample(ReferenceKernels(), cases.sampling_batch(*logits.shape, **settings), logits)
    return tokens


def mixed_settings(rows, vocabulary, seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    choices = {
        "temperature": [0, 0.6, 1, 1.7],
        "top_k": [0, 0, 1, 40, vocabulary + 1],
        "top_p": [1, 1, 0.3, 0.9],
        "min_p": [0, 0, 0.05],
        "uniform": [rng.random() for _ in range(rows)],
        "repetition_penalty": [1, 1.5],
        "presence_penalty": [0, -2],
        "frequency_penalty": [0, 0.7],
        "history_lens": [0, 30, 1100],
        "prompt_lens": [0, 20],
        "has_mask": [0, 1],
    }
    settings = {name: torch.tensor(rng.choices(options, k=rows)) for name, options in choices.items()}
    settings["history"] = torch.randint(vocabulary, (rows, 1100), generator=generator)
    settings["allowed"] = torch.rand(rows, vocabulary, generator=generator) < 0.5
    return settings


@pytest.mark.parametrize("vocabulary", [50, 4097, LARGE, pytest.param(128_256, marks=pytest.mark.full)])
def test_mixed_settings_match_the_reference(vocabulary):
    check(4 * cases.noise(8, vocabulary, seed=vocabulary), **mixed_settings(8, vocabulary, seed=vocabulary))


def test_a_row_does_not_depend_on_its_company():
    logits, settings = cases.noise(4, 5000), mixed_settings(4, 5000, seed=1)
    alone = [sample(logits[[row]], **{name: x[[row]] for name, x in settings.items()})[0] for row in range(4)]
    assert sample(logits, **settings) == alone


def test_penalties_change_every_logit_as_the_reference_does():
    settings = {"temperature": 0, "repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.1}
    history = torch.randint(3000, 5000, (2, 2500), generator=torch.Generator().manual_seed(0))
    batch = cases.sampling_batch(2, 5000, history=history, history_lens=[2100, 7], prompt_lens=[1030, 7], **settings)
    batch = dataclasses.replace(batch, **{name: x.to(DEVICE) for name, x in vars(batch).items() if torch.is_tensor(x)})
    actual, expected = cases.noise(2, 5000).to(DEVICE), cases.noise(2, 5000).to(DEVICE)
    out = torch.empty(2, dtype=torch.int32, device=DEVICE)
    Sampler(DEVICE).sample(batch, actual, out)
    ReferenceKernels(DEVICE).sample(batch, expected, out)
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("cut", [{"top_k": 3}, {"top_k": 9000}, {"top_p": 0.5}, {"top_k": 5, "top_p": 0.5}])
def test_the_cut_falls_after_exactly_the_right_token(cut):
    # Weights fall with the id, so the highest draw is the last token that stays.
    assert 0 < check(-torch.arange(LARGE)[None] / 1000, uniform=ALMOST_ONE, **cut)[0] < LARGE - 1


def test_large_weights_that_share_a_lane_all_count():
    logits = torch.full((1, LARGE), -9.0)
    logits[0, [5, 5 + 8192, 5 + 16384, LARGE - 1]] = torch.tensor([3, 2, 1, 0.0])
    assert check(logits, top_k=3, uniform=ALMOST_ONE) == [5 + 16384]


def test_ties():
    logits = torch.zeros(3, 9000)
    logits[:, [4100, 4200, 8999]] = 1
    assert check(logits, temperature=[0, 1, 1], top_k=[0, 2, 0], top_p=[1, 1, 1e-9], uniform=0.9) == [4100, 8999, 8999]


def test_extreme_draws_choose_tokens_that_are_allowed():
    allowed = torch.zeros(2, LARGE, dtype=torch.bool)
    allowed[:, [8223, 9000, 16383]] = True
    assert check(cases.noise(2, LARGE), allowed=allowed, uniform=[0, ALMOST_ONE]) == [8223, 16383]


@pytest.mark.parametrize("temperature", [0, 1, 1e-30])
def test_logits_that_are_not_finite(temperature):
    logits, allowed = cases.noise(5, 5000), torch.ones(5, 5000, dtype=torch.bool)
    logits[0, 4500] = logits[1, 4500] = math.nan
    allowed[1, 4500] = allowed[2] = False
    logits[3, 4400] = logits[4] = math.inf
    tokens = check(logits, allowed=allowed, temperature=temperature)
    assert [tokens[row] for row in (0, 2, 3, 4)] == [-1, -1, 4400, -1]


def test_only_live_rows_are_written():
    batch = dataclasses.replace(cases.sampling_batch(3, 3, temperature=0), rows=Count(2))
    assert cases.run_sample(triton_kernels(), batch, torch.eye(3)) == [0, 1, -2]
