"""The locks by which engines show that they are on a device, and that they want another to leave it."""

import contextlib
import itertools
import os
from collections import defaultdict
from pathlib import Path

from headrace.bridge.shared.locks import FileLock, is_held
from headrace.bridge.shared.open_files import removed_files
from headrace.bridge.shared.runtime_root import in_root

SEATS = (".owner", ".guest")


class DevicePlace:
    """A GPU, or a model on the CPU. It has one owner, and where memory allows a guest, who is the next owner."""

    def __init__(self, runtime_root: Path, name: str) -> None:
        self.name = name
        self._root = runtime_root
        self._owner_path, self._guest_path = (runtime_root / f"{name}{seat}" for seat in SEATS)
        self._wanted_path = runtime_root / f"{name}.wanted"
        self._wish: FileLock | None = None
        self._seat: tuple[Path, FileLock] | None = None

    @property
    def is_seated(self) -> bool:
        return self._seat is not None

    @property
    def is_owned(self) -> bool:
        return self._seat is not None and self._seat[0] == self._owner_path

    @property
    def is_wishing(self) -> bool:
        return self._wish is not None

    @property
    def is_wanted(self) -> bool:
        """By another engine, which one that wishes itself cannot tell."""
        return self.is_seated and not self.is_wishing and is_held(self._wanted_path)

    def wish(self) -> None:
        """Ask those who are there to leave as soon as nobody uses them."""
        if not (self._wish and self._wish.is_on(self._wanted_path)):
            self._wish = in_root(self._root, lambda: FileLock.shared(self._wanted_path))

    def stop_wishing(self) -> None:
        self._wish = None

    def try_own(self) -> bool:
        if not self.is_owned and self._try_seat(self._owner_path):
            self.stop_wishing()
        return self.is_owned

    def try_join(self) -> bool:
        return self._try_seat(self._guest_path)

    def put_back(self) -> None:
        if self._seat and not self._seat[1].is_on(path := self._seat[0]):
            self._sit(path, in_root(self._root, lambda: FileLock.try_exclusive(path)))
        if self._wish:
            self.wish()

    def _try_seat(self, path: Path) -> bool:
        return self._sit(path, in_root(self._root, lambda: FileLock.try_sole(path)))

    def _sit(self, path: Path, lock: FileLock | None) -> bool:
        if lock:
            os.ftruncate(lock.descriptor, 0)
            os.write(lock.descriptor, str(os.getpid()).encode())
            self._seat = path, lock
        return lock is not None


def residents(runtime_root: Path, pattern: str) -> dict[str, list[int]]:
    """The pids of the engines at each place whose name matches. 0 is one that has not yet written its pid."""
    listed = []
    with contextlib.suppress(FileNotFoundError):
        listed = [(path, path) for path in runtime_root.glob(f"{pattern}.*")]
    found = defaultdict(list)
    # Twice, as a file may be removed or put back in between.
    for path, way in itertools.chain(listed, removed_files(runtime_root, f"{pattern}.*"), listed):
        if path.suffix in SEATS and is_held(way):
            with contextlib.suppress(FileNotFoundError):
                found[path.stem].append(int(way.read_text() or 0))
    return {name: list(dict.fromkeys(pids)) for name, pids in found.items()}
