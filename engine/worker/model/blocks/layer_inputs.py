"""Gemma 4's per-layer embeddings, made for all layers at once."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from headrace.engine.checkpoints.blocks.layer_inputs import LayerInputsSpec
from headrace.engine.worker.model.blocks.embedding import look_up
from headrace.engine.worker.model.context import BlockWeights, Call, PassContext
from headrace.kernels.selftest import PartsShape, ProductShape, Shapes

LAYER_INPUTS = "layer inputs"  # the sums of two parts each, yet to be divided by the root of 2


def add_shapes(spec: LayerInputsSpec, shapes: Shapes) -> Shapes:
    parts = PartsShape(spec.num_layers, spec.norm.width)
    return shapes.including(parts=parts, products=ProductShape(spec.width, adds=True))


def calls(spec: LayerInputsSpec, weights: BlockWeights, context: PassContext) -> Iterator[Call]:
    kernels, rows = context.kernels, context.rows
    inputs, projected = (context.buffer(name, spec.width) for name in (LAYER_INPUTS, "projected embedding"))
    # The projection is to be divided by the root of the hidden size, which its norm undoes but for eps.
    norm = replace(weights["norm"], eps=spec.norm.eps * spec.hidden_size)
    yield from look_up(spec, weights["tokens"], math.sqrt(spec.norm.width), context, inputs)
    x = yield from context.begin_block(None)
    yield partial(kernels.linear, rows, x, weights["projection"], projected)
    yield partial(kernels.norm_parts, rows, projected, norm)
    yield partial(kernels.multiply_add, rows, projected, inputs, addend=inputs)
    context.carried[LAYER_INPUTS] = inputs
