"""Refusing a model that cannot fit, before any of its weights are read."""

from pathlib import Path

import torch

from headrace.bridge.errors import ModelError
from headrace.engine.checkpoints.folder import weight_names
from headrace.engine.protocol import Load
from headrace.engine.worker.memory import free_memory_bytes, memory_limit_bytes, size_text
from headrace.engine.worker.model.shapes import shapes_of


def rank_weight_bytes(load: Load, folder: Path, device: torch.device) -> int:
    """An even share of the files. Ranks that repeat a KV head or take an odd group hold a little more."""
    if load.settings.quantization:
        is_wide = device.type == "cpu" and load.decoder.stored_dtype == "float32"
        return int8_weight_bytes(load, 4 if is_wide else 2)
    stored_bytes = sum((folder / name).stat().st_size for name in weight_names(folder))
    if device.type == "cuda" and load.decoder.stored_dtype == "float32":
        stored_bytes //= 2
    return stored_bytes // load.settings.tensor_parallel


def int8_weight_bytes(load: Load, table_item_bytes: int) -> int:
    """One rank's codes, scales and embedding tables. Norms and biases are too small to count."""
    spec = load.decoder
    shapes = shapes_of(spec, rank=load.rank, size=load.settings.tensor_parallel)
    layer_bytes = sum((2 if shape.activation else 1) * shape.outputs * (shape.inputs + 4) for shape in shapes.linears)
    num_tokens = shapes.table_rows or spec.vocab_size
    num_positions = spec.max_positions if spec.architecture.names.positions else 0
    table_bytes = (num_tokens + num_positions) * spec.hidden_size * table_item_bytes
    return spec.num_layers * layer_bytes + num_tokens * (spec.hidden_size + 4) + table_bytes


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
