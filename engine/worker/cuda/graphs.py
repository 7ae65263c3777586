"""CUDA graphs of a decode step, at a few batch sizes."""

import gc
from collections.abc import Callable, Sequence

import torch

MOST_CAPTURED_ROWS = 512  # beyond this, launches are a small part of a step


def bucket_sizes(max_rows: int) -> list[int]:
    """Small batches are bound by reading the weights, so padding costs them little. Large ones get under 32 rows."""
    largest = min(max_rows, MOST_CAPTURED_ROWS)
    return [*(size for size in (1, 2, 4, 8, 16, 24, 32, 48, *range(64, largest, 32)) if size < largest), largest]


def capture_graphs(sizes: Sequence[int], forward: Callable[[int], None]) -> dict[int, torch.cuda.CUDAGraph]:
    """`forward` has run at each size before, so that nothing is compiled or first allocated within a capture."""
    gc.collect()  # an older graph that is collected within a capture would spoil it
    torch.cuda.synchronize()
    pool, graphs = torch.cuda.graph_pool_handle(), {}
    # Not torch.cuda.graph, which stays on the side stream if a capture fails.
    with torch.cuda.stream(torch.cuda.Stream()):
        for size in sorted(sizes, reverse=True):  # the smaller reuse the pool's memory
            graphs[size] = graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")  # NCCL's threads may go on polling
            try:
                forward(size)
            finally:
                graph.capture_end()
    torch.cuda.synchronize()
    return graphs
