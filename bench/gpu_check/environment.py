"""Let the parts import headrace from a checkout that is not installed."""

import ctypes
import importlib
import importlib.util
import os
import sys
import zipfile
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
WHEELS = REPOSITORY / ".wheels"


def has_gpu() -> bool:
    """Asks the driver, because importing torch would take seconds."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0


def child_environment(folder: Path, has_stand_in: bool) -> dict[str, str]:
    """The user's own settings are left out, so that reports compare."""
    unwanted = ("HEADRACE_", "TRITON_INTERPRET")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}
    paths = [REPOSITORY / "src", REPOSITORY / "bench", folder / "site"]
    if has_stand_in:
        sys.path.append(str(REPOSITORY / "tests"))
        stand_in = importlib.import_module("support.cuda_stand_in").environment()
        paths.append(REPOSITORY / "tests" / "support" / "rehearsal_site")
        environment |= stand_in | {"OMP_NUM_THREADS": "1"}
    return environment | {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, [*paths, os.environ.get("PYTHONPATH")]))),
        "HF_HUB_OFFLINE": "1",
        "XDG_CACHE_HOME": str(folder / "cache"),
    }


def unpack_missing(wheels: Path, folder: Path) -> None:
    """Unpack the wheels for this Python whose packages it lacks, to where the children look."""
    for wheel in sorted(wheels.glob("*.whl")):
        name, *_, python, _, _ = wheel.stem.split("-")
        fits = python in ("py3", f"cp{sys.version_info.major}{sys.version_info.minor}")
        if fits and importlib.util.find_spec(name) is None:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder / "site")
