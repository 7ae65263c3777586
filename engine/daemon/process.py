"""The shared engine's process: the engine, its listener, and the reasons to exit."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import socket
import sys
import time
from pathlib import Path

import msgspec

from headrace.bridge.errors import InvalidSettings
from headrace.bridge.settings import EngineSettings, Settings
from headrace.bridge.shared.launcher import HEARTBEAT_S
from headrace.bridge.shared.locks import FileLock, is_held
from headrace.bridge.shared.runtime_dir import EngineDir, remove_abandoned
from headrace.engine.core import Engine
from headrace.engine.daemon.device_lock import DeviceLock
from headrace.engine.daemon.listener import Connection
from headrace.engine.daemon.log_relay import LogRelay

logger = logging.getLogger("headrace")


class EngineProcess:
    def __init__(self, engine_dir: EngineDir, settings: EngineSettings, lock: FileLock, *, is_foreground: bool) -> None:
        self._engine_dir = engine_dir
        self._settings = settings
        self._lock = lock
        self._is_foreground = is_foreground
        self._device_lock = DeviceLock(engine_dir.path.parent, settings)
        self._engine = Engine(
            settings,
            lambda line: logger.info("%s", line),
            self._device_lock.wait,
            is_replaceable=True,
            pinned=engine_dir.take_pin(settings.recovery_timeout),
        )
        self._has_served = False

    def run(self, requests: socket.socket, followers: socket.socket) -> int:
        relay = LogRelay(followers, None if self._is_foreground else self._engine_dir.log)
        logging.getLogger().addHandler(relay)
        logger.setLevel(logging.INFO)
        remove_abandoned(self._engine_dir.path.parent)
        gc.freeze()
        with contextlib.closing(relay):
            try:
                asyncio.run(self._serve(requests))
            except Exception:
                logger.exception("the engine failed")
                return 1
        return int(self._cannot_start() or self._engine.is_outdated)

    async def _serve(self, requests: socket.socket) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._engine.stop_on_signal, number)
        server = await asyncio.start_unix_server(
            lambda reader, writer: Connection(self._engine, reader, writer).serve(),
            sock=requests,
            backlog=socket.SOMAXCONN,
        )
        async with asyncio.TaskGroup() as group:
            watch = group.create_task(self._watch())
            await self._engine.run()
            watch.cancel()
        server.close()

    def _cannot_start(self) -> bool:
        return not self._has_served and self._engine.has_failed

    async def _watch(self) -> None:
        engine_dir, last_leased = self._engine_dir, time.monotonic()
        while True:
            engine_dir.beat()
            self._device_lock.try_take()
            self._has_served |= any(status.is_serving for status in self._engine.status())
            if is_leased := is_held(engine_dir.path):
                last_leased = time.monotonic()
            if not self._lock.is_on(engine_dir.engine_lock):
                self._engine.drain("its runtime folder was removed")
            elif self._cannot_start() and (self._is_foreground or not is_leased):
                self._engine.drain("it cannot start")
            elif self._is_foreground:
                pass
            elif time.monotonic() - last_leased > self._settings.linger:
                self._engine.drain(f"no app has leased it for {self._settings.linger:g} s")
            elif self._device_lock.is_wanted and not is_held(engine_dir.users_lock):
                self._engine.drain("nobody uses it, and another engine is waiting for its place")
            await asyncio.sleep(HEARTBEAT_S)


def run_foreground(settings: Settings) -> int:
    engine_dir, engine_settings = EngineDir.of(settings), settings.for_engine()
    with contextlib.closing(engine_dir.lease()):
        lock = FileLock.try_exclusive(engine_dir.engine_lock)
    if lock is None:
        pid = f" (pid {record.pid})" if (record := engine_dir.record()) else ""
        raise InvalidSettings(f"an engine with these settings is already running{pid}; `headrace stop` ends it")
    sockets = engine_dir.listen()
    engine_dir.write_record(os.getpid(), engine_settings.model)
    return EngineProcess(engine_dir, engine_settings, lock, is_foreground=True).run(*sockets)


def main() -> None:
    """Started by `Launcher`, whose lock and sockets it inherits."""
    folder, settings, *inherited = sys.argv[1:]
    lock, requests, followers = descriptors = [int(descriptor) for descriptor in inherited]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    engine_settings = msgspec.json.decode(settings, type=EngineSettings)
    process = EngineProcess(EngineDir(Path(folder)), engine_settings, FileLock(lock), is_foreground=False)
    # No waiting for a tokeniser thread while callers need the lock for a successor.
    os._exit(process.run(socket.socket(fileno=requests), socket.socket(fileno=followers)))


if __name__ == "__main__":
    main()
