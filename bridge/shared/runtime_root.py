"""The folder `runtime_dir`. A cleaner of /tmp may remove it, or anything in it, at any time."""

import contextlib
import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from headrace.bridge.errors import InvalidSettings
from headrace.bridge.settings import Settings

MAX_REMOVALS = 50  # in the midst of one action

Result = TypeVar("Result")


def runtime_root(settings: Settings) -> Path:
    """Not TMPDIR or XDG_RUNTIME_DIR: a service, a shell and cron must all find the same folder."""
    root = Path(settings.runtime_dir or f"/tmp/headrace-{os.getuid()}").absolute()
    try:
        return in_root(root, lambda: root)
    except OSError as error:
        raise InvalidSettings(f"runtime_dir: cannot use {root}: {error}", param="runtime_dir") from error


def in_root(root: Path, action: Callable[[], Result]) -> Result:
    """Make the folder and run `action`; again if something that it needs is removed meanwhile."""
    for _ in range(MAX_REMOVALS):
        with contextlib.suppress(FileNotFoundError):
            _make_root(root)
            return action()
    _make_root(root)
    return action()


def _make_root(root: Path) -> None:
    """Checked each time, since anyone may take a name in /tmp that has become free."""
    with contextlib.suppress(FileExistsError):
        root.mkdir(mode=0o700, parents=True)
    found = root.lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
        raise PermissionError("it is a link or a file, or belongs to another user")
    if found.st_mode & 0o022:
        raise PermissionError("other users may write to it")
