"""The worker's own pass over blank weights, timed op by op and as a whole."""

import ctypes
import math
import statistics
from array import array
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from gpu_check.sizes import LLAMA, Model
from gpu_check.spec import spec_of

from headrace.bridge.settings import EngineSettings
from headrace.engine.doctor.blanks import BlankCheckpoint
from headrace.engine.protocol import Load, Row, SamplingParams
from headrace.engine.worker.inputs import InputWriter, Limits
from headrace.engine.worker.loading import model_of
from headrace.engine.worker.model.context import TorchCall
from headrace.engine.worker.model.decoder import Decoder
from headrace.engine.worker.model.loader import read_weights
from headrace.kernels.cpu import CpuKernels
from headrace.kernels.cpu.runtime.program import COUNT, Program
from headrace.kernels.interface import BLOCK_SIZE
from headrace.kernels.layer_weights import Weight
from many_cores.hand_over import seconds
from many_cores.model import Op


class StepShape(NamedTuple):
    sequences: int
    tokens: int  # of each

    @property
    def rows(self) -> int:
        return self.sequences * self.tokens


MODELS = {
    "135M": Model("smollm2-135m", 30, 576, 1536, 9, 3, 64, 49_152, 8192, is_tied=True),
    "1.7B": Model("smollm2-1.7b", 24, 2048, 8192, 32, 32, 64, 49_152, 8192, is_tied=True),
    "8B": replace(LLAMA, is_tied=True),  # a second table would only take memory
}
STEPS = {"decode 1": StepShape(1, 1), "decode 32": StepShape(32, 1), "prefill 256": StepShape(1, 256)}
CONTEXT = 512
LEAST_BUILT_BYTES = 256 << 20  # of layers, so that they come from memory and not from a cache
MOST_INPUT_ROWS = 96  # that one core reads of a matmul's input
REPEATS = 3


class _UnscreenedKernels(CpuKernels):
    def pack_screen(self, weight: Weight) -> None:
        """The whole output layer is computed, as for a request that samples."""


class Stage(NamedTuple):
    repeats: float
    calls: list[Any]


class Bench:
    """Builds only a few layers of a large model. All but the last, which is cheaper, stand for the missing ones."""

    def __init__(self, shape: Model) -> None:
        layer_bytes = 2 * shape.hidden * (3 * shape.intermediate + 2 * (shape.heads + shape.kv_heads) * shape.head_dim)
        layers = min(shape.layers, 1 + math.ceil(LEAST_BUILT_BYTES / layer_bytes))
        self._layer_repeats = (shape.layers - 1) / (layers - 1)
        self._num_blocks = max(step.sequences for step in STEPS.values()) * CONTEXT // BLOCK_SIZE
        self._load = Load(EngineSettings(), "", spec_of(replace(shape, layers=layers)), CONTEXT, self._num_blocks)
        with closing(_UnscreenedKernels()) as kernels:
            weights = read_weights(kernels, self._load.decoder, BlankCheckpoint(torch.bfloat16))
        self._model = model_of(self._load, weights)

    def time_ops(self, thread_counts: Iterable[int]) -> dict[str, list[Op]]:
        """On one core. The ops run in the pass's order, so each finds the caches as it would there."""
        found, counted = {}, {threads: self._count_tasks(threads) for threads in thread_counts}
        with closing(CpuKernels(1)) as kernels:
            writer, stages = self._prepare(kernels)
            calls = [(stage.repeats, call) for stage in stages for call in stage.calls]
            programs = [kernels.record(call) for _, call in calls]
            nothing = kernels.record(lambda: None)
            calling_s = min(seconds(nothing) for _ in range(100))
            for name, step in STEPS.items():
                writer.write(_rows_of(step), [])
                tasks = [{threads: each[name][call] for threads, each in counted.items()} for call in range(len(calls))]
                found[name] = [
                    Op(call.func.__name__, repeats, count, max(took - calling_s, 0), *_bytes_read(call, step))
                    for (repeats, call), count, took in zip(calls, tasks, _medians(programs), strict=True)
                ]
        return found

    def time_steps(self, threads: int) -> dict[str, float]:
        found = {}
        with closing(CpuKernels(threads)) as kernels:
            writer, stages = self._prepare(kernels)
            programs = [kernels.record(partial(_call_all, stage.calls)) for stage in stages]
            for name, step in STEPS.items():
                writer.write(_rows_of(step), [])
                found[name] = sum(stage.repeats * took for stage, took in zip(stages, _medians(programs), strict=True))
        return found

    def _count_tasks(self, threads: int) -> dict[str, list[int]]:
        """Of each call, as a pool of so many threads divides it. Nothing runs."""
        found = {}
        with closing(CpuKernels(threads)) as kernels:
            writer, stages = self._prepare(kernels)
            replays: list[Any] = [kernels.record(call) for stage in stages for call in stage.calls]
            for name, step in STEPS.items():
                writer.write(_rows_of(step), [])
                found[name] = [_tasks_of(replay.args[0]) for replay in replays]
        return found

    def _prepare(self, kernels: CpuKernels) -> tuple[InputWriter, list[Stage]]:
        writer = InputWriter(Limits.of(self._load, max(step.rows for step in STEPS.values()), self._num_blocks))
        decoder: Any = Decoder(kernels, self._model, writer.inputs, self._num_blocks, after_block=lambda: None)
        for cache in decoder._caches.values():
            cache.blocks.zero_()  # untouched pages all map one page, which would stay in the processor's cache
        blocks: list[list[Any]] = [[]]
        for call in decoder._calls:
            if isinstance(call, TorchCall):
                blocks.append([])
            else:
                blocks[-1].append(call)
        # The last four are the last layer's two blocks, the head and sampling.
        parts = (1, blocks[:1]), (self._layer_repeats, blocks[1:-4]), (1, blocks[-4:])
        return writer, [Stage(repeats, [call for block in part for call in block]) for repeats, part in parts]


def _rows_of(step: StepShape) -> list[Row]:
    blocks, params = CONTEXT // BLOCK_SIZE, SamplingParams(seed=0)
    tables = [array("i", range(first, first + blocks)).tobytes() for first in range(0, step.sequences * blocks, blocks)]
    return [Row([0] * step.tokens, CONTEXT - step.tokens, [table], params, num_samples=1) for table in tables]


def _bytes_read(call: Any, step: StepShape) -> tuple[int, int]:
    """`memory_bytes` and `input_bytes`. Other ops read little, and each task its own."""
    match call.func.__name__, call.args:
        case "linear" | "gated_linear", (rows, x, matrix, *_):
            return matrix.weights.nbytes, x[: min(rows.value, MOST_INPUT_ROWS)].nbytes
        case "attend", (_, _, _, cache, _):
            return cache.blocks[: step.sequences * CONTEXT // BLOCK_SIZE].nbytes, 0
    return 0, 0


def _tasks_of(program: Program) -> int:
    unit = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)
    return sum(unit(int(row[0]))(row.ctypes.data, COUNT, 0) for row in program.table)


def _medians(programs: Sequence[Callable[[], None]]) -> list[float]:
    rounds = [[seconds(program) for program in programs] for _ in range(REPEATS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def _call_all(calls: Sequence[Callable[[], None]]) -> None:
    for call in calls:
        call()
