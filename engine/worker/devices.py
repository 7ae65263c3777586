"""From the settings to a device, a number type and a back end."""

from typing import Any

import torch

from headrace.bridge.errors import ModelError
from headrace.bridge.settings import EngineSettings
from headrace.engine.models.spec import DecoderSpec
from headrace.kernels.interface import Kernels
from headrace.kernels.select import open_cuda_kernels, open_kernels

OLDEST_CAPABILITY = (8, 0)


def choose_device(settings: EngineSettings) -> torch.device:
    """A GPU becomes this thread's current one, which is where Triton launches."""
    if settings.device == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if settings.device == "auto" and not settings.devices:
            return torch.device("cpu")
        cause, way_out = (
            ("sees none", "Check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES")
            if torch.version.cuda
            else ("was built without CUDA", "Install a CUDA build of torch")
        )
        raise ModelError(
            f"The settings ask for a GPU, but torch {torch.__version__} {cause}. {way_out}, or use the CPU."
        )
    if (last := max(settings.devices, default=0)) >= (count := torch.cuda.device_count()):
        raise ModelError(
            f"devices names GPU {last}, but the last that torch sees is {count - 1}. "
            "Indices count from 0 among those in CUDA_VISIBLE_DEVICES."
        )
    device = torch.device("cuda", settings.gpu_index)
    if (capability := torch.cuda.get_device_capability(device)) < OLDEST_CAPABILITY:
        raise ModelError(
            f"{device} ({torch.cuda.get_device_name(device)}) is sm_{capability[0]}{capability[1]}, but the kernels "
            "need sm_80 (Ampere) or newer. Choose another card with devices, or set device to cpu."
        )
    torch.cuda.set_device(device)
    return device


def choose_dtype(settings: EngineSettings, spec: DecoderSpec, device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        return torch.float32
    name = spec.stored_dtype if settings.dtype == "auto" else settings.dtype
    return torch.bfloat16 if name == "bfloat16" else torch.float16


def open_back_end(settings: EngineSettings, spec: DecoderSpec, device: torch.device) -> Kernels[Any, Any]:
    if device.type == "cpu":
        return open_kernels(settings.kernels, settings.threads)
    dtype = choose_dtype(settings, spec, device)
    try:
        return open_cuda_kernels(settings.kernels, device, dtype, deterministic=settings.deterministic)
    except ImportError as error:
        raise ModelError(
            f"The GPU kernels need Triton, which cannot be imported ({error}). "
            "Install the version of triton that your torch asks for, or set device to cpu."
        ) from error


def ignored_settings(settings: EngineSettings, device: torch.device) -> tuple[str, ...]:
    """A warning for each setting that has no effect on this device."""
    if device.type == "cpu" and settings.dtype != "auto":
        return (f"dtype is {settings.dtype}, but the CPU computes in float32.",)
    if len(settings.devices) > 1:
        return (f"devices names {len(settings.devices)} GPUs, but the engine uses only {device}.",)
    return ()
