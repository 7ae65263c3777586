"""A worker's weights: from the cache of packed ones if they are there, and otherwise from the checkpoint."""

import hashlib
import threading
from pathlib import Path
from typing import Any

import torch

from headrace.engine.checkpoints.sharding import blocks_of
from headrace.engine.checkpoints.spec import Report
from headrace.engine.protocol import Load
from headrace.engine.worker.model.decoder import Model
from headrace.engine.worker.model.loader import Weights, read_weights
from headrace.engine.worker.weights.checkpoint import Checkpoint
from headrace.engine.worker.weights.packed_file import VERSION, Contents
from headrace.engine.worker.weights.weight_cache import CacheEntry, remove_unused
from headrace.kernels.interface import Int8Weight, Kernels
from headrace.sources import source_digest

LEAST_CACHED_BYTES = 64 << 20  # less is packed in a moment
WRITER = "weight cache"  # the name of its thread


def model_of(load: Load, weights: Weights) -> Model:
    blocks = blocks_of(load.decoder, load.rank, load.settings.tensor_parallel)
    return Model(load.decoder, blocks, weights, load.cache_layouts()[0], load.max_model_len)


def load_weights(load: Load, kernels: Kernels[Any, Any], checkpoint: Checkpoint, report: Report) -> Weights:
    """Only the CPU back end's are cached: a GPU takes weights much as they are stored."""
    if kernels.name != "cpu":
        return _pack(load, kernels, checkpoint)
    remove_unused()
    if not (limit_bytes := load.settings.weight_cache_bytes):
        return _pack(load, kernels, checkpoint)

    from headrace.kernels.cpu.pages import Arena  # its package imports Numba, which other back ends do without

    entry, threads = _entry(load, checkpoint), getattr(kernels, "threads", 1)
    if stored := entry.read(Arena().take, threads, lambda done: report(f"loading weights: {done}%, from the cache")):
        return stored
    weights = _pack(load, kernels, checkpoint)
    contents = Contents(weights)
    # Ranks that do not fit together would evict each other at every start.
    fits = LEAST_CACHED_BYTES <= contents.num_bytes <= limit_bytes // load.host_ranks
    if fits and checkpoint.stamps() == checkpoint.first_stamps:
        threading.Thread(target=entry.write, args=(contents, limit_bytes), name=WRITER, daemon=True).start()
    return weights


def _pack(load: Load, kernels: Kernels[Any, Any], checkpoint: Checkpoint) -> Weights:
    size, quantize = load.settings.tensor_parallel, Int8Weight.of if load.settings.quantization else None
    return read_weights(kernels, load.decoder, checkpoint, load.rank, size, quantize)


def _entry(load: Load, checkpoint: Checkpoint) -> CacheEntry:
    """The name says what was asked for, and the key adds what can change under it: the files and our code."""
    from headrace.kernels.cpu import target

    settings = load.settings
    asked = checkpoint.folder.resolve(), load.decoder, load.rank, settings.tensor_parallel, settings.quantization
    name = _digest(asked, VERSION, Path(__file__).resolve(), target.CPU_FEATURES, target.LANES)
    code = source_digest("engine/checkpoints", "engine/worker/model", "engine/worker/weights", "kernels")
    return CacheEntry(name, _digest(name, checkpoint.first_stamps, torch.__version__, code))


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]
