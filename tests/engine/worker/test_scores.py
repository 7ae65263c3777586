"""Rows with several samples, targets and scores, through a runner."""

import math

import pytest

from headrace.engine.protocol import SamplingParams, Score, Step
from support.steps import BACK_ENDS, make_row, open_runner, random_prompt, run

PROMPT = random_prompt(24)
SCORED = SamplingParams(seed=0, top_logprobs=3)


@pytest.fixture(scope="module", params=BACK_ENDS)
def runner(request, tiny_model):
    return open_runner(tiny_model, kernels=request.param, max_running=3)


def test_a_step_holds_more_samples_than_requests(runner):
    assert runner.ready.max_samples == len(runner.decoder.logits) == 32


def test_several_samples_of_a_row_equal_those_taken_one_at_a_time(runner):
    prompt = PROMPT[:4] * 6
    penalties = {"repetition_penalty": 1.3, "presence_penalty": -3.0, "frequency_penalty": 0.7, "num_prompt_tokens": 9}
    params = SamplingParams(7, temperature=1.5, top_p=0.9, logit_bias=((5, 3.0),), top_logprobs=2, **penalties)
    run(runner, make_row(prompt[:4], num_samples=0))
    together = runner.run(Step([make_row(prompt[4:], 4, params=params, num_samples=20, history=prompt[:4])]))
    rows = [make_row([prompt[start]], start, params=params, history=prompt[:start]) for start in range(4, 24)]
    singly = [runner.run(Step([row])) for row in rows]
    assert together.token_ids == [sampled.token_ids[0] for sampled in singly]
    assert len(set(together.token_ids)) > 4
    if runner.ready.deterministic:
        assert together.scores == [sampled.scores[0] for sampled in singly]


def test_only_rows_that_ask_are_scored_and_a_mask_spares_targets(runner):
    echo = make_row(PROMPT[:3], 0, [1], SCORED, 3, mask=b"\x04", targets=PROMPT[1:3])
    unlisted = make_row(PROMPT[:2], 0, [2], SamplingParams(seed=0, top_logprobs=0), targets=PROMPT[2:3])
    sampled = runner.run(Step([make_row(PROMPT[:2], 0, [0], num_samples=2, targets=[8]), echo, unlisted]))
    assert sampled.token_ids == [8, sampled.scores[1].top_ids[0], *PROMPT[1:3], 2, PROMPT[2]]
    assert [len(score.top_ids) for score in sampled.scores] == [3, 3, 3, 0]
    assert sampled.scores[3].logprob == pytest.approx(sampled.scores[1].logprob, abs=1e-5)


def test_a_failed_sample_has_an_empty_score_on_which_ranks_can_agree(runner):
    rows = [make_row([5], 0, [0], SCORED, mask=bytes(4)), make_row([5], 0, [1], SCORED)]
    sampled = runner.run(Step(rows))
    assert (sampled.token_ids[0], sampled.scores[0]) == (-1, Score(0.0, [], []))
    assert -math.inf < sampled.scores[1].logprob < 0
