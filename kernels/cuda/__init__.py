"""The CUDA back end, in Triton."""

from headrace.kernels.cuda.backend import TritonKernels

__all__ = ["TritonKernels"]
