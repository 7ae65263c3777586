"""Where the model lies on the worker's own host, which in a cluster need not be the engine's."""

import os
import socket
from pathlib import Path

from headrace.bridge.errors import ModelError
from headrace.engine.checkpoints.spec import Report
from headrace.engine.protocol import Load


def find_local_copy(load: Load, report: Report) -> Path:
    """Downloads the engine's revision of a hub model, if it is not here yet."""
    model, engines_copy = load.settings.model, Path(load.folder)
    if not load.settings.ray_address:
        return engines_copy
    host = f"{socket.gethostname()} ({load.host})"
    if os.path.isabs(model):
        if not engines_copy.is_dir():
            raise ModelError(f"The host {host} has no folder {model}. Put the model at that path on every host.")
        return engines_copy

    from headrace.engine.checkpoints.download import fetch_snapshot  # slow to import, and only a cluster needs it

    return fetch_snapshot(model, report, lambda folder: None, engines_copy.name)  # a snapshot is named for its commit
