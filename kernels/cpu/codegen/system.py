"""Atomic operations on int64 cells, and the few system calls that native code needs in order to wait."""

import time
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from headrace.kernels.cpu.codegen.emit import I32, I64, call
from headrace.kernels.cpu.codegen.jit import Builder, Context, Definition, Type, Value, primitive
from headrace.kernels.cpu.target import IS_X86


@primitive
def atomic_load(_: Context, cell: Type) -> Definition:
    return types.int64(cell), lambda context, builder, _, args: builder.load_atomic(args[0], "acquire", 8)


@primitive
def atomic_store(_: Context, cell: Type, value: Type) -> Definition:
    def emit(context: Context, builder: Builder, signature: Any, args: list[Value]) -> None:
        builder.store_atomic(args[1], args[0], "release", 8)

    return types.void(cell, types.int64), emit


@primitive
def fetch_add(_: Context, cell: Type, amount: Type) -> Definition:
    return types.int64(cell, types.int64), lambda context, builder, _, args: builder.atomic_rmw("add", *args, "acq_rel")


@primitive
def compare_and_swap(_: Context, cell: Type, expected: Type, value: Type) -> Definition:
    def emit(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        return builder.extract_value(builder.cmpxchg(*args, "acq_rel", "acquire"), 1)

    return types.boolean(cell, types.int64, types.int64), emit


@primitive
def pause(_: Context) -> Definition:
    """Tell the core that this is a spin loop, where it has a way to be told."""

    def emit(context: Context, builder: Builder, signature: Any, args: list[Value]) -> None:
        if IS_X86:
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.void(), emit


@primitive
def monotonic_ns(_: Context) -> Definition:
    def emit(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        timespec = cgutils.alloca_once(builder, I64, size=2)
        call(builder, "clock_gettime", I32, I32(time.CLOCK_MONOTONIC), timespec)
        seconds, nanoseconds = builder.load(timespec), builder.load(builder.gep(timespec, [I32(1)]))
        return builder.add(builder.mul(seconds, I64(10**9)), nanoseconds)

    return types.int64(), emit


@primitive
def yield_core(_: Context) -> Definition:
    return types.int32(), lambda context, builder, _, args: call(builder, "sched_yield", I32)


@primitive
def sleep_us(_: Context, microseconds: Type) -> Definition:
    return types.int32(types.int32), lambda context, builder, _, args: call(builder, "usleep", I32, *args)


@primitive
def read_byte(_: Context, descriptor: Type) -> Definition:
    """Wait for a byte, and drop it."""

    def emit(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        return call(builder, "read", I64, args[0], cgutils.alloca_once(builder, ir.IntType(8)), I64(1))

    return types.int64(types.int32), emit


@primitive
def write_bytes(_: Context, descriptor: Type, source: Type, count: Type) -> Definition:
    signature = types.int64(types.int32, source, types.int64)
    return signature, lambda context, builder, _, args: call(builder, "write", I64, *args)
