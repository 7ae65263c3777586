"""How far the GPU has come within a step. Launches say little: they run far ahead of it."""

from collections import deque
from typing import Any

import torch

from headrace.kernels.interface import Kernels


class MarkedKernels:
    """A back end that leaves an event in the stream after each layer's attention."""

    def __init__(self, kernels: Kernels[Any, Any], num_events: int) -> None:
        """`num_events` covers the layers of every step in flight."""
        self._kernels = kernels
        self._events = tuple(torch.cuda.Event() for _ in range(num_events))
        self._turns = deque(self._events)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    def attend(self, *args: Any) -> None:
        self._kernels.attend(*args)
        if not torch.cuda.is_current_stream_capturing():  # a replay is too short to need marks
            self._turns[0].record()
            self._turns.rotate(-1)

    def progress(self) -> int:
        try:
            torch.cuda.set_device(self._kernels.device)  # or the asking thread would open a context on GPU 0
            num_ahead = sum(not event.query() for event in self._events)
        except RuntimeError:  # whoever waits for the step reports a broken device
            num_ahead = 0
        return self._kernels.progress() - num_ahead
