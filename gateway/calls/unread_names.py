"""Warns of HEADRACE_* names that nothing reads: a misspelt HEADRACE_API_KEYS leaves a server open."""

import difflib
import logging
import os
import re
from collections.abc import Mapping
from typing import Any

from headrace.bridge.settings import Settings

logger = logging.getLogger("headrace")

PREFIX = "HEADRACE"
_SETTINGS = tuple(name.upper() for name in Settings.__struct_fields__)
_SERVE_FLAGS = ("HOST", "PORT", "WORKERS", "WORKER_CLASS", "WEB_THREADS")
_OF_A_NAMED_EXTENSION = re.compile(rf"{PREFIX}_[A-Z]\w*_({'|'.join(_SETTINGS)})")
_SERVICE_LINK = re.compile(r"(\w+?)_(SERVICE_HOST|SERVICE_PORT\w*|PORT|PORT_\d+_(TCP|UDP|SCTP)\w*)")


class UnreadNames:
    """Of the environment and one app's config. Each is reported once, and never with its value."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.prefixes: list[str] = []  # of the app's extensions
        self._config = config
        self._reported: set[str] = set()
        self._is_done = False

    def warn(self, *, is_final: bool) -> None:
        """Until it `is_final`, a further extension may come and read the names under its own prefix."""
        if self._is_done or not self.prefixes:
            return
        self._is_done = is_final
        known = [f"{prefix}_{setting}" for prefix in self.prefixes for setting in _SETTINGS]
        names = {name for name in (*os.environ, *self._config) if str(name).upper().startswith(f"{PREFIX}_")}
        unread = sorted(name for name in names - self._reported - set(known) if is_final or not _may_be_read(name))
        self._reported.update(unread)
        links = [name for name in unread if _is_service_link(name)]
        if links:
            logger.warning("Ignoring what Kubernetes sets for a service: %s", ", ".join(links))
        for name in unread:
            if name not in links:
                logger.warning("Ignoring %.100r, which is not a setting; %s", name, self._advice(name, known))

    def _advice(self, name: str, known: list[str]) -> str:
        name = name.upper()[:100]
        if (flag := name.removeprefix(f"{PREFIX}_")) in _SERVE_FLAGS:
            return f"`headrace serve` takes it only as the flag --{flag.lower().replace('_', '-')}"
        return f"the nearest is {difflib.get_close_matches(name, known, n=1, cutoff=0)[0]}"


def warn_of_unread_variables() -> None:
    """For a process without an app, which reads the plain prefix alone."""
    names = UnreadNames({})
    names.prefixes.append(PREFIX)
    names.warn(is_final=True)


def _may_be_read(name: str) -> bool:
    return name.removeprefix(f"{PREFIX}_") in _SETTINGS or bool(_OF_A_NAMED_EXTENSION.fullmatch(name))


def _is_service_link(name: str) -> bool:
    match = _SERVICE_LINK.fullmatch(name)
    return match is not None and f"{match[1]}_SERVICE_HOST" in os.environ
