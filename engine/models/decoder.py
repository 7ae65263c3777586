"""The forward pass: the same kernel calls on the same buffers at every step, so that a back end can record it."""

from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor

from headrace.engine.models.layers import Layer, Model
from headrace.kernels.interface import Batch, Cache, Count, Kernels, Matrix, SamplingBatch


@dataclass(frozen=True)
class Inputs:
    """Everything that changes from step to step. The tensors' lengths are the most that a step may hold."""

    token_ids: Tensor  # [tokens] int32
    batch: Batch
    sample_indices: Tensor  # [samples] int32: the token after which each sample is chosen
    sampling: SamplingBatch


class Decoder(Generic[Matrix, Cache]):
    """Owns the KV pool and the activations. Host memory is touched only as far as steps reach into it."""

    def __init__(self, kernels: Kernels[Matrix, Cache], model: Model[Matrix], inputs: Inputs, num_blocks: int) -> None:
        spec = model.spec
        max_tokens, max_samples = len(inputs.token_ids), len(inputs.sample_indices)

        def buffer(*shape: int, dtype: torch.dtype = kernels.dtype) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=kernels.device)

        self._kernels = kernels
        self._model = model
        self._inputs = inputs
        self._caches = [kernels.allocate_cache(num_blocks, spec.num_kv_heads, spec.head_dim) for _ in model.layers]
        self._residual = buffer(max_tokens, spec.hidden_size)
        self._normed = buffer(max_tokens, spec.hidden_size)
        self._delta = buffer(max_tokens, spec.hidden_size)  # a block's output, which the next norm adds to the residual
        self._qkv = buffer(max_tokens, (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim)
        self._attended = buffer(max_tokens, spec.num_heads * spec.head_dim)
        self._gated = buffer(max_tokens, spec.intermediate_size)
        self._sample_residual = buffer(max_samples, spec.hidden_size)
        self._sample_attended = buffer(max_samples, spec.num_heads * spec.head_dim)
        self.logits = buffer(max_samples, spec.vocab_size, dtype=torch.float32)
        self.sampled = buffer(max_samples, dtype=torch.int32)

    def forward(self) -> None:
        """Fill `sampled`. Sampling spoils `logits`."""
        self.compute_logits()
        self._kernels.sample(self._inputs.sampling, self.logits, self.sampled)

    def compute_logits(self) -> None:
        """Store the keys and values of every token, and fill one row of `logits` for each sample."""
        kernels, model, inputs = self._kernels, self._model, self._inputs
        tokens, samples = inputs.batch.tokens, inputs.sampling.rows
        kernels.embed(tokens, inputs.token_ids, model.embedding, 1.0, self._residual)
        for index, (layer, cache) in enumerate(zip(model.layers, self._caches, strict=True)):
            self._attend(layer, cache, self._delta if index else None)
            if layer is not model.layers[-1]:
                self._finish_layer(layer, tokens, self._attended, self._residual)

        # Once the last keys and values are stored, only the tokens that are sampled from still matter.
        kernels.gather(samples, inputs.sample_indices, self._attended, self._sample_attended)
        kernels.gather(samples, inputs.sample_indices, self._residual, self._sample_residual)
        self._finish_layer(model.layers[-1], samples, self._sample_attended, self._sample_residual)
        self._add_and_norm(samples, self._delta, self._sample_residual, model.final_norm)
        kernels.linear(samples, self._normed, model.head, self.logits)

    def _attend(self, layer: Layer[Matrix], cache: Cache, delta: Tensor | None) -> None:
        kernels, batch = self._kernels, self._inputs.batch
        self._add_and_norm(batch.tokens, delta, self._residual, layer.attention_norm)
        kernels.linear(batch.tokens, self._normed, layer.qkv, self._qkv)
        kernels.rotary_store(batch, layer.attention, self._qkv, cache)
        kernels.attend(batch, layer.attention, self._qkv, cache, self._attended)

    def _finish_layer(self, layer: Layer[Matrix], rows: Count, attended: Tensor, residual: Tensor) -> None:
        kernels = self._kernels
        kernels.linear(rows, attended, layer.attention_out, self._delta)
        self._add_and_norm(rows, self._delta, residual, layer.mlp_norm)
        kernels.gated_linear(rows, self._normed, layer.gate_up, "silu", self._gated)
        kernels.linear(rows, self._gated, layer.down, self._delta)

    def _add_and_norm(self, rows: Count, delta: Tensor | None, residual: Tensor, weight: Tensor) -> None:
        self._kernels.add_rms_norm(rows, delta, residual, weight, self._model.spec.norm_eps, self._normed)
