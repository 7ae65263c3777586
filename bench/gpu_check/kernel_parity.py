"""The worker's self-test: at the models' shapes, and with the options that those models lack."""

from dataclasses import asdict, replace
from typing import Any

import torch

from gpu_check.context import CheckFailed, Context
from gpu_check.plan import OPTION_SETS
from gpu_check.sizes import Model
from gpu_check.spec import spec_of
from gpu_check.steps import attention_layer, even_batch
from gpu_check.timing import DEVICE
from headrace.engine.worker.model.shapes import shapes_of
from headrace.kernels.cuda import TritonKernels
from headrace.kernels.interface import BLOCK_SIZE, Activation
from headrace.kernels.selftest import AttentionShape, ExpertsShape, LinearShape, RouterShape, Shapes, checked


def kernel_parity(context: Context, suite: str, dtype: str) -> None:
    kernels = TritonKernels(DEVICE, getattr(torch, dtype))
    model = context.sizes.models[-1] if suite in OPTION_SETS else context.model(suite)
    _, found = checked(kernels, _shapes(suite, model), print)
    context.record(kernels=[asdict(result) for result in found.results])
    if found.warnings:
        raise CheckFailed(" ".join(found.warnings))
    if (suite, dtype) == (context.sizes.models[-1].name, context.sizes.dtype):
        _check_far_blocks(kernels, model, context.sizes.far_block)


def _shapes(suite: str, model: Model) -> Shapes:
    shapes = shapes_of(spec_of(model))
    if suite not in OPTION_SETS:
        return shapes
    # Every suite tries a head and a sampler, and these need not be large again.
    shapes = replace(shapes, vocab_size=min(model.vocabulary, 1003), max_sequences=16, embedding_scale=55.5)
    if suite == "int4":
        group_size = min(128, model.hidden)
        linears = (
            LinearShape(model.hidden, model.intermediate, bias=True, group_size=group_size, reordered=True),
            LinearShape(model.intermediate, model.hidden, activation="silu", group_size=group_size),
            LinearShape(model.hidden, model.hidden, group_size=group_size, is_fp8=True),
        )
        return replace(shapes, linears=linears)
    if suite == "quantised_experts":
        return _with_quantised_experts(shapes, model)
    attentions = (
        AttentionShape(4, 4, 256, window=1000, soft_cap=50, head_norms=True),
        AttentionShape(7, 1, 64, rotary_dims=32, interleaved=True),
        AttentionShape(8, 1, 64, window=128, sinks=True),
        AttentionShape(8, 1, 512, head_norms=True),
    )
    return replace(shapes, linears=(LinearShape(1848, 200, bias=True, activation="gelu_tanh"),), attentions=attentions)


def _with_quantised_experts(shapes: Shapes, model: Model) -> Shapes:
    """MXFP4, int4 with an order for each expert, and int8. The widths end within a block of four-bit codes."""
    hidden, channels = (width // 256 * 32 + 32 for width in (model.hidden, model.intermediate))

    def experts(activation: Activation, *, is_mxfp4: bool = False, **options: Any) -> ExpertsShape:
        up = LinearShape(channels, hidden, activation=activation, **options)
        return ExpertsShape(10, 3, up, LinearShape(hidden, channels, **options), is_mxfp4)

    kinds = (
        experts("clamped_silu", is_mxfp4=True, bias=True),
        experts("silu", group_size=32, reordered=True),
        experts("gelu_tanh"),
    )
    routers = (RouterShape(160, 8, "sigmoid", num_groups=8, top_groups=3),)
    return replace(shapes, linears=(), int8=True, routers=routers, experts=kinds)


def _check_far_blocks(kernels: TritonKernels, model: Model, far_block: int) -> None:
    """A real pool passes 2^31 elements, and the self-test's does not."""
    layer = attention_layer(model, 2 * BLOCK_SIZE)
    cache = kernels.allocate_cache(far_block + 2, model.kv_heads, model.head_dim)
    width = (model.heads + 2 * model.kv_heads) * model.head_dim
    qkv = torch.randn(2 * BLOCK_SIZE, width, dtype=kernels.dtype, device=DEVICE)
    results = []
    for first in (far_block, 0):
        tables, rows = torch.tensor([[first, first + 1]], dtype=torch.int32, device=DEVICE), qkv.clone()
        out = torch.zeros(len(rows) + 1, model.heads * model.head_dim, dtype=kernels.dtype, device=DEVICE)
        kernels.rotary_store(even_batch(tables, len(rows)), layer, rows, cache)
        kernels.attend(even_batch(tables, len(rows)), layer, rows, cache, out)
        kernels.attend(even_batch(tables, 1), layer, rows[-1:], cache, out[-1:])
        results.append((out, cache.values[first * BLOCK_SIZE : (first + 2) * BLOCK_SIZE]))
    if not all(map(torch.equal, *results)):
        raise CheckFailed(f"attention gives another result in block {far_block} than in block 0")
