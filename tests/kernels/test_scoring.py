"""Biases and scores on every back end, against torch in float64."""

import math
from contextlib import closing

import pytest
import torch

from headrace.bridge.messages import MAX_BIASED_TOKENS, MAX_TOP_LOGPROBS
from headrace.kernels.cpu import CpuKernels
from headrace.kernels.cuda import TritonKernels
from headrace.kernels.interface import MAX_BIASES, MAX_TOP
from headrace.kernels.reference import ReferenceKernels
from support import kernel_cases as cases
from support.triton_interpreter import DEVICE

# The interpreter computes both sides of a `where` in numpy, which remarks on infinities.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(scope="module", params=["reference", "cpu", "triton"])
def kernels(request):
    if request.param == "cpu":
        with closing(CpuKernels(threads=2)) as cpu:
            yield cpu
    else:
        yield ReferenceKernels() if request.param == "reference" else TritonKernels(DEVICE, torch.float16)


def score(kernels, logits, **settings):
    return cases.run_score(kernels, cases.sampling_batch(*logits.shape, **settings), logits)


def test_the_buffers_hold_what_a_request_may_ask():
    assert (MAX_BIASES, MAX_TOP) == (MAX_BIASED_TOKENS, MAX_TOP_LOGPROBS)


@pytest.mark.parametrize("vocabulary", [21, 4097, pytest.param(151_936, marks=pytest.mark.full)])
def test_scores_come_from_the_logits_as_they_were(kernels, vocabulary):
    logits = 4 * cases.noise(4, vocabulary, seed=vocabulary) - 100
    best = logits.topk(3).indices
    settings = {
        "temperature": 0.5,
        "repetition_penalty": 1.5,
        "history": best[:, :1],
        "history_lens": 1,
        "bias_ids": best[:, 1:2],
        "biases": torch.full((4, 1), -100.0),
        "bias_lens": 1,
        "allowed": torch.ones_like(logits).scatter(1, best[:, 2:], 0).bool(),
    }
    chosen = cases.run_sample(kernels, cases.sampling_batch(4, vocabulary, **settings), logits)
    assert not (torch.tensor(chosen)[:, None] == best).any()
    masked = int(best[1, 2])
    tokens, scores = score(kernels, logits, num_top=[20, 3, 0, -1], targets=[-1, masked, -1, -1], **settings)
    assert tokens == [chosen[0], masked, *chosen[2:]]
    expected = logits.double().log_softmax(1)
    assert scores.logprobs.tolist() == pytest.approx([*expected[range(3), tokens[:3]].tolist(), 0], abs=2e-5)
    for row, count in enumerate([20, 3, 0, 0]):
        top, unwritten = expected[row].topk(count), [0] * (MAX_TOP - count)
        assert scores.top_ids[row].tolist() == top.indices.tolist() + unwritten
        assert scores.top_logprobs[row].tolist() == pytest.approx(top.values.tolist() + unwritten, abs=2e-5)


def test_ties_list_the_lower_id_first_even_among_impossible_tokens(kernels):
    logits = torch.full((3, 9000), -math.inf)
    logits[0] = 0
    logits[1, [8999, 8197, 4101, 5, 7]] = torch.tensor([1, 1, 2, 1, 1.0])  # three of them share a GPU's lane
    logits[2] = torch.arange(9000) // 2
    _, scores = score(kernels, logits, temperature=0, num_top=7)
    assert scores.top_ids[:, :7].tolist() == [
        [0, 1, 2, 3, 4, 5, 6],
        [4101, 5, 7, 8197, 8999, 0, 1],
        [8998, 8999, 8996, 8997, 8994, 8995, 8992],
    ]
    assert scores.top_logprobs[1, 5:7].tolist() == [-math.inf] * 2
    assert cases.same_bits(scores.logprobs, scores.top_logprobs[:, 0].contiguous())


def test_a_row_that_cannot_be_scored_fails_alone(kernels):
    logits, allowed = cases.noise(6, 50), torch.ones(6, 50, dtype=torch.bool)
    logits[0, 49], logits[1, 3], logits[2] = math.nan, math.inf, -math.inf
    allowed[0, 49] = allowed[3] = allowed[5] = False
    tokens, _ = score(kernels, logits, allowed=allowed, num_top=1, targets=[-1, 7, 7, -1, 50, 7])
    assert tokens == [-1, -1, -1, -1, -1, 7]


def test_a_score_depends_neither_on_its_company_nor_on_how_many_are_listed(kernels):
    logits = 3 * cases.noise(3, 5000)
    _, together = score(kernels, logits, temperature=0, num_top=4, targets=11)
    for row in range(3):
        _, alone = score(kernels, logits[[row]], temperature=0, num_top=2, targets=11)
        assert cases.same_bits(alone.logprobs, together.logprobs[[row]])
        assert alone.top_logprobs[0, :2].tolist() == together.top_logprobs[row, :2].tolist()


def test_every_bias_reaches_its_token(kernels):
    logits, biases = cases.noise(3, 9000), 5 * cases.noise(3, MAX_BIASES, seed=1)
    ids = cases.noise(3, 9000, seed=2).argsort(1)[:, :MAX_BIASES]
    biases[0, -1] = biases[1, 3] = 100
    lens = torch.tensor([MAX_BIASES, 3, 0])
    biased = logits.scatter_add(1, ids, biases * (torch.arange(MAX_BIASES) < lens[:, None]))
    for temperature in (0, 30):
        plain = cases.sampling_batch(3, 9000, temperature=temperature)
        sampling = cases.sampling_batch(3, 9000, temperature=temperature, bias_ids=ids, biases=biases, bias_lens=lens)
        assert cases.run_sample(kernels, sampling, logits) == cases.run_sample(kernels, plain, biased)
