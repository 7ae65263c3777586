"""Which GPUs the workers will take and how full they are, found without torch or CUDA in the engine's process.

A short-lived child asks the driver, which alone knows what CUDA_VISIBLE_DEVICES, the device order and MIG make of
an index. Run as a module, this is that child.
"""

import ctypes
import importlib.util
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from uuid import UUID

from headrace.bridge.children import detached, module_command
from headrace.bridge.errors import ModelError
from headrace.bridge.settings import EngineSettings

DRIVER_TIMEOUT_S = 60


class _NvmlMemory(ctypes.Structure):
    _fields_ = (("total", ctypes.c_ulonglong), ("free", ctypes.c_ulonglong), ("used", ctypes.c_ulonglong))


def find_gpus(settings: EngineSettings) -> dict[int, str]:
    """The UUID of each GPU to be used, by index. Empty if they will use the CPU or a cluster, or cannot run."""
    if settings.device == "cpu" or settings.ray_address or not torch_has_cuda():
        return {}
    try:
        uuids = _ask_child(*settings.gpu_indices)
    except (OSError, subprocess.SubprocessError) as error:
        raise ModelError(
            f"Cannot ask the NVIDIA driver for its GPUs: {error}. Check it with nvidia-smi, or set device to cpu."
        ) from error
    return dict(zip(settings.gpu_indices, uuids, strict=True)) if len(uuids) == settings.num_workers else {}


def gpu_memory(uuid: str) -> tuple[int, int] | None:
    """A GPU's free and total bytes, if the driver tells them."""
    try:
        free_bytes, total_bytes = map(int, _ask_child("--memory", uuid))
    except (OSError, subprocess.SubprocessError, ValueError):
        return None
    return free_bytes, total_bytes


def _ask_child(*arguments: object) -> list[str]:
    command = detached(module_command("headrace.engine.daemon.gpus", *arguments))
    with tempfile.TemporaryFile("w+") as output:  # a fork of this process could hold a pipe open
        subprocess.run(
            command, stdout=output, stderr=subprocess.DEVNULL, close_fds=False, timeout=DRIVER_TIMEOUT_S, check=True
        )
        output.seek(0)
        return output.read().split()


def torch_has_cuda() -> bool:
    spec = importlib.util.find_spec("torch")
    if not (spec and spec.origin):
        return False
    return runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"] is not None


def load_driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def uuid_of(index: int) -> str:
    """Empty if there is no such GPU. Opens no context, so it takes none of the GPU's memory."""
    try:
        driver = load_driver()
    except OSError:
        return ""
    handle, uuid = ctypes.c_int(), ctypes.create_string_buffer(16)
    # Each returns 0 for success. The second version of the last tells MIG instances apart.
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(handle), index) or driver.cuDeviceGetUuid_v2(uuid, handle):
        return ""
    return uuid.raw.hex()


def memory_of(uuid: str) -> tuple[int, ...]:
    """From NVML, since CUDA would need a context on a card that may be full. Empty for a MIG instance."""
    nvml = ctypes.CDLL("libnvidia-ml.so.1")
    name, handle, memory = f"GPU-{UUID(uuid)}".encode(), ctypes.c_void_p(), _NvmlMemory()
    if nvml.nvmlInit_v2() or nvml.nvmlDeviceGetHandleByUUID(name, ctypes.byref(handle)):
        return ()
    return () if nvml.nvmlDeviceGetMemoryInfo(handle, ctypes.byref(memory)) else (memory.free, memory.total)


if __name__ == "__main__":
    if sys.argv[1] == "--memory":
        print(*memory_of(sys.argv[2]))
    else:
        print(*(uuid_of(int(index)) for index in sys.argv[1:]))
