"""Write a step into the decoder's input tensors.

The writes go through memoryviews, which cost far less than indexing a tensor.
"""

from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from headrace.engine.models.decoder import Inputs
from headrace.engine.worker.noise import uniform
from headrace.engine.worker.protocol import Choice, Row
from headrace.kernels.interface import BLOCK_SIZE, Batch, Count, SamplingBatch

GREEDY_BELOW = 1e-5  # a temperature


class InputWriter:
    """Owns the tensors in `inputs`. They start untouched, so the wide ones cost memory only when steps use them."""

    def __init__(self, max_tokens: int, max_rows: int, max_model_len: int, vocab_size: int) -> None:
        batch = Batch(
            tokens=Count(),
            sequences=Count(),
            positions=_ints(max_tokens),
            slots=_ints(max_tokens),
            query_starts=_ints(max_rows + 1).zero_(),
            context_lens=_ints(max_rows),
            block_tables=_ints(max_rows, -(-max_model_len // BLOCK_SIZE)),
        )
        self._samples = _SampleWriter(max_rows, max_model_len, vocab_size)
        self.inputs = Inputs(_ints(max_tokens), batch, _ints(max_rows), self._samples.sampling)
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
            for length in range(len(token_ids) - row.num_samples + 1, len(token_ids) + 1):
                self._sample_indices[num_samples] = num_tokens + length - 1
                self._samples.write(num_samples, row, token_ids[:length])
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
    def __init__(self, max_samples: int, max_model_len: int, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self.sampling = sampling = SamplingBatch(
            rows=Count(),
            temperature=_floats(max_samples),
            top_k=_ints(max_samples),
            top_p=_floats(max_samples),
            min_p=_floats(max_samples),
            uniform=_floats(max_samples),
            repetition_penalty=_floats(max_samples),
            presence_penalty=_floats(max_samples),
            frequency_penalty=_floats(max_samples),
            history=_ints(max_samples, max_model_len),
            history_lens=_ints(max_samples),
            prompt_lens=_ints(max_samples),
            masks=_ints(max_samples, -(-vocab_size // 32)),
            has_mask=_ints(max_samples),
        )
        self._temperature = _view(sampling.temperature)
        self._top_k = _view(sampling.top_k)
        self._top_p = _view(sampling.top_p)
        self._min_p = _view(sampling.min_p)
        self._uniform = _view(sampling.uniform)
        self._repetition_penalty = _view(sampling.repetition_penalty)
        self._presence_penalty = _view(sampling.presence_penalty)
        self._frequency_penalty = _view(sampling.frequency_penalty)
        self._history = _row_views(sampling.history)
        self._history_lens = _view(sampling.history_lens)
        self._prompt_lens = _view(sampling.prompt_lens)
        self._masks = [words.cast("B") for words in _row_views(sampling.masks)]
        self._has_mask = _view(sampling.has_mask)

    def write(self, index: int, row: Row, token_ids: list[int]) -> None:
        """`token_ids` are those of the row that come before the sample."""
        self._write_draw(index, row.choice, position=row.start + len(token_ids))
        self._write_penalties(index, row, token_ids)
        self._has_mask[index] = bool(row.mask)
        if row.mask:
            # A mask may be as wide as the tokenizer, which can know fewer or more tokens than the model.
            mask = self._masks[index]
            mask[:] = row.mask[: len(mask)].ljust(len(mask), b"\0")

    def _write_draw(self, index: int, choice: Choice, position: int) -> None:
        # The best token has at least its even share of the probability, so a top_p below that keeps no other.
        greedy = choice.temperature < GREEDY_BELOW or choice.top_p * self._vocab_size < 1
        self._temperature[index] = 0.0 if greedy else choice.temperature
        self._uniform[index] = 0.0 if greedy else uniform(choice.seed, position)
        self._top_k[index] = choice.top_k if 0 < choice.top_k < self._vocab_size else 0
        self._top_p[index] = choice.top_p
        self._min_p[index] = choice.min_p

    def _write_penalties(self, index: int, row: Row, token_ids: list[int]) -> None:
        choice = row.choice
        length = row.start + len(token_ids) if choice.has_penalties else 0
        self._repetition_penalty[index] = choice.repetition_penalty
        self._presence_penalty[index] = choice.presence_penalty
        self._frequency_penalty[index] = choice.frequency_penalty
        self._history_lens[index] = length
        self._prompt_lens[index] = min(choice.num_prompt_tokens, length)
        if length:
            self._history[index][: row.start] = memoryview(row.history).cast("i")
            self._history[index][row.start : length] = array("i", token_ids)


def _ints(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.int32)


def _floats(length: int) -> Tensor:
    return torch.empty(length, dtype=torch.float32)


def _view(tensor: Tensor) -> "memoryview[Any]":
    return tensor.numpy().data


def _row_views(tensor: Tensor) -> list["memoryview[Any]"]:
    return [row.data for row in tensor.numpy()]
