"""Handing a device from one shared engine to the next, after an upgrade or a changed setting."""

import asyncio
import hashlib
import logging
import os
import time
from pathlib import Path

from headrace.bridge.settings import EngineSettings
from headrace.bridge.shared.locks import FileLock, is_held
from headrace.engine.models.spec import Report

logger = logging.getLogger("headrace")

POLL_S = 0.1


class Claim:
    """On the CPU, engines of different models never compete, and a claim is only waited for so long."""

    def __init__(self, runtime_root: Path, settings: EngineSettings) -> None:
        name = "cpu-" + hashlib.sha256(settings.model.encode()).hexdigest()[:16]
        self._owner_path = runtime_root / f"{name}.owner"
        self._wanted_path = runtime_root / f"{name}.wanted"
        self._patience_s = settings.drain_timeout
        self._ownership: FileLock | None = None
        self._wish: FileLock | None = None

    async def wait(self, report: Report) -> None:
        self._wish = FileLock.shared(self._wanted_path)
        began, named = time.monotonic(), ""
        while not self.try_take():
            owner = self._owner_path.read_text()
            if time.monotonic() - began > self._patience_s:
                logger.warning("the engine with pid %s is still in use, so both run this model on the CPU", owner)
                return
            if owner != named:
                named = owner
                report(f"waiting for the engine with pid {owner}, which runs this model with other settings or code")
            await asyncio.sleep(POLL_S)

    def try_take(self) -> bool:
        if self._wish and (ownership := FileLock.try_exclusive(self._owner_path)):
            self._owner_path.write_text(str(os.getpid()))
            self._wish.close()
            self._ownership, self._wish = ownership, None
        return self._ownership is not None

    @property
    def is_wanted(self) -> bool:
        return self._ownership is not None and is_held(self._wanted_path)
