"""Typed addresses, and ops: named tuples that Python writes as rows of int64 and native code reads back."""

import itertools
import operator
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias

import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types.containers import BaseTuple, StarArgTuple
from numba.core.types.misc import CPointer, unliteral
from numba.extending import lower_builtin, models, register_model, type_callable
from torch import Tensor

from headrace.kernels.cpu.codegen.emit import I64, when_equal
from headrace.kernels.cpu.codegen.jit import Builder, Context, Definition, Type, Value, primitive

Op: TypeAlias = tuple[Any, ...]  # a named tuple of pointers, ints, floats and other ops


class Pointer:
    """In Python, a tensor's address, which keeps the tensor alive. In native code, a C pointer."""

    dtype: ClassVar[torch.dtype]

    def __init__(self, tensor: Tensor | None) -> None:
        if tensor is not None and not (tensor.dtype == self.dtype and tensor.is_cpu and tensor.is_contiguous()):
            raise ValueError(
                f"expected a contiguous {self.dtype} tensor on the CPU, "
                f"got {tensor.dtype} on {tensor.device} with strides {tensor.stride()}"
            )
        self.tensor = tensor
        self.address = 0 if tensor is None else tensor.data_ptr()

    if TYPE_CHECKING:  # what native code can do with one

        def __add__(self, elements: int) -> Self: ...
        def __getitem__(self, index: int) -> Any: ...
        def __setitem__(self, index: int, value: float) -> None: ...


class Bytes(Pointer):
    dtype = torch.uint8


class Shorts(Pointer):
    dtype = torch.int16


class Ints(Pointer):
    dtype = torch.int32


class Longs(Pointer):
    dtype = torch.int64


class Floats(Pointer):
    dtype = torch.float32


class Doubles(Pointer):
    dtype = torch.float64


def check_width(width: int, **buffers: Tensor | None) -> None:
    for name, buffer in buffers.items():
        if buffer is not None and buffer.shape[1:] != (width,):
            raise ValueError(f"{name} must be [rows, {width}], not {list(buffer.shape)}")


# A subclass, so that pointer arithmetic is not switched on for other users of Numba.
PointerType: Type = type("PointerType", (CPointer,), {})
register_model(PointerType)(models.PointerModel)


def _pointer_type(kind: type[Pointer]) -> Type:
    return PointerType(getattr(types, str(kind.dtype).removeprefix("torch.")))


def _type_offset(_: Context) -> Any:
    return lambda left, right: left if isinstance(left, PointerType) and isinstance(right, types.Integer) else None


def _emit_offset(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
    return builder.gep(args[0], [context.cast(builder, args[1], signature.args[1], types.int64)])


type_callable(operator.add)(_type_offset)
lower_builtin(operator.add, PointerType, types.Integer)(_emit_offset)


def _caster(kind: type[Pointer]) -> Any:
    result = _pointer_type(kind)

    def cast_pointer(_: Context, source: Type) -> Definition:
        def emit(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
            convert = builder.inttoptr if isinstance(source, types.Integer) else builder.bitcast
            return convert(args[0], context.get_value_type(result))

        return result(source), emit

    return primitive(cast_pointer)


# Each takes an address or another pointer.
as_bytes, as_shorts, as_ints, as_longs, as_floats, as_doubles = map(
    _caster, (Bytes, Shorts, Ints, Longs, Floats, Doubles)
)


@primitive
def is_set(_: Context, pointer: Type) -> Definition:
    """Whether the pointer was made from a tensor rather than from None."""

    def emit(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        return builder.icmp_unsigned("!=", args[0], args[0].type(None))

    return types.boolean(pointer), emit


@primitive
def address_of(_: Context, pointer: Type) -> Definition:
    return types.int64(pointer), lambda context, builder, _, args: builder.ptrtoint(args[0], I64)


@primitive
def call_address(_: Context, address: Type, *args: Type) -> Definition:
    """Call a C function that takes and returns int64s."""

    def emit(context: Context, builder: Builder, signature: Any, values: list[Value]) -> Value:
        function = builder.inttoptr(values[0], ir.FunctionType(I64, [I64] * len(args)).as_pointer())
        return builder.call(function, cgutils.unpack_tuple(builder, values[1]))

    return types.int64(types.int64, StarArgTuple.from_types([types.int64] * len(args))), emit


def pointer_fields(op_class: type[Op], source: object) -> dict[str, Any]:
    """The tensors of `source` that the op has a field for, each as that field's kind of pointer."""
    kinds = op_class.__annotations__
    tensors = {name: value for name, value in vars(source).items() if isinstance(value, Tensor)}
    return {name: kinds[name](tensor) for name, tensor in tensors.items() if name in kinds}


def encode_op(op: Op) -> list[int]:
    """One int64 for each field, and for each field of an op within it."""
    words = []
    for value, kind in zip(op, type(op).__annotations__.values(), strict=True):
        if kind is float:
            words.append(struct.unpack("q", struct.pack("d", value))[0])
        elif issubclass(kind, tuple):
            words += encode_op(value)
        else:
            words.append(int(value) if kind is int else value.address)
    return words


def count_words(op_class: type[Op]) -> int:
    """The length of what `encode_op` gives."""
    return sum(count_words(kind) if issubclass(kind, tuple) else 1 for kind in op_class.__annotations__.values())


def define_dispatch(functions: Mapping[type[Op], Callable[..., Any]]) -> Callable[..., Any]:
    """Return the primitive `dispatch(row, *args)`, which gives `functions[type(op)](op, *args)`.

    The row holds the place of the op's class in `functions`, then what `encode_op` wrote.
    """

    def dispatch(typing: Context, row: Type, *args: Type) -> Definition:
        callees = [typing.resolve_value_type(function) for function in functions.values()]
        signatures = [
            callee.get_call_type(typing, (_op_type(op_class), *args), {})
            for op_class, callee in zip(functions, callees, strict=True)
        ]
        returned = unliteral(signatures[0].return_type)

        def emit(context: Context, builder: Builder, _: Any, values: list[Value]) -> Value:
            words, rest = values[0], cgutils.unpack_tuple(builder, values[1])
            kind, result = builder.load(words), cgutils.alloca_once(builder, context.get_value_type(returned))
            for index, (callee, signature) in enumerate(zip(callees, signatures, strict=True)):
                with when_equal(builder, kind, index):
                    op = _decode_op(context, builder, signature.args[0], words, itertools.count(1))
                    value = context.get_function(callee, signature)(builder, [op, *rest])
                    builder.store(context.cast(builder, value, signature.return_type, returned), result)
            return builder.load(result)

        return returned(row, StarArgTuple.from_types(args)), emit

    return primitive(dispatch)


def _op_type(op_class: type[Op]) -> Type:
    return BaseTuple.from_types([_field_type(kind) for kind in op_class.__annotations__.values()], op_class)


def _field_type(kind: type) -> Type:
    """In native code, an op's floats are float32."""
    if issubclass(kind, Pointer):
        return _pointer_type(kind)
    if issubclass(kind, tuple):
        return _op_type(kind)
    return types.float32 if kind is float else types.int64


def _decode_op(context: Context, builder: Builder, op_type: Type, row: Value, places: Iterator[int]) -> Value:
    values = []
    for field in op_type:
        if isinstance(field, BaseTuple):
            values.append(_decode_op(context, builder, field, row, places))
            continue
        word = builder.load(builder.gep(row, [I64(next(places))]))
        if field == types.float32:
            word = builder.fptrunc(builder.bitcast(word, ir.DoubleType()), ir.FloatType())
        elif field != types.int64:
            word = builder.inttoptr(word, context.get_value_type(field))
        values.append(word)
    return context.make_tuple(builder, op_type, values)
