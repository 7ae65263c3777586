"""What runs a loaded model's steps, on either kind of device."""

from collections.abc import Callable
from typing import Protocol

from headrace.engine.protocol import Sampled, Step
from headrace.engine.worker.model.decoder import Decoder

# Waits for a launched step. Call it once, from any thread, in the order of the launches.
Pending = Callable[[], Sampled]


class Executor(Protocol):
    """Owns the KV pool and the buffers, and is warmed up once built."""

    decoder: Decoder
    num_blocks: int
    max_batch_tokens: int
    steps_in_flight: int  # how many steps may be launched and not yet waited for
    warnings: tuple[str, ...]

    def launch(self, step: Step) -> Pending: ...

    def progress(self) -> int:
        """Changes while a step advances. Any thread may ask."""
