"""The 16-bit KV cache and bfloat16 matmuls in a real runner."""

from dataclasses import replace as changed

import pytest
import torch
from msgspec.structs import replace

from headrace.bridge.errors import ModelError
from headrace.bridge.settings import EngineSettings
from headrace.engine.protocol import DraftModel
from headrace.engine.worker.memory import bytes_per_block
from headrace.engine.worker.model_runner import ModelRunner
from headrace.engine.worker.number_types import choose_cache_dtype
from headrace.kernels.bfloat16_matmuls import Multiplier
from headrace.kernels.cpu import CpuKernels, multipliers
from headrace.kernels.cpu.multipliers import EMULATION_VARIABLE
from support.family_layouts import every_family
from support.steps import (
    BACK_ENDS,
    generate,
    load_oracle,
    make_load,
    open_runner,
    oracle_logits,
    random_prompt,
    write_with_oracle,
)

PROMPT = random_prompt(40)
AMX, AVX512 = Multiplier("amx", is_emulated=True), Multiplier("avx512", is_emulated=True)


def distance(oracle, runner):
    """The median over positions, since at a few a router may choose another expert."""
    (answer,), (logits,) = generate(runner, [PROMPT], 12)
    expected = oracle_logits(oracle, PROMPT, answer)
    return float(((logits - expected).norm(dim=1) / expected.norm(dim=1)).median())


def logits_of(runner):
    return generate(runner, [PROMPT], 2)[1]


def offer(monkeypatch, *offered):
    monkeypatch.setattr(multipliers, "usable_multipliers", lambda: offered)


@pytest.mark.parametrize("kernels", BACK_ENDS)
@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_a_narrow_cache_moves_the_logits_by_about_its_precision(tiny_model, kernels, name):
    runner = open_runner(tiny_model, kernels=kernels, kv_cache_dtype=name)
    assert (runner.ready.dtype, runner.ready.kv_cache_dtype, runner.ready.warnings) == ("float32", name, ())
    assert 0.02 < distance(load_oracle(tiny_model), runner) / torch.finfo(getattr(torch, name)).eps < 3


@pytest.mark.parametrize("family", every_family(quick=["qwen3_moe"]))
def test_every_family_stays_close_to_transformers_in_16_bits(tmp_path, monkeypatch, family):
    offer(monkeypatch, AVX512)
    folder, oracle = write_with_oracle(tmp_path, family)
    runner = open_runner(folder, dtype="bfloat16", kv_cache_dtype="float16")
    assert (runner.ready.dtype, runner.ready.warnings, runner.ready.deterministic) == ("bfloat16", (), True)
    assert 1e-3 < distance(oracle, runner) < 5e-2


def test_the_pool_doubles_with_a_draft_model_too(tiny_model):
    draft = DraftModel(tiny_model, tiny_model, make_load(tiny_model).decoder)
    pool_bytes = 2 * 10 * bytes_per_block(make_load(tiny_model), 4)
    load = make_load(tiny_model, num_blocks=None, kv_cache_bytes=pool_bytes, kv_cache_dtype="bfloat16")
    runner = ModelRunner(replace(load, draft=draft), lambda line: None)
    assert runner.ready.num_blocks == 20 and runner.ready.draft_cost > 0
    assert sum(cache.blocks.nbytes for cache in runner.decoder._caches.values()) == pool_bytes // 2


def test_each_way_of_rounding_has_its_own_arithmetic(tiny_model, monkeypatch):
    def arithmetic(multiplier=None, **settings):
        offer(monkeypatch, *filter(None, [multiplier]))
        return open_runner(tiny_model, **settings).ready.arithmetic

    exact = arithmetic(AMX)
    assert exact == arithmetic(kv_cache_dtype="float32", dtype="bfloat16") and "16" not in exact.rpartition("), ")[2]
    caches = [arithmetic(kv_cache_dtype=name) for name in ("float16", "bfloat16")]
    assert len({exact, *caches, *(arithmetic(each, dtype="bfloat16") for each in (AMX, AVX512))}) == 5


@pytest.mark.parametrize(
    ("offered", "settings", "warning"),
    [
        ([], {}, "this CPU offers neither AVX-512 BF16 nor AMX, so it computes in float32"),
        ([AMX], {"quantization": "int8"}, "no effect on a quantised model"),
        ([AMX], {"kernels": "reference"}, "the CPU computes in float32"),
    ],
)
def test_where_bfloat16_is_not_used_a_warning_says_why(tiny_model, monkeypatch, offered, settings, warning):
    offer(monkeypatch, *offered)
    runner = open_runner(tiny_model, dtype="bfloat16", **settings)
    assert runner.ready.dtype == "float32" and [warning in each for each in runner.ready.warnings] == [True]
    assert torch.equal(logits_of(runner), logits_of(open_runner(tiny_model, **settings)))


@pytest.mark.parametrize(("spoilt", "successor"), [([AMX], AVX512), ([AMX, AVX512], None)], ids=["one", "both"])
def test_a_multiplier_that_fails_its_self_test_is_given_up(tiny_model, monkeypatch, spoilt, successor):
    offer(monkeypatch, *filter(None, [successor]))
    expected, pack = open_runner(tiny_model, dtype="bfloat16"), CpuKernels.pack_bfloat16

    def pack_with_pairs_swapped(self, parts):
        if self.multipliers[0] in spoilt:
            parts = [changed(part, matrix=part.matrix.unflatten(1, (-1, 2)).flip(2).flatten(1)) for part in parts]
        return pack(self, parts)

    offer(monkeypatch, AMX, AVX512)
    monkeypatch.setattr(CpuKernels, "pack_bfloat16", pack_with_pairs_swapped)
    runner = open_runner(tiny_model, dtype="bfloat16")
    ready = runner.ready
    assert len(ready.warnings) == len(spoilt) and "emulated AMX failed its self-test: it is off" in ready.warnings[0]
    assert ready.warnings[-1].endswith(f"multiplied with {successor or 'float32'} instead.") and ready.deterministic
    assert (ready.kernels, ready.dtype, ready.arithmetic) == ("cpu", expected.ready.dtype, expected.ready.arithmetic)
    assert torch.equal(logits_of(runner), logits_of(expected))


def test_the_reference_that_replaces_a_wrong_kernel_keeps_the_narrow_cache(tiny_model, monkeypatch):
    store = CpuKernels.rotary_store

    def store_other_values(self, batch, layer, qkv, cache):
        store(self, batch, layer, qkv, cache)
        cache.blocks.view(torch.int16).bitwise_and_(-2)  # a bit of precision less

    monkeypatch.setattr(CpuKernels, "rotary_store", store_other_values)
    ready = open_runner(tiny_model, kv_cache_dtype="float16").ready
    assert (ready.kernels, ready.kv_cache_dtype) == ("reference", "float16") and "attend failed" in ready.warnings[0]


def test_an_emulation_must_be_one_that_exists(tiny_model, monkeypatch):
    monkeypatch.setenv(EMULATION_VARIABLE, "neon")
    with pytest.raises(ValueError, match="amx or avx512"):
        open_runner(tiny_model, dtype="bfloat16")


def test_a_gpu_takes_only_the_type_that_it_computes_in():
    def choose(name):
        return choose_cache_dtype(EngineSettings(kv_cache_dtype=name), torch.device("cuda"), torch.bfloat16)

    assert choose("auto") == choose("bfloat16") == torch.bfloat16
    with pytest.raises(ModelError, match=r"Set kv_cache_dtype to auto, or dtype to float16\."):
        choose("float16")
    with pytest.raises(ModelError, match=r"Set kv_cache_dtype to auto\."):
        choose("float32")
