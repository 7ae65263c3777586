"""Finding the shared engine from a caller: leasing it, electing who starts it, and replacing a frozen one."""

import contextlib
import errno
import logging
import os
import socket
import subprocess
import time
import weakref
from collections.abc import Iterator
from functools import partial

import msgspec
import psutil

from headrace.bridge.children import detached, module_command
from headrace.bridge.errors import EngineUnreachable
from headrace.bridge.settings import Settings
from headrace.bridge.shared.engine_key import EngineKey
from headrace.bridge.shared.gunicorn_family import is_fellow_worker, server_group
from headrace.bridge.shared.locks import FileLock, is_held
from headrace.bridge.shared.open_files import holders_of
from headrace.bridge.shared.runtime_dir import EngineDir, EngineRecord
from headrace.bridge.shared.runtime_root import runtime_root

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
        self._root, self._key = runtime_root(settings), EngineKey(settings)
        self._own_dir = self.engine_dir = EngineDir.named(self._root, self._key)
        self._chosen_in = 0  # the pid of the gunicorn process that `_own_dir` was chosen for
        self._lease = self.engine_dir.lease()
        self._use: FileLock | None = None
        self._followed: tuple[int, EngineRecord | None] | None = None
        os.register_at_fork(before=partial(_stop_using, weakref.ref(self)))

    def connect(self) -> socket.socket | None:
        """None if there is no engine now and this caller may not start one, or another is starting or ending."""
        if self._chosen_in != os.getpid() and server_group():
            self._own_dir = self.engine_dir = self._dir_under_gunicorn()
            self._chosen_in = os.getpid()
        if not self.settings.autostart:
            self.engine_dir = self._attachable_dir()
        engine_dir, use = self.engine_dir, self._use
        if not (use and use.is_on(engine_dir.users_lock)):
            self._start_using()
        connection = engine_dir.connect(CONNECT_TIMEOUT_S)
        if connection is None and self.settings.autostart:
            self._start_engine()
            self.keep_using()  # under gevent, starting it took a fork
            connection = engine_dir.connect(CONNECT_TIMEOUT_S)
        follower = (os.getpid(), engine_dir.record()) if connection else self._followed
        if follower != self._followed and engine_dir.follow_log():
            self._followed = follower
        return connection

    def keep_using(self) -> None:
        """Count as a user again after a fork."""
        if self._use is None:
            with contextlib.suppress(OSError):  # an engine with open requests stays regardless
                self._start_using()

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
        if use := self._use:
            use.close()

    def _start_using(self) -> None:
        engine_dir = self.engine_dir
        self._lease = engine_dir.lease()
        self._use = engine_dir.inside(lambda: FileLock.shared(engine_dir.users_lock))

    def _dir_under_gunicorn(self) -> EngineDir:
        """A reload brings in the model's files as they are now. A worker that is only recycled joins its fellows."""
        newest = EngineDir.named(self._root, self._key)
        for engine_dir in EngineDir.all(self._root):
            has_other_files = engine_dir != newest and engine_dir.path.name.startswith(f"engine-{self._key.prefix}")
            if has_other_files and holders_of(engine_dir.users_lock, is_fellow_worker):
                return engine_dir
        return newest

    def _attachable_dir(self) -> EngineDir:
        """Whoever runs the engine by hand chooses its settings, so any engine of the same model will do."""
        for engine_dir in self._known_dirs():
            record = engine_dir.record()
            if record and record.model == self._engine_settings.model and record.process():
                return engine_dir
        return self._own_dir

    def _known_dirs(self) -> Iterator[EngineDir]:
        yield self.engine_dir
        yield self._own_dir
        yield from EngineDir.all(self._root)

    def _start_engine(self) -> None:
        """Of many callers at once, one runs the election and the rest wait for it."""
        engine_dir, deadline = self.engine_dir, time.monotonic() + ELECTION_TIMEOUT_S
        turn = engine_dir.inside(lambda: FileLock.try_exclusive(engine_dir.election_lock))
        if turn is None:
            while is_held(engine_dir.election_lock) and time.monotonic() < deadline:
                time.sleep(RETRY_S)
            return
        settings = msgspec.json.encode(self._engine_settings).decode()
        command = module_command("headrace.bridge.shared.election", engine_dir.path, settings, server_group())
        try:
            with engine_dir.inside(lambda: engine_dir.log.open("ab")) as log:
                subprocess.run(
                    detached(command),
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


def _stop_using(reference: "weakref.ref[Launcher]") -> None:
    """A server's master must not keep an engine that its workers have left, nor hand its hold down to new ones."""
    if launcher := reference():
        launcher._use = None
