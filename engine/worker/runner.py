"""Load a model on a back end and run steps on it."""

from array import array
from pathlib import Path

from headrace.bridge.errors import ModelError
from headrace.engine.models.decoder import Decoder
from headrace.engine.models.layers import load_model
from headrace.engine.models.spec import Report
from headrace.engine.models.weights import Checkpoint
from headrace.engine.worker.inputs import InputWriter
from headrace.engine.worker.memory import count_blocks, free_memory_bytes
from headrace.engine.worker.protocol import Choice, Load, Ready, Row, Sampled, Step
from headrace.kernels.interface import BLOCK_SIZE
from headrace.kernels.select import open_kernels

DEFAULT_BATCH_TOKENS = 256


class Runner:
    """Keeps nothing from step to step but the KV pool and the last step's samples.

    A step holds at most `ready.max_batch_tokens` tokens, and no more rows or samples than that or `max_running`.
    """

    def __init__(self, load: Load, report: Report) -> None:
        settings, spec = load.settings, load.decoder
        checkpoint = Checkpoint(Path(load.folder), report)
        report("preparing kernels")
        self._kernels = kernels = open_kernels(settings.kernels, settings.threads)
        model = load_model(kernels, spec, checkpoint, load.max_model_len)

        free_bytes = free_memory_bytes()  # with the weights in place
        block_bytes = 2 * spec.num_layers * BLOCK_SIZE * spec.num_kv_heads * spec.head_dim * kernels.dtype.itemsize
        num_blocks = load.num_blocks or count_blocks(block_bytes, settings.kv_cache_bytes, free_bytes)
        pool_bytes = num_blocks * block_bytes
        max_batch_tokens = settings.max_batch_tokens or DEFAULT_BATCH_TOKENS
        max_tokens = min(max_batch_tokens, num_blocks * BLOCK_SIZE)  # each token of a step fills a slot of its own
        try:
            self._writer = InputWriter(
                max_tokens, min(settings.max_running, max_tokens), load.max_model_len, spec.vocab_size
            )
            self.decoder = Decoder(kernels, model, self._writer.inputs, num_blocks)
        except (MemoryError, OSError, RuntimeError) as error:  # from numpy, mmap and torch
            raise ModelError(
                f"Cannot reserve a KV pool of {pool_bytes} bytes and buffers for {max_tokens} tokens: {error}. "
                "Lower kv_cache_bytes, max_batch_tokens or max_running."
            ) from error

        report("warming up")
        self._forward = kernels.record(self.decoder.forward)
        self._sampled = self.decoder.sampled.numpy()
        self._previous_samples: list[int] = []
        # Whatever a back end leaves to its first call is paid for here, where a pause is not taken for a stall.
        self.run(Step([Row([0], 0, array("i", [0]).tobytes(), Choice(seed=0, temperature=1.0), num_samples=1)]))

        self.ready = Ready(
            device=str(kernels.device),
            kernels=kernels.name,
            num_blocks=num_blocks,
            block_size=BLOCK_SIZE,
            max_batch_tokens=max_batch_tokens,
            warnings=_pool_warnings(pool_bytes, free_bytes),
        )

    def run(self, step: Step) -> Sampled:
        num_samples = self._writer.write(step.rows, self._previous_samples)
        self._forward()
        self._previous_samples = self._sampled[:num_samples].tolist()
        return Sampled(self._previous_samples)

    def progress(self) -> int:
        """Changes while a step advances. Any thread may ask."""
        return self._kernels.progress()


def _pool_warnings(pool_bytes: int, free_bytes: int) -> tuple[str, ...]:
    if pool_bytes <= free_bytes:
        return ()
    return (f"The KV pool can grow to {pool_bytes} bytes, but only {free_bytes} are free. Lower kv_cache_bytes.",)
