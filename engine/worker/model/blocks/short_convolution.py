"""LFM2's gated convolution, whose state is a sequence's last few inputs."""

from collections.abc import Iterator
from functools import partial

from headrace.engine.checkpoints.blocks.recurrent import ShortConvolutionSpec
from headrace.engine.worker.model.context import BlockWeights, Call, PassContext
from headrace.kernels.interface import Convolution
from headrace.kernels.selftest import ConvolutionShape, ProductShape, Shapes


def add_shapes(spec: ShortConvolutionSpec, shapes: Shapes) -> Shapes:
    width = len(spec.own_channels)
    convolution = ConvolutionShape(width, spec.taps, spec.out_bias, has_silu=False)
    return shapes.including(convolutions=convolution, products=ProductShape(width, "linear"))


def calls(spec: ShortConvolutionSpec, weights: BlockWeights, context: PassContext) -> Iterator[Call]:
    kernels, rows, width = context.kernels, context.rows, len(spec.own_channels)
    (recent_inputs,) = context.cache
    convolution = Convolution(weights["taps"].T.contiguous(), weights.get("bias"), has_silu=False)
    projected = context.buffer("qkv", 3 * width)
    gate_before, gate_after, signal = projected.chunk(3, dim=1)
    gated, convolved = (context.buffer(name, width) for name in ("gated", "convolved"))

    x = yield from context.begin_block(weights["norm"])
    yield partial(kernels.linear, rows, x, weights["in"], projected)
    yield partial(kernels.multiply_add, rows, signal, gated, gate=gate_before)
    yield partial(kernels.convolve, context.batch, convolution, gated, recent_inputs, convolved)
    yield partial(kernels.multiply_add, rows, convolved, convolved, gate=gate_after)
    convolved = yield from context.keep_samples(convolved)
    yield from context.end_block(convolved, weights)
