"""Where a sequence's recurrent state is read and written, by the rules of `Kernels.allocate_states`."""

from typing import NamedTuple

from headrace.kernels.cpu.codegen.jit import inline
from headrace.kernels.cpu.codegen.pointers import Floats, Ints, Longs
from headrace.kernels.interface import BLOCK_SIZE

NO_SLOT = -1


class Scan(NamedTuple):
    """A batch, and one layer's states."""

    sequences: Longs
    query_starts: Ints
    positions: Ints
    slots: Ints
    block_tables: Ints
    states: Floats
    table_width: int
    state_size: int


@inline
def slot_before(scan: Scan, sequence: int) -> int:
    """The slot that the sequence starts from, or NO_SLOT if it starts from zeros."""
    position = scan.positions[scan.query_starts[sequence]]
    return scan.block_tables[sequence * scan.table_width + (position - 1) // BLOCK_SIZE] if position else NO_SLOT


@inline
def slot_after(scan: Scan, sequence: int, token: int) -> int:
    """The slot that gets the state after this token, or NO_SLOT."""
    slot, offset = divmod(scan.slots[token], BLOCK_SIZE)
    is_kept = offset == BLOCK_SIZE - 1 or token == scan.query_starts[sequence + 1] - 1
    return slot if is_kept and slot >= 0 else NO_SLOT
