"""What processes use of memory and CPU. Call these between measurements: reading a PSS stalls its process."""

import re
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil


def role_of(process: psutil.Process) -> str:
    command = " ".join(process.cmdline())
    return "worker" if "engine.worker" in command else "engine" if "engine.daemon" in command else "web"


def memory_field(process: psutil.Process, file: str, name: str) -> int:
    """In bytes. A zombie has none."""
    found = re.search(rf"^{name}:\s*(\d+) kB", Path(f"/proc/{process.pid}/{file}").read_text(), re.MULTILINE)
    return int(found[1]) << 10 if found else 0


def peak_bytes(process: psutil.Process) -> int:
    return memory_field(process, "status", "VmHWM")


def forget_peaks(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(FileNotFoundError, ProcessLookupError):
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")


def peak_pss_bytes(processes: Iterable[psutil.Process]) -> int:
    """PSS now, plus what each process has given back since its peak, which the kernel tracks at no cost.

    So nothing is sampled during a run, and no spike is missed. It errs high if the peaks did not coincide.
    """
    total = 0
    for process in processes:
        with suppress(FileNotFoundError, ProcessLookupError):
            given_back = peak_bytes(process) - memory_field(process, "status", "VmRSS")
            total += memory_field(process, "smaps_rollup", "Pss") + max(given_back, 0)
    return total


def cpu_ns_by_role(processes: Iterable[psutil.Process]) -> Counter[str]:
    used: Counter[str] = Counter()
    for process in processes:
        # The id that clock_getcpuclockid(3) returns; /proc counts only in ticks of 10 ms.
        used[role_of(process)] += time.clock_gettime_ns(~process.pid << 3 | 2)
    return used
