"""The gated delta net: a short convolution, then the delta rule, each with a state for every sequence."""

from collections.abc import Iterator
from functools import partial

import torch

from headrace.engine.checkpoints.blocks.recurrent import DeltaNetSpec
from headrace.engine.worker.model.context import BlockWeights, Call, PassContext
from headrace.kernels.interface import Convolution, DeltaRule
from headrace.kernels.selftest import ConvolutionShape, DeltaRuleShape, PartsShape, ProductShape, Shapes


def add_shapes(spec: DeltaNetSpec, shapes: Shapes) -> Shapes:
    heads = spec.own_heads
    return shapes.including(
        convolutions=ConvolutionShape(heads.num_channels, spec.taps),
        delta_rules=DeltaRuleShape(heads.num_key_heads, heads.num_value_heads, heads.key_dim, heads.value_dim),
        parts=PartsShape(heads.num_value_heads, heads.value_dim),
        products=ProductShape(heads.value_size, "silu"),
    )


def calls(spec: DeltaNetSpec, weights: BlockWeights, context: PassContext) -> Iterator[Call]:
    kernels, rows, batch, heads = context.kernels, context.rows, context.batch, spec.own_heads
    recent_inputs, matrices = context.cache
    convolution = Convolution(weights["taps"].T.contiguous(), None, has_silu=True)
    rates, rate_biases = weights["log_rates"].exp(), weights["rate_biases"]
    rule = DeltaRule(heads.num_key_heads, heads.num_value_heads, heads.key_dim, heads.value_dim, rates, rate_biases)
    projected, qkv = (context.buffer(name, heads.num_channels) for name in ("qkv", "convolved"))
    gate, recalled = (context.buffer(name, heads.value_size) for name in ("gate", "attended"))
    rule_gates = context.buffer("rule gates", 2 * heads.num_value_heads, dtype=torch.float32)

    x = yield from context.begin_block(weights["norm"])
    yield partial(kernels.linear, rows, x, weights["qkv"], projected)
    yield partial(kernels.linear, rows, x, weights["z"], gate)
    yield partial(kernels.linear, rows, x, weights["gates"], rule_gates)
    yield partial(kernels.convolve, batch, convolution, projected, recent_inputs, qkv)
    yield partial(kernels.delta_rule, batch, rule, qkv, rule_gates, matrices, recalled)
    yield partial(kernels.norm_parts, rows, recalled, weights["head_norm"])
    yield partial(kernels.multiply_add, rows, recalled, recalled, gate=gate, curve="silu")
    recalled = yield from context.keep_samples(recalled)
    yield from context.end_block(recalled, weights)
