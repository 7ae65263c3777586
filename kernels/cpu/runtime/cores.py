"""How many cores this process may keep busy, and which NUMA nodes they are on."""

import math
import os
from pathlib import Path

from headrace.kernels.cgroups import THIS_PROCESS, cgroup_folders, read_lines, read_numbers

THIS_SYSTEM = Path("/sys/devices/system")
# A core's hyperthreads share its arithmetic units. A few cores still want both, to have more reads from memory under
# way. Many cores fill the memory bus as they are, and twice the threads would only make each hand-over dearer.
_LEAST_CORES_WITHOUT_HYPERTHREADS = 8

Nodes = dict[int, frozenset[int]]  # each node's number, and its CPUs


def usable_cores(process: Path = THIS_PROCESS, system: Path = THIS_SYSTEM) -> int:
    """`allowed_cores`, capped by the tightest CPU quota. That is rounded down: a throttled thread stalls a step."""
    quota = min(map(_quota, cgroup_folders("cpu", process)), default=math.inf)
    return max(1, int(min(allowed_cores(system), quota)))


def allowed_cores(system: Path = THIS_SYSTEM) -> int:
    """How many threads the CPUs of the affinity are good for."""
    cpus = allowed_cpus()
    whole = len({_read_cpus(system / f"cpu/cpu{cpu}/topology/thread_siblings_list") | {cpu} for cpu in cpus})
    return whole if whole >= _LEAST_CORES_WITHOUT_HYPERTHREADS else len(cpus)


def allowed_cpus() -> frozenset[int]:
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def usable_nodes(system: Path = THIS_SYSTEM) -> Nodes:
    """Those with a CPU that this process may use, in order. There is none where the system does not say."""
    allowed = allowed_cpus()
    numbers = sorted(int(folder.name.removeprefix("node")) for folder in system.glob("node/node[0-9]*"))
    return {number: cpus for number in numbers if (cpus := _read_cpus(system / f"node/node{number}/cpulist") & allowed)}


def _read_cpus(path: Path) -> frozenset[int]:
    """From a list such as 0-15,32-47."""
    spans = [span.split("-") for line in read_lines(path) for span in line.split(",") if span]
    return frozenset(cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1))


def _quota(cgroup: Path) -> float:
    """In cores. Version 2 has both numbers in the first file, and version 1 has the other two files."""
    match read_numbers(cgroup, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
        case [quota, period]:
            return quota / period
    return math.inf
