"""How many cores this process may keep busy."""

import math
import os
from pathlib import Path

from headrace.kernels.cgroups import THIS_PROCESS, cgroup_folders, read_numbers


def usable_cores(process: Path = THIS_PROCESS) -> int:
    """The affinity, capped by the tightest CPU quota. That is rounded down, since a throttled thread stalls a step."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = min(map(_quota, cgroup_folders("cpu", process)), default=math.inf)
    return max(1, int(min(cores, quota)))


def _quota(cgroup: Path) -> float:
    """In cores. Version 2 has both numbers in the first file, and version 1 has the other two files."""
    match read_numbers(cgroup, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
        case [quota, period]:
            return quota / period
    return math.inf
