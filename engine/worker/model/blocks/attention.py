"""Causal self-attention over the KV cache."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from headrace.engine.checkpoints.blocks.attention import AttentionSpec
from headrace.engine.worker.model.context import BlockWeights, Call, PassContext
from headrace.kernels.interface import Attention
from headrace.kernels.selftest import AttentionShape, Shapes


def add_shapes(spec: AttentionSpec, shapes: Shapes) -> Shapes:
    shape = AttentionShape(
        num_heads=len(spec.own_heads),
        num_kv_heads=len(spec.own_kv_heads),
        head_dim=spec.head_dim,
        rotary_dims=spec.rotary_dims,
        scale=spec.scale,
        interleaved=spec.is_interleaved,
        head_norms=bool(spec.head_norms),
        window=spec.window,
        soft_cap=spec.soft_cap,
    )
    return shapes if shape in shapes.attentions else replace(shapes, attentions=(*shapes.attentions, shape))


def calls(spec: AttentionSpec, weights: BlockWeights, context: PassContext) -> Iterator[Call]:
    cos, sin = context.rotary_tables(spec.rope, spec.rotary_dims)
    layer = Attention(
        num_heads=len(spec.own_heads),
        num_kv_heads=len(spec.own_kv_heads),
        head_dim=spec.head_dim,
        scale=spec.scale or spec.head_dim**-0.5,
        cos=cos,
        sin=sin,
        interleaved=spec.is_interleaved,
        q_norm=weights["q_norm"].weight if spec.head_norms else None,
        k_norm=weights["k_norm"].weight if spec.head_norms else None,
        norm_eps=spec.norm.eps,
        window=spec.window,
        soft_cap=spec.soft_cap,
    )
    qkv = context.buffer("qkv", (layer.num_heads + 2 * layer.num_kv_heads) * spec.head_dim)
    attended = context.buffer("attended", layer.num_heads * spec.head_dim)
    yield context.begin_block(weights["norm"])
    yield partial(context.kernels.linear, context.rows, context.normed, weights["qkv"], qkv)
    yield partial(context.kernels.rotary_store, context.batch, layer, qkv, context.cache)
    yield partial(context.kernels.attend, context.batch, layer, qkv, context.cache, attended)
    attended = yield from context.keep_samples(attended)
    yield from context.end_block(attended, weights)
