"""Write a step into input tensors on the host.

The writes go through memoryviews, which cost far less than indexing a tensor.
"""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Self

import torch
from torch import Tensor

from headrace.engine.protocol import Load, Row, SamplingParams
from headrace.engine.worker.model.decoder import Inputs
from headrace.engine.worker.noise import uniform
from headrace.kernels.interface import BLOCK_SIZE, MAX_BIASES, Batch, Count, SamplingBatch

GREEDY_BELOW = 1e-5  # a temperature
LEAST_SAMPLES = 32  # or a small max_running would have a prompt scored a few tokens a step
NO_TARGET = -1
PLAIN_ROW = Row([0], 0, bytes(4), SamplingParams(seed=0))


@dataclass(frozen=True)
class Limits:
    """The most that a step may hold."""

    tokens: int
    rows: int  # sequences
    context: int
    vocab_size: int

    @classmethod
    def of(cls, load: Load, max_batch_tokens: int, num_blocks: int) -> Self:
        max_running, context = load.settings.max_running, load.max_model_len
        tokens = min(max_batch_tokens, max_running * context, num_blocks * BLOCK_SIZE)  # each fills a slot of its own
        return cls(tokens, min(max_running, tokens), context, load.decoder.vocab_size)

    @property
    def samples(self) -> int:
        return max(self.rows, min(LEAST_SAMPLES, self.tokens))

    @property
    def table_blocks(self) -> int:
        return -(-self.context // BLOCK_SIZE)

    @property
    def mask_words(self) -> int:
        return -(-self.vocab_size // 32)


@dataclass(frozen=True)
class SampleTables:
    """The fields of a `SamplingBatch` that hold many numbers a sample, all as int32."""

    history: Tensor
    masks: Tensor
    bias_ids: Tensor
    biases: Tensor

    @classmethod
    def allocate(cls, limits: Limits, new_ints: Callable[[int, int], Tensor]) -> Self:
        widths = limits.context, limits.mask_words, MAX_BIASES, MAX_BIASES
        return cls(*(new_ints(limits.samples, width) for width in widths))


class InputWriter:
    """Owns the tensors in `inputs`. They start untouched, so the wide ones cost memory only when steps use them."""

    def __init__(self, max_tokens: int, max_rows: int, max_model_len: int, vocab_size: int) -> None:
        limits = Limits(max_tokens, max_rows, max_model_len, vocab_size)
        batch = Batch(
            tokens=Count(),
            sequences=Count(),
            positions=_ints(max_tokens),
            slots=_ints(max_tokens),
            query_starts=_ints(max_rows + 1).zero_(),
            context_lens=_ints(max_rows),
            block_tables=_ints(max_rows, limits.table_blocks),
        )
        self._samples = _SampleWriter(limits)
        self.inputs = Inputs(_ints(max_tokens), batch, _ints(limits.samples), self._samples.sampling)
        self._token_ids = _view(self.inputs.token_ids)
        self._sample_indices = _view(self.inputs.sample_indices)
        self._positions = _view(batch.positions)
        self._slots = _view(batch.slots)
        self._query_starts = _view(batch.query_starts)
        self._context_lens = _view(batch.context_lens)
        self._block_tables = _row_views(batch.block_tables)

    def write(self, rows: Sequence[Row], previous_samples: Sequence[int]) -> int:
        """Returns the number of samples."""
        num_tokens = num_samples = 0
        for sequence, row in enumerate(rows):
            # A failed sample, -1, may be carried here before the engine hears of it. Any real id can stand in.
            token_ids = [id_ if id_ >= 0 else max(previous_samples[~id_], 0) for id_ in row.token_ids]
            self._write_sequence(sequence, num_tokens, row, token_ids)
            for length, target in samples_of(row):
                self._sample_indices[num_samples] = num_tokens + length - 1
                self._samples.write(num_samples, row, token_ids[:length], target)
                num_samples += 1
            num_tokens += len(token_ids)
        self.inputs.batch.tokens.value = num_tokens
        self.inputs.batch.sequences.value = len(rows)
        self.inputs.sampling.rows.value = num_samples
        return num_samples

    def _write_sequence(self, sequence: int, first: int, row: Row, token_ids: list[int]) -> None:
        context_len = row.start + len(token_ids)
        num_blocks = -(-context_len // BLOCK_SIZE)
        blocks = memoryview(row.blocks).cast("i")
        self._block_tables[sequence][:num_blocks] = blocks[:num_blocks]
        self._context_lens[sequence] = context_len
        self._query_starts[sequence + 1] = first + len(token_ids)
        for offset, token_id in enumerate(token_ids):
            index, position = first + offset, row.start + offset
            self._token_ids[index] = token_id
            self._positions[index] = position
            self._slots[index] = blocks[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE


class _SampleWriter:
    def __init__(self, limits: Limits) -> None:
        tables = SampleTables.allocate(limits, _ints)
        self.sampling = sampling_batch(lambda: _ints(limits.samples), tables)
        self._params_writer = ParamsWriter(self.sampling, limits.vocab_size)
        self._history = _row_views(tables.history)
        self._masks = [words.cast("B") for words in _row_views(tables.masks)]
        self._bias_ids = _row_views(tables.bias_ids)
        self._biases = _row_views(self.sampling.biases)

    def write(self, index: int, row: Row, token_ids: list[int], target: int) -> None:
        """`token_ids` are those of the row that come before the sample."""
        position = row.start + len(token_ids)
        row = self._params_writer.write(index, row, position, target)
        if row.params.has_penalties:
            self._history[index][: row.start] = memoryview(row.history).cast("i")
            self._history[index][row.start : position] = array("i", token_ids)
        if row.mask:
            self._masks[index][:] = fitted_mask(row.mask, len(self._masks[index]))
        if row.params.logit_bias:
            ids, biases = split_biases(row.params)
            self._bias_ids[index][: len(ids)], self._biases[index][: len(ids)] = ids, biases


class ParamsWriter:
    """Writes the fields of a `SamplingBatch` on the host that hold one number a sample."""

    def __init__(self, sampling: SamplingBatch, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._temperature = _view(sampling.temperature)
        self._top_k = _view(sampling.top_k)
        self._top_p = _view(sampling.top_p)
        self._min_p = _view(sampling.min_p)
        self._uniform = _view(sampling.uniform)
        self._repetition_penalty = _view(sampling.repetition_penalty)
        self._presence_penalty = _view(sampling.presence_penalty)
        self._frequency_penalty = _view(sampling.frequency_penalty)
        self._history_lens = _view(sampling.history_lens)
        self._prompt_lens = _view(sampling.prompt_lens)
        self._has_mask = _view(sampling.has_mask)
        self._bias_lens = _view(sampling.bias_lens)
        self._num_top = _view(sampling.num_top)
        self._targets = _view(sampling.targets)

    def write(self, index: int, row: Row, position: int, target: int = NO_TARGET) -> Row:
        """Returns the row whose penalties, mask and biases apply. For a target, that is one without any."""
        num_top = row.params.top_logprobs
        if target != NO_TARGET:
            row, num_top = PLAIN_ROW, num_top or 0
        params = row.params
        self._targets[index] = target
        self._num_top[index] = -1 if num_top is None else min(num_top, self._vocab_size)
        self._bias_lens[index] = len(params.logit_bias)
        self._write_draw(index, params, position)
        self._write_penalties(index, params, position if params.has_penalties else 0)
        self._has_mask[index] = bool(row.mask)
        return row

    def _write_draw(self, index: int, params: SamplingParams, position: int) -> None:
        # The best token has at least its even share of the probability, so a top_p below that keeps no other.
        greedy = params.temperature < GREEDY_BELOW or params.top_p * self._vocab_size < 1
        self._temperature[index] = 0.0 if greedy else params.temperature
        self._uniform[index] = 0.0 if greedy else uniform(params.seed, position)
        self._top_k[index] = params.top_k if 0 < params.top_k < self._vocab_size else 0
        self._top_p[index] = params.top_p
        self._min_p[index] = params.min_p

    def _write_penalties(self, index: int, params: SamplingParams, length: int) -> None:
        self._repetition_penalty[index] = params.repetition_penalty
        self._presence_penalty[index] = params.presence_penalty
        self._frequency_penalty[index] = params.frequency_penalty
        self._history_lens[index] = length
        self._prompt_lens[index] = min(params.num_prompt_tokens, length)


def sampling_batch(new_ints: Callable[[], Tensor], tables: SampleTables) -> SamplingBatch:
    """`new_ints` gives the int32 memory for each field that holds one number a sample."""

    def new_floats() -> Tensor:
        return new_ints().view(torch.float32)

    return SamplingBatch(
        rows=Count(),
        temperature=new_floats(),
        top_k=new_ints(),
        top_p=new_floats(),
        min_p=new_floats(),
        uniform=new_floats(),
        repetition_penalty=new_floats(),
        presence_penalty=new_floats(),
        frequency_penalty=new_floats(),
        history=tables.history,
        history_lens=new_ints(),
        prompt_lens=new_ints(),
        masks=tables.masks,
        has_mask=new_ints(),
        bias_ids=tables.bias_ids,
        biases=tables.biases.view(torch.float32),
        bias_lens=new_ints(),
        num_top=new_ints(),
        targets=new_ints(),
    )


def samples_of(row: Row) -> Iterator[tuple[int, int]]:
    """For each sample: how many of the row's tokens come before it, and its target."""
    lengths = range(len(row.token_ids) - row.num_samples + 1, len(row.token_ids) + 1)
    return zip_longest(lengths, row.targets, fillvalue=NO_TARGET)


def split_biases(params: SamplingParams) -> tuple["array[int]", "array[float]"]:
    return array("i", [id_ for id_, _ in params.logit_bias]), array("f", [bias for _, bias in params.logit_bias])


def fitted_mask(mask: bytes, num_bytes: int) -> bytes:
    """A mask may be as wide as the tokenizer, which can know fewer or more tokens than the model."""
    return mask[:num_bytes].ljust(num_bytes, b"\0")


def _ints(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.int32)


def _view(tensor: Tensor) -> "memoryview[Any]":
    return tensor.numpy().data


def _row_views(tensor: Tensor) -> list["memoryview[Any]"]:
    return [row.data for row in tensor.numpy()]
