"""The number types of a worker's KV cache and of its matmuls."""

from typing import Any

import torch

from headrace.bridge.errors import ModelError
from headrace.bridge.settings import EngineSettings
from headrace.engine.checkpoints.spec import DecoderSpec
from headrace.engine.worker.model.shapes import integer_formats
from headrace.kernels.bfloat16_matmuls import Multiplier, multiplier_of
from headrace.kernels.interface import Kernels


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def choose_cache_dtype(settings: EngineSettings, device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """`dtype` is that of the activations."""
    if settings.kv_cache_dtype == "auto":
        return dtype
    wanted: torch.dtype = getattr(torch, settings.kv_cache_dtype)
    # A GPU's keys have 16 bits before they are stored, so another type would save no memory and restore no bit.
    if device.type != "cpu" and wanted != dtype:
        way_out = "" if wanted == torch.float32 else f", or dtype to {name_of(wanted)}"
        raise ModelError(
            f"kv_cache_dtype is {name_of(wanted)}, but a GPU keeps keys and values in the type that it computes in, "
            f"which is {name_of(dtype)} here. Set kv_cache_dtype to auto{way_out}."
        )
    return wanted


def choose_multipliers(settings: EngineSettings, spec: DecoderSpec) -> tuple[Multiplier, ...]:
    """Those with which the CPU is to multiply bfloat16, if any."""
    if settings.dtype != "bfloat16" or settings.kernels == "reference" or _is_quantised(settings, spec):
        return ()

    from headrace.kernels.cpu.multipliers import usable_multipliers  # its package imports Numba, which is slow

    return usable_multipliers()


def unused_dtype_warning(settings: EngineSettings, spec: DecoderSpec) -> str | None:
    """For a worker on the CPU, if it does not compute in the `dtype` that it was given."""
    if settings.dtype == "auto" or choose_multipliers(settings, spec):
        return None
    if settings.dtype != "bfloat16" or settings.kernels == "reference":
        return f"dtype is {settings.dtype}, but the CPU computes in float32."
    if _is_quantised(settings, spec):
        return "dtype is bfloat16, but that has no effect on a quantised model on the CPU."
    return "dtype is bfloat16, but this CPU offers neither AVX-512 BF16 nor AMX, so it computes in float32."


def matmul_dtype(kernels: Kernels[Any, Any]) -> torch.dtype:
    """The type in which unquantised layers take their inputs."""
    return torch.bfloat16 if multiplier_of(kernels) else kernels.dtype


def narrowings_of(kernels: Kernels[Any, Any]) -> tuple[object, ...]:
    """What the back end rounds beyond its `dtype`. By default that is nothing, which leaves a fingerprint as it is."""
    narrow_cache = kernels.cache_dtype if kernels.cache_dtype != kernels.dtype else None
    return tuple(filter(None, (narrow_cache, multiplier_of(kernels))))


def _is_quantised(settings: EngineSettings, spec: DecoderSpec) -> bool:
    return bool(settings.quantization or spec.quantization or integer_formats(spec, None))
