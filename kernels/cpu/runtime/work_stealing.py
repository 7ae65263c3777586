"""The native loop in which threads share out a program's tasks.

One op is open at a time, and each thread is dealt a contiguous run of its tasks. A thread takes tasks from
the front of its own run, then from the back of the others'. Whoever finishes the last task opens the next
op. There is no barrier and no leader, so a thread that has lost its core delays only the tasks it has taken.
"""

from headrace.kernels.cpu.codegen.jit import inline, native
from headrace.kernels.cpu.codegen.pointers import Longs, as_longs
from headrace.kernels.cpu.codegen.system import (
    atomic_load,
    atomic_store,
    compare_and_swap,
    fetch_add,
    monotonic_ns,
    pause,
    read_byte,
    sleep_us,
    write_byte,
    yield_core,
)
from headrace.kernels.cpu.runtime.program import ROW_BYTES, count_tasks, run_task

# The threads share a board of int64 cells. Cells that different threads write are a LINE apart.
LINE = 16
THREADS, WAKE_READER, WAKE_WRITER, SCRATCH, SCRATCH_STRIDE, TABLE_START, TABLE_END, STOPPING = range(8)
_RUNNING, _SLEEPERS = 8, 9
_OPEN_OP = LINE
_UNFINISHED = 2 * LINE
# Then, for each thread: its run of tasks as `end << 32 | next`, and the number of tasks it has done.
_RUNS, TASKS_DONE, THREAD_CELLS = 3 * LINE, 4 * LINE, 2 * LINE

CALLER = 0  # the thread that brings a program; the others are helpers

_SPIN_NS = 30_000
_YIELD_NS = 1_500_000  # bridges the gap between two steps of a busy engine
_CALLER_NAP_US = 50
_NO_TASK = -1


def board_cells(threads: int) -> int:
    return _RUNS + threads * THREAD_CELLS


@inline
def _claim(board: Longs, thread: int) -> int:
    """A claimed task holds its op open, so the op is safe to read after a claim and only then."""
    threads = board[THREADS]
    for turn in range(thread, thread + threads):
        cell = board + _RUNS + (turn if turn < threads else turn - threads) * THREAD_CELLS
        while True:
            run: int = atomic_load(cell)
            first, end = run & 0xFFFFFFFF, run >> 32
            if first >= end:
                break
            if turn == thread:
                if compare_and_swap(cell, run, run + 1):
                    return first
            elif compare_and_swap(cell, run, run - (1 << 32)):
                return end - 1
    return _NO_TASK


@native
def _open_op(board: Longs, row: int) -> int:
    """Open the first op from `row` on that has work. If that is a single task, keep it and return it."""
    while row < board[TABLE_END]:
        tasks = count_tasks(row)
        if tasks > 0:
            board[_OPEN_OP] = row
            atomic_store(board + _UNFINISHED, tasks)
            if tasks == 1:
                return 0
            threads = board[THREADS]
            for thread in range(threads):
                first, end = tasks * thread // threads, tasks * (thread + 1) // threads
                if first < end:  # an empty run written late could replace the next op's
                    atomic_store(board + _RUNS + thread * THREAD_CELLS, end << 32 | first)
            sleepers = atomic_load(board + _SLEEPERS)
            if sleepers and compare_and_swap(board + _SLEEPERS, sleepers, 0):
                for _ in range(sleepers):
                    write_byte(board[WAKE_WRITER])
            return _NO_TASK
        row += ROW_BYTES
    atomic_store(board + _RUNNING, 0)
    return _NO_TASK


@native
def _await_task(board: Longs, thread: int) -> int:
    """Spin, then yield, then sleep. Gives up when the caller's program has ended, or the helpers must stop."""
    idle_since = 0
    while atomic_load(board + _RUNNING) if thread == CALLER else not atomic_load(board + STOPPING):
        task = _claim(board, thread)
        if task != _NO_TASK:
            return task
        now = monotonic_ns()
        idle_since = idle_since or now
        if now - idle_since < _SPIN_NS:
            pause()
        elif now - idle_since < _YIELD_NS:
            yield_core()
        elif thread == CALLER:
            sleep_us(_CALLER_NAP_US)
        else:
            # An op opened just now is missed, which is harmless: the others take its tasks.
            fetch_add(board + _SLEEPERS, 1)
            read_byte(board[WAKE_READER])
            idle_since = 0
    return _NO_TASK


def work(board_address: int, thread: int) -> None:
    """As the caller, run the program on the board to its end. As a helper, help with every program until stopped."""
    board = as_longs(board_address)
    tasks_done = board + TASKS_DONE + thread * THREAD_CELLS
    task = _NO_TASK
    if thread == CALLER:
        atomic_store(board + _RUNNING, 1)
        task = _open_op(board, board[TABLE_START])
    while True:
        if task == _NO_TASK:
            task = _await_task(board, thread)
            if task == _NO_TASK:
                return
        row, scratch = board[_OPEN_OP], board[SCRATCH] + thread * board[SCRATCH_STRIDE]
        finished = 0
        while task != _NO_TASK:
            run_task(row, task, scratch)
            finished += 1
            atomic_store(tasks_done, tasks_done[0] + 1)
            task = _claim(board, thread)
        if fetch_add(board + _UNFINISHED, -finished) == finished:
            task = _open_op(board, row + ROW_BYTES)
