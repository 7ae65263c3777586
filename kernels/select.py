"""Choose and open a back end."""

from typing import Any, Literal

import torch

from headrace.kernels.interface import Kernels
from headrace.kernels.reference import ReferenceKernels


def open_kernels(choice: Literal["auto", "reference"], threads: int | None) -> Kernels[Any, Any]:
    """Sets the number of torch's threads, for the whole process."""
    if choice == "reference":
        if threads is not None:
            torch.set_num_threads(threads)
        return ReferenceKernels()

    from headrace.kernels.cpu import CpuKernels  # Numba is slow to import, and only this back end needs it

    torch.set_num_threads(1)  # two pools would spin against each other
    return CpuKernels(threads)
