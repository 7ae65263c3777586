"""Locks by `flock`: the kernel releases them at any exit, so none is ever stale. A file goes only with its folder."""

import fcntl
import os
import weakref
from pathlib import Path
from typing import Self


class FileLock:
    """Held until every copy of its descriptor is closed, so a forked child holds it too."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._finalizer = weakref.finalize(self, os.close, descriptor)
        self._finalizer.atexit = False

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

    def is_on(self, path: Path) -> bool:
        """False once something has removed or replaced the file."""
        try:
            return self._finalizer.alive and os.path.samestat(os.fstat(self.descriptor), path.stat())
        except FileNotFoundError:
            return False

    def close(self) -> None:
        self._finalizer()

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


def _open(path: Path) -> int:
    """A path with a suffix is a lock file, made on demand; one without is a folder."""
    return os.open(path, os.O_RDWR | os.O_CREAT if path.suffix else os.O_RDONLY, 0o600)
