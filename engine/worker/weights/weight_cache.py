"""The folder of packed weights, and the bounds on what the cache keeps. Any fault here is only a miss."""

import fcntl
import logging
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from headrace.engine.cache_folder import cache_folder
from headrace.engine.worker.weights.packed_file import Contents, PackedFile, Unusable

logger = logging.getLogger("headrace")

UNUSED_S = 30 * 86400
LEAST_FREE_BYTES = 2 << 30  # left on the disk
SUFFIX = ".weights"
DRAFTS = "drafts"  # a folder for the entry that is being written, since safetensors picks a name of its own for it


@dataclass(frozen=True)
class CacheEntry:
    """One rank's weights. A file under this name with another `key` is out of date, and gets replaced."""

    name: str
    key: str

    @property
    def path(self) -> Path:
        return cache_folder() / "weights" / (self.name + SUFFIX)

    def read(
        self, take: Callable[[int], Tensor], threads: int, advance: Callable[[int], None]
    ) -> dict[str, Any] | None:
        """None for a miss."""
        if not os.path.isfile(self.path):
            return None
        try:
            if (file := PackedFile(self.path)).index.key != self.key:
                return None
            with suppress(OSError):
                os.utime(self.path)  # its last use
            return file.read(take, threads, advance)
        except Exception as error:  # whatever it is, the checkpoint can still be read
            logger.warning("Loading the checkpoint, since %s cannot be used: %s.", self.path, error)
            with suppress(OSError):
                self.path.unlink()
            return None

    def write(self, contents: Contents, limit_bytes: int) -> None:
        """Writers take turns, so the limit holds among them, and a killed one's draft is the next one's."""
        folder = self.path.parent
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with (folder / "lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not self._is_stored():  # by another replica
                    self._replace(contents, limit_bytes)
        except OSError as error:
            logger.warning(
                "The packed weights are not cached (%s). Set XDG_CACHE_HOME, or weight_cache_bytes to 0.", error
            )

    def _is_stored(self) -> bool:
        with suppress(OSError, ValueError, Unusable):
            return self.path.is_file() and PackedFile(self.path).index.key == self.key
        return False

    def _replace(self, contents: Contents, limit_bytes: int) -> None:
        folder, drafts = self.path.parent, self.path.with_name(DRAFTS)
        shutil.rmtree(drafts, ignore_errors=True)
        self.path.unlink(missing_ok=True)
        _evict(folder, limit_bytes - contents.num_bytes)
        if shutil.disk_usage(folder).free < contents.num_bytes + LEAST_FREE_BYTES:
            raise OSError(f"they would leave less than {LEAST_FREE_BYTES >> 30} GiB free in {folder}")
        try:
            drafts.mkdir()
            contents.write(drafts / self.name, self.key)
            (drafts / self.name).replace(self.path)
        finally:
            shutil.rmtree(drafts, ignore_errors=True)


def remove_unused() -> None:
    """Weights, a killed writer's draft, and kernels. Each start that uses a folder of kernels rewrites its lock."""
    oldest = time.time() - UNUSED_S
    with suppress(OSError):
        for lock in list(cache_folder().glob("cpu-*/lock")):
            if lock.stat().st_mtime < oldest:
                shutil.rmtree(lock.parent, ignore_errors=True)
        for path in list(cache_folder().glob("weights/**/*")):
            if path.is_file() and path.name != "lock" and path.stat().st_mtime < oldest:
                path.unlink()


def _evict(folder: Path, room_bytes: int) -> None:
    """Keep the most recently used entries, as far as they fit. A reader of a removed one reads on."""
    entries = []
    for path in folder.glob(f"*{SUFFIX}"):
        with suppress(FileNotFoundError):
            entries.append((path.stat(), path))
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        room_bytes -= status.st_size
        if room_bytes < 0:
            path.unlink(missing_ok=True)
