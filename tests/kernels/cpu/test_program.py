"""The table of ops, and the units that are compiled for them."""

import importlib
import pkgutil
from typing import NamedTuple

import pytest
import torch
from numba.core import types

from headrace.kernels.cpu import ops
from headrace.kernels.cpu.codegen.jit import inline, native, primitive
from headrace.kernels.cpu.codegen.pointers import Floats, Ints, Pointer, Shorts
from headrace.kernels.cpu.runtime import program as programs
from headrace.kernels.cpu.runtime.pool import Pool
from headrace.kernels.cpu.runtime.program import OP_KINDS, OpKind, Program


class HalfBits(Pointer):
    dtype, element = torch.float16, torch.int16


class Fill(NamedTuple):
    out: Floats
    value: float


class Source(NamedTuple):
    values: Shorts | HalfBits | Ints
    index: int


class Inspect(NamedTuple):
    source: Source
    fill: Fill


@primitive
def is_half(_, pointer):
    return types.int64(pointer), lambda context, *_: context.get_constant(types.int64, int(pointer.kind is HalfBits))


@inline
def count_inspect(op):
    return 1


@native
def run_inspect(op, task, scratch):
    op.fill.out[0] = op.fill.value
    op.fill.out[1] = op.source.values[op.source.index]
    op.fill.out[2] = is_half(op.source.values + 1)


def test_an_op_is_compiled_for_the_kinds_of_pointer_that_it_holds(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(programs, "OP_KINDS", (OpKind(Inspect, count_inspect, run_inspect),))
    program, outs, pool = Program(), torch.zeros(3, 3), Pool(1)
    for kind, out in zip((Shorts, HalfBits, Ints), outs, strict=True):
        program.add(Inspect(Source(kind(torch.tensor([0, 1], dtype=kind.dtype)), 1), Fill(Floats(out), 2.5)))
    pool.run(program)
    pool.close()
    assert outs.tolist() == [[2.5, 1, 0], [2.5, 0x3C00, 1], [2.5, 1, 0]]


def test_an_op_without_a_row_is_refused():
    with pytest.raises(TypeError, match="Fill has no row in OP_KINDS"):
        Program().add(Fill(Floats(torch.zeros(1)), 1.0))


def test_every_op_that_can_run_has_one_row():
    modules = [importlib.import_module(f"{ops.__name__}.{found.name}") for found in pkgutil.iter_modules(ops.__path__)]
    runs = {function for module in modules for name, function in vars(module).items() if name.startswith("run_")}
    assert {kind.op: kind.run for kind in OP_KINDS} == {run.__annotations__["op"]: run for run in runs}
    assert len(OP_KINDS) == len(runs)
