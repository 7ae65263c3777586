"""What the decoder asks of the kernels for one rank of a model, for the self-test."""

from dataclasses import replace

import torch

from headrace.engine.checkpoints.quantization import Quantization
from headrace.engine.checkpoints.spec import DecoderSpec
from headrace.engine.worker.model.layers import shard_of, table_rows
from headrace.engine.worker.weights.int4_columns import plan_columns
from headrace.kernels.selftest import AttentionShape, LinearShape, Shapes


def shapes_of(
    spec: DecoderSpec, max_sequences: int = Shapes.max_sequences, rank: int = 0, size: int = 1, *, int8: bool = False
) -> Shapes:
    shard, hidden, architecture = shard_of(spec, rank, size), spec.hidden_size, spec.architecture
    queries = range(shard.heads.start * spec.head_dim, shard.heads.stop * spec.head_dim)
    qkv_size, is_gated = len(queries) + 2 * len(shard.kv_heads) * spec.head_dim, architecture.names.gate is not None
    # Each layer with its first input among those of the whole layer.
    linears = (
        (LinearShape(qkv_size, hidden, spec.attention_bias), 0),
        (LinearShape(hidden, len(queries), spec.attention_out_bias and rank == 0), queries.start),
        (LinearShape(len(shard.channels), hidden, spec.mlp_bias, spec.activation if is_gated else None), 0),
        (LinearShape(hidden, len(shard.channels), spec.mlp_bias and rank == 0), shard.channels.start),
    )
    windows = (spec.window if index in spec.window_layers else None for index in range(spec.num_layers))
    attention = AttentionShape(
        num_heads=len(shard.heads),
        num_kv_heads=len(shard.kv_heads),
        head_dim=spec.head_dim,
        rotary_dims=spec.rotary_dims,
        scale=spec.score_scale,
        interleaved=architecture.interleaved_rotary,
        head_norms=architecture.names.head_norms is not None,
        soft_cap=spec.score_cap,
    )
    return Shapes(
        hidden_size=hidden,
        vocab_size=spec.vocab_size,
        linears=tuple(_as_stored(shape, first_input, spec.quantization) for shape, first_input in linears),
        attentions=tuple(replace(attention, window=window) for window in dict.fromkeys(windows)),
        max_sequences=max_sequences,
        norm_eps=spec.norm_eps,
        embedding_scale=spec.embedding_scale,
        weight_dtype=getattr(torch, spec.stored_dtype),
        table_rows=table_rows(shard),
        layer_norms=architecture.norm == "layer",
        gelu_width=None if is_gated else len(shard.channels),
        logit_cap=spec.logit_cap,
        int8=int8,
    )


def _as_stored(shape: LinearShape, first_input: int, quantization: Quantization | None) -> LinearShape:
    """With desc_act, a rank's share of each group is in the weights alone, so the columns are then an estimate."""
    if quantization is None:
        return shape
    inputs = torch.arange(first_input, first_input + shape.inputs)
    columns = plan_columns(inputs // quantization.group_size if quantization.group_size > 0 else inputs * 0)
    reordered = quantization.desc_act or columns.order is not None
    return replace(shape, inputs=len(columns.inputs), group_size=columns.group_size, reordered=reordered)
