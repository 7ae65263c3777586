"""From a request's choice to a token, on logits that the tests make up."""

import math

import numpy as np
import pytest
import torch
import transformers

from headrace.engine.protocol import SamplingParams
from headrace.engine.worker.inputs import InputWriter, Limits
from headrace.engine.worker.noise import uniform
from headrace.kernels.select import open_kernels
from support.steps import BACK_ENDS, GREEDY, make_row


@pytest.fixture(scope="module", params=BACK_ENDS)
def sample(request):
    kernels = open_kernels(request.param, None)

    def sample(logits, rows):
        logits = torch.as_tensor(logits, dtype=torch.float32)
        writer = InputWriter(Limits(len(rows), len(rows), 64, logits.shape[-1]))
        writer.write(rows, [])
        out = torch.empty(len(rows), dtype=torch.int32)
        kernels.sample(writer.inputs.sampling, logits.expand(len(rows), -1).clone(), out)
        return out.tolist()

    return sample


def draws(count, **params):
    return [make_row([0], params=SamplingParams(seed, **params)) for seed in range(count)]


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 1.0},
        {"temperature": 0.4},
        {"temperature": 1.5, "top_k": 7},
        {"temperature": 1.0, "top_p": 0.6},
        {"temperature": 2.0, "min_p": 0.3},
        {"temperature": 1.0, "repetition_penalty": 1.7},
        {"temperature": 3.0, "top_k": 20, "top_p": 0.8, "min_p": 0.45, "repetition_penalty": 1.2},
    ],
    ids=str,
)
def test_tokens_follow_the_distribution_of_transformers_processors(sample, params):
    generator = torch.Generator().manual_seed(0)
    logits, history = 2 * torch.randn(200, 77, generator=generator), torch.randint(77, (200, 30), generator=generator)
    rows = [
        make_row(ids[-1:], 29, params=SamplingParams(i, **params), history=ids[:-1])
        for i, ids in enumerate(history.tolist())
    ]
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(params.get("repetition_penalty", 1.0)),
        transformers.TemperatureLogitsWarper(params["temperature"]),
        transformers.TopKLogitsWarper(params.get("top_k", 77)),
        transformers.TopPLogitsWarper(params.get("top_p", 1.0)),
        transformers.MinPLogitsWarper(params.get("min_p", 0.0)),
    ]
    running = transformers.LogitsProcessorList(processors)(history, logits.clone()).double().softmax(-1).cumsum(-1)
    noise = torch.tensor([[uniform(seed, 30)] for seed in range(200)])
    assert sample(logits, rows) == (running <= noise).sum(-1).tolist()


def test_frequencies_over_seeds_match_the_probabilities(sample):
    probabilities = np.array([0.05, 0.4, 0.01, 0.3, 0.24])
    counts = np.bincount(sample(np.log(probabilities), draws(4000, temperature=1.0)), minlength=5)
    expected = 4000 * probabilities
    assert ((counts - expected) ** 2 / expected).sum() < 18.5  # chi-squared, 4 degrees of freedom, p = 0.001


@pytest.mark.parametrize(
    ("params", "weights"),
    [
        ({"temperature": 0.5}, [25, 1600, 1, 900, 576]),
        ({"top_k": 3}, [0, 40, 0, 30, 24]),
        ({"top_p": 0.65}, [0, 40, 0, 30, 0]),
        ({"min_p": 0.1}, [5, 40, 0, 30, 24]),
        ({"logit_bias": ((1, -100.0), (2, math.log(50)))}, [5, 0, 50, 30, 24]),
        ({"logit_bias": ((2, 100.0), (0, 100.0))}, [5, 0, 1, 0, 0]),
        ({"temperature": 0.5, "top_k": 3, "logit_bias": ((0, math.log(7)),)}, [1225, 1600, 0, 900, 0]),
    ],
    ids=str,
)
def test_frequencies_over_seeds_follow_each_setting(sample, params, weights):
    tokens = sample(np.log([0.05, 0.4, 0.01, 0.3, 0.24]), draws(2000, **{"temperature": 1.0} | params))
    counts, expected = np.bincount(tokens, minlength=5), 2000 * np.array(weights) / sum(weights)
    assert not counts[expected == 0].any()
    assert ((counts - expected) ** 2 / np.maximum(expected, 1)).sum() < 18.5


def test_a_bias_comes_before_the_penalties_and_yields_to_a_mask(sample):
    penalised = SamplingParams(0, repetition_penalty=2.0, logit_bias=((0, 2.0),))
    assert sample([1.0, 2.0, 0.0], [make_row([0], params=penalised)]) == [1]
    row = make_row([0], params=SamplingParams(0, logit_bias=((0, 100.0), (2, -100.0))), mask=b"\x04")
    assert sample([1.0, 2.0, 0.0], [row]) == [2]


@pytest.mark.parametrize(
    ("penalties", "expected"),
    [
        ({"presence_penalty": 0.4}, 1),
        ({"presence_penalty": 0.6}, 0),
        ({"frequency_penalty": 0.2}, 1),
        ({"frequency_penalty": 0.3}, 0),
        ({"presence_penalty": -2.0, "frequency_penalty": 1.0}, 2),
    ],
)
def test_presence_and_frequency_count_generated_tokens_alone(sample, penalties, expected):
    row = make_row([1], 4, params=SamplingParams(0, num_prompt_tokens=2, **penalties), history=[0, 1, 1, 2])
    assert sample([1.0, 1.5, 0.9], [row]) == [expected]


@pytest.mark.parametrize(
    "params",
    [{"temperature": 0.0}, {"temperature": 9e-6}, {"temperature": 1e-60}, {"temperature": 5.0, "top_p": 0.0}],
    ids=str,
)
def test_choices_that_mean_greedy_take_the_first_best_token(sample, params):
    assert set(sample([0.9, 1.0, 1.0, 0.0], draws(30, **params))) == {1}


@pytest.mark.parametrize("top_k", [-1, 0, 3, 2**31 - 1])
def test_top_k_outside_the_vocabulary_is_off(sample, top_k):
    assert set(sample([0.0, 0.1, 0.2], draws(50, temperature=1.0, top_k=top_k))) == {0, 1, 2}


def test_ties_with_the_last_kept_token_stay(sample):
    assert set(sample([1.0, 0.9, 1.1, 1.0], draws(50, temperature=1.0, top_k=2))) == {0, 2, 3}


@pytest.mark.parametrize("num_words", [2, 3, 5])
def test_only_tokens_in_the_mask_are_drawn(sample, num_words):
    mask = (1 << 3 | 1 << 31 | 1 << 32).to_bytes(4 * num_words, "little")
    rows = [make_row([0], params=SamplingParams(seed, temperature=1.0), mask=mask) for seed in range(50)]
    assert set(sample(torch.linspace(0, 1, 70), rows)) == {3, 31, 32}


@pytest.mark.parametrize("params", [GREEDY, SamplingParams(0, temperature=1.0)], ids=["greedy", "drawn"])
def test_a_row_without_a_usable_logit_fails_alone(sample, params):
    logits = [[0.0, math.nan], [-math.inf, -math.inf], [0.0, 1.0], [-math.inf, 0.0]]
    rows = [make_row([0], params=params, mask=mask) for mask in (b"", b"", bytes(4), b"")]
    assert sample(logits, rows) == [-1, -1, -1, 1]


def test_noise_is_even_and_unrelated_between_neighbouring_seeds_and_positions():
    noise = np.array([[uniform(seed, position) for position in range(200)] for seed in range(-100, 100)])
    assert np.histogram(noise, bins=10, range=(0, 1))[0] == pytest.approx([4000] * 10, abs=250)
    for shifted in (noise[1:, :-1], noise[:-1, 1:], noise[1:, 1:], noise[1:, :-1][::-1]):
        assert abs(np.corrcoef(noise[:-1, :-1].ravel(), shifted.ravel())[0, 1]) < 0.02
    assert (noise[1:, :-1] != noise[:-1, 1:]).all()


def test_noise_is_exact_in_float32_and_uses_every_bit_of_the_seed():
    noise = [uniform(seed, 5) for seed in (0, -1, -(2**63), 2**63 - 1, *(1 << bit for bit in range(63)))]
    assert len(set(noise)) == len(noise)
    assert all(0 <= value == float(np.float32(value)) < 1 for value in noise)
