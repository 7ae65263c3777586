"""Which apps each check of `@llm.authenticate` guards."""

import inspect
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
from weakref import WeakSet

from flask import Flask

logger = logging.getLogger("headrace")

Check = Callable[[], object]


@dataclass(eq=False)
class _Registration:
    check: Check
    factory: CodeType | None  # the function that was building an app, if one was
    apps: WeakSet[Flask]
    is_bound: bool  # Until the extension knows that app, the check guards all.


class AuthChecks:
    """A check that a function registers while it builds one app guards that app. Any other guards them all.

    The decorator is not told the app, and the order of calls does not say it either: a factory may register before or
    after `init_app`, and may import a module whose check is meant for every app. So the callers' variables decide.
    """

    def __init__(self) -> None:
        self._registrations: list[_Registration] = []
        self._apps: WeakSet[Flask] = WeakSet()
        self._newest_id = 0
        self._warned: WeakSet[Flask] = WeakSet()

    def add(self, check: Check) -> None:
        factory, apps = next(((frame.f_code, apps) for frame in _functions() if (apps := _apps_in(frame))), (None, []))
        is_known = len(apps) == 1 and apps[0] in self._apps
        if len(apps) != 1 or (is_known and id(apps[0]) != self._newest_id):
            factory, apps, is_known = None, [], False
        self._registrations.append(_Registration(check, factory, WeakSet(apps), is_known))

    def add_app(self, app: Flask) -> None:
        """A function that goes on to make further apps was no factory of one, so its checks guard those too."""
        self._apps.add(app)
        self._newest_id = id(app)
        for each in self._registrations:
            if app in each.apps:
                each.is_bound = True
            elif any(frame.f_code is each.factory and set(_apps_in(frame)) & set(each.apps) for frame in _functions()):
                each.apps.add(app)

    def of(self, app: Flask) -> list[Check]:
        guards_all = app not in self._apps  # It has the blueprint without `init_app`.
        checks = [each.check for each in self._registrations if guards_all or not each.is_bound or app in each.apps]
        if len(checks) < len(self._registrations) and app not in self._warned:
            self._warned.add(app)
            self._warn_of_missing(app, checks)
        return checks

    def _warn_of_missing(self, app: Flask, checks: list[Check]) -> None:
        """A check that a factory registers only on its first run may be meant for all apps."""
        own = [_code_of(check) for check in checks]
        missing = [each.check for each in self._registrations if _code_of(each.check) not in own]
        for name in dict.fromkeys(getattr(check, "__qualname__", type(check).__name__) for check in missing):
            logger.warning(
                "The check %s does not guard the app %r, as @llm.authenticate registered it while another app was "
                "being built. To guard every app, register it at module level.",
                name,
                app.name,
            )


def _code_of(check: Check) -> object:
    """The same for the functions that one `def` makes on each run of a factory."""
    return getattr(inspect.unwrap(check), "__code__", check)


def _functions() -> Iterator[FrameType]:
    """The running functions outside this module, innermost first, as far as the nearest module's own code."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "<module>":
        if frame.f_globals is not globals():
            yield frame
        frame = frame.f_back


def _apps_in(frame: FrameType) -> list[Flask]:
    """Among its variables, and in their lists and dicts. Unlike `isinstance`, `type` leaves proxies alone."""
    values = list(frame.f_locals.values())
    for value in values.copy():
        if type(value) in (list, tuple, set, dict):
            values += value.values() if type(value) is dict else value
    return list({value for value in values if issubclass(type(value), Flask)})
