"""Through the whole engine, every family gives the same bits whatever befalls a request."""

import pytest

from headrace.engine.worker.memory import PoolSizes
from support.checkpoints import write_tiny_model
from support.family_layouts import every_family
from support.faults import rig
from support.servers import wait_until
from support.steps import make_load, random_prompt

PROMPT = random_prompt(70)
SCORED = {"max_tokens": 40, "ignore_eos": True, "logprobs": True, "top_logprobs": 3}
SAMPLINGS = [{"temperature": 0}, {"temperature": 1.0, "seed": 7}, {"temperature": 1.0, "seed": 8}]


@pytest.fixture(scope="module", params=every_family(quick=["qwen3_5_moe"]))
def model(request, tmp_path_factory):
    return str(write_tiny_model(tmp_path_factory.mktemp(request.param), request.param))


def submit(llm):
    return [llm.submit(PROMPT, **SCORED, **sampling) for sampling in SAMPLINGS]


def bits(futures):
    return [(answer.token_ids, answer.logprobs) for answer in (future.result() for future in futures)]


@pytest.fixture(scope="module")
def alone(model):
    with rig(model, bridge="thread", prefix_cache=False) as engine:
        return [bits([engine.llm.submit(PROMPT, **SCORED, **sampling)])[0] for sampling in SAMPLINGS]


def test_in_a_crowd_in_chunks_from_the_cache_and_after_a_killed_worker(model, alone):
    with rig(model, {"steps_in_flight": 2}, bridge="thread", max_batch_tokens=23) as engine:
        others = [engine.llm.submit(random_prompt(1 + 3 * n, n), max_tokens=30, ignore_eos=True) for n in range(12)]
        assert bits(submit(engine.llm)) == alone
        assert all(len(other.result().token_ids) == 30 for other in others)

        cached = submit(engine.llm)
        assert bits(cached) == alone
        assert cached[0].result().usage.cached_tokens >= 48
        second_turn = engine.llm.generate(PROMPT + alone[0][0][:30], **SCORED | {"max_tokens": 10}, temperature=0)
        assert second_turn.logprobs == alone[0][1][30:] and second_turn.usage.cached_tokens == 96

        engine.faults.set(hold_after=15)
        interrupted = submit(engine.llm)
        wait_until(lambda: len(engine.faults.step_sizes()) > 15, 60, "the middle of the answers")
        engine.signal_worker()
        engine.faults.set()
        assert bits(interrupted) == alone
        assert engine.status().restarts == 1


def test_after_preemption(model):
    load = make_load(model, max_running=3)
    pool, windows = PoolSizes.of(load, 4), load.cache_layouts()[0].windows
    # The pool takes several prompts, but not their answers. A window stops the growth early, so it needs short ones.
    prompt, num_blocks = (PROMPT[:5], 5 * len(windows)) if any(windows) else (PROMPT, 12)
    settings = {"kv_cache_bytes": pool.num_bytes(num_blocks), "max_running": 3, "max_batch_tokens": 16}
    with rig(model, bridge="thread", prefix_cache=False, **settings) as engine:
        alone = [bits([engine.llm.submit(prompt, **SCORED, **sampling)])[0] for sampling in SAMPLINGS]
        assert engine.wait_for(kv_blocks_used=0).preemptions == 0
        engine.faults.set(hold_after=0)
        together = [engine.llm.submit(prompt, **SCORED, **sampling) for sampling in SAMPLINGS]
        engine.faults.set()
        assert bits(together) == alone
        assert engine.wait_for(kv_blocks_used=0).preemptions > 0
