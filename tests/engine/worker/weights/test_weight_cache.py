"""Packed weights on disk: the same model comes back, and no state of the folder fails a load."""

import errno
import os
import random
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from io import BytesIO
from pathlib import Path

import pytest
import torch
from msgspec import structs
from safetensors.torch import load_file

from headrace.engine.checkpoints.identity import OtherWeights
from headrace.engine.worker import loading
from headrace.engine.worker.weights import packed_file, weight_cache
from headrace.engine.worker.weights.checkpoint import Checkpoint
from headrace.engine.worker.weights.packed_file import Contents
from headrace.kernels.cpu import CpuKernels
from headrace.kernels.cpu.multipliers import EMULATION_VARIABLE
from support.checkpoints import write_tiny_llama, write_tiny_model
from support.quantized import quantize_checkpoint
from support.sources import copy_package, edit_each
from support.steps import generate, make_load, open_runner, random_prompt

ROOM = 1 << 30
PROMPTS = [random_prompt(length, seed=length) for length in (1, 40)]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """XDG_CACHE_HOME stays, or the kernels would compile again."""
    monkeypatch.setattr(weight_cache, "cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(weight_cache, "LEAST_FREE_BYTES", 0)
    monkeypatch.setattr(loading, "LEAST_CACHED_BYTES", 0)
    monkeypatch.setattr(packed_file, "PIECE_BYTES", 4096)
    yield tmp_path / "cache" / "weights"
    wait_for_writers()


@pytest.fixture(scope="module")
def kernels():
    with closing(CpuKernels(threads=2)) as kernels:
        yield kernels


@pytest.fixture
def load(kernels, tiny_model):
    """Gives all that the model holds as bytes, and whether it came from the cache."""

    def run(folder=tiny_model, rank=0, checkpoint=None, kernels=kernels, **settings):
        lines, data = [], BytesIO()
        order = structs.replace(make_load(folder, **({"weight_cache_bytes": ROOM} | settings)), rank=rank)
        weights = loading.load_weights(
            order, kernels, checkpoint or Checkpoint(Path(folder), lines.append), lines.append
        )
        wait_for_writers()
        for tensor in Contents(weights).tensors.values():
            data.write(tensor.view(-1).view(torch.uint8).numpy())
        return data.getvalue(), bool(lines) and all("from the cache" in line for line in lines)

    return run


def wait_for_writers():
    for thread in threading.enumerate():
        if thread.name == loading.WRITER and thread.is_alive():
            thread.join()


def entries(cache):
    return set(cache.glob("*.weights"))


@pytest.mark.parametrize("kind", ["tied", "int8", "gptq", "gpt2", "gemma3_text"])
def test_a_second_worker_reads_no_tensor_and_gives_the_same_logits(tmp_path, monkeypatch, kind):
    if kind in ("gpt2", "gemma3_text"):
        folder = write_tiny_model(tmp_path / "model", kind)
    else:
        folder = write_tiny_llama(tmp_path / "model", tied=True, attention_bias=True, dtype=torch.float16)
    if kind == "gptq":
        folder = quantize_checkpoint(folder, tmp_path / "int4", method="gptq", desc_act=True)
    settings = {"weight_cache_bytes": ROOM, "threads": 1, "quantization": "int8" if kind == "int8" else None}
    first = open_runner(folder, **settings)
    wait_for_writers()
    monkeypatch.delattr(Checkpoint, "_read_rows")
    second = open_runner(folder, **settings)
    (tokens, logits), (again, logits_again) = (generate(runner, PROMPTS, 3) for runner in (first, second))
    assert tokens == again and torch.equal(logits, logits_again)
    packed, cached = (Contents(runner.decoder._model.weights) for runner in (first, second))
    assert cached.tensors.keys() == packed.tensors.keys()  # so what was tied is still held once


def test_what_shapes_the_weights_has_its_own_entry(load, cache):
    variants = [{}, {"quantization": "int8"}, {"tensor_parallel": 2}, {"tensor_parallel": 2, "rank": 1}]
    firsts = [load(**variant) for variant in variants]
    assert not any(is_hit for _, is_hit in firsts) and len(entries(cache)) == len(variants)
    assert [load(**variant) for variant in variants] == [(data, True) for data, _ in firsts]
    assert load(max_model_len=99) == (load(max_model_len=99, weight_cache_bytes=0)[0], True)


def test_a_changed_checkpoint_replaces_its_entry_even_with_the_same_size_and_time(load, cache, tmp_path):
    path = write_tiny_llama(tmp_path / "model") / "model.safetensors"
    (old, _), before = load(path.parent), path.stat()
    path.write_bytes((write_tiny_llama(tmp_path / "other", seed=1) / path.name).read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    new, is_hit = load(path.parent)
    assert new != old and not is_hit
    assert load(path.parent) == (new, True) and len(entries(cache)) == 1


def test_a_checkpoint_that_changes_during_the_load_is_neither_served_nor_cached(load, cache, tmp_path):
    checkpoint = Checkpoint(write_tiny_llama(tmp_path / "model"), print)
    os.utime(checkpoint.folder / "model.safetensors", (0, 0))
    with pytest.raises(OtherWeights, match="changed while they were being read"):
        load(checkpoint.folder, checkpoint=checkpoint)
    assert not entries(cache)


def test_other_code_misses(load, tmp_path, monkeypatch):
    load()
    (copy_package(tmp_path, monkeypatch) / "kernels" / "cpu" / "ops" / "packing.py").write_text("")
    assert [load()[1], load()[1]] == [False, True]


def test_an_edit_to_any_file_that_shapes_the_weights_changes_their_key(kernels, tiny_model, tmp_path, monkeypatch):
    package = copy_package(tmp_path, monkeypatch)
    asked = make_load(tiny_model, weight_cache_bytes=ROOM), kernels, Path(tiny_model), ()
    keys = [loading._entry(*asked).key]
    (package / "engine" / "core.py").write_text("")
    assert loading._entry(*asked).key == keys[0]
    for folder in ("kernels", "engine/checkpoints", "engine/worker/model", "engine/worker/weights"):
        keys += [loading._entry(*asked).key for _ in edit_each(package / folder)]
    assert len(set(keys)) == len(keys)


def test_a_damaged_or_foreign_file_is_replaced(load, cache):
    data, _ = load()
    (path,) = entries(cache)
    sound, draw = path.read_bytes(), random.Random(0)
    load(quantization="int8")
    (other,) = entries(cache) - {path}
    spoilt = [b"", b"text", sound[:-1], sound[1:], sound[: len(sound) // 2], sound + b"\0", other.read_bytes()]
    for place in (0, *draw.sample(range(len(sound)), 5), *(len(sound) - back for back in (1, 20, 30, 40, 900))):
        spoilt.append(sound[:place] + bytes([sound[place] ^ 1]) + sound[place + 1 :])
    for content in spoilt:
        path.write_bytes(content)
        assert [load(), load()] == [(data, False), (data, True)]


def test_a_full_disk_leaves_nothing_behind(load, cache, caplog):
    data, _ = load(weight_cache_bytes=0)
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(data) // 2, usual[1]))
    try:
        assert load() == (data, False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert [path.name for path in cache.iterdir()] == ["lock"] and os.strerror(errno.EFBIG) in caplog.text


def test_the_last_of_the_disk_is_not_taken(load, cache, caplog, monkeypatch):
    monkeypatch.setattr(weight_cache, "LEAST_FREE_BYTES", 1 << 60)
    load()
    assert not entries(cache) and "GiB free" in caplog.text


def test_a_folder_that_cannot_be_made_costs_a_warning(load, cache, caplog):
    cache.parent.write_text("")
    assert load() == load(weight_cache_bytes=0) and "not cached" in caplog.text


def test_workers_at_once_leave_one_entry_despite_a_killed_writers_draft(load, cache):
    def start(_):
        with closing(CpuKernels(threads=1)) as own:
            return load(kernels=own)[0]

    (cache / "drafts").mkdir(parents=True)
    (cache / "drafts" / ".tmp").write_text("half")
    with ThreadPoolExecutor(3) as pool:
        (data,) = set(pool.map(start, range(3)))
    assert load() == (data, True) and {path.suffix or path.name for path in cache.iterdir()} == {"lock", ".weights"}


def test_the_least_recently_used_entry_makes_room(load, cache, tmp_path):
    first, second, third = (write_tiny_llama(tmp_path / name) for name in "abc")
    load(first)
    (path,) = entries(cache)
    limit = 5 * path.stat().st_size // 2
    load(second)
    for age, each in enumerate((*(entries(cache) - {path}), path), 1):
        os.utime(each, (time.time() - age,) * 2)
    load(first)
    load(third, weight_cache_bytes=limit)
    assert sum(path.stat().st_size for path in cache.iterdir()) <= limit
    assert [load(folder)[1] for folder in (first, third, second)] == [True, True, False]


def test_nothing_is_written_when_off_too_large_or_tiny(load, cache, monkeypatch):
    load(weight_cache_bytes=0)
    load(weight_cache_bytes=1000)
    monkeypatch.setattr(loading, "LEAST_CACHED_BYTES", 64 << 20)
    load()
    assert not cache.exists()


@pytest.mark.parametrize("name", ["draft", "drafts/.tmp"])
def test_a_killed_writers_draft_goes_though_nothing_is_written_again(load, cache, name):
    (cache / name).parent.mkdir(parents=True)
    (cache / name).write_text("half")
    os.utime(cache / name, (time.time() - 31 * 86400,) * 2)
    load(weight_cache_bytes=0)
    assert not (cache / name).exists()


def test_an_entry_is_a_safetensors_file(load, cache):
    load()
    (path,) = entries(cache)
    assert {"0.tokens.weights", "1.qkv.weights", "1.norm.weight"} <= load_file(path).keys()


def test_only_long_unused_kernels_and_weights_are_removed(load, cache):
    ages = {"cpu-old/lock": 31, "cpu-new/lock": 29, "weights/old.weights": 31, "weights/new.weights": 29, "x/lock": 31}
    for name, days in ages.items():
        (cache.parent / name).parent.mkdir(parents=True, exist_ok=True)
        (cache.parent / name).touch()
        os.utime(cache.parent / name, (time.time() - days * 86400,) * 2)
    load()
    assert [name for name in ages if not (cache.parent / name).exists()] == ["cpu-old/lock", "weights/old.weights"]


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_moe"])
def test_experts_and_recurrent_layers_come_back_from_the_cache(tmp_path, monkeypatch, family):
    folder, prompts = write_tiny_model(tmp_path / "model", family), [random_prompt(20)]
    _, first = generate(open_runner(folder, weight_cache_bytes=ROOM), prompts, 1)
    wait_for_writers()
    monkeypatch.delattr(loading, "read_weights")
    assert torch.equal(generate(open_runner(folder, weight_cache_bytes=ROOM), prompts, 1)[1], first)


def test_weights_packed_for_bfloat16_have_an_entry_of_their_own(tiny_model, cache, monkeypatch):
    def logits(emulation):
        monkeypatch.setenv(EMULATION_VARIABLE, emulation or "amx")
        runner = open_runner(tiny_model, weight_cache_bytes=ROOM, dtype="bfloat16" if emulation else "auto")
        wait_for_writers()
        return generate(runner, PROMPTS, 2)[1]

    packed = [logits(emulation) for emulation in (None, "amx", "avx512")]
    assert len(entries(cache)) == 3
    monkeypatch.setattr(loading, "_pack", None)
    assert torch.equal(logits("amx"), packed[1]) and not torch.equal(packed[0], packed[1])
