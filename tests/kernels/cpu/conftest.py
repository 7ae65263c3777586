from contextlib import closing

import pytest
import torch

from headrace.kernels.cpu import CpuKernels
from headrace.kernels.reference import ReferenceKernels


@pytest.fixture(scope="module")
def cpu():
    with closing(CpuKernels(threads=3)) as kernels:
        yield kernels


@pytest.fixture(scope="module")
def one_thread():
    with closing(CpuKernels(threads=1)) as kernels:
        yield kernels


@pytest.fixture
def reference():
    """On one thread: torch's pool spins, which on a busy machine costs these small cases many seconds."""
    usual = torch.get_num_threads()
    torch.set_num_threads(1)
    yield ReferenceKernels()
    torch.set_num_threads(usual)
