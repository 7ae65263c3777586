"""The second half of sampling, one program a row: the weights, the least weight that stays, and the draw.

Nothing is sorted. Weights lie in [0, 1], where floats are ordered as their bits are, so a cut-off is found by
bisecting the bits. The largest weights are held in registers, and only a cut-off below them reads the row again.
"""

import math

import triton
import triton.language as tl

from headrace.kernels.cuda.sampling_survey import FINITE

_PAST_ONE = tl.constexpr(0x3F800001)  # the bits of the float after 1


@triton.jit
def _weigh(
    row: tl.tensor, largest: tl.tensor, temperature: tl.tensor, VOCABULARY: tl.constexpr, LANES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Turn logits into weights. Returns each lane's two largest, and the bits from which on those are all there are."""
    first = tl.zeros((LANES,), tl.float32)
    second, third = first, first
    for start in range(0, VOCABULARY, LANES):
        ids = start + tl.arange(0, LANES)
        x = tl.load(row + ids, ids < VOCABULARY, other=-math.inf)
        # The largest logit may be infinite, and its distance from itself NaN.
        weights = tl.where(x == largest, 1.0, tl.minimum(tl.exp((x - largest) / temperature), 1.0))
        tl.store(row + ids, weights, ids < VOCABULARY)
        third = tl.maximum(third, tl.minimum(second, weights))
        second = tl.maximum(second, tl.minimum(first, weights))
        first = tl.maximum(first, weights)
    tl.debug_barrier()
    return first, second, tl.max(third, 0).to(tl.int32, bitcast=True) + 1


@triton.jit
def _share(weights: tl.tensor, least: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return tl.where(weights >= least, 1.0 if COUNT else weights, 0.0)


@triton.jit
def _measure(
    row: tl.tensor, held: tl.tuple, bits: tl.tensor, VOCABULARY: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    """The number, or else the sum, of the weights with at least these bits."""
    first, second, held_from = held
    least = bits.to(tl.float32, bitcast=True)
    if bits >= held_from:
        shares = _share(first, least, COUNT) + _share(second, least, COUNT)
    else:
        shares = tl.zeros(first.shape, tl.float32)
        for start in range(0, VOCABULARY, first.shape[0]):
            ids = start + tl.arange(0, first.shape[0])
            shares += _share(tl.load(row + ids, ids < VOCABULARY, other=-1.0), least, COUNT)
    return tl.sum(shares, 0)


@triton.jit
def _cut_off(
    row: tl.tensor,
    held: tl.tuple,
    low: tl.tensor,
    target: tl.tensor,
    VOCABULARY: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tensor:
    """The most bits whose measure reaches `target`, as that of `low` does."""
    high = tl.full((), _PAST_ONE, tl.int32)
    # Trying the edge of the held weights first keeps every later probe among them, if the answer is.
    probe = tl.minimum(tl.maximum(held[2], low + 1), high - 1)
    while high - low > 1:
        reached = _measure(row, held, probe, VOCABULARY, COUNT) >= target
        low, high = tl.where(reached, probe, low), tl.where(reached, high, probe)
        probe = low + (high - low) // 2
    return low


@triton.jit
def _first_past(weights: tl.tensor, target: tl.tensor) -> tl.tensor:
    """Where the running sum first exceeds `target`. Whatever the rounding, the weight there is not 0."""
    places = tl.arange(0, weights.shape[0])
    last = tl.max(tl.where(weights > 0, places, 0), 0)
    return tl.min(tl.where((tl.cumsum(weights, 0) > target) & (weights > 0), places, last), 0)


@triton.jit
def _draw(
    row: tl.tensor,
    least: tl.tensor,
    uniform: tl.tensor,
    VOCABULARY: tl.constexpr,
    LANES: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> tl.tensor:
    """Choose a stretch of LANES tokens by its sum, then a token within it."""
    stretches = tl.arange(0, CHUNKS)
    sums = tl.zeros((CHUNKS,), tl.float32)
    for start in range(0, VOCABULARY, LANES):
        ids = start + tl.arange(0, LANES)
        weights = _share(tl.load(row + ids, ids < VOCABULARY, other=0.0), least, False)
        sums = tl.where(stretches == start // LANES, tl.sum(weights, 0), sums)
    target = uniform * tl.sum(sums, 0)
    stretch = _first_past(sums, target)
    ids = stretch * LANES + tl.arange(0, LANES)
    weights = _share(tl.load(row + ids, ids < VOCABULARY, other=0.0), least, False)
    return stretch * LANES + _first_past(weights, target - tl.sum(tl.where(stretches < stretch, sums, 0.0), 0))


@triton.jit
def choose_tokens(
    logits: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    uniforms: tl.tensor,
    best_logits: tl.tensor,
    best_ids: tl.tensor,
    findings: tl.tensor,
    out: tl.tensor,
    VOCABULARY: tl.constexpr,
    NUM_CHUNKS: tl.constexpr,
    CHUNKS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """CHUNKS is the power of two that holds the survey's NUM_CHUNKS, and LANES is no less than one of them."""
    index = tl.program_id(0).to(tl.int64)
    places, real = index * NUM_CHUNKS + tl.arange(0, CHUNKS), tl.arange(0, CHUNKS) < NUM_CHUNKS
    bests = tl.load(best_logits + places, real, other=-math.inf)
    candidates = tl.load(best_ids + places, real, other=VOCABULARY)
    finding = tl.max(tl.load(findings + places, real, other=0), 0)
    temperature = tl.load(temperatures + index)
    largest = tl.max(bests, 0)
    token = tl.where(finding == FINITE, tl.min(tl.where(bests == largest, candidates, VOCABULARY), 0), -1)

    if (finding == FINITE) & (temperature != 0):
        row = logits + index * VOCABULARY
        top_k, top_p = tl.load(top_ks + index), tl.load(top_ps + index)
        held = _weigh(row, largest, temperature, VOCABULARY, LANES)
        bits = tl.full((), 0, tl.int32)
        if (top_k > 0) & (top_k < VOCABULARY):
            bits = _cut_off(row, held, bits, top_k.to(tl.float32), VOCABULARY, True)
        if top_p < 1:
            bits = _cut_off(row, held, bits, top_p * _measure(row, held, bits, VOCABULARY, False), VOCABULARY, False)
        least = tl.maximum(bits.to(tl.float32, bitcast=True), tl.load(min_ps + index))
        token = _draw(row, least, tl.load(uniforms + index), VOCABULARY, LANES, CHUNKS)
    tl.store(out + index, token)
