"""A program is a table of ops, one row of int64 each: the op's kind, then its fields."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from headrace.kernels.cpu.codegen.pointers import Floats, Longs, Op, define_dispatch, encode_op
from headrace.kernels.cpu.ops import (
    attention,
    int4_packing,
    int8,
    kv_cache,
    matmul,
    packing,
    rowwise,
    sampling,
    scoring,
    screen,
)
from headrace.kernels.cpu.ops.rowwise import count_row_tasks, count_rows
from headrace.kernels.interface import Count

OpType = TypeVar("OpType", bound=Op)


@dataclass(frozen=True)
class OpKind(Generic[OpType]):
    op: type[OpType]
    count: Callable[[OpType], int]  # into how many independent tasks it divides, given the rows that are live now
    run: Callable[[OpType, int, Floats], None]  # does one of them, with its thread's scratch


OP_KINDS = (
    OpKind(matmul.Linear, matmul.count_linear, matmul.run_linear),
    OpKind(attention.Attend, attention.count_attend, attention.run_attend),
    OpKind(sampling.Sample, count_rows, sampling.run_sample),
    OpKind(scoring.ScoreOp, count_rows, scoring.run_score),
    OpKind(screen.Triage, screen.count_triage, screen.run_triage),
    OpKind(screen.Shortlist, count_rows, screen.run_shortlist),
    OpKind(kv_cache.Touch, kv_cache.count_touch, kv_cache.run_touch),
    OpKind(kv_cache.RotaryStore, count_row_tasks, kv_cache.run_rotary_store),
    OpKind(packing.Pack, packing.count_pack, packing.run_pack),
    OpKind(int4_packing.PackInt4, int4_packing.count_pack_int4, int4_packing.run_pack_int4),
    OpKind(int8.Round, count_row_tasks, int8.run_round),
    OpKind(rowwise.PickColumns, count_row_tasks, rowwise.run_pick_columns),
    OpKind(rowwise.Embed, count_row_tasks, rowwise.run_embed),
    OpKind(rowwise.NormOp, count_row_tasks, rowwise.run_norm),
    OpKind(rowwise.Curve, count_row_tasks, rowwise.run_curve),
    OpKind(rowwise.Gather, count_row_tasks, rowwise.run_gather),
)
count_tasks = define_dispatch({kind.op: kind.count for kind in OP_KINDS})
run_task = define_dispatch({kind.op: kind.run for kind in OP_KINDS})

_OP_CLASSES = tuple(dict.fromkeys(kind.op for kind in OP_KINDS))
_ROW_WORDS = 1 + max(len(op_class.__annotations__) for op_class in _OP_CLASSES)
ROW_BYTES = 8 * _ROW_WORDS


class Program:
    """Ops to run in order. It keeps alive every tensor that they point to."""

    def __init__(self) -> None:
        self.table = np.zeros((0, _ROW_WORDS), np.int64)
        self.scratch_bytes = 0  # for each thread
        self._ops: list[Op] = []
        self._listed: list[Tensor] = []
        self._capacities: dict[Count, int] = {}

    def add(self, op: Op, scratch_bytes: int = 0) -> None:
        if type(op) not in _OP_CLASSES:
            raise TypeError(f"{type(op).__name__} has no row in OP_KINDS")
        words = [_OP_CLASSES.index(type(op)), *encode_op(op)]
        self.table = np.append(self.table, [words + [0] * (_ROW_WORDS - len(words))], axis=0)
        self.scratch_bytes = max(self.scratch_bytes, scratch_bytes)
        self._ops.append(op)

    def limit(self, count: Count, capacity: int) -> None:
        """Note that `count` counts the rows of a buffer that has only so many."""
        self._capacities[count] = min(capacity, self._capacities.get(count, capacity))

    def live(self, count: Count, *buffers: Tensor | None) -> Longs:
        """The address of a count, which the program will hold within the rows of these buffers."""
        self.limit(count, min(len(buffer) for buffer in buffers if buffer is not None))
        return Longs(torch.from_numpy(count.cell))

    def addresses(self, tensors: list[Tensor]) -> Longs:
        self._listed += tensors
        return Longs(torch.tensor([tensor.data_ptr() for tensor in tensors], device="cpu"))

    def check_counts(self) -> None:
        for count, capacity in self._capacities.items():
            if not 0 <= count.value <= capacity:
                raise ValueError(f"{count.value} rows are live in a buffer of {capacity}")
