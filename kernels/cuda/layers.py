"""Packing, unpacking and multiplying by a linear layer of any format."""

import torch
from torch import Tensor

from headrace.kernels.cuda import byte_groups, int4, int8, matmul, mxfp4
from headrace.kernels.cuda.byte_groups import ByteMatrix
from headrace.kernels.cuda.int4 import Int4Matrix
from headrace.kernels.cuda.int8 import Int8Matrix
from headrace.kernels.cuda.matmul import DenseMatrix
from headrace.kernels.cuda.mxfp4 import Mxfp4Matrix
from headrace.kernels.interface import Activation
from headrace.kernels.layer_weights import AnyWeight, ByteWeight, ExpertWeight, Int8Weight, Mxfp4Weight, Weight

LinearMatrix = DenseMatrix | Int4Matrix | Int8Matrix | ByteMatrix
ExpertMatrix = LinearMatrix | Mxfp4Matrix


def pack(weight: AnyWeight, device: torch.device, dtype: torch.dtype) -> LinearMatrix:
    if isinstance(weight, Weight):
        return matmul.pack(weight, device, dtype)
    if isinstance(weight, Int8Weight):
        return int8.pack(weight, device, dtype)
    if isinstance(weight, ByteWeight):
        return byte_groups.pack(weight, device, dtype)
    return int4.pack(weight, device, dtype)


def unpack(matrix: LinearMatrix) -> AnyWeight:
    if isinstance(matrix, Int8Matrix):
        return int8.unpack(matrix)
    if isinstance(matrix, ByteMatrix):
        return byte_groups.unpack(matrix)
    return matmul.unpack(matrix) if isinstance(matrix, DenseMatrix) else int4.unpack(matrix)


def project(rows: int, x: Tensor, matrix: LinearMatrix, activation: Activation | None, out: Tensor) -> None:
    match matrix:
        case DenseMatrix():
            matmul.project(rows, x, matrix, activation, out)
        case Int4Matrix():
            int4.project(rows, x, matrix, activation, out)
        case Int8Matrix():
            int8.project(rows, x, matrix, activation, out)
        case ByteMatrix():
            byte_groups.project(rows, x, matrix, activation, out)


def pack_expert(weight: ExpertWeight, device: torch.device, dtype: torch.dtype) -> ExpertMatrix:
    return mxfp4.pack(weight, device, dtype) if isinstance(weight, Mxfp4Weight) else pack(weight, device, dtype)


def unpack_expert(matrix: ExpertMatrix) -> ExpertWeight:
    return mxfp4.unpack(matrix) if isinstance(matrix, Mxfp4Matrix) else unpack(matrix)
