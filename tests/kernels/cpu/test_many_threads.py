"""The pool with far more threads than this machine has cores, so that they lose them at arbitrary moments."""

import os
import random
import threading
from contextlib import closing
from pathlib import Path

import pytest
import torch

from headrace.kernels.cpu import CpuKernels
from headrace.kernels.interface import Count, Norm
from support import kernel_cases as cases
from support.kernel_cases import noise, random_weight, same_bits
from support.servers import wait_until

ROWS, WIDTH = 1100, 32
# A task takes 8 rows. These give none, one, fewer than a team, than the threads, as many, and more.
LIVE_ROWS = (0, 1, 8, 9, 24, 56, 64, 65, 120, 128, 129, 264, 504, 512, 520, ROWS)


@pytest.fixture(params=[9, 16, 33, 64])
def many(request):
    with closing(CpuKernels(request.param)) as kernels:
        yield kernels


class Shuffle:
    """Each op adds to rows, or moves them between tasks. So a task that is lost, doubled or early changes the sums."""

    def __init__(self, kernels, num_ops=20):
        self.kernels, self.counts = kernels, [Count() for _ in range(num_ops)]
        self.sums, moved, normed = noise(ROWS, WIDTH), torch.zeros(ROWS, WIDTH), torch.zeros(ROWS, WIDTH)
        order = torch.randperm(ROWS, dtype=torch.int32, generator=torch.Generator().manual_seed(0))

        def forward():
            for rows in self.counts:
                kernels.add_norm(rows, moved, self.sums, Norm(torch.ones(WIDTH), None, 1e-5), normed)
                kernels.gather(rows, order, normed, moved)

        self._replay = kernels.record(forward)

    def run(self, seed):
        """Returns how many tasks were done."""
        before, choose = self.kernels.progress(), random.Random(seed).choice
        for count in self.counts:
            count.value = choose(LIVE_ROWS)
        self._replay()
        return self.kernels.progress() - before


def test_every_task_is_done_once_and_in_order(many, one_thread):
    alone, shared = Shuffle(one_thread), Shuffle(many)
    for seed in range(150):
        assert shared.run(seed) == alone.run(seed)
        assert same_bits(shared.sums, alone.sums)


def test_threads_that_use_their_scratch_give_the_same_bits(many, one_thread):
    weight = random_weight(1500, 900)
    for rows in (1, 7, 200):
        x = noise(rows, 900)
        assert same_bits(cases.run_linear(many, x, weight), cases.run_linear(one_thread, x, weight))


def status_of(helper, key):
    lines = Path(f"/proc/self/task/{helper.native_id}/status").read_text().splitlines()
    return dict(line.split(":", 1) for line in lines)[key].split()[0]


def test_the_helpers_of_every_team_sleep_when_idle_wake_for_work_and_stop():
    before, descriptors = set(threading.enumerate()), len(os.listdir("/proc/self/fd"))
    with closing(CpuKernels(20)) as kernels:
        helpers, shuffle = set(threading.enumerate()) - before, Shuffle(kernels)
        assert len(helpers) == 19
        wait_until(lambda: all(status_of(helper, "State") == "S" for helper in helpers))

        def sleeps():
            return [int(status_of(helper, "voluntary_ctxt_switches")) for helper in helpers]

        def all_have_slept_again():
            shuffle.run(seed=0)  # one run may end before the last of a team has woken
            return all(now > then + 3 for now, then in zip(sleeps(), earlier, strict=True))

        earlier = sleeps()
        wait_until(all_have_slept_again)
    assert not any(helper.is_alive() for helper in helpers)
    assert len(os.listdir("/proc/self/fd")) <= descriptors
