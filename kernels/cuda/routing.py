"""The choice of each token's experts, by one program a token."""

import math

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.rowwise import sigmoid
from headrace.kernels.interface import Router, Routes


def route(rows: int, logits: Tensor, router: Router, out: Routes) -> None:
    groups = router.num_groups if router.top_groups < router.num_groups else 1
    group_size, per_token = logits.shape[1] // groups, out.experts.shape[1]
    choose_experts[(rows,)](
        logits,
        router.bias,
        router.gains,
        out.experts,
        out.shares,
        SOFTMAX=router.scoring == "softmax",
        NORMALISES=router.normalises,
        GROUPS=groups,
        GROUP_LANES=triton.next_power_of_2(groups),
        TOP_GROUPS=router.top_groups,
        GROUP_SIZE=group_size,
        MEMBER_LANES=triton.next_power_of_2(group_size),
        PER_TOKEN=per_token,
        PLACE_LANES=triton.next_power_of_2(per_token),
        num_warps=1,  # each choice waits for two reductions, and within a warp they need no barrier
    )


@triton.jit
def _ordered(values: tl.tensor) -> tl.tensor:
    """NaN ranks first, so that it reaches the shares and every comparison has an answer."""
    return tl.where(values == values, values, math.inf)


@triton.jit
def _in_top_groups(ranks: tl.tensor, real: tl.tensor, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr) -> tl.tensor:
    """Which rows of [groups, members] have the largest sums of their two best."""
    groups, members = tl.arange(0, ranks.shape[0]), tl.arange(0, ranks.shape[1])[None, :]
    ranks = tl.where(real, ranks, -math.inf)
    best = tl.max(ranks, 1)
    leader = tl.min(tl.where(ranks == best[:, None], members, ranks.shape[1]), 1)
    sums = _ordered(best + tl.max(tl.where(members == leader[:, None], -math.inf, ranks), 1))
    own, other = sums[:, None], sums[None, :]
    is_beaten = (other > own) | (other == own) & (groups[None, :] < groups[:, None])
    return tl.sum((is_beaten & (groups < GROUPS)[None, :]).to(tl.int32), 1) < TOP_GROUPS


@triton.jit
def choose_experts(
    logits: tl.tensor,
    bias: tl.tensor,
    gains: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    SOFTMAX: tl.constexpr,
    NORMALISES: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_LANES: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    MEMBER_LANES: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    PLACE_LANES: tl.constexpr,
) -> None:
    EXPERTS: tl.constexpr = GROUPS * GROUP_SIZE
    token = tl.program_id(0).to(tl.int64)
    groups, members = tl.arange(0, GROUP_LANES)[:, None], tl.arange(0, MEMBER_LANES)[None, :]
    ids, real = groups * GROUP_SIZE + members, (groups < GROUPS) & (members < GROUP_SIZE)
    ranks = tl.load(logits + token * EXPERTS + ids, real, other=-math.inf)
    if SOFTMAX:
        scores = tl.exp(ranks - tl.max(ranks))
        scores /= tl.sum(scores)
    else:
        scores = sigmoid(ranks)
        ranks = scores
    if bias is not None:
        ranks += tl.load(bias + ids, real, other=0.0)
    ranks = _ordered(ranks)
    if GROUPS > 1:
        ranks = tl.where(_in_top_groups(ranks, real, GROUPS, TOP_GROUPS)[:, None], ranks, -math.inf)

    places = tl.arange(0, PLACE_LANES)
    chosen, chosen_scores = tl.zeros(places.shape, tl.int32), tl.zeros(places.shape, tl.float32)
    is_left = real
    for place in tl.static_range(PER_TOKEN):
        best = tl.max(tl.where(is_left, ranks, -math.inf))
        expert = tl.min(tl.where(is_left & (ranks == best), ids, EXPERTS))
        is_taken = real & (ids == expert)
        chosen = tl.where(places == place, expert, chosen)
        chosen_scores = tl.where(places == place, tl.sum(tl.where(is_taken, scores, 0.0)), chosen_scores)
        is_left &= ~is_taken
    if NORMALISES:
        chosen_scores /= tl.sum(chosen_scores) + 1e-20
    tl.store(experts + token * PER_TOKEN + places, chosen, places < PER_TOKEN)
    tl.store(shares + token * PER_TOKEN + places, chosen_scores * tl.load(gains + chosen), places < PER_TOKEN)
