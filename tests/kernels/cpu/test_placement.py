"""Cores and NUMA nodes as /sys describes them, and where workers go on them."""

import ctypes
import errno
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from headrace.kernels.cpu.runtime import placement
from headrace.kernels.cpu.runtime.cores import usable_cores, usable_nodes
from headrace.kernels.cpu.runtime.placement import Placement, place_worker, settle


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Writes a /sys/devices/system. As on x86, all the first hyperthreads are numbered before the second ones."""

    def machine(nodes, cores_each, hyperthreads, allowed=None):
        cores = nodes * cores_each
        files = {
            f"cpu/cpu{cpu}/topology/thread_siblings_list": ",".join(
                str(cpu % cores + cores * turn) for turn in range(hyperthreads)
            )
            for cpu in range(cores * hyperthreads)
        }
        for node in range(nodes):
            firsts = range(node * cores_each, cores * hyperthreads, cores)
            files[f"node/node{node}/cpulist"] = ",".join(f"{first}-{first + cores_each - 1}" for first in firsts)
        files |= {f"node/node{nodes}/cpulist": "", "node/online": f"0-{nodes}"}  # the last has memory alone
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed or range(cores * hyperthreads)))
        return tmp_path

    return machine


@pytest.mark.parametrize(
    ("shape", "allowed", "threads"),
    [
        ((2, 32, 2), None, 64),
        ((2, 32, 1), None, 64),
        ((1, 8, 2), None, 8),
        ((1, 4, 2), None, 8),
        ((1, 1, 2), None, 2),
        ((2, 32, 2), range(24), 24),
        ((2, 32, 2), [*range(12), *range(64, 76)], 12),
        ((2, 32, 2), [0, 1, 64, 65], 4),
    ],
)
def test_many_cores_get_one_thread_each_and_few_get_one_for_each_hyperthread(machine, shape, allowed, threads):
    system = machine(*shape, allowed)
    assert usable_cores(system / "no cgroups", system) == threads


def test_nodes_are_those_with_an_allowed_cpu(machine, tmp_path):
    assert usable_nodes(tmp_path) == {}
    nodes = usable_nodes(machine(12, 2, 2, allowed=[4, 5, 28, 21, 46]))
    assert list(nodes.items()) == [(2, {4, 5, 28}), (10, {21}), (11, {46})]


def nodes_of(*sizes):
    return {2 * index: frozenset(range(100 * index, 100 * index + size)) for index, size in enumerate(sizes)}


@pytest.mark.parametrize(
    ("sizes", "threads", "expected"),
    [
        ((64,), 32, [((), ())] * 2),
        ((32, 32), 64, [((), (0, 2))]),
        ((32, 32), 32, [((), ())]),  # it fits on one node
        ((32, 32), 32, [((0,), ()), ((2,), ())]),
        ((32, 32), 16, [((0,), ())] * 2 + [((2,), ())] * 2),
        ((16, 16, 16, 16), 32, [((0, 2), (0, 2)), ((4, 6), (4, 6))]),
        ((32, 32), 21, [((), ())] * 3),  # two of them would crowd one node
        ((32, 32), 48, [((), (0, 2))] * 2),  # `threads` asks for more than a node has
        ((30, 2), 16, [((), ())] * 2),
    ],
)
def test_workers_get_nodes_of_their_own_where_those_divide_evenly(sizes, threads, expected):
    nodes = nodes_of(*sizes)
    assert [place_worker(nodes, sum(sizes), worker, len(expected), threads) for worker in range(len(expected))] == [
        Placement(frozenset(cpu for node in own for cpu in nodes[node]), interleaved) for own, interleaved in expected
    ]


def on_new_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def cpus_and_policy():
    return os.sched_getaffinity(0), Path("/proc/thread-self/numa_maps").read_text().split()[1]


@pytest.fixture
def node(caplog):
    """A real one."""
    if not (nodes := usable_nodes()) or cpus_and_policy()[1] != "default":
        pytest.skip("the kernel has no NUMA support, or a policy is set")
    on_new_thread(lambda: settle(Placement(interleaved_nodes=(min(nodes),))))
    if os.strerror(errno.EPERM) in caplog.text:
        pytest.skip("this container may not set a memory policy")
    return min(nodes)


def test_threads_that_start_later_inherit_the_placement(node):
    usual, cpu = cpus_and_policy(), min(os.sched_getaffinity(0))

    def settled():
        settle(Placement(frozenset({cpu}), (node,)))
        return on_new_thread(cpus_and_policy)

    assert on_new_thread(settled) == ({cpu}, f"interleave:{node}")
    assert cpus_and_policy() == usual


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="it names the system call by its number")
def test_a_policy_that_the_operator_set_stays(node):
    def settled():
        mask, set_mempolicy, bind = ctypes.c_uint64(1 << node), 238, 2
        placement._system_call(set_mempolicy, bind, ctypes.addressof(mask), 65)
        settle(Placement(interleaved_nodes=(node,)))
        return cpus_and_policy()[1]

    assert on_new_thread(settled) == f"bind:{node}"


def test_a_refusal_is_only_a_warning(node, caplog):
    on_new_thread(lambda: settle(Placement(interleaved_nodes=(1000,))))
    assert "Cannot place the worker on its NUMA nodes ([Errno 22]" in caplog.text
