"""How large a KV pool a worker would get, found with the worker's own code on blank weights."""

import math
from dataclasses import dataclass
from typing import Any

import msgspec
import torch
from torch import Tensor

from headrace.bridge.errors import ModelError
from headrace.engine.models.layers import load_model
from headrace.engine.models.spec import DecoderSpec
from headrace.engine.models.weights import Checkpoint
from headrace.engine.worker.cuda_executor import CudaExecutor
from headrace.engine.worker.cuda_memory import GpuMemory
from headrace.engine.worker.memory import bytes_per_block, count_blocks, free_memory_bytes
from headrace.engine.worker.protocol import Load
from headrace.kernels.interface import Kernels
from headrace.kernels.reference import ReferenceKernels


@dataclass(frozen=True)
class Fit:
    weight_bytes: int
    num_blocks: int
    warnings: tuple[str, ...]


class BlankCheckpoint(Checkpoint):
    """Holds every tensor that is required, as zeros that take no memory, and none that is optional."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._zero = torch.zeros((), dtype=dtype)
        self.num_bytes = 0

    def __contains__(self, name: str) -> bool:
        return False

    def read(self, name: str, *shape: int) -> Tensor:
        self.num_bytes += math.prod(shape) * self._zero.itemsize
        return self._zero.expand(shape)


def fit_on_gpu(load: Load, kernels: Kernels[Any, Any], memory: GpuMemory, can_capture: bool) -> Fit:
    """Takes the memory for a moment, since only the driver knows what kernels and graphs need. Raises ModelError."""
    checkpoint = BlankCheckpoint(kernels.dtype)
    with memory.needed_for("the weights"):
        model = load_model(kernels, load.decoder, checkpoint, load.max_model_len)
    executor = CudaExecutor(load, kernels, model, memory, lambda line: None, can_capture=can_capture)
    return Fit(checkpoint.num_bytes, executor.num_blocks, executor.warnings)


def fit_on_cpu(load: Load, kernels: Kernels[Any, Any]) -> Fit:
    """Takes no memory, since running short of it would end some process. Raises ModelError."""
    spec = load.decoder
    # The tuned back end keeps weights as they are stored.
    dtype = kernels.dtype if isinstance(kernels, ReferenceKernels) else getattr(torch, spec.stored_dtype)
    with_one, with_two = (_weight_bytes(spec, num_layers, dtype) for num_layers in (1, 2))
    weight_bytes, free_bytes = with_one + (spec.num_layers - 1) * (with_two - with_one), free_memory_bytes()
    if weight_bytes >= free_bytes:
        raise ModelError(
            f"The weights take {size_text(weight_bytes)}, but only {size_text(free_bytes)} of memory are free. "
            "Free some, or use a smaller model."
        )
    block_bytes, left_bytes = bytes_per_block(spec, kernels.dtype.itemsize), free_bytes - weight_bytes
    num_blocks = count_blocks(block_bytes, load.settings.kv_cache_bytes, left_bytes)
    too_large = f"The weights leave {size_text(left_bytes)}, which the KV pool can outgrow. Lower kv_cache_bytes."
    return Fit(weight_bytes, num_blocks, (too_large,) if num_blocks * block_bytes > left_bytes else ())


def size_text(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.1f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.1f} MiB"


def _weight_bytes(spec: DecoderSpec, num_layers: int, dtype: torch.dtype) -> int:
    checkpoint = BlankCheckpoint(dtype)
    load_model(ReferenceKernels("meta"), msgspec.structs.replace(spec, num_layers=num_layers), checkpoint, 1)
    return checkpoint.num_bytes
