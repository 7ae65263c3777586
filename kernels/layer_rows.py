"""Cutting and joining linear layers of any format by their outputs.

Every tensor of a layer has a row for each output, but for the `order` of its columns.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Layer = TypeVar("Layer", bound="DataclassInstance")

_CHUNK_ELEMENTS = 1 << 19


def count_outputs(layer: Any) -> int:
    return len(next(iter(_by_output(layer).values())))


def pick_rows(layer: Layer, rows: slice | Tensor) -> Layer:
    return replace(layer, **{name: tensor[rows] for name, tensor in _by_output(layer).items()})


def row_chunks(layer: Layer, unit: int = 1) -> Iterator[tuple[slice, Layer]]:
    """Pieces whose passing copies stay in the processor's cache. Each but the last is a multiple of `unit` rows."""
    outputs, width = next(iter(_by_output(layer).values())).shape
    step = max(1, _CHUNK_ELEMENTS // width // unit) * unit
    for start in range(0, outputs, step):
        yield slice(start, start + step), pick_rows(layer, slice(start, start + step))


def padded(layer: Layer, count: int) -> Layer:
    """With so many more outputs, whose weights are zero."""
    rows = {name: tensor.new_zeros(count, *tensor.shape[1:]) for name, tensor in _by_output(layer).items()}
    return join([layer, replace(layer, **rows)])


def are_alike(left: Any, right: Any) -> bool:
    """Whether they can be joined."""
    if type(left) is not type(right) or _options(left) != _options(right):
        return False
    one, other = getattr(left, "order", None), getattr(right, "order", None)
    return one is other if one is None or other is None else torch.equal(one, other)


def join(layers: Sequence[Layer], concatenate: Callable[[list[Tensor]], Tensor] = torch.cat) -> Layer:
    """One layer with the outputs of all. A missing bias counts as zeros."""
    if not all(are_alike(layers[0], layer) for layer in layers[1:]):
        raise ValueError("layers of one matmul must be quantised alike, with the same group size and column order")
    parts = [_by_output(layer) for layer in layers]
    if (bias := next((part["bias"] for part in parts if "bias" in part), None)) is not None:
        for layer, part in zip(layers, parts, strict=True):
            part.setdefault("bias", bias.new_zeros(count_outputs(layer)))
    return replace(layers[0], **{name: concatenate([part[name] for part in parts]) for name in parts[0]})


def _by_output(layer: Any) -> dict[str, Tensor]:
    return {name: value for name, value in vars(layer).items() if isinstance(value, Tensor) and name != "order"}


def _options(layer: Any) -> dict[str, Any]:
    options = {name: value for name, value in vars(layer).items() if not isinstance(value, Tensor | None)}
    return options | {"type of codes": getattr(layer, "codes", torch.empty(0)).dtype}
