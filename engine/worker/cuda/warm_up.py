"""Steps that reach every compiled variant of the kernels, so that no request waits for a compiler."""

from collections.abc import Iterable

from headrace.engine.protocol import Row, SamplingParams, Step
from headrace.engine.worker.cuda.graphs import bucket_sizes
from headrace.engine.worker.inputs import Limits
from headrace.kernels.interface import BLOCK_SIZE

CARRIED = ~0
EVERY_FILTER = SamplingParams(seed=0, temperature=1.0, top_k=2, top_p=0.9, min_p=0.01, repetition_penalty=1.1)
SCORED = SamplingParams(seed=0, logit_bias=((0, 1.0),), top_logprobs=1)


def warm_up_steps(limits: Limits, row_thresholds: Iterable[int]) -> list[Step]:
    """They include the most tokens, rows and samples that a step can have, and write to block 0 alone."""
    # One past a threshold lies in the next variant's range, whichever side the threshold itself belongs to.
    counts = {threshold + 1 for threshold in row_thresholds}
    decode_sizes = {*bucket_sizes(limits.rows), limits.rows, *(count for count in counts if count < limits.rows)}
    sizes = [(size, size) for size in sorted(decode_sizes)]
    sizes += [(count, -(-count // limits.context)) for count in sorted({2, *counts}) if count < limits.tokens]
    if limits.tokens > 1:
        sizes.append((limits.tokens, min(limits.rows, limits.tokens - 1)))
    scored_sizes = {limits.samples, *(count for count in counts if limits.rows < count < limits.samples)}
    steps = [_step(num_tokens, num_rows, limits) for num_tokens, num_rows in sizes]
    return steps + [_scored_step(size, limits) for size in sorted(scored_sizes)]


def _scored_step(num_tokens: int, limits: Limits) -> Step:
    """Every token is sampled from."""
    rows = _step(num_tokens, -(-num_tokens // limits.context), limits).rows
    return Step([Row(row.token_ids, 0, row.block_tables, SCORED, num_samples=len(row.token_ids)) for row in rows])


def _step(num_tokens: int, num_rows: int, limits: Limits) -> Step:
    """The first rows are as long as they can be."""
    rows = []
    for num_later_rows in reversed(range(num_rows)):
        length = min(num_tokens - num_later_rows, limits.context)
        rows.append(_row([0] * length if length > 1 else [CARRIED], limits))
        num_tokens -= length
    return Step(rows)


def _row(token_ids: list[int], limits: Limits) -> Row:
    tables = [bytes(4 * -(-len(token_ids) // BLOCK_SIZE))] * limits.cache_groups
    return Row(token_ids, 0, tables, EVERY_FILTER, num_samples=1, mask=b"\xff" * 4 * limits.mask_words)
