"""The ops of a linear layer: what its format needs done to the input, and then the multiplication."""

import torch
from torch import Tensor

from headrace.kernels.cpu.codegen.pointers import Bytes, Floats, Ints, check_width
from headrace.kernels.cpu.ops import int8, matmul, rowwise
from headrace.kernels.cpu.ops.packing import PackedMatrix
from headrace.kernels.cpu.runtime.program import Program
from headrace.kernels.interface import Count


class LinearPlanner:
    def __init__(self) -> None:
        self._prepared = torch.empty(0, dtype=torch.float32)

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
        if matrix.gated != (gate != matmul.UNGATED):
            raise ValueError("`linear` takes a matrix from `pack`, and `gated_linear` one from `pack_gated`")
        check_width(matrix.outputs, out=out)
        units = None
        if matrix.order is not None:
            x = self._pick_columns(program, rows, x, matrix.order)
        elif matrix.scales is not None:
            x, units = self._round(program, rows, x)
        check_width(matrix.inputs, x=x)
        op = matmul.Linear(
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
            panel_bytes=len(matrix.weights) // matrix.panels,
            panels=matrix.panels,
            inputs=matrix.inputs,
            outputs=matrix.outputs,
            gate=gate,
        )
        program.add(op, matmul.SCRATCH_BYTES)

    def _pick_columns(self, program: Program, rows: Count, x: Tensor, order: Tensor) -> Tensor:
        if x.dim() != 2 or x.shape[1] <= int(order.max()):
            raise ValueError(f"x is {list(x.shape)}, but the layer reads its column {int(order.max())}")
        picked = self._room_to_prepare(len(x) * len(order)).view(len(x), len(order))
        live = program.live(rows, x)
        program.add(rowwise.PickColumns(live, Ints(order), Floats(x), Floats(picked), x.shape[1], len(order)))
        return picked

    def _round(self, program: Program, rows: Count, x: Tensor) -> tuple[Tensor, Tensor]:
        num_pairs = int8.count_pairs(x.shape[1])
        pairs, units = self._room_to_prepare(len(x) * (num_pairs + 1)).split([len(x) * num_pairs, len(x)])
        program.add(int8.Round(program.live(rows, x), Floats(x), Floats(pairs), Floats(units), x.shape[1], num_pairs))
        return pairs.view(len(x), num_pairs), units

    def _room_to_prepare(self, size: int) -> Tensor:
        """For a layer's input. One buffer serves all layers, since the next op is the only one to read it."""
        if len(self._prepared) < size:
            self._prepared = torch.empty(size, dtype=torch.float32)
        return self._prepared[:size]
