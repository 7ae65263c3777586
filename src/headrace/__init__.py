"""Serve a language model from Flask: any number of threads, one batching engine."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"

__all__ = [
    "Chunk",
    "ClientDisconnected",
    "Completion",
    "Conflict",
    "EngineUnreachable",
    "GenerationFailed",
    "Headrace",
    "HeadraceError",
    "InvalidRequest",
    "InvalidSettings",
    "Job",
    "ModelError",
    "NeedsRedis",
    "NotFound",
    "Overloaded",
    "PromptTooLong",
    "RequestTimeout",
    "RequestTooLarge",
    "Unauthorized",
    "Unavailable",
    "Usage",
    "create_app",
]

if TYPE_CHECKING:
    from headrace.bridge.errors import (
        ClientDisconnected,
        Conflict,
        EngineUnreachable,
        GenerationFailed,
        HeadraceError,
        InvalidRequest,
        InvalidSettings,
        ModelError,
        NeedsRedis,
        NotFound,
        Overloaded,
        PromptTooLong,
        RequestTimeout,
        RequestTooLarge,
        Unauthorized,
        Unavailable,
    )
    from headrace.bridge.redis.jobs import Job
    from headrace.bridge.results import Chunk, Completion, Usage
    from headrace.gateway.app import create_app
    from headrace.gateway.extension import Headrace
else:

    def __getattr__(name: str) -> object:
        """Names load on first use, so that the engine's processes import no Flask."""
        if name in __all__:
            for home in ("bridge.errors", "bridge.results", "gateway.extension", "gateway.app", "bridge.redis.jobs"):
                module = importlib.import_module(f"{__name__}.{home}")
                if hasattr(module, name):
                    return getattr(module, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
