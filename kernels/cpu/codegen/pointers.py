"""Typed addresses, and ops: named tuples that Python writes as rows of int64 and native code reads back."""

import itertools
import operator
import struct
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias, get_args

import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types.containers import BaseTuple, StarArgTuple
from numba.core.types.misc import CPointer
from numba.extending import lower_builtin, models, register_model, type_callable
from torch import Tensor

from headrace.kernels.cpu.codegen.emit import I64
from headrace.kernels.cpu.codegen.jit import Builder, Context, Definition, Type, Value, primitive

Op: TypeAlias = tuple[Any, ...]  # a named tuple of pointers, ints, floats, callees and other ops
# What an op is compiled for: its class, then for each field its type, or the layout of the op in it.
Layout: TypeAlias = tuple[Any, ...]


class Pointer:
    """In Python, a tensor's address, which keeps the tensor alive. In native code, a C pointer.

    Each subclass is a kind of pointer with a Numba type of its own, whose `kind` tells a primitive which it is.
    """

    dtype: ClassVar[torch.dtype]  # of the tensor
    element: ClassVar[torch.dtype | None] = None  # what native code reads instead, where Numba lacks `dtype`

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


class PointerType(CPointer):  # type: ignore[misc]
    """A subclass, so that pointer arithmetic is not switched on for other users of Numba."""

    def __init__(self, kind: type[Pointer]) -> None:
        super().__init__(getattr(types, str(kind.element or kind.dtype).removeprefix("torch.")))
        self.kind = kind
        self.name = kind.__name__  # the linker tells a function's versions apart by the names of their arguments' types

    @property
    def key(self) -> Any:
        return self.kind


register_model(PointerType)(models.PointerModel)


def _type_offset(_: Context) -> Any:
    return lambda left, right: left if isinstance(left, PointerType) and isinstance(right, types.Integer) else None


def _emit_offset(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
    return builder.gep(args[0], [context.cast(builder, args[1], signature.args[1], types.int64)])


type_callable(operator.add)(_type_offset)
lower_builtin(operator.add, PointerType, types.Integer)(_emit_offset)


def define_cast(kind: type[Pointer]) -> Any:
    """Return the primitive that makes this kind of pointer from an address or from another pointer."""
    result = PointerType(kind)

    def cast_pointer(_: Context, source: Type) -> Definition:
        def emit(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
            convert = builder.inttoptr if isinstance(source, types.Integer) else builder.bitcast
            return convert(args[0], context.get_value_type(result))

        return result(source), emit

    return primitive(cast_pointer)


as_bytes, as_shorts, as_ints, as_longs, as_floats, as_doubles = map(
    define_cast, (Bytes, Shorts, Ints, Longs, Floats, Doubles)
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


def layout_of(op: Op) -> Layout:
    """Numbers are taken as their fields are annotated, and pointers and ops as what they are."""
    fields = (
        kind if kind in (int, float) else layout_of(value) if isinstance(value, tuple) else type(value)
        for value, kind in zip(op, type(op).__annotations__.values(), strict=True)
    )
    return (type(op), *fields)


def encode_op(op: Op) -> list[int]:
    """One int64 for each field, and for each field of an op within it."""
    words = []
    for value, kind in zip(op, type(op).__annotations__.values(), strict=True):
        if kind is float:
            words.append(struct.unpack("q", struct.pack("d", value))[0])
        elif isinstance(value, tuple):
            words += encode_op(value)
        else:
            words.append(int(value) if kind is int else value.address)
    return words


def count_words(field: Any) -> int:
    """The most words that `encode_op` gives for an op or a field of this type."""
    if choices := get_args(field):
        return max(map(count_words, choices))
    return sum(map(count_words, field.__annotations__.values())) if issubclass(field, tuple) else 1


def define_decode(layout: Layout) -> Callable[..., Any]:
    """Return the primitive that reads an op back from the `Longs` that `encode_op` wrote."""
    op_type = _native_type(layout)

    def decode(_: Context, words: Type) -> Definition:
        def emit(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
            return _decode_op(context, builder, op_type, args[0], itertools.count())

        return op_type(words), emit

    return primitive(decode)


def _native_type(field: Any) -> Type:
    """In native code, an op's floats are float32, and a `Callee` is its address."""
    if isinstance(field, tuple):
        return BaseTuple.from_types([_native_type(inner) for inner in field[1:]], field[0])
    if issubclass(field, Pointer):
        return PointerType(field)
    return types.float32 if field is float else types.int64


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
