"""The end of a Gemma 4 layer: its per-layer embedding joins the stream, which is then scaled."""

from collections.abc import Iterator
from functools import partial

from headrace.engine.checkpoints.blocks.layer_inputs import LayerEndSpec
from headrace.engine.worker.model.blocks.layer_inputs import LAYER_INPUTS
from headrace.engine.worker.model.context import BlockWeights, Call, PassContext
from headrace.kernels.selftest import ProductShape, Shapes


def add_shapes(spec: LayerEndSpec, shapes: Shapes) -> Shapes:
    if spec.columns:
        shapes = shapes.including(products=ProductShape(len(spec.columns), "gelu_tanh"))
    shapes = shapes.including(products=ProductShape(spec.hidden_size, adds=True))
    return shapes.including(products=ProductShape(spec.hidden_size))


def calls(spec: LayerEndSpec, weights: BlockWeights, context: PassContext) -> Iterator[Call]:
    kernels, rows = context.kernels, context.rows
    if spec.columns:
        own_input = context.carried[LAYER_INPUTS][:, spec.columns.start : spec.columns.stop]
        gate = context.buffer("gate", len(spec.columns))
        x = yield from context.begin_block(None)
        yield partial(kernels.linear, rows, x, weights["gate"], gate)
        yield partial(kernels.multiply_add, rows, own_input, gate, 0.5**0.5, gate=gate, curve="gelu_tanh")
        yield partial(kernels.linear, rows, gate, weights["out"], context.delta)
        yield from context.join_stream(weights["out_norm"])
    stream = yield from context.begin_block(None)
    yield partial(kernels.multiply_add, rows, stream, stream, weights["scale"].item())
