"""A gunicorn master has imported part of headrace, and its workers import the rest from whatever is on disk."""

import contextlib
import importlib
import sys

from headrace.sources import build_id, source_digest


def _code_on_disk() -> str:
    with contextlib.suppress(OSError):  # an upgrade may rename a folder
        return build_id() + source_digest("gateway")
    return ""


IMPORTED_CODE = _code_on_disk()


def forget_outdated_modules() -> None:
    """In a new worker, so that it runs the new release whole rather than a mixture. A preloaded app keeps the old."""
    if "headrace.gateway.extension" not in sys.modules and _code_on_disk() != IMPORTED_CODE:
        for name in [name for name in sys.modules if name.partition(".")[0] == "headrace"]:
            del sys.modules[name]
        importlib.invalidate_caches()
