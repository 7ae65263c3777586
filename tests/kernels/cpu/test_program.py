"""The table of ops, and the dispatch that is derived from it."""

import importlib
import pkgutil
from typing import NamedTuple

import numba
import numpy as np
import pytest
import torch

from headrace.kernels.cpu import ops
from headrace.kernels.cpu.codegen.jit import inline, native
from headrace.kernels.cpu.codegen.pointers import Floats, Ints, as_longs, define_dispatch, encode_op
from headrace.kernels.cpu.runtime.program import OP_KINDS, Program


class Fill(NamedTuple):
    out: Floats
    value: float


class Add(NamedTuple):
    amount: int
    out: Ints


@native
def fill(op, index):
    op.out[index] = op.value
    return 1


@inline
def add(op, index):
    op.out[index] += op.amount
    return 2


def test_a_row_reaches_the_function_of_its_own_op_with_its_fields():
    dispatch = define_dispatch({Fill: fill, Add: add})
    call = numba.njit(lambda address, index: dispatch(as_longs(address), index))
    floats, ints = torch.zeros(3), torch.ones(3, dtype=torch.int32)
    rows = np.array([[0, *encode_op(Fill(Floats(floats), 2.5))], [1, *encode_op(Add(-7, Ints(ints)))]])
    assert [call(rows[0].ctypes.data, 2), call(rows[1].ctypes.data, 1)] == [1, 2]
    assert (floats.tolist(), ints.tolist()) == ([0, 0, 2.5], [1, -6, 1])


def test_an_op_without_a_row_is_refused():
    with pytest.raises(TypeError, match="Fill has no row in OP_KINDS"):
        Program().add(Fill(Floats(torch.zeros(1)), 1.0))


def test_every_op_that_can_run_has_one_row():
    modules = [importlib.import_module(f"{ops.__name__}.{found.name}") for found in pkgutil.iter_modules(ops.__path__)]
    runs = {function for module in modules for name, function in vars(module).items() if name.startswith("run_")}
    assert {kind.op: kind.run for kind in OP_KINDS} == {run.__annotations__["op"]: run for run in runs}
    assert len(OP_KINDS) == len(runs)
