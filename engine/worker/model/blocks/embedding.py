"""From token ids to the residual stream."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from headrace.engine.checkpoints.blocks.vocabulary import EmbeddingSpec, VocabularySpec
from headrace.engine.worker.model.context import BlockWeights, Call, PassContext, TorchCall
from headrace.kernels.interface import Count
from headrace.kernels.selftest import Shapes


def add_shapes(spec: EmbeddingSpec, shapes: Shapes) -> Shapes:
    return replace(shapes, embedding_scale=spec.scale, table_rows=spec.table_rows)


def calls(spec: EmbeddingSpec, weights: BlockWeights, context: PassContext) -> Iterator[Call]:
    yield from look_up(spec, weights["tokens"], spec.scale, context, context.residual)
    if spec.positions:
        positions = context.batch.positions
        yield partial(context.kernels.embed, context.rows, positions, weights["positions"], 1.0, context.delta)
        yield from context.join_stream()


def look_up(spec: VocabularySpec, table: Any, scale: float, context: PassContext, out: Tensor) -> Iterator[Call]:
    kernels, rows, table_ids = context.kernels, context.rows, context.inputs.token_ids
    if context.ranks:
        table_ids = context.buffer("table ids", dtype=torch.int32)
        yield TorchCall(partial(_localise, spec, rows, context.inputs.token_ids, table_ids))
    # Rounded like an activation, as in the models' training: in bfloat16, Gemma-7B's 55.43 is 55.5.
    scale = torch.tensor(scale, dtype=kernels.dtype).item()
    yield partial(kernels.embed, rows, table_ids, table, scale, out)
    yield from context.sum_over_ranks(out)


def _localise(spec: VocabularySpec, rows: Count, token_ids: Tensor, out: Tensor) -> None:
    """Token ids as rows of this rank's table, where the tokens of other ranks lead to a row of zeros."""
    own = spec.own_tokens
    offsets = token_ids[: rows.value] - own.start
    out[: rows.value] = torch.where((offsets >= 0) & (offsets < len(own)), offsets, spec.stride)
