import subprocess
import sys

import msgspec
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace.bridge.errors import ModelError
from headrace.engine.protocol import Ready, SamplingParams
from headrace.engine.worker import cpu_executor
from headrace.engine.worker.model_runner import ModelRunner
from support.checkpoints import write_tiny_llama
from support.steps import (
    BACK_ENDS,
    GREEDY,
    generate,
    load_oracle,
    make_load,
    make_row,
    open_runner,
    oracle_logits,
    random_prompt,
    run,
    run_for_logits,
)

BLOCK_BYTES = 2 * 2 * 16 * 2 * 16 * 4  # keys and values, layers, tokens, KV heads, head_dim, float32
PROMPT = random_prompt(40)
SEEDED = SamplingParams(seed=-(2**63), temperature=1.0, top_p=0.95)
PENALISED = SamplingParams(seed=3, temperature=0.8, repetition_penalty=3.0, frequency_penalty=2.0, num_prompt_tokens=40)
CHOICES = {"greedy": GREEDY, "seeded": SEEDED, "penalised": PENALISED}


@pytest.fixture(scope="module", params=BACK_ENDS)
def kernels(request):
    return request.param


@pytest.fixture(scope="module")
def runner(tiny_model, kernels):
    return open_runner(tiny_model, kernels=kernels)


def answer(runner, num_tokens, params=GREEDY):
    return generate(runner, [PROMPT], num_tokens, params)[0][0]


def test_ready_describes_the_worker_and_the_load_reports_progress(tiny_model, kernels):
    lines = []
    ready = ModelRunner(make_load(tiny_model, kernels=kernels, num_blocks=9, kv_cache_bytes=1), lines.append).ready
    assert f"{ready.kernels!r}, torch.float32" in ready.arithmetic
    assert msgspec.structs.replace(ready, arithmetic="") == Ready(
        "cpu",
        {"auto": "cpu"}.get(kernels, kernels),
        9,
        16,
        256,
        9 * 16,
        takes_queued_step=True,
        deterministic=kernels == "auto",
        dtype="float32",
        kv_cache_dtype="float32",
    )
    assert lines[0] == "preparing kernels"
    assert "loading weights: 100%" in lines


def test_progress_moves_with_work_alone(runner):
    before = runner.progress()
    assert runner.progress() == before
    run(runner, make_row(PROMPT))
    assert runner.progress() != before


def test_a_mixed_step_returns_samples_in_row_order(runner, tiny_model):
    other = random_prompt(21, seed=1)
    assert run(runner, make_row(other[:20], blocks=[9, 8], num_samples=0)) == []
    samples, logits = run_for_logits(
        runner,
        make_row(other[20:], start=20, blocks=[9, 8]),
        make_row(other[:5], blocks=[7], num_samples=0),
        make_row(PROMPT, blocks=[4, 0, 2], num_samples=3),
    )
    oracle = load_oracle(tiny_model)
    expected = torch.cat([oracle_logits(oracle, other, [0]), oracle_logits(oracle, PROMPT[:38], [*PROMPT[38:], 0])])
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    assert samples == expected.argmax(-1).tolist()


def test_a_row_reads_a_prefix_that_another_row_stores_in_the_same_step(tiny_model, kernels):
    runner = open_runner(tiny_model, kernels=kernels)
    _, logits = run_for_logits(runner, make_row(PROMPT[32:], 32, [5, 6, 8]), make_row(PROMPT, 0, [5, 6, 7]))
    torch.testing.assert_close(logits[0], logits[1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("params", CHOICES.values(), ids=CHOICES)
def test_a_negative_id_is_a_sample_of_the_step_before(runner, params):
    expected = answer(runner, 12, params)
    got = run(runner, make_row([7], blocks=[20]), make_row(PROMPT, params=params))[1:]
    for count in range(11):
        row = make_row([~1], 40 + count, params=params, history=PROMPT + got[:-1])
        got += run(runner, make_row([7], blocks=[20]), row)[1:]
    assert got == expected


def test_a_carried_token_is_penalised(runner):
    params = SamplingParams(seed=0, presence_penalty=-1000.0, num_prompt_tokens=40)
    first = run(runner, make_row(PROMPT))
    assert run(runner, make_row([~0], 40, params=params, history=PROMPT)) == first
    assert run(runner, make_row(first, 40)) != first


@pytest.mark.parametrize("params", CHOICES.values(), ids=CHOICES)
def test_several_samples_of_a_row_equal_those_of_single_steps(runner, params):
    expected = answer(runner, 24, params)
    run(runner, make_row(PROMPT[:30], num_samples=0))
    row = make_row(PROMPT[30:] + expected[:-1], 30, params=params, num_samples=24, history=PROMPT[:30])
    assert run(runner, row) == expected


def test_seeds_and_penalties_change_the_answer(runner):
    choices = [*CHOICES.values(), msgspec.structs.replace(SEEDED, seed=1), SamplingParams(seed=3, temperature=0.8)]
    assert len({tuple(answer(runner, 24, params)) for params in choices}) == len(choices)


def test_a_mask_and_penalties_last_for_one_step(runner):
    plain = run(runner, make_row(PROMPT))
    row = make_row(
        PROMPT, params=SamplingParams(seed=0, presence_penalty=-1000.0), mask=(1 << 2).to_bytes(40, "little")
    )
    assert run(runner, row) == [2]
    assert run(runner, make_row(PROMPT)) == plain != [2]


def test_nan_logits_fail_their_row_alone_also_when_the_failure_is_carried(tmp_path, kernels):
    path = write_tiny_llama(tmp_path) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors["model.embed_tokens.weight"][1] = torch.nan
    save_file(tensors, path)
    runner = open_runner(tmp_path, kernels=kernels)
    expected = answer(runner, 2)
    assert run(runner, make_row([1], blocks=[20]), make_row(PROMPT)) == [-1, expected[0]]
    assert run(runner, make_row([~0], 1, [20]), make_row([~1], 40)) == [-1, expected[1]]


@pytest.mark.parametrize("max_batch_tokens", [1, 7, 2**61])
def test_any_step_size_gives_the_same_answer(runner, tiny_model, kernels, max_batch_tokens):
    other = open_runner(tiny_model, kernels=kernels, max_batch_tokens=max_batch_tokens, max_running=2**61)
    assert answer(other, 8, SEEDED) == answer(runner, 8, SEEDED)


def test_the_last_position_of_the_context_can_be_computed(runner, tiny_model, kernels):
    short = open_runner(tiny_model, kernels=kernels, max_model_len=40, max_running=1, num_blocks=3)
    assert run(short, make_row(PROMPT, params=PENALISED)) == answer(runner, 1, PENALISED)


def test_the_pool_takes_kv_cache_bytes(tiny_model):
    runner = open_runner(tiny_model, kernels="reference", num_blocks=None, kv_cache_bytes=6 * BLOCK_BYTES - 1)
    assert runner.ready.num_blocks == 5


@pytest.mark.parametrize(("kv_cache_bytes", "num_blocks", "warned"), [(None, 10, False), (41 * BLOCK_BYTES, 41, True)])
def test_the_pool_is_held_against_free_memory(tiny_model, monkeypatch, kv_cache_bytes, num_blocks, warned):
    monkeypatch.setattr(cpu_executor, "free_memory_bytes", lambda: 40 * BLOCK_BYTES)
    ready = open_runner(tiny_model, kernels="reference", num_blocks=None, kv_cache_bytes=kv_cache_bytes).ready
    assert (ready.num_blocks, bool(ready.warnings)) == (num_blocks, warned)


def test_a_pool_that_cannot_be_reserved_names_its_setting(tiny_model, kernels):
    with pytest.raises(ModelError, match="Lower kv_cache_bytes"):
        open_runner(tiny_model, kernels=kernels, num_blocks=2**47)


def test_a_large_pool_and_wide_buffers_cost_no_memory_until_used(runner, tiny_model, kernels):
    before = psutil.Process().memory_info().rss
    large = open_runner(tiny_model, kernels=kernels, num_blocks=(1 << 30) // BLOCK_BYTES, max_model_len=1 << 17)
    assert run(large, make_row(PROMPT, params=PENALISED)) == answer(runner, 1, PENALISED)
    assert psutil.Process().memory_info().rss - before < 64 << 20


def test_a_worker_needs_neither_transformers_nor_a_map_of_the_weights(tiny_model, kernels):
    script = """
import sys, msgspec, psutil, torch
from headrace.engine.protocol import Load
from headrace.engine.worker.model_runner import ModelRunner

runner = ModelRunner(msgspec.json.decode(sys.argv[1], type=Load), lambda line: None)
mapped = any(region.path.endswith(".safetensors") for region in psutil.Process().memory_maps())
print("transformers" in sys.modules, mapped, torch.get_num_threads())
"""
    load = msgspec.json.encode(make_load(tiny_model, kernels=kernels, threads=2))
    output = subprocess.check_output([sys.executable, "-P", "-c", script, load], text=True)
    assert output.split() == ["False", "False", "1" if kernels == "auto" else "2"]
