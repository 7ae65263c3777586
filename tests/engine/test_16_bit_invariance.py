"""Through the whole engine, the 16-bit modes give the same bits whatever befalls a request."""

import pytest

from headrace.engine.worker.memory import bytes_per_block
from headrace.kernels.cpu.multipliers import EMULATION_VARIABLE, usable_multipliers
from support.faults import rig
from support.servers import wait_until
from support.steps import make_load, random_prompt

PROMPT = random_prompt(70)
SCORED = {"max_tokens": 40, "ignore_eos": True, "logprobs": True, "top_logprobs": 3}
SAMPLINGS = [{"temperature": 0}, *({"temperature": 1.0, "seed": seed} for seed in range(3))]
NUM_BLOCKS = 11  # the shared prompt and two of the answers
no_instructions = pytest.mark.skipif(not usable_multipliers(), reason="this CPU does not multiply bfloat16")


def submit(llm):
    return [llm.submit(PROMPT, **SCORED, **sampling) for sampling in SAMPLINGS]


def bits(futures):
    return [(answer.token_ids, answer.logprobs) for answer in (future.result() for future in futures)]


@pytest.mark.parametrize(
    ("kv_cache_dtype", "dtype", "emulation"),
    [
        ("float16", "bfloat16", "amx"),
        pytest.param("bfloat16", "bfloat16", "", marks=no_instructions),
        pytest.param("bfloat16", "bfloat16", "avx512", marks=pytest.mark.full),
        pytest.param("bfloat16", "auto", "", marks=pytest.mark.full),
    ],
)
def test_in_a_crowd_in_chunks_from_the_cache_preempted_and_after_a_killed_worker(
    tiny_model, monkeypatch, kv_cache_dtype, dtype, emulation
):
    monkeypatch.setenv(EMULATION_VARIABLE, emulation)
    mode = {"bridge": "thread", "kv_cache_dtype": kv_cache_dtype, "dtype": dtype}
    with rig(tiny_model, **mode, prefix_cache=False, speculative_tokens=0) as engine:
        alone = [bits([engine.llm.submit(PROMPT, **SCORED, **sampling)])[0] for sampling in SAMPLINGS]
        (worker,), fingerprint = engine.status().workers, engine.status().fingerprint
    assert (worker.dtype, worker.kv_cache_dtype) == (dtype.replace("auto", "float32"), kv_cache_dtype)

    pool_bytes = NUM_BLOCKS * bytes_per_block(make_load(tiny_model), 2)
    with rig(tiny_model, **mode, max_batch_tokens=23, kv_cache_bytes=pool_bytes) as engine:
        others = [engine.llm.submit(random_prompt(1 + n, n), max_tokens=6, ignore_eos=True) for n in range(10)]
        assert bits(submit(engine.llm)) == alone
        assert all(len(other.result().token_ids) == 6 for other in others)

        engine.faults.set(hold_after=0)
        cached = submit(engine.llm)
        engine.faults.set()
        assert bits(cached) == alone and cached[0].result().usage.cached_tokens == 64
        status = engine.wait_for(kv_blocks_used=0)
        assert status.kv_blocks_total == NUM_BLOCKS and status.preemptions > 0

        engine.faults.set(hold_after=15)
        interrupted = submit(engine.llm)
        wait_until(lambda: len(engine.faults.step_sizes()) > 15, 60, "the middle of the answers")
        engine.signal_worker()
        engine.faults.set()
        assert bits(interrupted) == alone
        assert engine.status().restarts == 1 and engine.status().fingerprint == fingerprint
