"""How many cores this process may keep busy."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The affinity, capped by the tightest CPU quota. That is rounded down, since a throttled thread stalls a step."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = min(map(_quota, _cgroup_folders(cgroups, membership)), default=math.inf)
    return max(1, int(min(cores, quota)))


def _cgroup_folders(cgroups: Path, membership: Path) -> Iterator[Path]:
    """Our cgroups and their ancestors. In a container the root may be all that is mounted of them."""
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                own = Path(path.lstrip("/"))
                root = cgroups / "cpu" if controllers else cgroups
                yield from (root / folder for folder in (own, *own.parents))


def _quota(folder: Path) -> float:
    """In cores. No limit reads as "max" in version 2 and as -1 in version 1."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
            if quota > 0:
                return quota / period
    return math.inf
