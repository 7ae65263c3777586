"""The weights that a block can declare. Names lack ".weight", and "{root}" stands for the checkpoint's own prefix."""

from dataclasses import dataclass
from typing import Literal

from headrace.engine.checkpoints.spec import Activation

NormKind = Literal["rms", "rms_plus_one", "layer"]


@dataclass(frozen=True)
class NormSpec:
    name: str
    width: int
    kind: NormKind
    eps: float


@dataclass(frozen=True)
class Projection:
    """A rank's slice of one stored linear layer."""

    name: str
    shape: tuple[int, int]  # of the whole layer: outputs, inputs
    outputs: range
    inputs: range
    bias: bool


@dataclass(frozen=True)
class LinearSpec:
    """Projections of one input that one kernel computes: stacked, or with an activation, a gate and its up."""

    parts: tuple[Projection, ...]
    is_transposed: bool  # stored as [inputs, outputs]
    activation: Activation | None = None

    @property
    def num_outputs(self) -> int:
        return sum(len(part.outputs) for part in self.parts)

    @property
    def inputs(self) -> range:
        return self.parts[0].inputs


@dataclass(frozen=True)
class TableSpec:
    """Rows to look up. They are never quantised."""

    names: tuple[str, ...]  # the first that is stored
    shape: tuple[int, int]
    rows: range  # this rank's
    padded_rows: int  # zeros follow, up to so many


@dataclass(frozen=True)
class OutputSpec:
    """The layer that gives the logits."""

    table: TableSpec
    tied_to: TableSpec | None
    may_screen: bool


WeightSpec = NormSpec | LinearSpec | TableSpec | OutputSpec


def cut_by_outputs(parts: list[tuple[str, int, range]], num_inputs: int, bias: bool) -> tuple[Projection, ...]:
    """Each part is a name, its outputs, and this rank's. Parts of one name are consecutive outputs of one tensor."""
    projections = []
    for index, (name, _, own) in enumerate(parts):
        sizes = [size if other == name else 0 for other, size, _ in parts]
        first = sum(sizes[:index])
        outputs = range(first + own.start, first + own.stop)
        projections.append(Projection(name, (sum(sizes), num_inputs), outputs, range(num_inputs), bias))
    return tuple(projections)
