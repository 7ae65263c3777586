"""Time work on the card."""

import statistics
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch

from gpu_check.sizes import Sizes

DEVICE = torch.device("cuda", 0)

Call = Callable[[], object]


def seconds_a_call(calls: Sequence[Call], sizes: Sizes) -> float:
    """The calls do the same work on different memory, and take turns. A graph keeps Python out of the time."""
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):  # libraries set up for each stream, which a capture forbids, like compiling
        for call in calls:
            call()
    launches = max(sizes.launches, len(calls))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        for index in range(launches):
            calls[index % len(calls)]()
    graph.replay()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(sizes.replays + 1)]
    marks[0].record()
    for mark in marks[1:]:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    milliseconds: float = statistics.median(start.elapsed_time(end) for start, end in pairwise(marks))
    return milliseconds / 1000 / launches
