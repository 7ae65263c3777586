"""The ops of a linear layer: what its format needs done to the input, and then the multiplication."""

import math

import torch
from torch import Tensor

from headrace.kernels.cpu.codegen.pointers import Bytes, Floats, Ints, check_width
from headrace.kernels.cpu.ops import int8, matmul, rowwise
from headrace.kernels.cpu.ops.packing import PackedMatrix
from headrace.kernels.cpu.runtime.program import Program
from headrace.kernels.interface import Count


class SharedBuffer:
    """Memory that all layers use in turn. A program keeps what it was given, even after the buffer has grown."""

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        self._memory = torch.empty(0, dtype=dtype)

    def view(self, *shape: int) -> Tensor:
        size = math.prod(shape)
        if len(self._memory) < size:
            self._memory = self._memory.new_empty(size)
        return self._memory[:size].view(shape)


class LinearPlanner:
    def __init__(self) -> None:
        self._prepared = SharedBuffer()  # a layer's input, which only the next op reads

    def add(
        self,
        program: Program,
        rows: Count,
        x: Tensor,
        matrix: PackedMatrix,
        gate: int,
        out: Tensor,
        wanted: Tensor | None = None,
    ) -> None:
        if matrix.num_experts:
            raise ValueError("only `run_experts` takes a matrix from `pack_experts`")
        program.add(self.prepare(program, rows, x, matrix, gate, out, wanted), matmul.SCRATCH_BYTES)

    def prepare(
        self,
        program: Program,
        rows: Count,
        x: Tensor,
        matrix: PackedMatrix,
        gate: int,
        out: Tensor,
        wanted: Tensor | None = None,
        row_experts: Tensor | None = None,
    ) -> matmul.Linear:
        """Add the ops that come before the multiplication, and return that."""
        if matrix.gated != (gate != matmul.UNGATED):
            raise ValueError("`linear` takes a matrix from `pack`, and `gated_linear` one from `pack_gated`")
        check_width(matrix.outputs, out=out)
        units = None
        if matrix.order is not None:
            x = self._pick_columns(program, rows, x, matrix.order, row_experts)
        elif matrix.scales is not None:
            x, units = self._round(program, rows, x)
        check_width(matrix.inputs, x=x)
        return matmul.Linear(
            rows=program.live(rows, x, out),
            x=Floats(x),
            out=Floats(out),
            weights=Bytes(matrix.weights),
            bias=Floats(matrix.bias),
            scales=Floats(matrix.scales),
            units=Floats(units),
            wanted=Bytes(wanted),
            format=matrix.format,
            step_bytes=matrix.step_bytes,
            group_size=matrix.group_size,
            is_mxfp4=matrix.is_mxfp4,
            panel_bytes=matrix.panel_bytes,
            panels=matrix.panels,
            inputs=matrix.inputs,
            outputs=matrix.outputs,
            gate=gate,
        )

    def _pick_columns(self, program: Program, rows: Count, x: Tensor, order: Tensor, experts: Tensor | None) -> Tensor:
        if x.dim() != 2 or x.shape[1] <= int(order.max()):
            raise ValueError(f"x is {list(x.shape)}, but the layer reads its column {int(order.max())}")
        picked = self._prepared.view(len(x), order.shape[-1])
        buffers = Ints(order), Ints(experts), Floats(x), Floats(picked)
        program.add(rowwise.PickColumns(program.live(rows, x), *buffers, x.shape[1], picked.shape[1]))
        return picked

    def _round(self, program: Program, rows: Count, x: Tensor) -> tuple[Tensor, Tensor]:
        num_pairs = int8.count_pairs(x.shape[1])
        pairs, units = self._prepared.view(len(x) * (num_pairs + 1)).split([len(x) * num_pairs, len(x)])
        program.add(int8.Round(program.live(rows, x), Floats(x), Floats(pairs), Floats(units), x.shape[1], num_pairs))
        return pairs.view(len(x), num_pairs), units
