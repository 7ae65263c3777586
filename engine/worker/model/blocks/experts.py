"""A mixture of experts, with perhaps an MLP that every token takes."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from headrace.engine.checkpoints.blocks.experts import ExpertsSpec
from headrace.engine.checkpoints.blocks.weights import StackSpec
from headrace.engine.worker.model.blocks.mlp import channel_calls
from headrace.engine.worker.model.context import BlockWeights, Call, PassContext
from headrace.kernels.interface import Router, Routes
from headrace.kernels.selftest import ExpertsShape, LinearShape, ProductShape, RouterShape, Shapes


def add_shapes(spec: ExpertsSpec, shapes: Shapes) -> Shapes:
    sizes, up, down = spec.sizes, _shape_of(spec.up_stack), _shape_of(spec.down_stack)
    if spec.names.shared_gate:
        shapes = shapes.including(products=ProductShape(spec.hidden_size, "sigmoid", is_gate_narrow=True, adds=True))
    router = RouterShape(
        sizes.count, sizes.per_token, sizes.scoring, sizes.normalises, sizes.num_groups, sizes.top_groups
    )
    return shapes.including(
        routers=router,
        experts=ExpertsShape(len(spec.own_experts), sizes.per_token, up, down, sizes.is_mxfp4),
        products=ProductShape(spec.hidden_size, adds=True),
    )


def calls(spec: ExpertsSpec, weights: BlockWeights, context: PassContext) -> Iterator[Call]:
    kernels, rows, delta = context.kernels, context.rows, context.delta
    x = yield from context.begin_block(weights["norm"])
    yield from routed_calls(spec, weights, context, x, x, delta)
    if spec.shared:
        shared, gate = context.buffer("branch", spec.hidden_size), None
        channels = yield from channel_calls(spec.shared, weights, context, x)
        yield partial(kernels.linear, rows, channels, weights["out"], shared)
        if spec.names.shared_gate:
            gate = context.buffer("shared gate", 1, dtype=torch.float32)
            yield partial(kernels.linear, rows, x, weights["shared_gate"], gate)
        yield partial(kernels.multiply_add, rows, shared, delta, gate=gate, curve="sigmoid", addend=delta)
    yield from context.sum_over_ranks(delta)
    yield from context.join_stream(scale=spec.out_scale)


def routed_calls(
    spec: ExpertsSpec, weights: BlockWeights, context: PassContext, router_input: Tensor, x: Tensor, out: Tensor
) -> Iterator[Call]:
    """`out` becomes the sum over this rank's experts."""
    kernels, rows, sizes = context.kernels, context.rows, spec.sizes
    logits = context.buffer("router logits", sizes.count, dtype=torch.float32)
    routes = Routes(
        context.buffer("chosen experts", sizes.per_token, dtype=torch.int32),
        context.buffer("shares of experts", sizes.per_token, dtype=torch.float32),
    )
    gains = weights["gains"] if spec.names.gains else torch.full((sizes.count,), sizes.gain, device=kernels.device)
    bias = weights.get("choice_bias")
    router = Router(sizes.scoring, sizes.normalises, gains, bias, sizes.num_groups, sizes.top_groups)
    first, up, down = spec.own_experts.start, weights["experts_up"], weights["experts_down"]
    yield partial(kernels.linear, rows, router_input, weights["router"], logits)
    yield partial(kernels.route, rows, logits, router, routes)
    yield partial(kernels.run_experts, rows, x, routes, first, up, down, spec.activation, out)


def _shape_of(stack: StackSpec) -> LinearShape:
    return LinearShape(*stack.shape, stack.bias, stack.activation)
