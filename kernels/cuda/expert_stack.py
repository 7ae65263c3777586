"""One layer of every expert, in tensors that a single launch can index by expert."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from headrace.kernels.cuda import layers
from headrace.kernels.cuda.int4 import Int4Matrix
from headrace.kernels.cuda.layers import ExpertMatrix
from headrace.kernels.layer_rows import count_outputs, join
from headrace.kernels.layer_weights import ExpertWeight
from headrace.kernels.reference import ExpertLayers


@dataclass(frozen=True)
class ExpertStack:
    matrices: ExpertMatrix  # each of its tensors has one more dimension in front, for the experts
    count: int
    outputs: int  # of one expert; a gate and its up both count


def pack(
    experts: Iterable[Sequence[ExpertWeight]], count: int, device: torch.device, dtype: torch.dtype
) -> ExpertStack:
    """The stack is filled an expert at a time, so the device never holds the layer twice."""
    stacked: dict[str, Any] = {}
    for index, parts in zip(range(count), experts, strict=True):
        weight = join(parts)
        matrix = layers.pack_expert(weight, device, dtype)
        for name, tensor in _tensors(matrix).items():
            if name not in stacked:
                stacked[name] = _allocate(name, tensor, count)
            stacked[name][index] = tensor
    return ExpertStack(replace(matrix, **stacked), count, count_outputs(weight))


def unpack(stack: ExpertStack) -> ExpertLayers:
    def expert(index: int) -> ExpertMatrix:
        views: dict[str, Any] = {name: tensor[index] for name, tensor in _tensors(stack.matrices).items()}
        return replace(stack.matrices, **views)

    return ExpertLayers(tuple(layers.unpack_expert(expert(index)) for index in range(stack.count)))


def orders_of(stack: ExpertStack) -> Tensor | None:
    return stack.matrices.order if isinstance(stack.matrices, Int4Matrix) else None


def _tensors(matrix: ExpertMatrix) -> dict[str, Tensor]:
    return {name: value for name, value in vars(matrix).items() if isinstance(value, Tensor)}


def _allocate(name: str, like: Tensor, count: int) -> Tensor:
    """An expert that lacks an order or a bias, where another has one, keeps one that changes nothing."""
    if name == "order":
        return torch.arange(len(like), dtype=like.dtype, device=like.device).repeat(count, 1)
    return like.new_zeros(count, *like.shape)
