"""Refusing a model that cannot fit, before any of its weights are read."""

import math
from pathlib import Path

import torch

from headrace.bridge.errors import ModelError
from headrace.engine.checkpoints.blocks.weights import (
    LinearSpec,
    NormSpec,
    OutputSpec,
    StackSpec,
    TableSpec,
    VectorSpec,
    WeightSpec,
)
from headrace.engine.checkpoints.folder import weight_names
from headrace.engine.checkpoints.sharding import blocks_of
from headrace.engine.host_memory import free_memory_bytes, memory_limit_bytes
from headrace.engine.protocol import Load
from headrace.engine.worker.memory import size_text
from headrace.engine.worker.model.loader import weight_specs
from headrace.kernels.interface import MXFP4_GROUP


def rank_weight_bytes(load: Load, folder: Path, device: torch.device) -> int:
    """An even share of the files. Ranks that repeat a KV head or take an odd group hold a little more."""
    is_wide = device.type == "cpu" and load.decoder.stored_dtype == "float32"
    declared_bytes = declared_weight_bytes(load, 4 if is_wide else 2)
    if load.settings.quantization:
        return declared_bytes
    stored_bytes = sum((folder / name).stat().st_size for name in weight_names(folder))
    if device.type == "cuda" and load.decoder.stored_dtype == "float32":
        stored_bytes //= 2
    share = stored_bytes // load.settings.tensor_parallel
    # The files may hold more than the language model, but only they tell which layers an int4 release left dense.
    return share if load.decoder.quantization else min(share, declared_bytes)


def declared_weight_bytes(load: Load, item_bytes: int) -> int:
    """One rank's, counted from its blocks. `item_bytes` is the size of a number that is not quantised."""
    specs = weight_specs(blocks_of(load.decoder, load.rank, load.settings.tensor_parallel))
    return sum(_weight_bytes(load, spec, item_bytes) for spec in specs.values())


def _weight_bytes(load: Load, spec: WeightSpec, item_bytes: int) -> int:
    match spec:
        case NormSpec():
            return spec.width * item_bytes * (2 if spec.kind == "layer" else 1)
        case TableSpec():
            return len(spec.rows) * spec.shape[1] * item_bytes
        case OutputSpec() if load.settings.quantization:
            return spec.table.padded_rows * _row_bytes(load, spec.table.shape[1], item_bytes)
        case OutputSpec():
            return 0 if spec.tied_to else _weight_bytes(load, spec.table, item_bytes)
        case VectorSpec():
            return (sum(map(len, spec.rows)) or spec.shape[0]) * math.prod(spec.shape[1:]) * item_bytes
        case StackSpec():
            inputs = spec.shape[1]
            row_bytes = inputs // 2 + inputs // MXFP4_GROUP if spec.is_mxfp4 else _row_bytes(load, inputs, item_bytes)
            return len(spec.experts) * spec.num_outputs * (row_bytes + spec.bias * item_bytes)
        case LinearSpec() if spec.is_precise:
            return spec.num_outputs * (len(spec.inputs) + spec.parts[0].bias) * item_bytes
        case LinearSpec():
            return spec.num_outputs * (_row_bytes(load, len(spec.inputs), item_bytes) + spec.parts[0].bias * item_bytes)


def _row_bytes(load: Load, num_inputs: int, item_bytes: int) -> int:
    if int4 := load.decoder.quantization:
        num_groups, group_size = int4.groups_of(num_inputs)
        return num_groups * (group_size // 2 + 3)  # with a zero and a scale
    return num_inputs + 4 if load.settings.quantization else num_inputs * item_bytes


def check_host_room(load: Load, weight_bytes: int) -> None:
    """`weight_bytes` are one rank's. Other replicas may be loaded already, so they count against the limit alone."""
    settings, replica_bytes = load.settings, weight_bytes * load.host_ranks
    if replica_bytes >= (free_bytes := free_memory_bytes()):
        shares = f" ({size_text(weight_bytes)} for each of {load.host_ranks} ranks)" if load.host_ranks > 1 else ""
        raise ModelError(
            f"The weights take {size_text(replica_bytes)} on this host{shares}, but only {size_text(free_bytes)} of "
            "memory are free. Free some, use int8, a quantised (AWQ or GPTQ) release or a smaller model, or split it "
            "over several hosts with tensor_parallel and ray_address."
        )
    if not settings.ray_address and replica_bytes * settings.replicas >= (limit_bytes := memory_limit_bytes()):
        raise ModelError(
            f"The weights take {size_text(replica_bytes)} for each of {settings.replicas} replicas, but this host has "
            f"{size_text(limit_bytes)} of memory. Lower replicas, or use a quantised (AWQ or GPTQ) release."
        )
