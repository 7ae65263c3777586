"""The first half of sampling, spread over the card: biases, penalties, the mask, and the best of each chunk."""

import math

import triton
import triton.language as tl

from headrace.kernels.cuda.loops import steps
from headrace.kernels.interface import MAX_BIASES

# A row can be sampled if the gravest finding among its logits is FINITE.
FINITE = tl.constexpr(1)
_NAN = tl.constexpr(2)
_HISTORY_STEP = tl.constexpr(1024)
_MAX_BIASES = tl.constexpr(MAX_BIASES)


@triton.jit
def _add_biases(
    row_logits: tl.tensor,
    first: tl.tensor,
    bias_ids: tl.tensor,
    biases: tl.tensor,
    bias_len: tl.tensor,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """Add those of the chunk in place, and read it again."""
    ids, places = first + tl.arange(0, CHUNK), tl.arange(0, _MAX_BIASES)
    tokens = tl.load(bias_ids + places, places < bias_len, other=-1)
    ours = (tokens >= first) & (tokens < tl.minimum(first + CHUNK, VOCABULARY))
    biased = tl.load(row_logits + tokens, ours, other=0.0) + tl.load(biases + places, ours, other=0.0)
    tl.debug_barrier()
    tl.store(row_logits + tokens, biased, ours)
    tl.debug_barrier()
    x = tl.load(row_logits + ids, ids < VOCABULARY, other=-math.inf, volatile=True)
    tl.debug_barrier()
    return x


@triton.jit
def _tally(
    row_logits: tl.tensor,
    first: tl.tensor,
    history: tl.tensor,
    history_len: tl.tensor,
    prompt_len: tl.tensor,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """For each token of the chunk: twice the times it was generated, plus 1 if it is in the prompt.

    The counting overwrites the chunk's logits, which saves a second buffer of their size. No other program
    touches the chunk, and the barriers order this one's threads.
    """
    ids = first + tl.arange(0, CHUNK)
    stop = tl.minimum(first + CHUNK, VOCABULARY)
    tallies = row_logits.to(tl.pointer_type(tl.int32))
    tl.debug_barrier()
    tl.store(tallies + ids, 0, ids < stop)
    tl.debug_barrier()
    for start in steps(0, history_len, _HISTORY_STEP):
        places = start + tl.arange(0, _HISTORY_STEP)
        tokens = tl.load(history + places, places < history_len, other=-1)
        ours = (tokens >= first) & (tokens < stop)
        tl.atomic_or(tallies + tokens, 1, ours & (places < prompt_len), sem="relaxed")
        tl.atomic_add(tallies + tokens, 2, ours & (places >= prompt_len), sem="relaxed")
    tl.debug_barrier()
    tally = tl.load(tallies + ids, ids < stop, other=0, volatile=True)
    tl.debug_barrier()
    return tally


@triton.jit(do_not_specialize=["bias_stride", "history_stride", "mask_stride"])
def survey_chunks(
    logits: tl.tensor,
    kept: tl.tensor,
    num_top: tl.tensor,
    bias_ids: tl.tensor,
    biases: tl.tensor,
    bias_stride: tl.tensor,
    bias_lens: tl.tensor,
    repetition_penalty: tl.tensor,
    presence_penalty: tl.tensor,
    frequency_penalty: tl.tensor,
    history: tl.tensor,
    history_stride: tl.tensor,
    history_lens: tl.tensor,
    prompt_lens: tl.tensor,
    masks: tl.tensor,
    mask_stride: tl.tensor,
    has_mask: tl.tensor,
    best_logits: tl.tensor,
    best_ids: tl.tensor,
    findings: tl.tensor,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row_logits = logits + row * VOCABULARY
    ids = chunk * CHUNK + tl.arange(0, CHUNK)
    real = ids < VOCABULARY
    x = tl.load(row_logits + ids, real, other=-math.inf)
    history_len, masked = tl.load(history_lens + row), tl.load(has_mask + row) != 0
    bias_len = tl.load(bias_lens + row)

    if kept is not None:  # noqa: SIM102 (this one is decided when it compiles)
        if tl.load(num_top + row) >= 0:
            tl.store(kept + row * VOCABULARY + ids, x, real)
    if bias_len > 0:
        row_ids, row_biases = bias_ids + row * bias_stride, biases + row * bias_stride
        x = _add_biases(row_logits, chunk * CHUNK, row_ids, row_biases, bias_len, VOCABULARY, CHUNK)
    if history_len > 0:
        row_history, prompt_len = history + row * history_stride, tl.load(prompt_lens + row)
        tally = _tally(row_logits, chunk * CHUNK, row_history, history_len, prompt_len, VOCABULARY, CHUNK)
        repetition = tl.load(repetition_penalty + row)
        x = tl.where(tally > 0, tl.where(x > 0, tl.div_rn(x, repetition), x * repetition), x)
        cost = tl.load(presence_penalty + row) + tl.load(frequency_penalty + row) * (tally >> 1).to(tl.float32)
        x = tl.where(tally > 1, x - cost, x)
    if masked:
        words = tl.load(masks + row * mask_stride + ids // 32, real, other=0)
        x = tl.where((words >> (ids % 32)) & 1 != 0, x, -math.inf)
    if masked | (history_len > 0):
        tl.store(row_logits + ids, x, real)

    place = row * tl.num_programs(1) + chunk
    best = tl.max(x, 0)
    tl.store(best_logits + place, best)
    tl.store(best_ids + place, tl.min(tl.where(x == best, ids, VOCABULARY), 0))
    tl.store(findings + place, tl.max(tl.where(x != x, _NAN, tl.where(tl.abs(x) < math.inf, FINITE, 0)), 0))
