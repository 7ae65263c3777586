"""One rank's weights, made of zeros by the worker's own loader."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from headrace.engine.checkpoints.quantization import Quantization
from headrace.engine.protocol import Load
from headrace.engine.worker.model.loader import Weights, read_weights
from headrace.engine.worker.weights.checkpoint import Checkpoint
from headrace.kernels.interface import Int4Weight, Int8Weight, Kernels, Weight


def load_blank_weights(load: Load, kernels: Kernels[Any, Any]) -> Weights:
    int4, checkpoint = load.decoder.quantization, BlankCheckpoint(kernels.dtype)
    quantize = partial(_blank_int4, int4) if int4 else _blank_int8 if load.settings.quantization else None
    return read_weights(kernels, load.decoder, checkpoint, load.rank, load.settings.tensor_parallel, quantize)


def _blank_int8(weight: Weight) -> Int8Weight:
    codes = torch.zeros((), dtype=torch.int8).expand(weight.matrix.shape)
    return Int8Weight(codes, torch.zeros(len(codes)), weight.bias)


def _blank_int4(quantization: Quantization, weight: Weight) -> Int4Weight:
    outputs, inputs = weight.matrix.shape
    num_groups, group_size = quantization.groups_of(inputs)
    columns = torch.arange(num_groups * group_size, dtype=torch.int32)
    codes = torch.zeros((outputs, len(columns) // 2), dtype=torch.uint8)
    zeros, scales = (torch.zeros((outputs, num_groups), dtype=dtype) for dtype in (torch.uint8, torch.float16))
    order = columns.where(columns < inputs, -1) if len(columns) > inputs else None
    return Int4Weight(codes, zeros, scales, group_size, order, weight.bias)


class BlankCheckpoint(Checkpoint):
    """Holds every tensor that is required, as zeros that take no memory, and none that is optional."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._zero = torch.zeros((), dtype=dtype)

    def __contains__(self, name: str) -> bool:
        return False

    def expect_share(self, share: float) -> None:
        """There is no progress to report."""

    def read(self, name: str, *shape: int, rows: range | None = None, columns: range | None = None) -> Tensor:
        num_rows = shape[0] if rows is None else len(rows)
        num_columns = math.prod(shape[1:]) if columns is None else len(columns)
        return self._zero.expand((num_rows, num_columns)[: len(shape)])

    def read_bytes(self, name: str, *shape: int, rows: range | None = None) -> Tensor:
        return self.read(name, *shape, rows=rows).to(torch.uint8)
