"""Handing a device from one shared engine to the next, after an upgrade or a changed setting."""

import asyncio
import hashlib
import logging
import os
import time
from pathlib import Path

from headrace.bridge.errors import ModelError
from headrace.bridge.settings import EngineSettings
from headrace.bridge.shared.locks import FileLock, is_held
from headrace.engine.checkpoints.spec import Report
from headrace.engine.daemon.gpus import find_gpus

logger = logging.getLogger("headrace")

POLL_S = 0.1


class DeviceLock:
    """A GPU has one engine. On the CPU or a cluster only engines of one model compete, and only for so long."""

    def __init__(self, runtime_root: Path, settings: EngineSettings, *, shares_cpu: bool = False) -> None:
        self._shares_cpu = shares_cpu
        self._root = runtime_root
        self._settings = settings
        self._gpus: dict[int, str] | None = None
        self._places: list[_Place] = []
        self._began = time.monotonic()

    async def wait(self, report: Report) -> None:
        """Raises ModelError while another engine keeps a GPU beyond the limit. Awaiting it again is cheap."""
        settings = self._settings
        if self._gpus is None:
            self._gpus = await asyncio.to_thread(find_gpus, settings)
        if gpus := self._gpus:
            # In one order everywhere, so that two engines cannot each hold what the other waits for.
            for number, index in enumerate(sorted(gpus, key=gpus.__getitem__)):
                if number == len(self._places):
                    self._places.append(_Place(self._root, f"gpu-{gpus[index]}"))
                await self._wait_for_gpu(self._places[number], index, report)
        elif not self._places and not self._shares_cpu:
            self._places.append(_Place(self._root, "cpu-" + hashlib.sha256(settings.model.encode()).hexdigest()[:16]))
            reason = "runs this model with other settings or code"
            if owner := await self._places[0].wait(self._began + settings.drain_timeout, reason, report):
                logger.warning("the engine with pid %s is still in use, so both run this model", owner)
                self._places[0].stop_wishing()  # or the other would leave at every reload of its app

    def try_take(self) -> None:
        for place in self._places:
            place.try_take()

    @property
    def is_wanted(self) -> bool:
        return any(place.is_wanted for place in self._places)

    async def _wait_for_gpu(self, place: "_Place", index: int, report: Report) -> None:
        limit_s = self._settings.linger + self._settings.drain_timeout  # what an engine without apps takes to leave
        if owner := await place.wait(self._began + limit_s, f"holds GPU {index}", report):
            raise ModelError(
                f"GPU {index} is held by the engine with pid {owner}, which is still in use after {limit_s:g} s "
                "(linger plus drain_timeout). End it with `headrace stop`, or choose another GPU with devices."
            )


class _Place:
    """Wished for from the start, and owned once its last owner has gone."""

    def __init__(self, runtime_root: Path, name: str) -> None:
        self._owner_path = runtime_root / f"{name}.owner"
        self._wanted_path = runtime_root / f"{name}.wanted"
        self._wish = FileLock.shared(self._wanted_path)
        self._ownership: FileLock | None = None

    async def wait(self, deadline: float, reason: str, report: Report) -> str | None:
        """The owner's pid if it has stayed past the deadline."""
        named = ""
        while not self.try_take():
            owner = self._owner_path.read_text() or "unknown"
            if time.monotonic() > deadline:
                return owner
            if owner != named:
                named = owner
                report(f"waiting for the engine with pid {owner}, which {reason}")
            await asyncio.sleep(POLL_S)
        return None

    def stop_wishing(self) -> None:
        self._wish.close()

    def try_take(self) -> bool:
        if not self._ownership and (ownership := FileLock.try_exclusive(self._owner_path)):
            self._owner_path.write_text(str(os.getpid()))
            self.stop_wishing()
            self._ownership = ownership
        return self._ownership is not None

    @property
    def is_wanted(self) -> bool:
        return self._ownership is not None and is_held(self._wanted_path)
