"""The tuned CPU back end: Numba kernels on explicit vectors, run from a table of ops by our own threads."""

from headrace.kernels.cpu.backend import CpuKernels

__all__ = ["CpuKernels"]
