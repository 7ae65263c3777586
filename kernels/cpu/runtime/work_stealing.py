"""The native loop in which threads share out a program's tasks.

One op is open at a time, and each thread owns a contiguous run of its tasks. A thread takes tasks from the front of
its own run, then from the back of the others'. Whoever finishes the last task opens the next op. There is no barrier
and no leader, so a thread that has lost its core delays only the tasks it has taken.

What costs time here is a cache line's move between cores, so no thread touches a line of every other on the way from
one op to the next:

- Opening an op writes one line, the only one that idle threads watch. Each works out its own run from that.
- Every task of every op has a ticket, and tickets only grow. So a run's cells need no resetting, and a thread that
  comes late for an op finds nothing left to draw.
- Threads form teams. They count finished tasks, look for more, and sleep within their team first.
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
    write_bytes,
    yield_core,
)
from headrace.kernels.cpu.runtime.program import ROW_BYTES, count_tasks, run_task

CALLER = 0  # the thread that brings a program; the others are helpers
TEAM = 8  # neighbouring threads; about the square root of the most that one pool is likely to have

# The threads share a board of int64 cells. Cells that different threads write are a LINE apart.
LINE = 16
THREADS, SCRATCH, SCRATCH_STRIDE, TABLE_START, TABLE_END, STOPPING = range(6)
_OPEN_OP, _FIRST_TICKET, _END_TICKET, _RUNNING = range(LINE, LINE + 4)
_FINISHED = 2 * LINE  # the open op's tasks in teams that have finished all of theirs
BOARD_CELLS = 3 * LINE
# Then each thread has a desk. A team's cells are on the desk of its first thread.
_CLAIMED, _STOLEN = range(2)  # each is the next ticket, or one of an earlier op
TASKS_DONE = LINE
_TEAM_FINISHED = 2 * LINE
_TEAM_SLEEPERS, WAKE_READER, WAKE_WRITER = range(3 * LINE, 3 * LINE + 3)
DESK_CELLS = 4 * LINE

_PATIENCE_NS = 5_000  # by then, a thread that has a core has begun its run
_SPIN_NS = 30_000
_YIELD_NS = 1_500_000  # bridges the gap between two steps of a busy engine
_CALLER_NAP_US = 50
_NONE_LEFT = -1


@inline
def _desk(board: Longs, thread: int) -> Longs:
    return board + BOARD_CELLS + thread * DESK_CELLS


@inline
def _run_start(board: Longs, tasks: int, thread: int) -> int:
    """Fewer tasks than threads are spread evenly over the threads."""
    threads: int = board[THREADS]
    return tasks * min(thread, threads) // threads


@inline
def _draw(cell: Longs, low: int, high: int) -> int:
    """Take the next ticket from `low` up to `high`, and return its place among them."""
    while True:
        seen: int = atomic_load(cell)
        ticket = max(seen, low)
        if ticket >= high:
            return _NONE_LEFT
        if compare_and_swap(cell, seen, ticket + 1):
            return ticket - low


@inline
def _completes(counter: Longs, amount: int, total: int) -> bool:
    """Add to a counter. Whoever brings it to the total leaves it at 0 for the next op."""
    if amount < total:
        if fetch_add(counter, amount) + amount < total:
            return False
        atomic_store(counter, 0)
    return True


@inline
def _do_task(board: Longs, thread: int, row: int, task: int) -> None:
    run_task(row, task, board[SCRATCH] + thread * board[SCRATCH_STRIDE])
    tasks_done = _desk(board, thread) + TASKS_DONE
    atomic_store(tasks_done, tasks_done[0] + 1)


@native
def _open_op(board: Longs, thread: int, row: int) -> None:
    """Open the first op from `row` on that has several tasks. A lone task is done here, without telling anyone."""
    while row < board[TABLE_END]:
        tasks = count_tasks(row)
        if tasks == 1:
            _do_task(board, thread, row, 0)
        elif tasks > 1:
            # Readers take the end and then the first, so they get this op's tickets or an empty range.
            first = board[_END_TICKET]
            board[_OPEN_OP] = row
            atomic_store(board + _FIRST_TICKET, first)
            atomic_store(board + _END_TICKET, first + tasks)
            for team in range(0, board[THREADS], TEAM):
                desk = _desk(board, team)
                sleepers = atomic_load(desk + _TEAM_SLEEPERS)
                if sleepers and compare_and_swap(desk + _TEAM_SLEEPERS, sleepers, 0):
                    write_bytes(desk[WAKE_WRITER], desk + WAKE_READER, sleepers)  # any bytes will do
            return
        row += ROW_BYTES
    atomic_store(board + _RUNNING, 0)


@inline
def _work_off(board: Longs, thread: int, owner: int, first: int, tasks: int) -> None:
    """Do what is left of one run. A claimed task holds its op open, so the op is safe to read then and only then."""
    desk, start, end = _desk(board, owner), _run_start(board, tasks, owner), _run_start(board, tasks, owner + 1)
    finished = 0
    while _draw(desk + _CLAIMED, first + start, first + end) != _NONE_LEFT:
        task = start + finished if owner == thread else end - 1 - _draw(desk + _STOLEN, first + start, first + end)
        _do_task(board, thread, board[_OPEN_OP], task)
        finished += 1
    if finished:
        team = owner - owner % TEAM
        share = _run_start(board, tasks, team + TEAM) - _run_start(board, tasks, team)
        if _completes(_desk(board, team) + _TEAM_FINISHED, finished, share) and _completes(
            board + _FINISHED, share, tasks
        ):
            _open_op(board, thread, board[_OPEN_OP] + ROW_BYTES)


@native
def _search(board: Longs, thread: int, low: int, high: int, first: int, end: int) -> None:
    """Work off the runs of the threads from `low` up to `high`, its own first, until a later op opens."""
    for turn in range(thread, thread + high - low):
        if atomic_load(board + _END_TICKET) != end:
            return
        _work_off(board, thread, turn if turn < high else turn - high + low, first, end - first)


def work(board_address: int, thread: int) -> None:
    """As the caller, run the program on the board to its end. As a helper, help with every program until stopped."""
    board = as_longs(board_address)
    threads, team = board[THREADS], thread - thread % TEAM
    if thread == CALLER:
        atomic_store(board + _RUNNING, 1)
        _open_op(board, thread, board[TABLE_START])
    first = end = idle_since = 0
    has_searched_all = True
    while atomic_load(board + _RUNNING) if thread == CALLER else not atomic_load(board + STOPPING):
        latest = atomic_load(board + _END_TICKET)
        if latest != end:
            first, end = min(atomic_load(board + _FIRST_TICKET), latest), latest
            # A thread without a run would only race the owners for theirs.
            if _run_start(board, end - first, thread) < _run_start(board, end - first, thread + 1):
                _search(board, thread, team, min(team + TEAM, threads), first, end)
            has_searched_all, idle_since = False, 0
            continue
        now = monotonic_ns()
        idle_since = idle_since or now
        if not has_searched_all and now - idle_since >= _PATIENCE_NS:
            _search(board, thread, 0, threads, first, end)  # once is enough, since runs only shrink
            has_searched_all, idle_since = True, 0
        elif now - idle_since < _SPIN_NS:
            pause()
        elif now - idle_since < _YIELD_NS:
            yield_core()
        elif thread == CALLER:
            sleep_us(_CALLER_NAP_US)
        else:
            # An op opened just now is missed, which is harmless: the others take its tasks.
            fetch_add(_desk(board, team) + _TEAM_SLEEPERS, 1)
            read_byte(_desk(board, team)[WAKE_READER])
            idle_since = 0
