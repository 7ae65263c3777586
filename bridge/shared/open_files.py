"""The files that this user's processes hold open, as /proc shows them.

A file that was removed lives on while it is open, with its lock, and /proc is the one way to reach it.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

import psutil

REMOVED = " (deleted)"

ProcessFilter = Callable[[int], bool]


def any_process(pid: int) -> bool:
    return True


def may_be_engine(pid: int) -> bool:
    """Spares a search the thousands of sockets of a web worker."""
    return b"engine" in Path(f"/proc/{pid}/cmdline").read_bytes()


def holders_of(path: Path, among: ProcessFilter) -> set[int]:
    """The processes that have it open, even if it has been removed since."""
    wanted = os.path.realpath(path)
    return {pid for pid, _, target in _descriptors(among) if target.removesuffix(REMOVED) == wanted}


def removed_files(folder: Path, pattern: str, among: ProcessFilter = may_be_engine) -> Iterator[tuple[Path, Path]]:
    """Each one's former path, and a path that leads to it until the next is yielded."""
    prefix = os.path.join(os.path.realpath(folder), "")
    for _, link, target in _descriptors(among):
        name = target.removeprefix(prefix).removesuffix(REMOVED)
        if target != f"{prefix}{name}{REMOVED}" or not fnmatchcase(name, pattern):
            continue
        try:
            descriptor = os.open(link, os.O_PATH)
        except OSError:
            continue
        try:
            own_link = Path(f"/proc/self/fd/{descriptor}")
            if os.readlink(own_link) == target:  # its holder may have reused the number meanwhile
                yield folder / name, own_link
        finally:
            os.close(descriptor)


def ways_to(path: Path, among: ProcessFilter = may_be_engine) -> Iterator[Path]:
    """The path, then the files that were removed from it, then the path again, in case one was just put back."""
    yield path
    for _, way in removed_files(path.parent, path.name, among):
        yield way
    yield path


def _descriptors(among: ProcessFilter) -> Iterator[tuple[int, str, str]]:
    """A pid, the link of one of its descriptors, and that link's target."""
    for pid in psutil.pids():
        try:
            is_chosen = os.stat(f"/proc/{pid}").st_uid == os.getuid() and among(pid)
            numbers = os.listdir(f"/proc/{pid}/fd") if is_chosen else []
        except OSError:
            continue
        for number in numbers:
            link, target = f"/proc/{pid}/fd/{number}", ""
            with contextlib.suppress(OSError):
                target = os.readlink(link)
            if target.startswith("/"):
                yield pid, link, target
