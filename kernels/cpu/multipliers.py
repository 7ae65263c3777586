"""Which instructions for bfloat16 this process may run."""

import ctypes
import os
import sys

from headrace.kernels.bfloat16_matmuls import Multiplier
from headrace.kernels.cpu import target

# For tests and for measuring perplexity: with "amx" or "avx512" in it, any processor runs their emulation.
EMULATION_VARIABLE = "EMULATE_BFLOAT16"

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


def usable_multipliers() -> tuple[Multiplier, ...]:
    """The fastest first."""
    match os.environ.get(EMULATION_VARIABLE, ""):
        case "amx":
            return (Multiplier("amx", is_emulated=True),)
        case "avx512":
            return (Multiplier("avx512", is_emulated=True),)
        case "":
            amx = [Multiplier("amx")] if target.HAS_AMX and _ask_for_amx() else []
            return (*amx, Multiplier("avx512")) if target.HAS_BFLOAT16_DOTS else tuple(amx)
        case other:
            raise ValueError(f"{EMULATION_VARIABLE} must be amx or avx512, not {other!r}")


def _ask_for_amx() -> bool:
    """Linux kills a process that touches AMX's registers without asking first. The answer holds for all threads."""
    if sys.platform != "linux":
        return False
    status: int = ctypes.CDLL(None).syscall(*map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA)))
    return status == 0
