"""The threads that run programs. A helper enters native code once, and never takes the GIL until it stops."""

import functools
import mmap
import os
import threading
import weakref
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from headrace.kernels.cpu.codegen.jit import ceil_div, compile_entry
from headrace.kernels.cpu.runtime import work_stealing
from headrace.kernels.cpu.runtime.program import Program


@functools.cache
def _compiled_work() -> Callable[[int, int], None]:
    return compile_entry(work_stealing.work)


class Pool:
    """`threads` counts whichever thread calls `run`."""

    def __init__(self, threads: int) -> None:
        self._work = _compiled_work()
        self._threads = threads
        self._lock = threading.Lock()
        self._scratch = torch.empty(0, dtype=torch.uint8)
        num_cells = work_stealing.BOARD_CELLS + threads * work_stealing.DESK_CELLS
        self._board = np.frombuffer(mmap.mmap(-1, 8 * num_cells, flags=mmap.MAP_PRIVATE), np.int64)
        self._desks = self._board[work_stealing.BOARD_CELLS :].reshape(threads, -1)
        self._address = self._board.ctypes.data
        self._board[work_stealing.THREADS] = threads
        # A pipe wakes its readers one after another, so each team sleeps on its own.
        pipes = [os.pipe() for _ in range(0, threads, work_stealing.TEAM)]
        self._desks[:: work_stealing.TEAM, [work_stealing.WAKE_READER, work_stealing.WAKE_WRITER]] = pipes
        helpers = [
            threading.Thread(
                target=self._work, args=(self._address, thread), name=f"headrace-cpu-{thread}", daemon=True
            )
            for thread in range(1, threads)
        ]
        self._stop = weakref.finalize(self, _stop_helpers, self._board, helpers, pipes, self._lock)
        for helper in helpers:
            helper.start()

    def run(self, program: Program) -> None:
        program.check_counts()
        with self._lock:
            if not self._stop.alive:
                raise RuntimeError("these CPU kernels are closed")
            self._reserve_scratch(program.scratch_bytes)
            start = program.table.ctypes.data
            self._board[work_stealing.TABLE_START] = start
            self._board[work_stealing.TABLE_END] = start + program.table.nbytes
            self._work(self._address, work_stealing.CALLER)

    def tasks_done(self) -> int:
        return int(self._desks[:, work_stealing.TASKS_DONE].sum())

    def close(self) -> None:
        self._stop()

    def _reserve_scratch(self, num_bytes: int) -> None:
        if num_bytes * self._threads > self._scratch.numel():
            stride = ceil_div(num_bytes, mmap.PAGESIZE) * mmap.PAGESIZE
            self._scratch = torch.empty(stride * self._threads, dtype=torch.uint8, device="cpu")
            self._board[[work_stealing.SCRATCH, work_stealing.SCRATCH_STRIDE]] = self._scratch.data_ptr(), stride


def _stop_helpers(
    board: NDArray[np.int64], helpers: list[threading.Thread], pipes: list[tuple[int, int]], lock: threading.Lock
) -> None:
    with lock:
        board[work_stealing.STOPPING] = 1
        for _, writer in pipes:
            os.write(writer, bytes(work_stealing.TEAM))
        for helper in helpers:
            if helper.is_alive():
                helper.join()
        for reader, writer in pipes:
            os.close(reader)
            os.close(writer)
