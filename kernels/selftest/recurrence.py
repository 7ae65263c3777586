"""Checks of the kernels that carry a state from token to token."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from headrace.kernels.interface import BLOCK_SIZE, Batch, Convolution, DeltaRule, Kernels
from headrace.kernels.selftest.attention import Span, batch_of
from headrace.kernels.selftest.shapes import ConvolutionShape, DeltaRuleShape, Shapes
from headrace.kernels.selftest.trial import Disagreement, Trial

LENGTH = BLOCK_SIZE + 5
NARROW_CHANNELS = 512
NARROW_KEY_HEADS = 2
NUM_SLOTS = 5
# Runs a kernel on a batch, the rows of its inputs, the states and an output.
Scan = Callable[[Kernels[Any, Any], Batch, list[Tensor], Tensor, Tensor], None]


def check_convolve(trial: Trial, shapes: Shapes) -> None:
    for shape in shapes.convolutions:
        if not trial.is_full_size:
            shape = replace(shape, channels=min(shape.channels, NARROW_CHANNELS + shape.channels % NARROW_CHANNELS))
        _check_convolution(trial, shape)


def check_delta_rule(trial: Trial, shapes: Shapes) -> None:
    for shape in shapes.delta_rules:
        if not trial.is_full_size:
            num_heads, group = min(shape.num_key_heads, NARROW_KEY_HEADS), shape.num_value_heads // shape.num_key_heads
            shape = replace(shape, num_key_heads=num_heads, num_value_heads=group * num_heads)
        _check_delta_rule(trial, shape)


def _check_convolution(trial: Trial, shape: ConvolutionShape) -> None:
    bias = trial.noise(shape.channels, dtype=torch.float32) if shape.bias else None
    layer = Convolution(trial.noise(shape.taps, shape.channels, dtype=torch.float32), bias, shape.has_silu)

    def scan(kernels: Kernels[Any, Any], batch: Batch, rows: list[Tensor], states: Tensor, out: Tensor) -> None:
        kernels.convolve(batch, layer, rows[0], states, out)

    inputs, case = [trial.noise(LENGTH, shape.channels)], f"{shape.taps} taps of {shape.channels} channels"
    _check_scan(trial, scan, inputs, (shape.taps - 1) * shape.channels, shape.channels, case)


def _check_delta_rule(trial: Trial, shape: DeltaRuleShape) -> None:
    num_heads, value_size = shape.num_value_heads, shape.num_value_heads * shape.value_dim
    rates, rate_biases = (trial.noise(num_heads, dtype=torch.float32) for _ in range(2))
    layer = DeltaRule(shape.num_key_heads, num_heads, shape.key_dim, shape.value_dim, rates.abs() / 8, rate_biases)

    def scan(kernels: Kernels[Any, Any], batch: Batch, rows: list[Tensor], states: Tensor, out: Tensor) -> None:
        kernels.delta_rule(batch, layer, rows[0], rows[1], states, out)

    qkv = 1 + trial.noise(LENGTH, 2 * shape.num_key_heads * shape.key_dim + value_size)  # keys that overlap
    inputs = [qkv, trial.noise(LENGTH, 2 * num_heads, dtype=torch.float32)]
    case = f"{num_heads} heads of [{shape.key_dim}, {shape.value_dim}]"
    _check_scan(trial, scan, inputs, value_size * shape.key_dim, value_size, case)


def _check_scan(trial: Trial, scan: Scan, inputs: list[Tensor], state_size: int, width: int, shape: str) -> None:
    """Every sequence has the same tokens, so whatever way leads to a position must give the same bits there."""

    def run(kernels: Kernels[Any, Any], states: Tensor, spans: Sequence[Span], padding: int, case: str) -> Tensor:
        positions = [position for span in spans for position in span.positions]
        out = trial.blank(len(positions) + padding, width)
        rows = [trial.buffer_of(each[trial.ints(positions + [0] * padding)]) for each in inputs]
        scan(kernels, batch_of(trial, tables, spans, padding), rows, states, out)
        if not trial.live_rows(out, case).isfinite().all():
            raise Disagreement(f"it left values that are not finite for {case}")
        return out[: len(positions)]

    # The first keeps a snapshot, from which the next two go on. The fourth has one slot, and the fifth none at first.
    tables = [[3, 0], [3, 1], [3, 4], [2, 2], [-1, 0]]
    steps = [
        ("a prefill", [Span(0, range(LENGTH)), Span(3, range(1))], 0),
        ("a decode step", [Span(1, range(BLOCK_SIZE, BLOCK_SIZE + 1)), Span(3, range(1, 2))], int(trial.pads_steps)),
        ("a mixed step", [Span(3, range(2, LENGTH - 1)), Span(2, range(BLOCK_SIZE, LENGTH))], 0),
        ("later steps", [Span(3, range(LENGTH - 1, LENGTH)), Span(1, range(BLOCK_SIZE + 1, LENGTH))], 0),
        ("a prefill without a snapshot", [Span(4, range(LENGTH))], 0),
    ]
    their_states = trial.reference.allocate_states(NUM_SLOTS, state_size)
    theirs = run(trial.reference, their_states, steps[0][1][:1], 0, "the reference")
    states, whole = trial.kernels.allocate_states(NUM_SLOTS, state_size).fill_(math.nan), None
    for name, spans, padding in steps:
        case, positions = f"{name} of {shape}", trial.ints([each for span in spans for each in span.positions])
        ours = run(trial.kernels, states, spans, padding, case)
        trial.expect_close(ours, theirs[positions], case)
        whole = ours if whole is None else whole
        trial.expect_same(ours, whole[positions], f"{case}, against one prefill")
