"""Packing and unpacking a linear layer of any format."""

import torch

from headrace.kernels.cuda import int4, int8, matmul, mxfp4
from headrace.kernels.cuda.int4 import Int4Matrix
from headrace.kernels.cuda.int8 import Int8Matrix
from headrace.kernels.cuda.matmul import DenseMatrix
from headrace.kernels.cuda.mxfp4 import Mxfp4Matrix
from headrace.kernels.interface import AnyWeight, ExpertWeight, Int8Weight, Mxfp4Weight, Weight

LinearMatrix = DenseMatrix | Int4Matrix | Int8Matrix
ExpertMatrix = LinearMatrix | Mxfp4Matrix


def pack(weight: AnyWeight, device: torch.device, dtype: torch.dtype) -> LinearMatrix:
    if isinstance(weight, Weight):
        return matmul.pack(weight, device, dtype)
    if isinstance(weight, Int8Weight):
        return int8.pack(weight, device, dtype)
    return int4.pack(weight, device, dtype)


def unpack(matrix: LinearMatrix) -> AnyWeight:
    if isinstance(matrix, Int8Matrix):
        return int8.unpack(matrix)
    return matmul.unpack(matrix) if isinstance(matrix, DenseMatrix) else int4.unpack(matrix)


def pack_expert(weight: ExpertWeight, device: torch.device, dtype: torch.dtype) -> ExpertMatrix:
    return mxfp4.pack(weight, device, dtype) if isinstance(weight, Mxfp4Weight) else pack(weight, device, dtype)


def unpack_expert(matrix: ExpertMatrix) -> ExpertWeight:
    return mxfp4.unpack(matrix) if isinstance(matrix, Mxfp4Matrix) else unpack(matrix)
