"""The reader for a model's files, whichever format they have."""

from pathlib import Path

from headrace.engine.checkpoints.gguf_paths import is_gguf
from headrace.engine.checkpoints.spec import Report
from headrace.engine.worker.weights.checkpoint import Checkpoint


def checkpoint_at(folder: Path, report: Report) -> Checkpoint:
    if not is_gguf(folder):
        return Checkpoint(folder, report)
    from headrace.engine.worker.weights.gguf_checkpoint import GgufCheckpoint  # slow to import

    return GgufCheckpoint(folder, report)
