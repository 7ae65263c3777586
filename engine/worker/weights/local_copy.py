"""Where the model lies on the worker's own host, which in a cluster need not be the engine's."""

import os
import socket
from pathlib import Path

from headrace.bridge.errors import ModelError
from headrace.engine.checkpoints.folder import snapshot_of
from headrace.engine.checkpoints.gguf_paths import is_gguf
from headrace.engine.checkpoints.spec import Report
from headrace.engine.protocol import Load


def find_local_copy(load: Load, report: Report) -> Path:
    """Downloads the engine's revision of a hub model, if it is not here yet."""
    model, engines_copy = load.settings.model, Path(load.folder)
    if not load.settings.ray_address:
        return engines_copy
    host = f"{socket.gethostname()} ({load.host})"
    if os.path.isabs(model):
        if not engines_copy.exists():
            kind = "file" if is_gguf(engines_copy) else "folder"
            raise ModelError(f"The host {host} has no {kind} {model}. Put the model at that path on every host.")
        return engines_copy

    from headrace.engine.checkpoints.download import fetch_snapshot  # slow to import, and only a cluster needs it

    return fetch_snapshot(model, report, lambda folder: None, (snapshot_of(engines_copy) or engines_copy).name)
