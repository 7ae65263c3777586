"""One rank's part of a model, made of zeros by the worker's own loader."""

import math
from typing import Any, cast

import msgspec
import torch
from torch import Tensor

from headrace.engine.checkpoints.blocks.weights import TableSpec
from headrace.engine.checkpoints.quantization import GROUP_UNIT
from headrace.engine.checkpoints.sharding import blocks_of
from headrace.engine.protocol import Load
from headrace.engine.worker.model.loader import Weights, read_weights, weight_specs
from headrace.engine.worker.preflight import int8_weight_bytes
from headrace.engine.worker.weights.checkpoint import Checkpoint
from headrace.kernels.interface import AnyWeight, Int4Weight, Int8Weight, Kernels, Weight


def load_blank_weights(load: Load, kernels: Kernels[Any, Any], dtype: torch.dtype) -> tuple[Weights, int]:
    """Also gives their bytes, of which those that are not quantised have the type `dtype`."""
    spec, size, checkpoint = load.decoder, load.settings.tensor_parallel, BlankCheckpoint(dtype)
    if load.settings.quantization:
        weights = read_weights(kernels, spec, checkpoint, load.rank, size, _blank_int8)
        return weights, int8_weight_bytes(load, dtype.itemsize)
    if spec.quantization is None:
        return read_weights(kernels, spec, checkpoint, load.rank, size), checkpoint.num_bytes
    specs = weight_specs(blocks_of(spec, load.rank, size))
    table = next(each for each in specs.values() if isinstance(each, TableSpec))
    packer = Int4Packer(kernels, spec.quantization.group_size, table.padded_rows)
    dense = msgspec.structs.replace(spec, quantization=None)
    weights = read_weights(cast(Kernels[Any, Any], packer), dense, checkpoint, load.rank, size)
    return weights, checkpoint.num_bytes - packer.num_saved_bytes


def _blank_int8(weight: Weight) -> Int8Weight:
    codes = torch.zeros((), dtype=torch.int8).expand(weight.matrix.shape)
    return Int8Weight(codes, torch.zeros(len(codes)), weight.bias)


class BlankCheckpoint(Checkpoint):
    """Holds every tensor that is required, as zeros that take no memory, and none that is optional."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._zero = torch.zeros((), dtype=dtype)
        self.num_bytes = 0

    def __contains__(self, name: str) -> bool:
        return False

    def expect_share(self, share: float) -> None:
        """There is no progress to report."""

    def read(self, name: str, *shape: int, rows: range | None = None, columns: range | None = None) -> Tensor:
        shape = tuple(size if part is None else len(part) for size, part in zip(shape, (rows, columns), strict=False))
        self.num_bytes += math.prod(shape) * self._zero.itemsize
        return self._zero.expand(shape)


class Int4Packer:
    """A back end that packs an int4 blank in place of each dense layer, the token tables aside."""

    def __init__(self, kernels: Kernels[Any, Any], group_size: int, num_table_rows: int) -> None:
        self._kernels = kernels
        self._group_size = group_size
        self._num_table_rows = num_table_rows
        self.num_saved_bytes = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    def pack(self, weight: Weight) -> Any:
        return self._kernels.pack(weight if len(weight.matrix) == self._num_table_rows else self._as_int4(weight))

    def pack_gated(self, gate: Weight, up: Weight) -> Any:
        return self._kernels.pack_gated(self._as_int4(gate), self._as_int4(up))

    def _as_int4(self, weight: Weight) -> AnyWeight:
        outputs, inputs = weight.matrix.shape
        group_size = self._group_size if self._group_size > 0 else -(-inputs // GROUP_UNIT) * GROUP_UNIT
        num_groups = -(-inputs // group_size)
        columns = torch.arange(num_groups * group_size, dtype=torch.int32)
        codes = torch.zeros((outputs, len(columns) // 2), dtype=torch.uint8)
        zeros, scales = (torch.zeros((outputs, num_groups), dtype=dtype) for dtype in (torch.uint8, torch.float16))
        self.num_saved_bytes += weight.matrix.nbytes - codes.nbytes - zeros.nbytes - scales.nbytes
        order = columns.where(columns < inputs, -1) if len(columns) > inputs else None
        return Int4Weight(codes, zeros, scales, group_size, order, weight.bias)
