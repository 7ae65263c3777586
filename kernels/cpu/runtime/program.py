"""A program is a table of ops, one row of int64 each: the address of the op's unit, its kind there, then its fields.

A unit is a set of ops that are compiled together, when a program first holds one of them. So a model's first start
does not wait for the kernels of other kinds of model.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from headrace.kernels.cpu.codegen.jit import compile_callee, inline
from headrace.kernels.cpu.codegen.pointers import (
    Floats,
    Longs,
    Op,
    as_floats,
    as_longs,
    call_address,
    count_words,
    define_dispatch,
    encode_op,
)
from headrace.kernels.cpu.ops import (
    attention,
    convolution,
    delta_rule,
    experts,
    gating,
    int4_packing,
    int8,
    integer,
    kv_cache,
    matmul,
    packing,
    routing,
    rowwise,
    sampling,
    scoring,
    screen,
)
from headrace.kernels.cpu.ops.rowwise import count_row_tasks, count_rows
from headrace.kernels.interface import Count

OpType = TypeVar("OpType", bound=Op)

COMMON = "common"  # the unit that every model needs
_COUNT = -1  # in place of a task, asks a unit how many there are


@dataclass(frozen=True)
class OpKind(Generic[OpType]):
    op: type[OpType]
    count: Callable[[OpType], int]  # into how many independent tasks it divides, given the rows that are live now
    run: Callable[[OpType, int, Floats], None]  # does one of them, with its thread's scratch
    unit: str = COMMON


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
    # Little more than a call to the linear layers' code, which another unit would have to compile again.
    OpKind(experts.ExpertLinear, experts.count_expert_linear, experts.run_expert_linear),
    OpKind(routing.Route, count_row_tasks, routing.run_route, "experts"),
    OpKind(experts.SortRoutes, experts.count_sort_routes, experts.run_sort_routes, "experts"),
    OpKind(experts.MixExperts, count_row_tasks, experts.run_mix_experts, "experts"),
    OpKind(integer.RoundGroups, count_row_tasks, integer.run_round_groups, "integers"),
    OpKind(integer.IntegerLinear, integer.count_integer_linear, integer.run_integer_linear, "integers"),
    OpKind(integer.IntegerEmbed, count_row_tasks, integer.run_integer_embed, "integers"),
    OpKind(gating.NormParts, count_row_tasks, gating.run_norm_parts, "gating"),
    OpKind(gating.MultiplyAdd, count_row_tasks, gating.run_multiply_add, "gating"),
    OpKind(convolution.Convolve, convolution.count_convolve, convolution.run_convolve, "recurrence"),
    OpKind(delta_rule.DeltaRuleOp, delta_rule.count_delta_rule, delta_rule.run_delta_rule, "recurrence"),
)
_ROW_WORDS = 2 + max(count_words(kind.op) for kind in OP_KINDS)
ROW_BYTES = 8 * _ROW_WORDS


@inline
def count_tasks(row: int) -> int:
    tasks: int = call_address(as_longs(row)[0], row, _COUNT, 0)
    return tasks


@inline
def run_task(row: int, task: int, scratch: int) -> None:
    call_address(as_longs(row)[0], row, task, scratch)


def _kinds_of(unit: str) -> list[OpKind[Any]]:
    return [kind for kind in OP_KINDS if kind.unit == unit]


@functools.cache
def compiled_unit(unit: str) -> Any:
    """Its `address` is that of the function that counts and runs the tasks of the unit's ops."""
    count = define_dispatch({kind.op: kind.count for kind in _kinds_of(unit)})
    run = define_dispatch({kind.op: kind.run for kind in _kinds_of(unit)})
    # Numba would key its cache by a closure's contents, which differ in every process, so they are given as globals.
    code = _enter_unit.__code__.replace(co_name=unit, co_qualname=unit)
    return compile_callee(FunctionType(code, globals() | {"_count_in_unit": count, "_run_in_unit": run}))


_count_in_unit: Callable[[Longs], int]
_run_in_unit: Callable[[Longs, int, Floats], None]


def _enter_unit(row: int, task: int, scratch: int) -> int:
    if task == _COUNT:
        return _count_in_unit(as_longs(row) + 1)  # noqa: F821
    _run_in_unit(as_longs(row) + 1, task, as_floats(scratch))  # noqa: F821
    return 0


class Program:
    """Ops to run in order. It keeps alive every tensor that they point to."""

    def __init__(self) -> None:
        self.table = np.zeros((0, _ROW_WORDS), np.int64)
        self.scratch_bytes = 0  # for each thread
        self._ops: list[Op] = []
        self._listed: list[Tensor] = []
        self._capacities: dict[Count, int] = {}

    def add(self, op: Op, scratch_bytes: int = 0) -> None:
        kind = next((kind for kind in OP_KINDS if kind.op is type(op)), None)
        if kind is None:
            raise TypeError(f"{type(op).__name__} has no row in OP_KINDS")
        words = [compiled_unit(kind.unit).address, _kinds_of(kind.unit).index(kind), *encode_op(op)]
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
