"""The forward pass: the same calls on the same buffers at every step, so that a back end can record it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Generic

import torch
from torch import Tensor

from headrace.engine.worker.model.collectives import Collectives, Ranks
from headrace.engine.worker.model.layers import Layer, Model, Norm, table_rows
from headrace.kernels.interface import Batch, Cache, Count, Kernels, Matrix, Paging, SamplingBatch, Scores, Screening

Call = Callable[[], None]


@dataclass(frozen=True)
class Inputs:
    """Everything that changes from step to step. The tensors' lengths are the most that a step may hold."""

    token_ids: Tensor  # [tokens] int32
    batch: Batch
    sample_indices: Tensor  # [samples] int32: the token after which each sample is chosen
    sampling: SamplingBatch


@dataclass(frozen=True)
class _TorchCall:
    """A call that is no kernel's, and so cannot be recorded with them."""

    call: Call

    def __call__(self) -> None:
        self.call()


class Decoder(Generic[Matrix, Cache]):
    """Owns the KV pool and the activations. Host memory is touched only as far as steps reach into it."""

    def __init__(
        self,
        kernels: Kernels[Matrix, Cache],
        model: Model[Matrix],
        inputs: Inputs,
        num_blocks: int,
        ranks: Ranks | None = None,
    ) -> None:
        spec, shard = model.spec, model.shard
        max_tokens, max_samples = len(inputs.token_ids), len(inputs.sample_indices)
        num_heads, num_kv_heads = len(shard.heads), len(shard.kv_heads)

        def buffer(*shape: int, dtype: torch.dtype = kernels.dtype) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=kernels.device)

        self._kernels = kernels
        self._model = model
        self._inputs = inputs
        self._collectives = Collectives(ranks, shard) if ranks else None
        self._caches = [kernels.allocate_cache(num_blocks, num_kv_heads, spec.head_dim) for _ in model.layers]
        self._residual = buffer(max_tokens, spec.hidden_size)
        self._normed = buffer(max_tokens, spec.hidden_size)
        self._delta = buffer(max_tokens, spec.hidden_size)  # a block's output, which the next norm adds to the residual
        self._qkv = buffer(max_tokens, (num_heads + 2 * num_kv_heads) * spec.head_dim)
        self._attended = buffer(max_tokens, num_heads * spec.head_dim)
        self._gated = buffer(max_tokens, len(shard.channels))
        self._sample_residual = buffer(max_samples, spec.hidden_size)
        self._sample_attended = buffer(max_samples, num_heads * spec.head_dim)
        self.logits = buffer(max_samples, spec.vocab_size, dtype=torch.float32)
        self.sampled = buffer(max_samples, dtype=torch.int32)
        self._table_ids = buffer(max_tokens, dtype=torch.int32) if ranks else inputs.token_ids
        self._own_logits = buffer(max_samples, table_rows(shard), dtype=torch.float32) if ranks else self.logits
        self.scores = Scores.allocate(max_samples, buffer)
        kept_logits = buffer(max_samples, spec.vocab_size, dtype=torch.float32)
        self._calls = list(self._logits_calls(model.screen))
        self._calls.append(partial(kernels.sample, inputs.sampling, self.logits, self.sampled, kept_logits))
        self._score = partial(kernels.score, inputs.sampling, kept_logits, self.sampled, self.scores)

    def forward(self) -> None:
        """Fill `sampled`. Sampling spoils `logits`."""
        _run(self._calls)

    def compute_logits(self) -> None:
        """Store the keys and values of every token, and fill one row of `logits` for each sample."""
        _run(list(self._logits_calls(screen=None)))

    def score(self) -> None:
        """After `forward`, in a step that asks for scores: fill `scores`, and put the targets in `sampled`."""
        self._score()

    def record_score(self) -> Call:
        """A faster `score`."""
        return self._kernels.record(self._score)

    def record(self) -> Call:
        """A faster `forward`, in which the back end has recorded each stretch of kernel calls."""
        stages: list[Call] = []
        for is_torch, calls in groupby(self._calls, lambda call: isinstance(call, _TorchCall)):
            stretch = partial(_run, list(calls))
            stages.append(stretch if is_torch else self._kernels.record(stretch))
        return partial(_run, stages)

    def _logits_calls(self, screen: object) -> Iterator[Call]:
        kernels, model, inputs, collectives = self._kernels, self._model, self._inputs, self._collectives
        tokens, samples = inputs.batch.tokens, inputs.sampling.rows
        if collectives:
            yield _TorchCall(partial(collectives.localise, tokens, inputs.token_ids, self._table_ids))
        if isinstance(kernels, Paging):
            yield partial(kernels.touch_blocks, inputs.batch, self._caches)
        # Rounded like an activation, as in the models' training: in bfloat16, Gemma-7B's 55.43 is 55.5.
        scale = torch.tensor(model.spec.embedding_scale, dtype=kernels.dtype).item()
        yield partial(kernels.embed, tokens, self._table_ids, model.embedding, scale, self._residual)
        yield from self._sum(tokens, self._residual)
        if model.positions is not None:
            yield partial(kernels.embed, tokens, inputs.batch.positions, model.positions, 1.0, self._delta)
        for index, (layer, cache) in enumerate(zip(model.layers, self._caches, strict=True)):
            yield from self._attend(layer, cache, self._delta if index or model.positions is not None else None)
            if layer is not model.layers[-1]:
                yield from self._finish_layer(layer, tokens, self._attended, self._residual)

        # Once the last keys and values are stored, only the tokens that are sampled from still matter.
        yield partial(kernels.gather, samples, inputs.sample_indices, self._attended, self._sample_attended)
        yield partial(kernels.gather, samples, inputs.sample_indices, self._residual, self._sample_residual)
        yield from self._finish_layer(model.layers[-1], samples, self._sample_attended, self._sample_residual)
        yield self._add_and_norm(samples, self._delta, self._sample_residual, model.final_norm)
        if screen is not None and isinstance(kernels, Screening):
            yield partial(kernels.screened_logits, inputs.sampling, self._normed, model.head, screen, self._own_logits)
        else:
            yield partial(kernels.linear, samples, self._normed, model.head, self._own_logits)
        if collectives:
            yield _TorchCall(partial(collectives.join_logits, samples, self._own_logits, self.logits))
        if model.spec.logit_cap:
            yield partial(kernels.soft_cap, samples, self.logits, model.spec.logit_cap)

    def _attend(self, layer: Layer[Matrix], cache: Cache, delta: Tensor | None) -> Iterator[Call]:
        kernels, batch = self._kernels, self._inputs.batch
        yield self._add_and_norm(batch.tokens, delta, self._residual, layer.attention_norm)
        yield partial(kernels.linear, batch.tokens, self._normed, layer.qkv, self._qkv)
        yield partial(kernels.rotary_store, batch, layer.attention, self._qkv, cache)
        yield partial(kernels.attend, batch, layer.attention, self._qkv, cache, self._attended)

    def _finish_layer(self, layer: Layer[Matrix], rows: Count, attended: Tensor, residual: Tensor) -> Iterator[Call]:
        kernels, spec = self._kernels, self._model.spec
        yield from self._end_block(rows, attended, layer.attention_out, layer.attention_output_norm)
        yield self._add_and_norm(rows, self._delta, residual, layer.mlp_norm)
        if spec.architecture.names.gate:
            yield partial(kernels.gated_linear, rows, self._normed, layer.gate_up, spec.activation, self._gated)
        else:
            yield partial(kernels.linear, rows, self._normed, layer.gate_up, self._gated)
            yield partial(kernels.gelu, rows, self._gated)
        yield from self._end_block(rows, self._gated, layer.down, layer.mlp_output_norm)

    def _end_block(self, rows: Count, x: Tensor, matrix: Matrix, norm: Norm | None) -> Iterator[Call]:
        yield partial(self._kernels.linear, rows, x, matrix, self._delta)
        yield from self._sum(rows, self._delta)
        if norm:
            yield self._add_and_norm(rows, None, self._delta, norm, self._delta)

    def _add_and_norm(
        self, rows: Count, delta: Tensor | None, residual: Tensor, norm: Norm, out: Tensor | None = None
    ) -> Call:
        kernels, eps, out = self._kernels, self._model.spec.norm_eps, self._normed if out is None else out
        if norm.bias is None:
            return partial(kernels.add_rms_norm, rows, delta, residual, norm.weight, eps, out)
        return partial(kernels.add_layer_norm, rows, delta, residual, norm.weight, norm.bias, eps, out)

    def _sum(self, rows: Count, x: Tensor) -> Iterator[Call]:
        if self._collectives:
            yield _TorchCall(partial(self._collectives.sum, rows, x))


def _run(calls: Sequence[Call]) -> None:
    for call in calls:
        call()
