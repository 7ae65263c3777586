"""The feed-forward block."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from headrace.engine.checkpoints.blocks.mlp import MlpSpec
from headrace.engine.worker.model.context import BlockWeights, Call, PassContext
from headrace.kernels.selftest import Shapes


def add_shapes(spec: MlpSpec, shapes: Shapes) -> Shapes:
    return shapes if spec.gate else replace(shapes, gelu_width=len(spec.own_channels))


def calls(spec: MlpSpec, weights: BlockWeights, context: PassContext) -> Iterator[Call]:
    kernels, rows, channels = context.kernels, context.rows, context.buffer("channels", len(spec.own_channels))
    yield context.begin_block(weights["norm"])
    if spec.gate:
        yield partial(kernels.gated_linear, rows, context.normed, weights["up"], spec.activation, channels)
    else:
        yield partial(kernels.linear, rows, context.normed, weights["up"], channels)
        yield partial(kernels.gelu, rows, channels)
    yield from context.end_block(channels, weights)
