"""Choosing a token from each row of logits, one task a row."""

import math
from typing import NamedTuple

from headrace.kernels.cpu.codegen.jit import inline, native
from headrace.kernels.cpu.codegen.pointers import Doubles, Floats, Ints, Longs, as_doubles, as_floats, as_ints, is_set
from headrace.kernels.cpu.codegen.vector import (
    LOG2_E,
    any_between,
    any_nan,
    broadcast,
    exp2,
    keep_lanes,
    lane_max,
    lane_sum,
    load_up_to,
    maximum,
    store_up_to,
    zero_below,
)
from headrace.kernels.cpu.target import LANES

# Weights lie between 0 and 1, where floats sort as their bits do and have 30 of them: three digits.
_DIGIT_BITS = 10
_DIGITS = 1 << _DIGIT_BITS


class Sample(NamedTuple):
    rows: Longs
    temperature: Floats
    top_k: Ints
    top_p: Floats
    min_p: Floats
    uniform: Floats
    repetition_penalty: Floats
    presence_penalty: Floats
    frequency_penalty: Floats
    history: Ints
    history_lens: Ints
    prompt_lens: Ints
    masks: Ints
    has_mask: Ints
    bias_ids: Ints
    biases: Floats
    bias_lens: Ints
    num_top: Ints
    logits: Floats
    kept: Floats
    out: Ints
    vocabulary: int
    history_width: int
    mask_width: int
    bias_width: int


def scratch_bytes(vocabulary: int) -> int:
    return max(4 * vocabulary, 8 * (_DIGITS + 1))


@native
def _penalise(op: Sample, row: int, logits: Floats, times_generated: Ints) -> None:
    """Touches the history's tokens only, in the logits and in the scratch alike."""
    history, length = op.history + row * op.history_width, op.history_lens[row]
    for i in range(length):
        times_generated[history[i]] = 0
    for i in range(op.prompt_lens[row], length):
        times_generated[history[i]] += 1
    for i in range(length):
        token = history[i]
        times = times_generated[token]
        if times < 0:
            continue
        times_generated[token] = -1  # done
        logit, penalty = logits[token], op.repetition_penalty[row]
        logits[token] = logit / penalty if logit > 0 else logit * penalty
        if times:
            logits[token] -= op.presence_penalty[row] + op.frequency_penalty[row] * times


@inline
def _apply_mask(logits: Floats, size: int, mask: Ints) -> None:
    for i in range(0, size, LANES):
        allowed = mask[i // 32] >> i % 32
        store_up_to(logits + i, size - i, keep_lanes(load_up_to(logits + i, size - i, 0.0), allowed, -math.inf))


@inline
def largest_logit(logits: Floats, size: int) -> float:
    """NaN if any logit is."""
    peak = broadcast(-math.inf)
    for i in range(0, size, LANES):
        values = load_up_to(logits + i, size - i, -math.inf)
        if any_nan(values):
            return math.nan
        peak = maximum(values, peak)
    largest: float = lane_max(peak)
    return largest


@inline
def _favour_infinite(logits: Floats, size: int) -> float:
    """Let the infinite logits share all the weight. Return the new largest logit, or NaN if none was finite."""
    largest = math.nan
    for token in range(size):
        if math.isfinite(logits[token]):
            largest = 0.0
        logits[token] = 0.0 if logits[token] == math.inf else -math.inf
    return largest


@inline
def _find(logits: Floats, size: int, logit: float) -> int:
    token = 0
    while not any_between(load_up_to(logits + token, size - token, -math.inf), logit, logit):
        token += LANES
    while logits[token] != logit:
        token += 1
    return token


@native
def _total(weights: Floats, size: int, least: float) -> float:
    total = 0.0
    for i in range(0, size, LANES):
        total += lane_sum(zero_below(load_up_to(weights + i, size - i, 0.0), least))
    return total


@native
def _cutoff(weights: Floats, size: int, least: float, goal: float, by_weight: bool, tally: Doubles) -> float:
    """The largest weight such that those from it upwards reach `goal`, in number or in sum; or else `least`.

    A radix selection: each pass tallies the weights that share the digits found so far by their next digit.
    """
    bits, bounds = as_ints(weights), as_ints(tally + _DIGITS)
    found = 0
    for shift in range(2 * _DIGIT_BITS, -1, -_DIGIT_BITS):
        bounds[0], bounds[1] = found, found + (_DIGITS << shift) - 1
        low, high = max(least, as_floats(bounds)[0]), as_floats(bounds)[1]
        for digit in range(_DIGITS):
            tally[digit] = 0.0
        for start in range(0, size, LANES):
            if any_between(load_up_to(weights + start, size - start, -1.0), low, high):
                for i in range(start, min(start + LANES, size)):
                    if low <= weights[i] <= high:
                        tally[bits[i] >> shift & _DIGITS - 1] += weights[i] if by_weight else 1.0
        digit = _DIGITS - 1
        while digit > 0 and (tally[digit] == 0 or tally[digit] < goal):
            goal -= tally[digit]
            digit -= 1
        found += digit << shift
    bounds[0] = found
    cutoff: float = as_floats(bounds)[0]
    return max(least, cutoff)


@native
def _draw(weights: Floats, size: int, least: float, uniform: float) -> int:
    remaining = uniform * _total(weights, size, least)
    chosen = 0
    for start in range(0, size, LANES):
        subtotal = lane_sum(zero_below(load_up_to(weights + start, size - start, 0.0), least))
        if subtotal > 0:
            chosen = start
            if subtotal > remaining:
                break
            remaining -= subtotal
    # Should rounding leave a remainder, the last token with any weight takes it.
    for token in range(chosen, min(chosen + LANES, size)):
        if weights[token] >= least and weights[token] > 0:
            chosen = token
            remaining -= weights[token]
            if remaining < 0:
                break
    return chosen


@native
def run_sample(op: Sample, row: int, scratch: Floats) -> None:
    size, logits = op.vocabulary, op.logits + row * op.vocabulary
    if is_set(op.kept) and op.num_top[row] >= 0:
        for i in range(0, size, LANES):
            store_up_to(op.kept + row * size + i, size - i, load_up_to(logits + i, size - i, 0.0))
    for i in range(row * op.bias_width, row * op.bias_width + op.bias_lens[row]):
        if 0 <= op.bias_ids[i] < size:
            logits[op.bias_ids[i]] += op.biases[i]
    _penalise(op, row, logits, as_ints(scratch))
    if op.has_mask[row]:
        _apply_mask(logits, size, op.masks + row * op.mask_width)
    largest = largest_logit(logits, size)
    if largest == math.inf:
        largest = _favour_infinite(logits, size)
    if not math.isfinite(largest):
        op.out[row] = -1
        return
    if op.temperature[row] <= 0:
        op.out[row] = _find(logits, size, largest)
        return

    weights, scale = logits, min(LOG2_E / op.temperature[row], 1e38)
    for i in range(0, size, LANES):
        store_up_to(weights + i, size - i, exp2((load_up_to(logits + i, size - i, 0.0) - largest) * scale))
    least = 0.0
    if 0 < op.top_k[row] < size:
        least = _cutoff(weights, size, least, 1.0 * op.top_k[row], False, as_doubles(scratch))
    if op.top_p[row] < 1:
        least = _cutoff(weights, size, least, op.top_p[row] * _total(weights, size, least), True, as_doubles(scratch))
    op.out[row] = _draw(weights, size, max(least, op.min_p[row]), op.uniform[row])
