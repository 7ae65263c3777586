"""The convolution and the delta rule in Triton, under the interpreter where there is no card."""

import math
import mmap
from typing import Any, NamedTuple

import pytest
import torch

from headrace.kernels.cuda import TritonKernels
from headrace.kernels.interface import BLOCK_SIZE, Convolution, DeltaRule
from headrace.kernels.reference import ReferenceKernels
from support import kernel_cases as cases
from support.triton_interpreter import DEVICE, DTYPES

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
LENGTH = BLOCK_SIZE + 3


class Scan(NamedTuple):
    """A layer and one sequence's inputs."""

    kernel: str
    layer: Any
    inputs: list[torch.Tensor]
    state_size: int
    width: int

    def run(self, kernels, states, tables, spans, padding=0):
        """Every sequence has the same tokens. The last `padding` of them become padding."""
        batch = cases.make_batch(kernels, tables, spans)
        if padding:
            batch.slots[-padding:], batch.context_lens[-padding:], batch.block_tables[-padding:] = -1, 0, 2**30
        x, *gates = (rows[batch.positions.cpu()] for rows in self.inputs)
        out = cases.blank(kernels, len(x), self.width)
        gates = [each.to(DEVICE) for each in gates]
        getattr(kernels, self.kernel)(batch, self.layer, cases.buffer_of(kernels, x), *gates, states, out)
        return cases.live_rows(out)

    def states(self, kernels):
        return kernels.allocate_states(3, self.state_size).fill_(math.nan)


def convolution(taps, channels, plain=False):
    bias = None if plain else cases.noise(channels, seed=2).to(DEVICE)
    layer = Convolution(cases.noise(taps, channels, seed=1).to(DEVICE), bias, has_silu=not plain)
    return Scan("convolve", layer, [cases.noise(LENGTH, channels)], (taps - 1) * channels, channels)


def delta_rule(key_heads, value_heads, key_dim, value_dim):
    rates, rate_biases = (cases.noise(value_heads, seed=seed).to(DEVICE) for seed in (1, 2))
    layer = DeltaRule(key_heads, value_heads, key_dim, value_dim, rates.abs() / 8, rate_biases)
    width, gates = value_heads * value_dim, cases.noise(LENGTH, 2 * value_heads, seed=3)
    gates[5], gates[6] = 100, -100
    qkv = 1 + cases.noise(LENGTH, 2 * key_heads * key_dim + width)
    return Scan("delta_rule", layer, [qkv, gates], width * key_dim, width)


SMALL = [pytest.param(convolution(4, 70), id="convolution"), pytest.param(delta_rule(1, 1, 12, 10), id="delta rule")]
LARGE = [
    pytest.param(convolution(3, 1100, plain=True), id="plain convolution", marks=pytest.mark.full),
    pytest.param(delta_rule(2, 4, 100, 24), id="grouped delta rule", marks=pytest.mark.full),
]


@pytest.mark.parametrize("dtype", [pytest.param(DTYPES[0], marks=pytest.mark.full), DTYPES[1]], ids=str)
@pytest.mark.parametrize("scan", SMALL + LARGE)
def test_outputs_and_snapshots_match_the_reference_and_have_the_same_bits_in_any_steps(scan, dtype):
    def prefill(kernels):
        states = scan.states(kernels)
        return scan.run(kernels, states, [[2, 0]], [range(LENGTH)]), states

    kernels = TritonKernels(DEVICE, dtype)
    (whole, snapshots), (theirs, their_snapshots) = prefill(kernels), prefill(ReferenceKernels(DEVICE, dtype))
    torch.testing.assert_close(whole, theirs, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])
    torch.testing.assert_close(snapshots, their_snapshots, atol=2e-5, rtol=2e-5, equal_nan=True)

    # One slot is the source and every target. The fourth step writes it twice, each time partly from its old rows.
    states, edges = scan.states(kernels), [0, 1, 2, BLOCK_SIZE - 1, BLOCK_SIZE + 1, BLOCK_SIZE + 2, LENGTH]
    pieces = [scan.run(kernels, states, [[1, 1]], [span]) for span in map(range, edges, edges[1:])]
    assert cases.same_bits(torch.cat(pieces), whole)
    assert cases.same_bits(states[1], snapshots[0])

    # Two sequences go on from one snapshot, and the second keeps no state.
    spans = [range(BLOCK_SIZE, LENGTH), range(BLOCK_SIZE, BLOCK_SIZE + 1)]
    assert cases.same_bits(scan.run(kernels, snapshots, [[2, 1], [2, -1]], spans), whole[[*spans[0], *spans[1]]])
    assert cases.same_bits(snapshots[1], snapshots[0])


@pytest.mark.parametrize("scan", SMALL)
def test_padding_touches_no_state(scan):
    kernels = TritonKernels(DEVICE, DTYPES[1])
    states = scan.states(kernels)
    # The states lie inside a larger pool, where a write to slot -1 would show.
    assert scan.run(kernels, states[1:], [[1], [0]], [range(1)] * 2, padding=1).isfinite().all()
    assert states[:2].isnan().all() and states[2].isfinite().all()


@pytest.mark.full
@pytest.mark.parametrize("scan", SMALL)
def test_states_may_pass_two_to_the_31_elements(scan):
    kernels, far_slot = TritonKernels(DEVICE, DTYPES[1]), 2**31 // scan.state_size + 1
    if DEVICE == "cuda":
        states = kernels.allocate_states(far_slot + 1, scan.state_size)
    else:
        flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)
        pages = mmap.mmap(-1, 4 * (far_slot + 1) * scan.state_size, flags=flags)
        states = torch.frombuffer(pages, dtype=torch.float32).view(-1, scan.state_size)
    for span in (range(3), range(3, 4)):
        assert cases.same_bits(*(scan.run(kernels, states, [[slot]], [span]) for slot in (far_slot, 0)))
    assert cases.same_bits(states[far_slot], states[0])
