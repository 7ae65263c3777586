"""Checks on the keys of a config. Errors read on from the name of its file."""

from collections.abc import Mapping
from typing import Any


class Unsupported(Exception):
    """A valid config that the decoder would run wrongly."""


def positive(config: Any, key: str) -> float:
    if not (value := float(getattr(config, key))) > 0:
        raise ValueError(f"{key} is {value}, but it must be positive")
    return value


def require_off(values: Mapping[str, Any], *keys: str) -> None:
    for key in keys:
        if values.get(key):
            raise Unsupported(f"sets {key}, which is not supported for this model")


def require_on(values: Mapping[str, Any], *keys: str) -> None:
    for key in keys:
        if values.get(key) is False:
            raise Unsupported(f"turns {key} off, which is not supported")
