"""Which GPUs the workers will take, found without torch or CUDA in the engine's process.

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

from headrace.bridge.children import detached, module_command
from headrace.bridge.errors import ModelError
from headrace.bridge.settings import EngineSettings

DRIVER_TIMEOUT_S = 60


def find_gpus(settings: EngineSettings) -> dict[int, str]:
    """The UUID of each GPU to be used, by index. Empty if they will use the CPU or a cluster, or cannot run."""
    if settings.device == "cpu" or settings.ray_address or not torch_has_cuda():
        return {}
    command = detached(module_command("headrace.engine.daemon.gpus", *settings.gpu_indices))
    try:
        with tempfile.TemporaryFile("w+") as output:  # a fork of this process could hold a pipe open
            subprocess.run(
                command, stdout=output, stderr=subprocess.DEVNULL, close_fds=False, timeout=DRIVER_TIMEOUT_S, check=True
            )
            output.seek(0)
            uuids = output.read().split()
    except (OSError, subprocess.SubprocessError) as error:
        raise ModelError(
            f"Cannot ask the NVIDIA driver for its GPUs: {error}. Check it with nvidia-smi, or set device to cpu."
        ) from error
    return dict(zip(settings.gpu_indices, uuids, strict=True)) if len(uuids) == settings.num_workers else {}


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


if __name__ == "__main__":
    print(*(uuid_of(int(index)) for index in sys.argv[1:]))
