"""Read one rank's part of an AWQ or GPTQ layer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.bridge.errors import ModelError
from headrace.engine.checkpoints.quantization import Quantization
from headrace.engine.worker.weights.checkpoint import Checkpoint
from headrace.engine.worker.weights.int4_columns import plan_columns
from headrace.engine.worker.weights.int4_words import (
    AWQ_NIBBLES,
    GPTQ_NIBBLES,
    WORD,
    awq_codes,
    codes_of,
    gptq_codes,
    unpack,
    words_of,
)
from headrace.kernels.layer_weights import Int4Weight


@dataclass(frozen=True)
class StoredInt4:
    checkpoint: Checkpoint
    quantization: Quantization
    name: str
    num_outputs: int
    num_inputs: int

    index_name = "g_idx"

    def read(self, outputs: range, inputs: range, bias: Tensor | None) -> Int4Weight:
        """The ranges may begin and end anywhere: whole words are read, and what is not wanted is dropped."""
        if self.num_outputs % WORD or (self.quantization.method == "gptq" and self.num_inputs % WORD):
            raise ModelError(
                f"{self.name} has {self.num_outputs} outputs and {self.num_inputs} inputs, which do not fill int4 "
                "words of 8. Check that config.json and the weights come from the same model."
            )
        columns = plan_columns(self._group_of_input()[inputs.start : inputs.stop])
        words = words_of(outputs)
        # A column of padding multiplies zero, so any input's codes will do.
        codes = self._codes(words, inputs, columns.inputs.clamp(min=0))
        zeros, scales = self._zeros_and_scales(words, columns.stored_groups)
        wanted = slice(outputs.start % WORD, outputs.start % WORD + len(outputs))
        return Int4Weight(codes[wanted], zeros[wanted], scales[wanted], columns.group_size, columns.order, bias)

    @property
    def _group_size(self) -> int:
        return self.num_inputs if self.quantization.group_size == -1 else self.quantization.group_size

    def _group_of_input(self) -> Tensor:
        in_sequence, name = torch.arange(self.num_inputs) // self._group_size, f"{self.name}.{self.index_name}"
        if name not in self.checkpoint and not self.quantization.desc_act:
            return in_sequence
        stored = self.checkpoint.read_int32(name, self.num_inputs).long()
        if not torch.equal(stored.sort().values, in_sequence):
            raise ModelError(
                f"{name} does not deal the inputs into groups of {self._group_size}. "
                "Check that config.json and the weights come from the same model."
            )
        return stored

    def _codes(self, words: range, inputs: range, picked: Tensor) -> Tensor:
        name, read = f"{self.name}.qweight", self.checkpoint.read_int32
        if self.quantization.method == "awq":
            return awq_codes(read(name, self.num_inputs, self.num_outputs // WORD, rows=inputs, columns=words), picked)
        stored = read(name, self.num_inputs // WORD, self.num_outputs, rows=words_of(inputs), columns=codes_of(words))
        return gptq_codes(stored, picked + inputs.start % WORD)

    def _zeros_and_scales(self, words: range, groups: Tensor) -> tuple[Tensor, Tensor]:
        """Each [outputs, groups], for ascending `groups`."""
        name, checkpoint, quantization = self.name, self.checkpoint, self.quantization
        num_groups, rows = -(-self.num_inputs // self._group_size), range(int(groups[0]), int(groups[-1]) + 1)
        packed = checkpoint.read_int32(f"{name}.qzeros", num_groups, self.num_outputs // WORD, rows=rows, columns=words)
        zeros = unpack(packed, AWQ_NIBBLES if quantization.method == "awq" else GPTQ_NIBBLES) + quantization.zero_offset
        scales = checkpoint.read(f"{name}.scales", num_groups, self.num_outputs, rows=rows, columns=codes_of(words))
        picked = groups - rows.start
        return zeros[picked].T.contiguous(), scales[picked].half().T.contiguous()
