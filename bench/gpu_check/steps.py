"""Inputs for the attention kernels."""

import math

import torch
from torch import Tensor

from gpu_check.sizes import Model
from gpu_check.timing import DEVICE
from headrace.kernels.interface import BLOCK_SIZE, Attention, Batch, Count


def attention_layer(model: Model, positions: int) -> Attention:
    angles = math.pi * torch.randn(positions, model.head_dim // 2, device=DEVICE)
    return Attention(model.heads, model.kv_heads, model.head_dim, model.head_dim**-0.5, angles.cos(), angles.sin())


def even_batch(tables: Tensor, new_tokens: int) -> Batch:
    """Each row of `tables` is a sequence that fills its blocks, and of which the last `new_tokens` are new."""
    sequences, context = len(tables), tables.shape[1] * BLOCK_SIZE
    positions = torch.arange(context - new_tokens, context, dtype=torch.int32, device=DEVICE)
    return Batch(
        tokens=Count(sequences * new_tokens),
        sequences=Count(sequences),
        positions=positions.repeat(sequences),
        slots=slots_of(tables)[:, -new_tokens:].flatten().contiguous(),
        query_starts=torch.arange(sequences + 1, dtype=torch.int32, device=DEVICE) * new_tokens,
        context_lens=torch.full((sequences,), context, dtype=torch.int32, device=DEVICE),
        block_tables=tables,
    )


def slots_of(tables: Tensor) -> Tensor:
    """[sequences, positions]"""
    return (tables[..., None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE, dtype=torch.int32, device=DEVICE)).flatten(1)
