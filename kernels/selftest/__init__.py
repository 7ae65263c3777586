"""Try a back end against the reference before it serves, so that a wrong kernel never yields wrong text silently."""

from headrace.kernels.selftest.results import KernelResult, SelfTest
from headrace.kernels.selftest.run import checked
from headrace.kernels.selftest.shapes import AttentionShape, LinearShape, Shapes

__all__ = ["AttentionShape", "KernelResult", "LinearShape", "SelfTest", "Shapes", "checked"]
