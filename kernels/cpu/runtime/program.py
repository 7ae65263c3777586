"""A program is a table of ops, one row of int64 each: the op's kind, then its fields."""

from typing import TypeAlias, get_args

import numpy as np
import torch
from torch import Tensor

from headrace.kernels.cpu.codegen.jit import inline
from headrace.kernels.cpu.codegen.pointers import Floats, Longs, as_longs, decode_op, encode_op
from headrace.kernels.cpu.ops.attention import Attend, count_attend, run_attend
from headrace.kernels.cpu.ops.int4_packing import PackInt4, count_pack_int4, run_pack_int4
from headrace.kernels.cpu.ops.int8 import Round, run_round
from headrace.kernels.cpu.ops.kv_cache import RotaryStore, Touch, run_rotary_store, run_touch
from headrace.kernels.cpu.ops.matmul import Linear, count_linear, run_linear
from headrace.kernels.cpu.ops.packing import Pack, count_pack, run_pack
from headrace.kernels.cpu.ops.rowwise import (
    Curve,
    Embed,
    Gather,
    NormOp,
    PickColumns,
    count_row_tasks,
    run_curve,
    run_embed,
    run_gather,
    run_norm,
    run_pick_columns,
)
from headrace.kernels.cpu.ops.sampling import Sample, count_sample, run_sample
from headrace.kernels.cpu.ops.scoring import ScoreOp, count_score, run_score
from headrace.kernels.cpu.ops.screen import Shortlist, Triage, run_shortlist, run_triage
from headrace.kernels.interface import Count

RowOp: TypeAlias = PickColumns | Embed | NormOp | Curve | Gather | RotaryStore | Round  # these begin with `rows`
Op: TypeAlias = Linear | Attend | Sample | ScoreOp | Triage | Shortlist | Touch | Pack | PackInt4 | RowOp

_KINDS = get_args(Op)
_LINEAR, _ATTEND, _SAMPLE, _SCORE, _TRIAGE, _SHORTLIST, _TOUCH, _PACK, _PACK_INT4 = range(9)
_PICK_COLUMNS, _EMBED, _NORM, _CURVE, _GATHER, _ROTARY_STORE, _ROUND = range(9, len(_KINDS))
_ROW_WORDS = 1 + max(len(kind._fields) for kind in _KINDS)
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
        words = [_KINDS.index(type(op)), *encode_op(op)]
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


@inline
def count_tasks(row: Longs) -> int:
    """Into how many independent tasks an op divides, given the rows that are live now."""
    kind, fields = row[0], row + 1
    if kind == _LINEAR:
        return count_linear(decode_op(Linear, fields))
    if kind == _ATTEND:
        return count_attend(decode_op(Attend, fields))
    if kind == _SAMPLE:
        return count_sample(decode_op(Sample, fields))
    if kind == _SCORE:
        return count_score(decode_op(ScoreOp, fields))
    if kind == _TRIAGE:
        return 1
    if kind == _SHORTLIST:
        rows: int = as_longs(fields[0])[0]
        return rows
    if kind == _TOUCH:
        layers: int = decode_op(Touch, fields).layers
        return layers
    if kind == _PACK:
        return count_pack(decode_op(Pack, fields))
    if kind == _PACK_INT4:
        return count_pack_int4(decode_op(PackInt4, fields))
    return count_row_tasks(as_longs(fields[0]))


@inline
def run_task(row: Longs, task: int, scratch: Floats) -> None:
    kind, fields = row[0], row + 1
    if kind == _LINEAR:
        run_linear(decode_op(Linear, fields), task, scratch)
    elif kind == _ATTEND:
        run_attend(decode_op(Attend, fields), task, scratch)
    elif kind == _SAMPLE:
        run_sample(decode_op(Sample, fields), task, scratch)
    elif kind == _SCORE:
        run_score(decode_op(ScoreOp, fields), task)
    elif kind == _TRIAGE:
        run_triage(decode_op(Triage, fields))
    elif kind == _SHORTLIST:
        run_shortlist(decode_op(Shortlist, fields), task)
    elif kind == _TOUCH:
        run_touch(decode_op(Touch, fields), task)
    elif kind == _ROUND:
        run_round(decode_op(Round, fields), task)
    elif kind == _PACK:
        run_pack(decode_op(Pack, fields), task)
    elif kind == _PACK_INT4:
        run_pack_int4(decode_op(PackInt4, fields), task)
    elif kind == _PICK_COLUMNS:
        run_pick_columns(decode_op(PickColumns, fields), task)
    elif kind == _EMBED:
        run_embed(decode_op(Embed, fields), task, scratch)
    elif kind == _NORM:
        run_norm(decode_op(NormOp, fields), task)
    elif kind == _CURVE:
        run_curve(decode_op(Curve, fields), task)
    elif kind == _GATHER:
        run_gather(decode_op(Gather, fields), task)
    elif kind == _ROTARY_STORE:
        run_rotary_store(decode_op(RotaryStore, fields), task)
