"""Where a worker's threads and pages go on a host with several NUMA nodes.

Left alone, a page lands on the node of the thread that first touches it. That thread is seldom the one that reads it at
each step, and all of a model may land on one node, which leaves the other nodes' memory channels idle.
"""

import ctypes
import logging
import os
import platform
from collections.abc import Collection
from typing import NamedTuple

from headrace.kernels.cpu.runtime.cores import Nodes

logger = logging.getLogger(__name__)

_MPOL_DEFAULT, _MPOL_INTERLEAVE = 0, 3


class Placement(NamedTuple):
    """An empty field leaves the choice to the system."""

    cpus: frozenset[int] = frozenset()
    interleaved_nodes: tuple[int, ...] = ()


def place_worker(nodes: Nodes, cores: int, worker: int, workers: int, threads: int) -> Placement:
    """For one of a host's workers, with so many threads each. The nodes have `cores` cores in all."""
    if len(nodes) < 2:
        return Placement()
    # Threads that fit on one node are best left to the system, which keeps them near their pages.
    spans_nodes = threads * len(nodes) > cores
    own = _share_of(nodes, worker, workers)
    cpus = frozenset[int]().union(*(nodes[number] for number in own))
    if len(own) < len(nodes) and threads * max(workers // len(nodes), 1) <= len(cpus):
        return Placement(cpus, own if spans_nodes and len(own) > 1 else ())
    return Placement(interleaved_nodes=tuple(nodes) if spans_nodes else ())


def _share_of(nodes: Nodes, worker: int, workers: int) -> tuple[int, ...]:
    """All of them, unless they divide evenly: a step of a replica is as slow as its slowest rank."""
    numbers, count = tuple(nodes), len(nodes)
    if len({len(cpus) for cpus in nodes.values()}) > 1 or (workers % count and count % workers):
        return numbers
    first = worker * count // workers
    return numbers[first : first + max(count // workers, 1)]


def settle(placement: Placement) -> None:
    """Applies to the calling thread and to those that it starts from now on. A refusal costs only speed."""
    try:
        if placement.cpus:
            os.sched_setaffinity(0, placement.cpus)
        if placement.interleaved_nodes:
            _interleave(placement.interleaved_nodes)
    except OSError as error:
        logger.warning("Cannot place the worker on its NUMA nodes (%s). A container needs CAP_SYS_NICE.", error)


def _interleave(nodes: Collection[int]) -> None:
    """A policy that is already set, as by numactl, stays."""
    # The C library has no functions for these two calls, and libnuma is often missing.
    match platform.machine():
        case "x86_64":
            get_mempolicy, set_mempolicy = 239, 238
        case "aarch64":
            get_mempolicy, set_mempolicy = 236, 237
        case _:
            return
    mode = ctypes.c_int()
    _system_call(get_mempolicy, ctypes.addressof(mode), 0, 0, 0, 0)
    if mode.value == _MPOL_DEFAULT:
        mask = (ctypes.c_uint64 * (max(nodes) // 64 + 1))()
        for node in nodes:
            mask[node // 64] |= 1 << node % 64
        _system_call(set_mempolicy, _MPOL_INTERLEAVE, ctypes.addressof(mask), 64 * len(mask) + 1)  # it drops a bit


def _system_call(*words: int) -> None:
    if ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, words)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
