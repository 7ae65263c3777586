"""Read one layer of each of a rank's experts, an expert at a time."""

from collections.abc import Iterator, Sequence
from typing import Protocol, runtime_checkable

from torch import Tensor

from headrace.bridge.errors import ModelError
from headrace.engine.checkpoints.blocks.weights import StackSpec
from headrace.engine.worker.weights.checkpoint import Checkpoint
from headrace.engine.worker.weights.linear import Layer, LinearReader, check_fusable
from headrace.kernels.layer_weights import MXFP4_GROUP, Mxfp4Weight, Weight


@runtime_checkable
class StoresExpertsItsOwnWay(Protocol):
    def read_expert(self, spec: StackSpec, expert: int) -> Sequence[Layer]: ...


def read_experts(checkpoint: Checkpoint, linears: LinearReader, spec: StackSpec) -> Iterator[list[Layer]]:
    """Gives each expert's layer, or its gate and up."""
    if isinstance(checkpoint, StoresExpertsItsOwnWay):
        return (list(checkpoint.read_expert(spec, expert)) for expert in spec.experts)
    if spec.apart and f"{spec.prefix}.{spec.stack}" not in checkpoint:
        return _read_apart(linears, spec)
    return (_read_from_stack(checkpoint, spec, expert) for expert in spec.experts)


def _read_apart(linears: LinearReader, spec: StackSpec) -> Iterator[list[Layer]]:
    kinds = set()
    for expert in spec.experts:
        parts = [linears.read(f"{spec.prefix}.{expert}.{name}", spec.shape) for name in spec.apart]
        check_fusable(parts)
        kinds.add(type(parts[0]))
        if len(kinds) > 1:
            raise ModelError(f"Only some of {spec.prefix} are quantised. Use a release that quantises all or none.")
        yield list(parts)


def _read_from_stack(checkpoint: Checkpoint, spec: StackSpec, expert: int) -> list[Layer]:
    name, outputs, inputs = f"{spec.prefix}.{spec.stack}", spec.num_outputs, spec.shape[1]
    count, own = spec.num_experts, range(expert, expert + 1)
    biases: list[Tensor | None] = [None, None]
    if spec.bias:
        biases = list(_halves(spec, checkpoint.read(f"{name}_bias", count, outputs, rows=own)[0]))
    if spec.is_mxfp4:
        shape = count, outputs, inputs // MXFP4_GROUP
        codes = checkpoint.read_bytes(f"{name}_blocks", *shape, MXFP4_GROUP // 2, rows=own).view(outputs, -1)
        exponents = checkpoint.read_bytes(f"{name}_scales", *shape, rows=own).view(outputs, -1)
        return list(map(Mxfp4Weight, _halves(spec, codes), _halves(spec, exponents), biases))
    if spec.is_interleaved:
        matrix = checkpoint.read(name, count, inputs, outputs, rows=own).view(inputs, outputs).T
    else:
        matrix = checkpoint.read(name, count, outputs, inputs, rows=own).view(outputs, inputs)
    return list(map(Weight, _halves(spec, matrix), biases))


def _halves(spec: StackSpec, by_output: Tensor) -> list[Tensor]:
    """The gate's outputs and the up's, or all of a layer that has no gate."""
    if not spec.activation:
        return [by_output.contiguous()]
    halves = (by_output[::2], by_output[1::2]) if spec.is_interleaved else by_output.chunk(2)
    return [half.contiguous() for half in halves]
