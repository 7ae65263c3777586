"""A short causal convolution of each channel. A task takes one sequence and a run of channels."""

from typing import NamedTuple

from headrace.kernels.cpu.codegen import strip
from headrace.kernels.cpu.codegen.jit import ceil_div, inline, native
from headrace.kernels.cpu.codegen.pointers import Floats, is_set
from headrace.kernels.cpu.codegen.strip import STRIP
from headrace.kernels.cpu.codegen.vector import Vector, broadcast, load_up_to, sigmoid, store
from headrace.kernels.cpu.ops.rowwise import copy_floats
from headrace.kernels.cpu.ops.states import NO_SLOT, Scan, slot_after, slot_before
from headrace.kernels.cpu.target import LANES

_TASK_CHANNELS = 1024


class Convolve(NamedTuple):
    scan: Scan  # a state is [taps - 1, channels]
    x: Floats
    weights: Floats
    bias: Floats
    out: Floats
    taps: int
    channels: int
    has_silu: int


def scratch_bytes(taps: int) -> int:
    return 4 * taps * _TASK_CHANNELS


@inline
def count_convolve(op: Convolve) -> int:
    sequences: int = op.scan.sequences[0]
    return sequences * ceil_div(op.channels, _TASK_CHANNELS)


@inline
def _input(op: Convolve, x: Floats, earlier: Floats, index: int) -> Floats:
    """Counts through the inputs that the state held, and then those of the new tokens."""
    token = index - (op.taps - 1)
    return x + token * op.channels if token >= 0 else earlier + index * _TASK_CHANNELS


@inline
def _silu(x: Vector) -> Vector:
    return x * sigmoid(x)


@inline
def _convolve_strip(
    op: Convolve, x: Floats, earlier: Floats, index: int, channel: int, width: int, out: Floats
) -> None:
    total = strip.load(op.bias + channel, width) if is_set(op.bias) else strip.zeros()
    for tap in range(op.taps):
        inputs = _input(op, x, earlier, index + tap)
        total = strip.add_product(
            strip.load(inputs, width), strip.load(op.weights + tap * op.channels + channel, width), total
        )
    if op.has_silu:
        total = _silu(total[0]), _silu(total[1]), _silu(total[2]), _silu(total[3])
    strip.store(out, width, total)


@native
def run_convolve(op: Convolve, task: int, earlier: Floats) -> None:
    scan = op.scan
    sequence, part = divmod(task, ceil_div(op.channels, _TASK_CHANNELS))
    first, end = scan.query_starts[sequence], scan.query_starts[sequence + 1]
    if first == end:
        return
    channel = part * _TASK_CHANNELS
    width = min(_TASK_CHANNELS, op.channels - channel)
    x, states = op.x + first * op.channels + channel, scan.states + channel

    # The state is copied, since its slot may be written while later tokens still need it.
    slot = slot_before(scan, sequence)
    for tap in range(op.taps - 1):
        for i in range(0, width, LANES):
            values = broadcast(0.0)
            if slot != NO_SLOT:
                values = load_up_to(states + slot * scan.state_size + tap * op.channels + i, width - i, 0.0)
            store(earlier + tap * _TASK_CHANNELS + i, values)

    for index in range(end - first):
        out = op.out + (first + index) * op.channels + channel
        for i in range(0, width, STRIP):
            if width - i >= STRIP:  # compiled without the tests for a ragged end
                _convolve_strip(op, x + i, earlier + i, index, channel + i, STRIP, out + i)
            else:
                _convolve_strip(op, x + i, earlier + i, index, channel + i, width - i, out + i)
        slot = slot_after(scan, sequence, first + index)
        if slot != NO_SLOT:
            state = states + slot * scan.state_size
            for tap in range(op.taps - 1):
                copy_floats(_input(op, x, earlier, index + 1 + tap), width, state + tap * op.channels)
