"""One rank's weights, made of zeros by the worker's own loader."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from headrace.engine.checkpoints.quantization import Quantization
from headrace.engine.protocol import Load
from headrace.engine.worker.model.loader import Weights, read_weights
from headrace.engine.worker.model.shapes import integer_formats
from headrace.engine.worker.weights.checkpoint import Checkpoint
from headrace.engine.worker.weights.packer import Rounding
from headrace.kernels.integer_weights import IntegerFormat, IntegerWeight, blank_integers, padding_order
from headrace.kernels.interface import Kernels
from headrace.kernels.layer_weights import ByteWeight, Int4Weight, Int8Weight, Weight


def load_blank_weights(load: Load, kernels: Kernels[Any, Any]) -> Weights:
    checkpoint, size = BlankCheckpoint(kernels.dtype), load.settings.tensor_parallel
    return read_weights(kernels, load.decoder, checkpoint, load.rank, size, _blank_rounding(load))


def _blank_rounding(load: Load) -> Rounding:
    """Every layer of a GGUF file is taken to be of its commonest type."""
    spec, wanted = load.decoder, load.settings.quantization
    rounding = Rounding.of(wanted, spec, _blank_int8, _blank_integers)
    if stored := spec.quantization:
        blank = _blank_int4 if stored.is_int4 else _blank_fp8
        return replace(rounding, layers=_blank_int8 if stored.method == "w8a8" else partial(blank, stored))
    formats = [partial(_blank_integers, format=format) for format in integer_formats(spec, None)]
    return Rounding(formats[0], formats[-1]) if formats and not wanted else rounding


def _blank_integers(weight: Weight, format: IntegerFormat) -> IntegerWeight:
    return replace(blank_integers(format, *weight.matrix.shape), bias=weight.bias)


def _blank_fp8(quantization: Quantization, weight: Weight) -> ByteWeight:
    outputs, inputs = weight.matrix.shape
    group_size = math.gcd(inputs, quantization.group_size) if 0 < quantization.group_size < inputs else inputs
    codes = torch.zeros((), dtype=torch.float8_e4m3fn).expand(outputs, inputs)
    return ByteWeight(codes, torch.zeros(outputs, inputs // group_size), group_size, weight.bias)


def _blank_int8(weight: Weight) -> Int8Weight:
    codes = torch.zeros((), dtype=torch.int8).expand(weight.matrix.shape)
    return Int8Weight(codes, torch.zeros(len(codes)), weight.bias)


def _blank_int4(quantization: Quantization, weight: Weight) -> Int4Weight:
    outputs, inputs = weight.matrix.shape
    num_groups, group_size = quantization.groups_of(inputs)
    columns = num_groups * group_size
    codes = torch.zeros((outputs, columns // 2), dtype=torch.uint8)
    zeros, scales = (torch.zeros((outputs, num_groups), dtype=dtype) for dtype in (torch.uint8, torch.float16))
    return Int4Weight(codes, zeros, scales, group_size, padding_order(inputs, columns), weight.bias)


class BlankCheckpoint(Checkpoint):
    """Holds every tensor that is required, as zeros that take no memory, and none that is optional."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._zero = torch.zeros((), dtype=dtype)

    def __contains__(self, name: str) -> bool:
        return False

    def has_byte_codes(self, name: str) -> bool:
        return False

    def expect_share(self, share: float) -> None:
        """There is no progress to report."""

    def read(self, name: str, *shape: int, rows: range | None = None, columns: range | None = None) -> Tensor:
        num_rows = shape[0] if rows is None else len(rows)
        num_columns = math.prod(shape[1:]) if columns is None else len(columns)
        return self._zero.expand((num_rows, num_columns)[: len(shape)])

    def read_bytes(self, name: str, *shape: int, rows: range | None = None) -> Tensor:
        return self.read(name, *shape, rows=rows).to(torch.uint8)
