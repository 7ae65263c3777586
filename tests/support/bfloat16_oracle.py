"""The arithmetic of the bfloat16 instructions as Intel's manual gives it, in torch.

The product of two bfloat16 numbers is exact in float32, so a plain product and sum round as a fused one does.
"""

import torch


def flushed(x):
    return torch.where(x.abs() < torch.finfo(torch.float32).tiny, x * 0, x)


def documented_sums(instructions, x, matrix):
    """x @ matrix.T, with both rounded to bfloat16 and padded to whole groups of 32 inputs."""
    x, matrix = (torch.nn.functional.pad(each, (0, -each.shape[1] % 32)).bfloat16().float() for each in (x, matrix))
    x, matrix, zeros = flushed(x), flushed(matrix), torch.zeros(len(x), len(matrix))

    def chain(inputs):
        sums = zeros
        for k in inputs:
            sums = flushed(sums + x[:, k, None] * matrix[:, k])
        return sums

    if instructions == "avx512":
        return chain(k ^ 1 for k in range(x.shape[1]))
    sums = zeros
    for first in range(0, x.shape[1], 32):
        even, odd = (chain(range(first + side, first + 32, 2)) for side in range(2))
        sums = flushed(sums + flushed(even + odd))
    return sums
