"""How much host memory is free."""

from pathlib import Path

import psutil

from headrace.kernels.cgroups import THIS_PROCESS, cgroup_folders, read_lines, read_numbers

DEFAULT_POOL_BYTES = 4 << 30
LIMIT_FILES = ("memory.max", "memory.limit_in_bytes")


def free_memory_bytes(process: Path = THIS_PROCESS) -> int:
    """What can still be taken under the host's limit and every cgroup's. Page cache counts as free."""
    rooms = [room for cgroup in cgroup_folders("memory", process) if (room := _room_bytes(cgroup)) is not None]
    return max(0, min([psutil.virtual_memory().available, *rooms]))


def memory_limit_bytes(process: Path = THIS_PROCESS) -> int:
    """The most that could be free."""
    limits = [limit for cgroup in cgroup_folders("memory", process) for limit in read_numbers(cgroup, *LIMIT_FILES)]
    return min([psutil.virtual_memory().total, *limits])


def _room_bytes(cgroup: Path) -> int | None:
    """None if the cgroup sets no limit. Of each pair of files, version 2 has the first and version 1 the second."""
    stat = {name: int(value) for name, value in map(str.split, read_lines(cgroup / "memory.stat"))}
    limits = read_numbers(cgroup, *LIMIT_FILES)
    if "hierarchical_memory_limit" in stat:  # version 1 tells of limits above the mount too
        limits.append(stat["hierarchical_memory_limit"])
    if not limits:
        return None
    used = sum(read_numbers(cgroup, "memory.current", "memory.usage_in_bytes"))
    page_cache = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
    return min(limits) - max(0, used - page_cache)
