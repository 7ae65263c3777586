"""What the self-test found."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KernelResult:
    name: str  # the kernel's method in the interface, or a multiplier for bfloat16
    error: float  # the largest distance from the reference, as a share of the tolerance
    fault: str  # why the kernel cannot be used; empty if it can
    variance: str  # a case in which a row's bits depended on its company; empty if none did
    seconds: float  # compilation included


@dataclass(frozen=True)
class SelfTest:
    results: tuple[KernelResult, ...]
    warnings: tuple[str, ...]
    is_deterministic: bool
    can_capture: bool  # reference kernels wait for the device, which a graph capture forbids
