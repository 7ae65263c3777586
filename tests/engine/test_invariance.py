"""An answer does not depend on its company, through the whole engine."""

import random

import pytest

from support.checkpoints import SMOLLM
from support.faults import rig

SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 1.0, "seed": 7},
    {"temperature": 0.9, "top_p": 0.9, "top_k": 50, "min_p": 0.01, "seed": -3, "min_tokens": 20},
    {"seed": 11, "repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.4},
    # The tiny model has a top_k of its own. Without one, every logit weighs in the draw.
    {"temperature": 1.0, "top_k": 0, "seed": 5, "ignore_eos": True},
    {"temperature": 1.0, "top_k": 0, "top_p": 0.9, "seed": 6, "ignore_eos": True},
]
PROMPT = "The river ran through the old mill, and the miller, who had three daughters and one cat, told us that " * 2


@pytest.fixture(scope="module", params=["tiny", pytest.param("smollm", marks=pytest.mark.full)])
def model(request):
    return SMOLLM if request.param == "smollm" else request.getfixturevalue("tiny_model")


def submit_probes(llm):
    return [llm.submit(PROMPT, max_tokens=40, **sampling) for sampling in SAMPLINGS]


def submit_others(llm, count, **options):
    draw = random.Random(0)
    prompts = [[draw.randrange(3, 300) for _ in range(draw.randrange(1, 24))] for _ in range(count)]
    return [llm.submit(prompt, max_tokens=draw.randrange(20, 40), ignore_eos=True, **options) for prompt in prompts]


def tokens(futures):
    return [future.result().token_ids for future in futures]


@pytest.fixture(scope="module")
def answers_alone(model):
    with rig(model, bridge="thread", prefix_cache=False) as engine:
        answers = [engine.llm.generate(PROMPT, max_tokens=40, **sampling) for sampling in SAMPLINGS]
    assert len({answer.text for answer in answers}) == len(SAMPLINGS)
    assert {answer.usage.cached_tokens for answer in answers} == {0}
    return answers


@pytest.fixture
def alone(answers_alone):
    return [answer.token_ids for answer in answers_alone]


def test_among_32_others_and_then_from_the_prefix_cache(model, alone):
    with rig(model, bridge="thread") as engine:
        others = submit_others(engine.llm, 32)
        assert tokens(submit_probes(engine.llm)) == alone
        tokens(others)
        cached = submit_probes(engine.llm)
        assert tokens(cached) == alone
        usage = cached[0].result().usage
        assert usage.cached_tokens == (usage.prompt_tokens - 1) // 16 * 16 > 0


@pytest.mark.parametrize("chunk", [7, *(pytest.param(n, marks=pytest.mark.full) for n in (1, 16, 33, 2048))])
def test_with_any_prefill_chunk(model, alone, chunk):
    with rig(model, bridge="thread", max_batch_tokens=chunk, prefix_cache=False) as engine:
        assert tokens(submit_probes(engine.llm)) == alone


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_after_preemption(model, answers_alone, alone, steps_in_flight):
    num_blocks = 2 * -(-answers_alone[0].usage.prompt_tokens // 16) + 2
    pool = {"kv_cache_bytes": (46080 if model == SMOLLM else 512) * 16 * num_blocks, "prefix_cache": False}
    with rig(model, {"steps_in_flight": steps_in_flight}, bridge="thread", **pool) as engine:
        # The pool takes two prompts, but not their answers.
        assert tokens(submit_probes(engine.llm) + submit_probes(engine.llm)) == alone + alone
        status = engine.wait_for(kv_blocks_used=0)
        assert status.kv_blocks_total == num_blocks and status.preemptions > 0
