"""Lay a layer's inputs out in the equal, contiguous groups that the kernels take."""

from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.engine.checkpoints.quantization import GROUP_UNIT

_GROUP_COST = 8  # a scale and a zero take the memory of this many codes


@dataclass(frozen=True)
class Columns:
    group_size: int
    inputs: Tensor  # [columns]: the input of each, or -1 for padding
    stored_groups: Tensor  # [groups]: the checkpoint's group whose scale and zero each one takes

    @property
    def order(self) -> Tensor | None:
        return None if torch.equal(self.inputs, torch.arange(len(self.inputs))) else self.inputs.int()


def plan_columns(group_of_input: Tensor) -> Columns:
    """A rank may hold only parts of the stored groups. Those are split and padded, in the way that wastes least."""
    sorted_groups, inputs = group_of_input.sort(stable=True)
    stored_groups, counts = sorted_groups.unique_consecutive(return_counts=True)

    def pieces(size: int) -> Tensor:
        return torch.floor_divide(counts + size - 1, size)

    largest = -(-int(counts.max()) // GROUP_UNIT) * GROUP_UNIT
    sizes = (largest, 4 * GROUP_UNIT, 2 * GROUP_UNIT, GROUP_UNIT)
    size = min(sizes, key=lambda size: int(pieces(size).sum()) * (size + _GROUP_COST))
    padding = pieces(size) * size - counts
    padding_before = (padding.cumsum(0) - padding).repeat_interleave(counts)
    columns = torch.full((len(inputs) + int(padding.sum()),), -1)
    columns[torch.arange(len(inputs)) + padding_before] = inputs
    return Columns(size, columns, stored_groups.repeat_interleave(pieces(size)))
