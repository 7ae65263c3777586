"""The private folder where one shared engine and its callers meet."""

import contextlib
import hashlib
import os
import shutil
import socket
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec
import psutil

from headrace.bridge.errors import InvalidSettings
from headrace.bridge.settings import Settings
from headrace.bridge.shared.locks import FileLock, is_held
from headrace.sources import build_id

MAX_SOCKET_PATH_BYTES = 100
START_GRACE_S = 20  # for a new engine's imports, before its first heartbeat
ABANDONED_S = 7 * 86400  # until then someone may want a past engine's log


class EngineRecord(msgspec.Struct, frozen=True):
    pid: int
    started: float  # seconds after boot; tells the engine from a later process with its pid
    model: str
    version: int = 1

    def process(self) -> psutil.Process | None:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if abs(_started(process) - self.started) < 1.5 and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None


def _started(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()


def runtime_root(settings: Settings) -> Path:
    """Not TMPDIR or XDG_RUNTIME_DIR: a service, a shell and cron must all find the same folder."""
    root = Path(settings.runtime_dir or f"/tmp/headrace-{os.getuid()}").absolute()
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = root.lstat()
        if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
            raise OSError("it is a link, or belongs to another user")
        if found.st_mode & 0o022:
            raise OSError("other users may write to it")
    except OSError as error:
        raise InvalidSettings(f"runtime_dir: cannot use {root}: {error}", param="runtime_dir") from error
    return root


@dataclass(frozen=True)
class EngineDir:
    path: Path  # apps lease the engine by a shared lock on the folder itself, which also keeps tmp cleaners off

    @classmethod
    def of(cls, settings: Settings) -> Self:
        identity = msgspec.json.encode([build_id(), settings.for_engine(), os.environ.get("CUDA_VISIBLE_DEVICES")])
        return cls(runtime_root(settings) / f"engine-{hashlib.sha256(identity).hexdigest()[:16]}")

    @classmethod
    def all(cls, settings: Settings) -> list[Self]:
        return [cls(path) for path in sorted(runtime_root(settings).glob("engine-*"))]

    @property
    def engine_lock(self) -> Path:
        """Held by the engine."""
        return self.path / "engine.lock"

    @property
    def election_lock(self) -> Path:
        return self.path / "election.lock"

    @property
    def users_lock(self) -> Path:
        """Shared by the processes that have used the engine, which a reloader's parent never does."""
        return self.path / "users.lock"

    @property
    def log(self) -> Path:
        return self.path / "engine.log"

    def lease(self) -> FileLock:
        """Make the folder and lock it; again if `remove_abandoned` came in between."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.mkdir(mode=0o700, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            if (lease := FileLock.shared(self.path)).is_on(self.path):
                return lease
        return self.lease()

    def listen(self) -> tuple[socket.socket, socket.socket]:
        """For the holder of the engine lock: sockets for requests, and for terminals that follow the log."""
        requests, followers = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        for name, listener in (("engine.sock", requests), ("log.sock", followers)):
            (self.path / name).unlink(missing_ok=True)
            with self._address(name) as address:
                listener.bind(address)
        requests.listen(socket.SOMAXCONN)
        return requests, followers

    def connect(self, timeout_s: float) -> socket.socket | None:
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(timeout_s)
        try:
            with self._address("engine.sock") as address:
                connection.connect(address)
        except (FileNotFoundError, ConnectionError, BlockingIOError, TimeoutError):
            connection.close()
            return None
        return connection

    def follow_log(self) -> None:
        """Lend the engine this process's standard error, for as long as the process lives."""
        with (
            contextlib.suppress(OSError),  # the log file has everything regardless
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender,
            self._address("log.sock") as address,
        ):
            sender.setblocking(False)
            sender.connect(address)
            socket.send_fds(sender, [str(os.getpid()).encode()], [2])

    def log_tail(self) -> str:
        try:
            return self.log.read_bytes()[-4000:].decode(errors="replace").strip()
        except OSError:
            return ""

    def write_record(self, pid: int, model: str) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):  # its callers will notice that it is gone
            draft = self.path / "engine.json.new"
            draft.write_bytes(msgspec.json.encode(EngineRecord(pid, _started(psutil.Process(pid)), model)))
            os.utime(draft, (time.time() + START_GRACE_S,) * 2)
            draft.replace(self.path / "engine.json")

    def record(self) -> EngineRecord | None:
        """The latest engine, which may have exited."""
        try:
            return msgspec.json.decode((self.path / "engine.json").read_bytes(), type=EngineRecord)
        except (OSError, msgspec.DecodeError):
            return None

    def beat(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.utime(self.path / "engine.json")

    def silence_s(self) -> float:
        """Seconds since the engine's loop last turned; negative while a new engine is importing."""
        return time.time() - self._modified("engine.json")

    def mark_stopped(self) -> None:
        mark = self.path / "stopped"
        with contextlib.suppress(FileNotFoundError):  # the folder was abandoned
            mark.touch()
            os.utime(mark, (time.time(),) * 2)

    def stopped_at(self) -> float:
        """Requests made before this time do not bring up an engine."""
        return self._modified("stopped")

    def pin(self, fingerprint: str) -> None:
        """Ask the next engine for the weights under which open answers began."""
        with contextlib.suppress(OSError):
            (draft := self.path / f"pinned.{os.getpid()}").write_text(fingerprint)
            draft.replace(self.path / "pinned")

    def take_pin(self, max_age_s: float) -> str:
        """Once, so that a later start takes the files as they are."""
        fingerprint, path = "", self.path / "pinned"
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime < max_age_s:
                fingerprint = path.read_text()
            path.unlink()
        return fingerprint

    def _modified(self, name: str) -> float:
        try:
            return (self.path / name).stat().st_mtime
        except FileNotFoundError:
            return 0.0

    @contextlib.contextmanager
    def _address(self, name: str) -> Iterator[str]:
        """A socket's path is limited to 107 bytes, so a deep folder is reached through a descriptor."""
        if len(bytes(self.path / name)) <= MAX_SOCKET_PATH_BYTES:
            yield str(self.path / name)
            return
        folder = os.open(self.path, os.O_RDONLY)
        try:
            yield f"/proc/self/fd/{folder}/{name}"
        finally:
            os.close(folder)


def remove_abandoned(root: Path) -> None:
    """Each upgrade or changed setting leaves a folder. Locking it keeps out whoever is about to lease it."""
    for path in root.glob("engine-" + "[0-9a-f]" * 16):
        with contextlib.suppress(OSError):
            idle_s = min(time.time() - path.stat().st_mtime, EngineDir(path).silence_s())
            if idle_s > ABANDONED_S and (lock := FileLock.try_exclusive(path)):
                with contextlib.closing(lock):
                    if lock.is_on(path) and not any(map(is_held, path.glob("*.lock"))):
                        shutil.rmtree(path)
