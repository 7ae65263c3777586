"""Keeping a worker alive: starting it, replacing it, and telling a crash loop from bad luck."""

import asyncio
import logging
import time
from array import array
from dataclasses import dataclass
from typing import NoReturn

from headrace.bridge.errors import HeadraceError, ModelError, Unavailable
from headrace.bridge.messages import EngineState, WorkerStatus
from headrace.bridge.settings import EngineSettings
from headrace.engine.intake import Intake
from headrace.engine.ledger import Ledger
from headrace.engine.models.describe import describe_model
from headrace.engine.models.spec import ModelSpec, Report
from headrace.engine.pace import Pace, work_of
from headrace.engine.scheduler import Scheduler
from headrace.engine.stepper import Stepper, with_traceback
from headrace.engine.worker.handle import Worker, WorkerLost
from headrace.engine.worker.protocol import Choice, Fault, Load, Ready, Row, Step

logger = logging.getLogger("headrace")

STRIKES_IN_A_LOOP = 3
FIRST_BACK_OFF_S = 1.0
MAX_BACK_OFF_S = 15.0
STABLE_AFTER_S = 30.0
PROGRESS_EVERY_S = 1.0


@dataclass(frozen=True)
class Service:
    """What the first worker settles for the engine's whole life."""

    intake: Intake
    scheduler: Scheduler
    stepper: Stepper
    pool_tokens: int


class Supervisor:
    def __init__(self, settings: EngineSettings, ledger: Ledger, report: Report) -> None:
        self.state: EngineState = "starting"
        self.detail = ""
        self.error: HeadraceError | None = None  # set in the state "failed"
        self.workers: tuple[WorkerStatus, ...] = ()
        self.warnings: tuple[str, ...] = ()
        self.num_restarts = 0
        self.wake = asyncio.Event()
        self._settings = settings
        self._ledger = ledger
        self._show = report
        self._shown_stage, self._shown_at = "", 0.0
        self._pace = Pace(settings.stall_timeout)
        self._model: ModelSpec | None = None
        self._service: Service | None = None
        self._has_service = asyncio.Event()
        self._num_strikes = 0  # since the last token: losses that no request explains, and requests given up on
        self._failing_since: float | None = None  # a worker that loads but yields no token does not reset it
        self._give_up: asyncio.TimerHandle | None = None

    async def service(self) -> Service:
        while self._service is None:
            await self._has_service.wait()
        return self._service

    def report(self, line: str) -> None:
        if self.state == "starting":
            self.detail = line
        stage, now = line.partition(":")[0], time.monotonic()
        if stage != self._shown_stage or now - self._shown_at >= PROGRESS_EVERY_S:
            self._shown_stage, self._shown_at = stage, now
            self._show(line)

    async def run(self) -> NoReturn:
        while True:
            try:
                await self._run_worker()
            except WorkerLost as loss:
                self._recover(loss)
            except ModelError as error:
                self._recover(WorkerLost(Fault("model", error.message, "\n".join(getattr(error, "__notes__", ())))))
            except Exception as error:  # no process to be had, or a fault of our own: neither may end the loop
                logger.exception("the engine could not drive its worker")
                self._recover(WorkerLost(Fault("crash", f"{type(error).__name__}: {error}")))
            await asyncio.sleep(self._back_off_s())
            self.num_restarts += 1

    async def _run_worker(self) -> NoReturn:
        settings = self._settings
        began = time.monotonic()
        # The worker imports torch while the model is being found.
        async with Worker.started(self._pace.silence_limit_s(), self.report, self.wake.set) as worker:
            self.workers = (WorkerStatus(0, "", worker.pid),)
            model = self._model = self._model or await describe_model(settings.model, self.report)
            context = _context(settings, model)
            num_blocks = self._service.scheduler.pool.num_blocks if self._service else None
            worker.send(Load(settings, model.folder, model.decoder, context, num_blocks))
            intake = self._service.intake if self._service else await asyncio.to_thread(Intake, model, context)
            ready = await self._probe(worker)
            self._service = self._service or self._open_service(intake, ready)
            self._become_ready(worker, ready, time.monotonic() - began)
            stable = asyncio.get_running_loop().call_later(STABLE_AFTER_S, self._clear_strikes)
            try:
                await self._service.stepper.run(worker, ready, self.wake)
            finally:
                stable.cancel()

    async def _probe(self, worker: Worker) -> Ready:
        """A step that belongs to no request, so that a worker which can run nothing gets none blamed."""
        ready = await worker.receive()
        if not isinstance(ready, Ready):
            raise WorkerLost(Fault("crash", f"the worker answered a load with {ready!r}"))
        rows = [Row([0], 0, array("i", [0]).tobytes(), Choice(seed=0), num_samples=1)]
        began = time.monotonic()
        worker.send(Step(rows))
        if isinstance(reply := await worker.receive(), Fault):
            raise WorkerLost(reply)
        self._pace.note_step(work_of(rows), time.monotonic() - began)
        return ready

    def _open_service(self, intake: Intake, ready: Ready) -> Service:
        max_running = min(self._settings.max_running, ready.max_batch_tokens)
        scheduler = Scheduler(ready.num_blocks, ready.block_size, max_running, self._settings.prefix_cache)
        self._ledger.scheduler = scheduler
        self._has_service.set()
        stepper = Stepper(scheduler, self._ledger, self._pace, self._clear_strikes)
        return Service(intake, scheduler, stepper, ready.num_blocks * ready.block_size)

    def _become_ready(self, worker: Worker, ready: Ready, seconds: float) -> None:
        self.state, self.detail, self.error = "ready", "", None
        self.workers, self.warnings = (WorkerStatus(0, ready.device, worker.pid),), ready.warnings
        if self._give_up:
            self._give_up.cancel()
            self._give_up = None
        for warning in ready.warnings:
            logger.warning("%s", warning)
        pool = f"a KV cache of {ready.num_blocks * ready.block_size} tokens"
        self._show(f"{self._settings.model} is ready on {ready.device} after {seconds:.1f} s, with {pool}")

    def _clear_strikes(self) -> None:
        self._num_strikes, self._failing_since = 0, None

    def _recover(self, loss: WorkerLost) -> None:
        fault, stepper = loss.fault, self._service.stepper if self._service else None
        self.workers = ()
        if fault.summary != self.detail or self.state != "failed":
            what = "cannot load the model" if fault.kind == "model" else "lost the worker"
            logger.error("%s: %s", what, f"{fault.summary}\n{fault.traceback}".strip())
        self.detail = fault.summary
        if loss.stalled:
            self._pace.note_stall()
        was_idle = not (stepper and stepper.in_flight)
        if (stepper and stepper.abandon(fault)) or was_idle:
            self._num_strikes += 1
        if fault.kind == "model":
            self._num_strikes = max(self._num_strikes, STRIKES_IN_A_LOOP)
            self._become_failed(with_traceback(ModelError(fault.summary), fault))
        elif self._num_strikes >= STRIKES_IN_A_LOOP:
            message = f"the worker keeps failing: {fault.summary}"
            self._become_failed(with_traceback(Unavailable(message, retry_after=self._back_off_s()), fault))
        elif self._service:
            self.state = "recovering"

    def _become_failed(self, error: HeadraceError) -> None:
        """New requests fail at once. Those that an engine has accepted wait a while for the cause to go."""
        self.state, self.error = "failed", error
        if not self._service:
            self._ledger.fail_all(error, lambda ticket: not ticket.is_resumed)
        if not self._give_up:
            loop = asyncio.get_running_loop()
            self._failing_since = self._failing_since or loop.time()
            deadline = self._failing_since + self._settings.recovery_timeout
            self._give_up = loop.call_at(deadline, self._fail_open_requests, error)

    def _fail_open_requests(self, first_error: HeadraceError) -> None:
        self._give_up = None
        self._ledger.fail_all(self.error or first_error)

    def _back_off_s(self) -> float:
        excess = self._num_strikes - STRIKES_IN_A_LOOP
        return 0.0 if excess < 0 else min(FIRST_BACK_OFF_S * 2.0 ** min(excess, 8), MAX_BACK_OFF_S)


def _context(settings: EngineSettings, model: ModelSpec) -> int:
    limit = model.decoder.max_positions
    if settings.max_model_len and settings.max_model_len > limit:
        raise ModelError(f"max_model_len is {settings.max_model_len}, but the model's context is {limit} tokens")
    return settings.max_model_len or limit
