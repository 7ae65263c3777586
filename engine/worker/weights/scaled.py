"""Read one rank's part of an FP8 or a compressed-tensors layer."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.bridge.errors import ModelError
from headrace.engine.checkpoints.quantization import Quantization
from headrace.engine.worker.weights.checkpoint import BYTE_CODES, Checkpoint
from headrace.engine.worker.weights.int4 import StoredInt4
from headrace.engine.worker.weights.int4_words import GPTQ_NIBBLES, WORD, codes_of, gptq_codes, unpack, words_of
from headrace.kernels.layer_weights import ByteWeight, Int8Weight

_MIDDLE_CODE = 8  # what a symmetric int4 layer stores for 0


def read_byte_codes(
    checkpoint: Checkpoint,
    quantization: Quantization,
    name: str,
    shape: tuple[int, int],
    outputs: range,
    inputs: range,
    bias: Tensor | None,
) -> ByteWeight | Int8Weight:
    """The scales are one for the layer, one for each output, or a grid of blocks. All of them multiply."""
    codes = checkpoint.read_as(BYTE_CODES, f"{name}.weight", *shape, rows=outputs, columns=inputs)
    scale_name = next((each for each in (f"{name}.weight_scale_inv",) if each in checkpoint), f"{name}.weight_scale")
    stored_shape = checkpoint.shape_of(scale_name)
    grid = checkpoint.read(scale_name, *stored_shape).float().view((*stored_shape, 1)[0], -1)
    blocks = quantization.block_outputs, quantization.group_size
    height, width = (
        size if count == 1 else 1 if count == size else block
        for count, size, block in zip(grid.shape, shape, blocks, strict=True)
    )
    is_int8, group_size = codes.dtype == torch.int8, math.gcd(width, inputs.start, len(inputs))
    fits = min(height, width) > 0 and grid.shape == (-(-shape[0] // height), -(-shape[1] // width))
    if not fits or (grid.shape[1] > 1 if is_int8 else group_size % 4):
        raise ModelError(
            f"{scale_name} has the shape {list(stored_shape)}, which does not fit a layer of {list(shape)} and "
            "quantization_config. Check that config.json and the weights come from the same model."
        )
    scales = grid[torch.arange(outputs.start, outputs.stop) // height]
    if is_int8:
        return Int8Weight(codes, scales[:, 0], bias)
    group_size = len(inputs) if grid.shape[1] == 1 else group_size
    return ByteWeight(codes, scales[:, torch.arange(inputs.start, inputs.stop, group_size) // width], group_size, bias)


@dataclass(frozen=True)
class StoredCompressedInt4(StoredInt4):
    """GPTQ's words, transposed. Zeros are optional, and packed along the outputs."""

    index_name = "weight_g_idx"

    def _codes(self, words: range, inputs: range, picked: Tensor) -> Tensor:
        shape = self.num_outputs, -(-self.num_inputs // WORD)
        stored = self.checkpoint.read_int32(
            f"{self.name}.weight_packed", *shape, rows=codes_of(words), columns=words_of(inputs)
        )
        picked = picked + inputs.start % WORD
        if torch.equal(picked, torch.arange(WORD * stored.shape[1])):
            return stored.view(torch.uint8)
        return gptq_codes(stored.T.contiguous(), picked)

    def _zeros_and_scales(self, words: range, groups: Tensor) -> tuple[Tensor, Tensor]:
        name, checkpoint, num_groups = self.name, self.checkpoint, -(-self.num_inputs // self._group_size)
        scales = checkpoint.read(f"{name}.weight_scale", self.num_outputs, num_groups, rows=codes_of(words))
        if f"{name}.weight_zero_point" in checkpoint:
            packed = checkpoint.read_int32(
                f"{name}.weight_zero_point", self.num_outputs // WORD, num_groups, rows=words
            )
            zeros = unpack(packed.T.clone(memory_format=torch.contiguous_format), GPTQ_NIBBLES).T
        else:
            zeros = torch.full_like(scales, _MIDDLE_CODE, dtype=torch.uint8)
        return zeros[:, groups], scales[:, groups].half()
