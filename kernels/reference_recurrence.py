"""The reference's kernels that carry a state from token to token."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from headrace.kernels.interface import BLOCK_SIZE, UNIT_EPS, Batch, Convolution, DeltaRule


def convolve(batch: Batch, layer: Convolution, x: Tensor, states: Tensor, out: Tensor) -> None:
    def advance(token: int, state: Tensor) -> Tensor:
        inputs = torch.cat([state.view(-1, x.shape[1]), x[token, None].float()])
        result = (inputs * layer.weights).sum(0)
        result = result if layer.bias is None else result + layer.bias
        out[token] = functional.silu(result) if layer.has_silu else result
        return inputs[1:]

    _scan(batch, states, advance)


def delta_rule(batch: Batch, layer: DeltaRule, qkv: Tensor, gates: Tensor, states: Tensor, out: Tensor) -> None:
    num_tokens, key_size = batch.tokens.value, layer.num_key_heads * layer.key_dim
    queries, keys = (_unit_heads(qkv[:num_tokens, first : first + key_size], layer) for first in (0, key_size))
    values = qkv[:num_tokens, 2 * key_size :].float().unflatten(1, (-1, 1, layer.value_dim))
    a, b = gates[:num_tokens].chunk(2, dim=1)
    decays = (-layer.rates * functional.softplus(a + layer.rate_biases)).exp()[..., None, None]
    strengths = b.sigmoid()[..., None, None]

    def advance(token: int, state: Tensor) -> Tensor:
        state = state.view(-1, layer.key_dim, layer.value_dim) * decays[token]
        state += keys[token].mT * strengths[token] * (values[token] - keys[token] @ state)
        out[token] = (queries[token] @ state).flatten() * layer.key_dim**-0.5
        return state

    _scan(batch, states, advance)


def _unit_heads(x: Tensor, layer: DeltaRule) -> Tensor:
    """[tokens, value heads, 1, key_dim]."""
    heads: Tensor = x.float().unflatten(1, (-1, 1, layer.key_dim))
    heads = heads * (heads.square().sum(-1, keepdim=True) + UNIT_EPS).rsqrt()
    return heads.repeat_interleave(layer.num_value_heads // layer.num_key_heads, dim=1)


def _scan(batch: Batch, states: Tensor, advance: Callable[[int, Tensor], Tensor]) -> None:
    """`advance` takes a token's row and the state before it, and returns the state after it."""
    slots = batch.slots[: batch.tokens.value].tolist()
    for sequence in range(batch.sequences.value):
        first, end = batch.query_starts[sequence : sequence + 2].tolist()
        if start := int(batch.positions[first]):
            state = states[int(batch.block_tables[sequence, (start - 1) // BLOCK_SIZE])]
        else:
            state = torch.zeros_like(states[0])
        for token in range(first, end):
            state = advance(token, state)
            slot, offset = divmod(slots[token], BLOCK_SIZE)
            if slot >= 0 and (offset == BLOCK_SIZE - 1 or token == end - 1):
                states[slot] = state.flatten()
