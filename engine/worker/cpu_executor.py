"""Steps on the CPU, each done by the time that its launch returns."""

from typing import Any

from headrace.bridge.errors import ModelError
from headrace.engine.checkpoints.spec import Report
from headrace.engine.host_memory import free_memory_bytes
from headrace.engine.protocol import Load, Row, SamplingParams, Step
from headrace.engine.worker.executor import Pending
from headrace.engine.worker.inputs import InputWriter, Limits
from headrace.engine.worker.memory import PoolSizes, count_blocks
from headrace.engine.worker.model.decoder import Decoder, Model
from headrace.engine.worker.ranks import Group
from headrace.engine.worker.scores import SampleReader, is_scored
from headrace.kernels.interface import Kernels

DEFAULT_BATCH_TOKENS = 256


class CpuExecutor:
    steps_in_flight = 1

    def __init__(self, load: Load, kernels: Kernels[Any, Any], model: Model, group: Group, report: Report) -> None:
        settings = load.settings
        group.wait_for_all()
        free_bytes = free_memory_bytes()  # with every rank's weights in place
        pool = PoolSizes.of(load, kernels.cache_dtype.itemsize)
        self.num_blocks = load.num_blocks or group.least(
            pool.beside_states(count_blocks(pool.block_bytes, settings.kv_cache_bytes, free_bytes, load.host_workers))
        )
        self.max_batch_tokens = settings.max_batch_tokens or DEFAULT_BATCH_TOKENS
        pool_bytes = pool.num_bytes(self.num_blocks)
        self.warnings = _pool_warnings(pool_bytes * load.host_workers, free_bytes)
        limits = Limits.of(load, self.max_batch_tokens, self.num_blocks)
        try:
            self._writer = InputWriter(limits)
            inputs, num_states = self._writer.inputs, pool.num_states(self.num_blocks)
            self.decoder = Decoder(kernels, model, inputs, self.num_blocks, group.ranks, num_states=num_states)
        except (MemoryError, OSError, RuntimeError) as error:  # from numpy, mmap and torch
            raise ModelError(
                f"Cannot reserve a KV pool of {pool_bytes} bytes and buffers for {limits.tokens} tokens: {error}. "
                "Lower kv_cache_bytes, max_batch_tokens or max_running."
            ) from error

        report("warming up")
        self._kernels = kernels
        self._forward = self.decoder.record()
        self._score = self.decoder.record_score()
        self._reader = SampleReader(self.decoder.sampled, self.decoder.scores, limits.vocab_size)
        self._previous_samples = [0] * limits.samples  # whole, since a step may be queued behind one that fails
        # Whatever a back end leaves to its first call is paid for here, where a pause is not taken for a stall.
        self.launch(Step([Row.probe(limits.cache_groups, SamplingParams(seed=0, temperature=1.0))]))

    def launch(self, step: Step) -> Pending:
        self._writer.write(step.rows, self._previous_samples)
        self._forward()
        if any(map(is_scored, step.rows)):
            self._score()
        sampled = self._reader.read(step.rows)
        self._previous_samples[: len(sampled.token_ids)] = sampled.token_ids
        return lambda: sampled

    def progress(self) -> int:
        return self._kernels.progress()


def _pool_warnings(pool_bytes: int, free_bytes: int) -> tuple[str, ...]:
    if pool_bytes <= free_bytes:
        return ()
    return (f"The KV pool can grow to {pool_bytes} bytes, but only {free_bytes} are free. Lower kv_cache_bytes.",)
