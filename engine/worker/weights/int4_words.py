"""From the int32 words of AWQ and GPTQ, eight codes each, to `Int4Weight`'s bytes.

A large model has tens of billions of codes, so they are moved a word at a time and never unpacked.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from headrace.engine.worker.weights.checkpoint import transient_tensor

WORD = 8  # codes in a word
# For each of eight neighbours, the nibble that holds it, lowest first.
AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)
GPTQ_NIBBLES = (0, 1, 2, 3, 4, 5, 6, 7)

_BAND_WORDS = 32  # of each output, converted together while they are in the cache


def words_of(codes: range) -> range:
    return range(codes.start // WORD, -(-codes.stop // WORD))


def codes_of(words: range) -> range:
    return range(words.start * WORD, words.stop * WORD)


def unpack(words: Tensor, nibbles: tuple[int, ...]) -> Tensor:
    """[rows, words] as [rows, 8 * words] uint8, for the zeros, which are few."""
    octets = words.view(torch.uint8)
    return torch.stack([octets & 15, octets >> 4], dim=-1).view(len(words), -1, WORD)[..., nibbles].flatten(1)


def awq_codes(words: Tensor, inputs: Tensor) -> Tensor:
    """`words` is [inputs, outputs / 8]. Column k of the result is input `inputs[k]`."""
    codes = transient_tensor((words.shape[1], WORD, len(inputs) // WORD), torch.int32)
    for place, band in _bands(words, inputs):
        for output, nibble in enumerate(AWQ_NIBBLES):
            codes[:, output, place] = band[:, nibble].T
    return codes.flatten(0, 1).view(torch.uint8)


def gptq_codes(words: Tensor, inputs: Tensor) -> Tensor:
    """`words` is [inputs / 8, outputs], and is spoiled. Column k of the result is input `inputs[k]`."""
    codes = transient_tensor((words.shape[1], len(inputs) // WORD), torch.int32)
    if torch.equal(inputs, torch.arange(WORD * len(words))):
        for start in range(0, len(words), _BAND_WORDS):
            codes[:, start : start + _BAND_WORDS] = words[start : start + _BAND_WORDS].T
        return codes.view(torch.uint8)
    # With a row for each input, as in AWQ, the inputs can be picked. The second transposition restores the outputs.
    for band in words.view(len(words), WORD, -1).split(_BAND_WORDS):
        _transpose_nibbles(band)
    for place, band in _bands(words.view(WORD * len(words), -1), inputs):
        codes[:, place] = band.flatten(1).T
    return codes.view(torch.uint8)


def _bands(by_input: Tensor, inputs: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """The rows `inputs`, a few at a time, repacked along the inputs: [rows / 8, former nibble, words]."""
    for index, rows in enumerate(inputs.split(WORD * _BAND_WORDS)):
        band = by_input.index_select(0, rows).view(len(rows) // WORD, WORD, -1)
        _transpose_nibbles(band)
        yield slice(index * _BAND_WORDS, (index + 1) * _BAND_WORDS), band


def _transpose_nibbles(blocks: Tensor) -> None:
    """In place, nibble j of `blocks[:, i]` becomes nibble i of `blocks[:, j]`, by swapping ever smaller corners."""
    for distance, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        first, second = blocks.view(-1, 2, distance * blocks.shape[2]).unbind(1)
        difference = (first >> 4 * distance).bitwise_xor_(second).bitwise_and_(mask)
        second.bitwise_xor_(difference)
        first.bitwise_xor_(difference.bitwise_left_shift_(4 * distance))
