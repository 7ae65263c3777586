"""Plan, run, commit: feeding a worker until it is lost."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from typing import NoReturn

from headrace.bridge.errors import GenerationFailed, HeadraceError
from headrace.bridge.logs import as_text
from headrace.engine.protocol import Fault, Ready, Sampled, Step
from headrace.engine.replicas.worker_group import WorkerGroup, WorkerLost
from headrace.engine.requests.request_tracker import RequestTracker
from headrace.engine.scheduler.pacing import PrefillPacer
from headrace.engine.scheduler.scheduler import Plan, Scheduler
from headrace.engine.scheduler.step_budget import StepBudget, work_of

logger = logging.getLogger("headrace")

# A step that is queued behind another makes a new request wait, and wastes the row of an answer that has just ended.
# That pays only where the engine's work is a fair part of a step: with several rows, and a quick model.
LEAST_ROWS_TO_QUEUE = 4
QUICK_STEP_S = 0.075


def with_traceback(error: HeadraceError, fault: Fault) -> HeadraceError:
    if fault.traceback:
        error.add_note(f"In the worker:\n{fault.traceback}")
    return error


class Stepper:
    def __init__(
        self, scheduler: Scheduler, tracker: RequestTracker, step_budget: StepBudget, on_token: Callable[[], None]
    ) -> None:
        self.in_flight: deque[Plan] = deque()
        self.num_steps = self.num_rows = 0
        self._scheduler = scheduler
        self._tracker = tracker
        self._step_budget = step_budget
        self._pacer = PrefillPacer(step_budget.quickest_s)
        self._last_step_s = math.inf
        self._on_token = on_token

    async def run(self, worker_group: WorkerGroup, ready: Ready, wake: asyncio.Event) -> NoReturn:
        began = time.monotonic()
        while True:
            while self._has_room(ready) and (plan := self._plan(ready)):
                worker_group.send(Step(plan.rows, plan.uses_draft_model))
                self.in_flight.append(plan)
                self._tracker.note_started(sequence for sequence, _ in plan.owners)
            work = work_of(self.in_flight[0].rows) if self.in_flight else 0.0
            worker_group.limit_s = self._step_budget.silence_limit_s(work)
            if not self.in_flight and not worker_group.is_lost:
                wake.clear()
                await wake.wait()
                began = time.monotonic()
                continue
            reply = await worker_group.receive()
            began, seconds = (now := time.monotonic()), now - began
            if isinstance(reply, Sampled):
                plan = self.in_flight.popleft()
                self._step_budget.note_step(work, seconds)
                self._pacer.note_step(plan.rows, seconds)
                self._last_step_s = seconds
                self._commit(plan, reply)
            else:
                await self._shrink(worker_group, reply)

    def abandon(self, fault: Fault) -> bool:
        """Take back the steps in flight, and fail any request that is now proven guilty; true if one was."""
        if ids := self._tracker.log_ids(sequence for plan in self.in_flight for sequence, _ in plan.owners):
            logger.warning("a step was lost: %s", as_text({"request_ids": ",".join(ids)}))
        if fault.kind == "memory" and self.in_flight:
            num_tokens = self.in_flight[0].num_tokens
            logger.warning("a step of %d tokens ran out of memory, so steps shrink: %s", num_tokens, fault.summary)
            self._step_budget.note_out_of_memory(num_tokens, time.monotonic())
            if num_tokens > 1:  # nobody is to blame while steps can still shrink
                self.in_flight.clear()
        culprits = self._scheduler.blame(list(self.in_flight))
        for sequence in culprits:
            error = GenerationFailed(f"this request keeps crashing the worker: {fault.summary}")
            logger.error("gave up on a request after %d crashes: %s", sequence.num_crashes, fault.summary)
            self._tracker.fail_sequence(sequence, with_traceback(error, fault))
            self._step_budget.note_culprit_found()
        self.in_flight.clear()
        self._scheduler.reset()
        return bool(culprits)

    def _has_room(self, ready: Ready) -> bool:
        """A worker that finds its next step waiting need not stand idle while the last one's tokens are sent out."""
        if len(self.in_flight) < ready.steps_in_flight:
            return True
        if not ready.takes_queued_step or len(self.in_flight) > 1:
            return False
        running = self.in_flight[0]
        if len(running.rows) < LEAST_ROWS_TO_QUEUE or running.has_chunk or self._last_step_s >= QUICK_STEP_S:
            return False
        return not self._scheduler.expects_drafts(running)  # a queued step's drafts would have to guess a token more

    def _plan(self, ready: Ready) -> Plan | None:
        if self.in_flight and self._scheduler.implicated:
            return None  # one step at a time, so that a crash points at the right requests
        if any(s.is_guided and s.pending_sample is not None for plan in self.in_flight for s, _ in plan.owners):
            return None
        budget = self._step_budget.budget(ready.max_batch_tokens, time.monotonic())
        return self._scheduler.plan(budget, ready.max_samples, self._pacer.prefill_work)

    def _commit(self, plan: Plan, sampled: Sampled) -> None:
        self.num_steps += 1
        self.num_rows += len(plan.rows)
        for sequence, token_id, score in self._scheduler.commit(plan, sampled):
            if token_id < 0:
                self._tracker.fail_sequence(sequence, GenerationFailed("the model's logits were not finite numbers"))
            else:
                self._tracker.emit(sequence, token_id, score)
        for row, (sequence, _) in zip(plan.rows, plan.owners, strict=True):
            if row.targets:
                self._tracker.note_prompt_scores(sequence)
        if sampled.token_ids:
            self._on_token()
        if not self._scheduler.implicated:
            self._step_budget.note_recovered()

    async def _shrink(self, worker_group: WorkerGroup, fault: Fault) -> None:
        if len(self.in_flight) > 1:
            try:
                await worker_group.receive()  # it was planned on top of the failed step
            except WorkerLost as loss:
                raise WorkerLost(fault) from loss
        self.abandon(fault)
