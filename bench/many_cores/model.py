"""A step's time on a machine that is not at hand, from its ops as one core of this machine runs them."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from headrace.kernels.cpu.runtime.work_stealing import TEAM


class Op(NamedTuple):
    name: str
    repeats: float  # how many of a step's ops it stands for
    tasks: Mapping[int, int]  # by the number of threads
    seconds: float  # on one core
    memory_bytes: int  # of weights, keys and values, which the cores read between them
    input_bytes: int  # of activations, which each core reads


class Machine(NamedTuple):
    """All of this is assumed."""

    node_gb_per_s: float = 150
    two_node_gain: float = 1.5  # in bandwidth, since half of the reads of interleaved pages cross the link
    move_ns: float = 100  # of a cache line between two cores of a node
    far_move_ns: float = 250  # between nodes
    reader_ns: float = 10  # for each further core that reads a line
    core_gb_per_s: float = 20  # from other cores' caches

    def hand_over_seconds(self, cores: int, nodes: int) -> float:
        """At its worst, all finish at once and queue for their team's counter, and the teams for theirs.

        Three more moves open the next op, bring it to a thread, and claim its first task.
        """
        teams = math.ceil(cores / TEAM)
        moves = min(cores, TEAM) + (teams if teams > 1 else 0) + 3
        return 1e-9 * (moves * (self.move_ns if nodes == 1 else self.far_move_ns) + cores * self.reader_ns)

    def op_seconds(self, op: Op, cores: int, nodes: int) -> float:
        tasks = op.tasks[cores]
        if tasks < 2 or cores == 1:
            return op.seconds
        fetching = op.input_bytes * (1 - 1 / cores) / (1e9 * self.core_gb_per_s)
        computing = math.ceil(tasks / cores) * op.seconds / tasks
        reading = op.memory_bytes / (1e9 * self.node_gb_per_s * (1 if nodes == 1 else self.two_node_gain))
        return self.hand_over_seconds(cores, nodes) + fetching + max(computing, reading)

    def step_seconds(self, ops: Iterable[Op], cores: int, nodes: int) -> float:
        return sum(op.repeats * self.op_seconds(op, cores, nodes) for op in ops)
