"""Steps whose drafts come from a smaller model.

Its KV pool has the served model's blocks, so it shares their tables. It computes nothing until a row asks for a draft,
and then catches up from a record of the token in each slot. So the engine keeps no state for it.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from headrace.engine.protocol import Row, SamplingParams, Step
from headrace.engine.worker.executor import Executor, Pending
from headrace.engine.worker.inputs import Limits
from headrace.kernels.interface import BLOCK_SIZE

NUM_TIMINGS = 4


@dataclass(slots=True)
class _Draft:
    row: Row
    slots: NDArray[np.int32]  # of every position, those of its drafts included
    tokens: list[int] = field(default_factory=list)


class Drafter:
    steps_in_flight = 1  # each guess is read on the host

    def __init__(self, served: Executor, small: Executor, limits: Limits) -> None:
        """`limits` are the small model's."""
        self._served, self._small, self._limits = served, small, limits
        self.decoder, self.num_blocks = served.decoder, served.num_blocks
        self.max_batch_tokens = served.max_batch_tokens
        self.warnings = served.warnings
        self._vocab_size: int = served.decoder.logits.shape[1]
        self._tokens = np.zeros(self.num_blocks * BLOCK_SIZE, np.int32)
        self._is_computed = np.zeros(self.num_blocks * BLOCK_SIZE, np.bool_)  # by the small model, for that token

    def measure_cost(self) -> float:
        """The time of the small model's step, as a share of the served model's. Only before the first request."""
        timings = [(_time_step(self._small), _time_step(self._served)) for _ in range(NUM_TIMINGS)]
        return min(small for small, _ in timings) / min(served for _, served in timings)

    def launch(self, step: Step) -> Pending:
        for row in step.rows:
            blocks = memoryview(row.block_tables[0]).cast("i")
            for position, token_id in enumerate(row.token_ids, row.start):
                self._note(blocks[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE, token_id)
        if not step.uses_draft_model:
            return self._served.launch(step)
        try:
            drafts = self._guess(step.rows)
        except Exception:
            self._is_computed[:] = False  # the worker outlives a lack of memory
            raise
        pending = self._served.launch(Step(list(map(_with_draft, step.rows, drafts))))
        return lambda: replace(pending(), drafts=drafts)

    def progress(self) -> int:
        return self._served.progress() + self._small.progress()

    def _note(self, slot: int, token_id: int) -> None:
        """The two vocabularies may be padded to different sizes. Any real id can stand in."""
        self._tokens[slot] = token_id if 0 <= token_id < self._limits.vocab_size else 0
        self._is_computed[slot] = False

    def _guess(self, rows: Sequence[Row]) -> list[list[int]]:
        """A row that is further behind than one pass reaches gets no draft yet."""
        drafts = {
            index: _Draft(row, _slots(row))
            for index, row in enumerate(rows)
            if row.num_drafts and row.end + row.num_drafts <= self._limits.context
        }
        growing = list(drafts.values())
        while growing:
            growing = self._lengthen(growing)
        return [drafts[index].tokens if index in drafts else [] for index in range(len(rows))]

    def _lengthen(self, drafts: list[_Draft]) -> list[_Draft]:
        """One pass of the small model. Returns the drafts that can grow further."""
        rows, sampling, budget = [], [], self._limits.tokens
        for draft in drafts:
            if budget:
                rows.append(row := self._next_row(draft, budget))
                budget -= len(row.token_ids)
                sampling += [draft] * row.num_samples
        growing = []
        for draft, token_id in zip(sampling, self._small.launch(Step(rows))().token_ids, strict=True):
            if 0 <= token_id < self._vocab_size:
                self._note(draft.slots[draft.row.end + len(draft.tokens)], token_id)
                draft.tokens.append(token_id)
                if len(draft.tokens) < draft.row.num_drafts:
                    growing.append(draft)
        return growing

    def _next_row(self, draft: _Draft, budget: int) -> Row:
        """With the request's own seed and settings, so that the two models tend to draw the same token."""
        row, length = draft.row, draft.row.end + len(draft.tokens)
        start = length - 1 if draft.tokens else int(self._is_computed[draft.slots[:length]].argmin())
        slots = draft.slots[start : min(length, start + budget)]
        self._is_computed[slots] = True  # at once, so that a later row leaves a shared prefix to this one
        biases = tuple(pair for pair in row.params.logit_bias if pair[0] < self._limits.vocab_size)
        params = replace(row.params, logit_bias=biases, top_logprobs=None)
        history = self._tokens[draft.slots[:start]].tobytes() if params.has_penalties else b""
        num_samples = int(start + len(slots) == length)
        return Row(self._tokens[slots].tolist(), start, row.block_tables, params, num_samples, history, row.mask)


def _slots(row: Row) -> NDArray[np.int32]:
    firsts = np.frombuffer(row.block_tables[0], np.int32)[:, None] * BLOCK_SIZE
    return (firsts + np.arange(BLOCK_SIZE)).astype(np.int32).ravel()


def _with_draft(row: Row, draft: list[int]) -> Row:
    num_samples = row.num_samples - row.num_drafts + len(draft)
    token_ids = row.token_ids[: row.end - row.start] + draft
    return replace(row, token_ids=token_ids, num_samples=num_samples, num_drafts=len(draft))


def _time_step(executor: Executor) -> float:
    began = time.perf_counter()
    executor.launch(Step([Row.probe(1, SamplingParams(seed=0))]))()
    return time.perf_counter() - began
