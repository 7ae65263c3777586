"""Finding the shared engine from a caller: leasing it, electing who starts it, and replacing a frozen one."""

import contextlib
import errno
import logging
import os
import socket
import subprocess
import time

import msgspec
import psutil

from headrace.bridge.children import detached, module_command
from headrace.bridge.errors import EngineUnreachable
from headrace.bridge.settings import Settings
from headrace.bridge.shared.locks import FileLock, is_held
from headrace.bridge.shared.runtime_dir import EngineDir, EngineRecord

logger = logging.getLogger("headrace")

CONNECT_TIMEOUT_S = 1.0
HEARTBEAT_S = 0.25
RETRY_S = 0.05
ELECTION_TIMEOUT_S = 30


class Launcher:
    """Holds no thread and no connection, so it may be used before a fork and after."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._engine_settings = settings.for_engine()
        self._own_dir = self.engine_dir = EngineDir.of(settings)
        self._lease = self.engine_dir.lease()
        self._use: FileLock | None = None
        self._followed: tuple[int, EngineRecord | None] | None = None

    def connect(self) -> socket.socket | None:
        """None if there is no engine now and this caller may not start one, or another is starting or ending."""
        if not self.settings.autostart:
            self.engine_dir = self._attachable_dir()
        engine_dir = self.engine_dir
        if not (self._use and self._use.is_on(engine_dir.users_lock)):
            self._lease = engine_dir.lease()
            self._use = FileLock.shared(engine_dir.users_lock)
        connection = engine_dir.connect(CONNECT_TIMEOUT_S)
        if connection is None and self.settings.autostart:
            self._start_engine()
            connection = engine_dir.connect(CONNECT_TIMEOUT_S)
        if connection and (follower := (os.getpid(), engine_dir.record())) != self._followed:
            self._followed = follower
            engine_dir.follow_log()
        return connection

    def end_if_frozen(self) -> bool:
        """Whether the engine has stopped turning. One that callers may replace is killed."""
        engine_dir, limit_s = self.engine_dir, self.settings.engine_timeout
        record = engine_dir.record()
        if engine_dir.silence_s() <= limit_s or not record or not (process := record.process()):
            return False
        time.sleep(4 * HEARTBEAT_S)  # after a suspend or a clock change, a healthy engine needs a moment
        if engine_dir.silence_s() <= limit_s:
            return False
        if self.settings.autostart:
            with contextlib.suppress(psutil.Error):
                process.kill()
                logger.warning("killed the engine (pid %d), silent for over %g s", record.pid, limit_s)
        return True

    def unreachable(self, reason: str) -> EngineUnreachable:
        if not self.settings.autostart:
            return EngineUnreachable(f"{reason}; autostart is off, so run `headrace engine {self.settings.model}`")
        error = EngineUnreachable(f"{reason}; the server's log has the cause")
        error.add_note(f"The end of {self.engine_dir.log}:\n{self.engine_dir.log_tail()}")
        logger.error("%s. %s", reason, error.__notes__[0])
        return error

    def close(self) -> None:
        self._lease.close()
        if self._use:
            self._use.close()

    def _attachable_dir(self) -> EngineDir:
        """Whoever runs the engine by hand chooses its settings, so any engine of the same model will do."""
        for engine_dir in (self.engine_dir, self._own_dir, *EngineDir.all(self.settings)):
            record = engine_dir.record()
            if record and record.model == self._engine_settings.model and record.process():
                return engine_dir
        return self._own_dir

    def _start_engine(self) -> None:
        """Of many callers at once, one runs the election and the rest wait for it."""
        engine_dir, deadline = self.engine_dir, time.monotonic() + ELECTION_TIMEOUT_S
        turn = FileLock.try_exclusive(engine_dir.election_lock)
        if turn is None:
            while is_held(engine_dir.election_lock) and time.monotonic() < deadline:
                time.sleep(RETRY_S)
            return
        settings = msgspec.json.encode(self._engine_settings).decode()
        try:
            with engine_dir.log.open("ab") as log:
                subprocess.run(
                    detached(module_command("headrace.bridge.shared.election", engine_dir.path, settings)),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    close_fds=False,
                    timeout=ELECTION_TIMEOUT_S,
                    check=True,
                )
        except subprocess.SubprocessError as error:
            raise ChildProcessError(errno.ECHILD, f"its launcher failed; see {engine_dir.log}") from error
        finally:
            turn.release()
