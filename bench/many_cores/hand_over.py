"""What it costs to pass work between this machine's cores."""

import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numba
import torch

from headrace.kernels.cpu import CpuKernels
from headrace.kernels.cpu.codegen.pointers import as_longs
from headrace.kernels.cpu.codegen.system import atomic_load, atomic_store
from headrace.kernels.interface import Count

MOVES, OPS, REPEATS = 200_000, 1000, 101


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


@numba.njit(nogil=True)  # type: ignore[untyped-decorator]
def _take_turns(address: int, first: int, end: int) -> None:
    cell = as_longs(address)
    for turn in range(first, end, 2):
        while atomic_load(cell) != turn:
            pass
        atomic_store(cell, turn + 1)


def line_move_seconds(cpus: tuple[int, int]) -> float:
    """From one CPU's write to a cache line until the other has read it."""
    line = torch.zeros(32, dtype=torch.int64)
    _take_turns(0, 0, 0)  # compiles it

    def play(side: int) -> float:
        os.sched_setaffinity(0, {cpus[side]})
        return seconds(lambda: _take_turns(line[16:].data_ptr(), side, MOVES))

    with ThreadPoolExecutor(2) as players:
        return min(players.map(play, range(2))) / MOVES


def op_seconds(threads: int) -> float:
    """An op with one task for each thread, which copies 8 cache lines. Nearly all of its time is the hand-over."""
    rows = 8 * threads
    order, x, out = torch.arange(rows, dtype=torch.int32), torch.zeros(rows, 16), torch.zeros(rows, 16)
    with closing(CpuKernels(threads)) as kernels:

        def forward() -> None:
            for _ in range(OPS):
                kernels.gather(Count(rows), order, x, out)

        replay = kernels.record(forward)
        return statistics.median(seconds(replay) for _ in range(REPEATS)) / OPS
