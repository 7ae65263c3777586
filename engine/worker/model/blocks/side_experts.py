"""Gemma 4's experts, beside the layer's MLP."""

from collections.abc import Iterator
from functools import partial

from headrace.engine.checkpoints.blocks.experts import SideExpertsSpec
from headrace.engine.worker.model.blocks import experts
from headrace.engine.worker.model.blocks.mlp import channel_calls
from headrace.engine.worker.model.context import BlockWeights, Call, PassContext
from headrace.kernels.interface import Norm

add_shapes = experts.add_shapes


def calls(spec: SideExpertsSpec, weights: BlockWeights, context: PassContext) -> Iterator[Call]:
    kernels, rows, delta = context.kernels, context.rows, context.delta
    x = yield from context.begin_block(weights["norm"])
    channels = yield from channel_calls(spec.shared, weights, context, x)
    yield partial(kernels.linear, rows, channels, weights["out"], delta)

    router_input, routed = (context.buffer(name, spec.hidden_size) for name in ("router input", "branch"))
    router_norm = Norm(weights["router_scale"] * spec.hidden_size**-0.5, None, spec.norm.eps)
    yield partial(kernels.add_norm, rows, None, context.residual, router_norm, router_input)
    yield partial(kernels.add_norm, rows, None, context.residual, weights["experts_norm"], x)
    yield from experts.routed_calls(spec, weights, context, router_input, x, routed)

    for branch, norm in ((delta, weights["mlp_out_norm"]), (routed, weights["experts_out_norm"])):
        yield from context.sum_over_ranks(branch)
        yield partial(kernels.add_norm, rows, None, branch, norm, branch)
    yield partial(kernels.multiply_add, rows, routed, delta, addend=delta)
    yield from context.join_stream(weights["out_norm"])
