"""Recorded passes, the threads that run them, and the checks on what they are given."""

import gc
import mmap
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch

from headrace.kernels.cpu import CpuKernels
from headrace.kernels.cpu.headroom import MOST_BLOCKS, Headroom
from headrace.kernels.cpu.runtime.cores import usable_cores
from headrace.kernels.interface import Count, Norm
from headrace.kernels.layer_weights import Weight
from support import kernel_cases as cases
from support.kernel_cases import noise, random_weight, same_bits
from support.servers import wait_until

WIDTH, VOCABULARY, TOKENS = 48, 200, 60


@pytest.fixture
def cpu():
    with closing(CpuKernels(threads=2)) as kernels:
        yield kernels


class ToyDecoder:
    """Every kernel once, on two sequences. Nothing but `forward` refers to its weights and inner buffers."""

    def __init__(self, kernels):
        self.batch = batch = cases.make_batch(kernels, [[3, 0], [1, 4, 2]], [range(20), range(40)])
        self.sampling = sampling = cases.sampling_batch(2, VOCABULARY)
        self.logits, self.sampled = logits, sampled = torch.zeros(2, VOCABULARY), cases.ints(kernels, [-2, -2])
        layer, rows = cases.attention_layer(3, 1, 16), batch.tokens

        def forward():
            table = kernels.pack(random_weight(VOCABULARY, WIDTH))
            mlp = kernels.pack_gated(random_weight(WIDTH, WIDTH, seed=2), random_weight(WIDTH, WIDTH, seed=3))
            x, y, qkv = (cases.blank(kernels, TOKENS, width) for width in (WIDTH, WIDTH, 80))
            cache = kernels.allocate_cache(5, 1, 16)
            kernels.embed(rows, cases.ints(kernels, range(TOKENS)), table, 2.0, x)
            kernels.linear(rows, x, kernels.pack(random_weight(80, WIDTH, bias=True)), qkv)
            kernels.rotary_store(batch, layer, qkv, cache)
            kernels.attend(batch, layer, qkv, cache, y)
            kernels.add_norm(rows, y, x, Norm(noise(WIDTH), None, 1e-5), y)
            kernels.gated_linear(rows, y, mlp, "silu", x)
            kernels.gather(sampling.rows, cases.ints(kernels, [19, 59]), x, y)
            kernels.linear(sampling.rows, y, table, logits)
            kernels.sample(sampling, logits, sampled)

        self.forward = forward

    def step(self, run, tokens, sequences, samples):
        self.batch.tokens.value, self.batch.sequences.value, self.sampling.rows.value = tokens, sequences, samples
        self.logits.zero_()
        self.sampled.fill_(-2)
        run()
        return self.logits.clone(), self.sampled.tolist()


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_replays_equal_eager_calls_whatever_the_counts(cpu, threads):
    counts = [(60, 2, 2), (20, 1, 1), (60, 2, 0), (0, 0, 0)]
    eager = ToyDecoder(cpu)
    expected = [eager.step(eager.forward, *live) for live in counts]
    assert [sum(token >= 0 for token in sampled) for _, sampled in expected] == [2, 1, 0, 0]
    with closing(CpuKernels(threads)) as kernels:
        decoder = ToyDecoder(kernels)
        replay = kernels.record(decoder.forward)
        gc.collect()
        for _ in range(100):
            for live, (expected_logits, expected_sampled) in zip(counts, expected, strict=True):
                logits, sampled = decoder.step(replay, *live)
                assert sampled == expected_sampled
                assert same_bits(logits, expected_logits)


def test_callers_on_several_threads_take_turns(cpu):
    x, matrix = noise(40, 64), cpu.pack(random_weight(300, 64))

    def multiply(rows):
        out = torch.zeros(rows, 300)
        cpu.linear(Count(rows), x, matrix, out)
        return out

    expected = multiply(40)
    with ThreadPoolExecutor(4) as callers:
        assert all(same_bits(out, expected[: len(out)]) for out in callers.map(multiply, [*range(1, 41)] * 5))


def test_progress_is_seen_from_another_thread_within_a_pass(cpu):
    x, matrix, out = noise(256, 512), cpu.pack(random_weight(512, 512)), torch.empty(256, 512)
    replay = cpu.record(lambda: [cpu.linear(Count(256), x, matrix, out) for _ in range(200)])
    seen = {cpu.progress()}
    with ThreadPoolExecutor(1) as caller:
        running = caller.submit(replay)
        while not running.done():
            seen.add(cpu.progress())
    assert len(seen | {cpu.progress()}) > 2


def test_closing_or_dropping_the_kernels_stops_their_threads():
    before = set(threading.enumerate())
    closed, dropped = CpuKernels(threads=3), CpuKernels(threads=2)
    helpers = set(threading.enumerate()) - before
    assert len(helpers) == 3
    closed.close()
    closed.close()
    del dropped
    assert not any(helper.is_alive() for helper in helpers)
    with pytest.raises(RuntimeError, match="closed"):
        closed.pack(random_weight(4, 4))


@pytest.mark.parametrize(
    ("rows", "x", "message"),
    [
        (5, torch.zeros(4, 8), "5 rows are live in a buffer of 4"),
        (-1, torch.zeros(4, 8), "-1 rows"),
        (1, torch.zeros(4, 9), r"x must be \[rows, 8\]"),
        (1, torch.zeros(4, 8).half(), "float32"),
        (1, torch.zeros(8, 4).T, "contiguous"),
    ],
)
def test_a_buffer_that_does_not_fit_is_refused(cpu, rows, x, message):
    with pytest.raises(ValueError, match=message):
        cpu.linear(Count(rows), x, cpu.pack(random_weight(3, 8)), torch.zeros(10, 3))


def test_a_layer_that_does_not_fit_is_refused(cpu):
    with pytest.raises(ValueError, match="float64"):
        cpu.pack(Weight(torch.zeros(2, 2).double()))
    with pytest.raises(ValueError, match="one shape"):
        cpu.pack_gated(random_weight(2, 2), random_weight(3, 2))
    with pytest.raises(ValueError, match="pack_gated"):
        cpu.gated_linear(Count(1), torch.zeros(1, 2), cpu.pack(random_weight(2, 2)), "silu", torch.zeros(1, 2))
    batch, layer = cases.make_batch(cpu, [[0]], [range(1)]), cases.attention_layer(1, 1, 16)
    with pytest.raises(ValueError, match="the cache holds 1 heads of 8"):
        cpu.rotary_store(batch, layer, torch.zeros(1, 48), cpu.allocate_cache(1, 1, 8))


V2, V1 = "cgroup2 cgroup2 rw", "cgroup cgroup rw,cpu,cpuacct"


def v1_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("filesystem", "mount_root", "membership", "files", "cores"),
    [
        (V2, "/", "0::/", {"cpu.max": "max 100000"}, 8),
        (V2, "/", "0::/", {"cpu.max": "250000 100000"}, 2),
        (V2, "/", "0::/", {"cpu.max": "10000 100000"}, 1),
        (V2, "/", "0::/", {"cpu.max": "6400000 100000"}, 8),
        (V2, "/", "0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "500000 100000"}, 3),
        (V2, "/pod", "0::/pod/app", {"cpu.max": "max 100000", "app/cpu.max": "200000 100000"}, 2),
        (V1, "/", "4:cpu,cpuacct:/not/mounted", v1_quota(".", 400000), 4),
        (V1, "/", "4:cpu,cpuacct:/", v1_quota(".", -1), 8),
        (V1, "/", "4:cpu,cpuacct:/a/b\n3:cpuset:/c", v1_quota("a", 300000) | v1_quota("a/b", -1) | v1_quota("c", 1), 3),
        ("cgroup cgroup rw,cpuset", "/", "4:cpu,cpuacct:/", v1_quota(".", 100000), 8),
    ],
)
def test_the_thread_count_follows_affinity_and_quota(
    tmp_path, monkeypatch, filesystem, mount_root, membership, files, cores
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert usable_cores(tmp_path) == 8  # as on a system without cgroups
    mount = tmp_path / "mount"
    (tmp_path / "cgroup").write_text(f"{membership}\n")
    (tmp_path / "mountinfo").write_text(f"31 20 0:26 {mount_root} {mount} rw,nosuid shared:9 - {filesystem}\n")
    for name, content in files.items():
        (mount / name).parent.mkdir(parents=True, exist_ok=True)
        (mount / name).write_text(f"{content}\n")
    assert usable_cores(tmp_path) == cores


def is_resident(tensor):
    with open("/proc/self/pagemap", "rb") as pages:
        pages.seek(tensor.data_ptr() // mmap.PAGESIZE * 8)
        return bool(pages.read(8)[7] >> 7)


def test_touching_gives_memory_to_the_blocks_that_a_batch_begins_in_every_layer(cpu):
    caches = [cpu.allocate_cache(4000, 2, 64) for _ in range(3)]  # 1,000 blocks span several huge pages
    batch = cases.make_batch(cpu, [[1000, 2000], [3000]], [range(5, 20), range(1)])
    cpu.touch_blocks(batch, caches)
    for cache in caches:
        residents = [is_resident(cache.blocks[block, -1, -1, -1]) for block in (0, 1000, 2000, 3000)]
        assert residents == [False, False, True, True]


def test_headroom_gives_memory_to_the_blocks_after_the_highest_used_and_changes_none(cpu):
    caches = [cpu.allocate_cache(9000, 2, 64) for _ in range(2)]
    headroom = Headroom(caches)
    assert not headroom.grow()
    for highest in (1000, 4000):
        caches[1].blocks[highest + 1] = 7
        headroom.highest[0] = highest
        while headroom.grow():
            pass
        blocks = (highest - 500, highest + 500, highest + MOST_BLOCKS, highest + MOST_BLOCKS + 500)
        for cache in caches:
            assert [is_resident(cache.blocks[block, -1, -1, -1]) for block in blocks] == [False, True, True, False]
        assert (caches[1].blocks[highest + 1] == 7).all()


def test_headroom_grows_after_a_step_and_its_thread_ends_with_the_caches(cpu):
    caches, before = [cpu.allocate_cache(4000, 2, 64)], set(threading.enumerate())
    cpu.touch_blocks(cases.make_batch(cpu, [[3000, 100]], [range(20)]), caches)
    (thread,) = set(threading.enumerate()) - before
    wait_until(lambda blocks=caches[0].blocks: is_resident(blocks[3999, -1, -1, -1]))
    assert not is_resident(caches[0].blocks[600, -1, -1, -1])
    caches.clear()
    wait_until(lambda: not thread.is_alive())


def test_touching_changes_nothing(cpu):
    cache = cpu.allocate_cache(3, 2, 16)
    before = cache.blocks.copy_(noise(*cache.blocks.shape)).clone()
    cpu.touch_blocks(cases.make_batch(cpu, [[2, 0]], [range(20)]), [cache])
    assert same_bits(cache.blocks, before)
