"""Locks by `flock`: the kernel releases them at any exit, so none is ever stale. One outlasts its file's removal."""

import fcntl
import os
import weakref
from pathlib import Path
from typing import Self

from headrace.bridge.shared.open_files import any_process, ways_to


class HeldFile:
    """An open file, which other processes can reach through /proc should it be removed."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._finalizer = weakref.finalize(self, os.close, descriptor)
        self._finalizer.atexit = False

    def is_on(self, path: Path) -> bool:
        """False once something has removed or replaced the file."""
        try:
            return self._finalizer.alive and os.path.samestat(os.fstat(self.descriptor), path.stat())
        except FileNotFoundError:
            return False

    def close(self) -> None:
        self._finalizer()


class FileLock(HeldFile):
    """Held until every copy of its descriptor is closed, so a forked child holds it too."""

    @classmethod
    def shared(cls, path: Path) -> Self:
        """Others take these paths exclusively only to test or remove them, so this hardly waits."""
        lock = cls(_open(path))
        fcntl.flock(lock.descriptor, fcntl.LOCK_SH)
        return lock

    @classmethod
    def try_exclusive(cls, path: Path) -> Self | None:
        lock = cls(_open(path))
        try:
            fcntl.flock(lock.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            return None
        return lock

    @classmethod
    def try_sole(cls, path: Path) -> Self | None:
        """Like `try_exclusive`, but it also fails while an engine holds a lock that was removed from this path."""
        lock = cls.try_exclusive(path)
        if lock and any(not lock.is_on(way) and is_held(way) for way in ways_to(path)):
            lock.release()
            return None
        return lock

    def release(self) -> None:
        """Unlike `close`, this also takes the lock from any child that was forked meanwhile."""
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        self.close()


def is_held(path: Path) -> bool:
    try:
        lock = FileLock.try_exclusive(path)
    except FileNotFoundError:
        return False
    if lock is None:
        return True
    lock.release()
    return False


def is_held_anywhere(path: Path) -> bool:
    """Also if its file has been removed. Slow when it is not held, as it then searches every process."""
    return any(map(is_held, ways_to(path, any_process)))


def _open(path: Path) -> int:
    """A path with a suffix is a lock file, made on demand; one without is a folder, or a way to a removed file."""
    return os.open(path, os.O_RDWR | os.O_CREAT if path.suffix else os.O_RDONLY, 0o600)
