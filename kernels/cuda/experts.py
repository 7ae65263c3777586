"""A layer of experts: group the routes by expert, run both matmuls, and add up each token's results in order.

Grids and scratch depend on the token count alone and nothing waits for the device, so a CUDA graph can capture the
launches. It keeps the scratch in its own pool.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.expert_matmul import Groups, project
from headrace.kernels.cuda.expert_stack import ExpertStack, orders_of
from headrace.kernels.cuda.loops import steps
from headrace.kernels.interface import Activation, Routes

_BLOCK = 1024


def run_experts(
    tokens: int,
    x: Tensor,
    routes: Routes,
    first: int,
    up: ExpertStack,
    down: ExpertStack,
    activation: Activation,
    out: Tensor,
) -> None:
    if tokens == 0:
        return
    per_token, width = routes.experts.shape[1], out.shape[1]
    num_routes = tokens * per_token
    members, sizes = (x.new_empty(shape, dtype=torch.int32) for shape in ((up.count, tokens), (up.count,)))
    group_routes[(up.count,)](routes.experts, members, sizes, tokens, first, PER_TOKEN=per_token, BLOCK=_BLOCK)

    def run_layer(x: Tensor, routes_per_row: int, stack: ExpertStack, activation: Activation | None) -> Tensor:
        if (orders := orders_of(stack)) is not None:
            x, routes_per_row = _reorder(x, routes_per_row, routes.experts[:tokens], first, orders), 1
        result = x.new_empty(num_routes, stack.outputs // (1 if activation is None else 2))
        project(Groups(members, sizes, per_token), x, routes_per_row, stack, activation, result)
        return result

    results = run_layer(run_layer(x, per_token, up, activation), 1, down, None)
    sum_routes[(tokens, triton.cdiv(width, _BLOCK))](
        results, routes.experts, routes.shares, out, first, up.count, PER_TOKEN=per_token, WIDTH=width, BLOCK=_BLOCK
    )


def _reorder(x: Tensor, routes_per_row: int, experts: Tensor, first: int, orders: Tensor) -> Tensor:
    """A row for each route, with its columns in the order of that route's expert."""
    count, width = orders.shape
    out = x.new_empty(experts.numel(), width)
    reorder_routes[(len(out), triton.cdiv(width, _BLOCK))](
        x,
        experts,
        orders,
        out,
        first,
        count,
        ROUTES_PER_ROW=routes_per_row,
        INPUTS=x.shape[1],
        WIDTH=width,
        BLOCK=_BLOCK,
    )
    return out


@triton.jit(do_not_specialize=["tokens", "first"])
def group_routes(
    experts: tl.tensor,
    members: tl.tensor,
    sizes: tl.tensor,
    tokens: tl.tensor,
    first: tl.tensor,
    PER_TOKEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program lists one expert's routes. A token's experts are distinct, so there are at most `tokens`."""
    expert = tl.program_id(0)
    group = members + expert.to(tl.int64) * tokens
    size = tl.zeros((), tl.int32)
    for start in steps(0, tokens * PER_TOKEN, BLOCK):
        routes = start + tl.arange(0, BLOCK)
        is_member = tl.load(experts + routes, routes < tokens * PER_TOKEN, other=-1) == first + expert
        tl.store(group + size + tl.cumsum(is_member.to(tl.int32), 0) - 1, routes, is_member)
        size += tl.sum(is_member.to(tl.int32), 0)
    tl.store(sizes + expert, size)


@triton.jit(do_not_specialize=["first", "count"])
def reorder_routes(
    x: tl.tensor,
    experts: tl.tensor,
    orders: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    ROUTES_PER_ROW: tl.constexpr,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    route = tl.program_id(0).to(tl.int64)
    expert = tl.load(experts + route).to(tl.int64) - first
    if (expert >= 0) & (expert < count):
        columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        sources = tl.load(orders + expert * WIDTH + columns, columns < WIDTH, other=-1)
        values = tl.load(x + route // ROUTES_PER_ROW * INPUTS + sources, sources >= 0, other=0.0)
        tl.store(out + route * WIDTH + columns, values, columns < WIDTH)


@triton.jit(do_not_specialize=["first", "count"])
def sum_routes(
    results: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    PER_TOKEN: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The row of a route to another rank's expert was never written, and is not read."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for place in tl.static_range(PER_TOKEN):
        route = token * PER_TOKEN + place
        expert = tl.load(experts + route) - first
        is_here = (expert >= 0) & (expert < count)
        result = tl.load(results + route * WIDTH + columns, (columns < WIDTH) & is_here, other=0.0)
        total += result.to(tl.float32) * tl.load(shares + route, is_here, other=0.0)
    tl.store(out + token * WIDTH + columns, total.to(out.dtype.element_ty), columns < WIDTH)
