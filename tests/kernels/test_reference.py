"""The reference is the other back ends' yardstick, so it is held against torch's and transformers' own parts."""

import math

import pytest
import torch
from torch.nn import functional
from transformers.models.glm import modeling_glm
from transformers.models.llama import modeling_llama

from headrace.engine.worker.inputs import InputWriter, Limits
from headrace.kernels import reference
from headrace.kernels.interface import Attention, Count, Norm
from headrace.kernels.layer_weights import Weight
from headrace.kernels.reference import ReferenceKernels
from support.kernel_cases import attention_layer, noise
from support.steps import make_row

HEADS, KV_HEADS, HEAD_DIM = 4, 2, 16


@pytest.fixture
def kernels():
    torch.manual_seed(0)
    return ReferenceKernels()


def make_layer(rotary_dims=HEAD_DIM, **options):
    angles = torch.randn(64, rotary_dims // 2)
    return Attention(HEADS, KV_HEADS, HEAD_DIM, 0.3, angles.cos(), angles.sin(), **options)


def make_batch(*rows):
    writer = InputWriter(Limits(64, 4, 64, 32))
    writer.write(rows, [])
    return writer.inputs.batches[0]


def make_cache(kernels):
    cache = kernels.allocate_cache(8, KV_HEADS, HEAD_DIM)
    cache.keys.fill_(math.nan)
    cache.values.fill_(math.nan)
    return cache


def random_qkv(num_tokens):
    return torch.randn(num_tokens, (HEADS + 2 * KV_HEADS) * HEAD_DIM)


def split(qkv):
    """Queries, keys and values, each [1, heads, tokens, head_dim]."""
    return qkv.view(1, len(qkv), -1, HEAD_DIM).transpose(1, 2).split([HEADS, KV_HEADS, KV_HEADS], dim=1)


def test_a_packed_layer_is_a_copy_and_only_live_rows_are_written(kernels):
    layer, x, out = torch.nn.Linear(5, 3).requires_grad_(False), torch.randn(4, 5), torch.full((4, 3), 7.0)
    expected = layer(x[:2])
    packed = kernels.pack(Weight(layer.weight, layer.bias))
    layer.weight.zero_()
    layer.bias.zero_()
    kernels.linear(Count(2), x, packed, out)
    torch.testing.assert_close(out[:2], expected)
    assert (out[2:] == 7).all()


@pytest.mark.parametrize(("name", "activation"), [("silu", torch.nn.SiLU()), ("gelu_tanh", torch.nn.GELU("tanh"))])
def test_gated_linear_with_a_bias_on_one_half(kernels, name, activation):
    gate, up, bias, x, out = torch.randn(3, 5), torch.randn(3, 5), torch.randn(3), torch.randn(4, 5), torch.empty(4, 3)
    kernels.gated_linear(Count(4), x, kernels.pack_gated(Weight(gate), Weight(up, bias)), name, out)
    torch.testing.assert_close(out, activation(x @ gate.T) * (x @ up.T + bias))


def test_embed_scales(kernels):
    table, out = torch.randn(6, 4).half(), torch.empty(2, 4)
    kernels.embed(Count(2), torch.tensor([5, 0, -9], dtype=torch.int32), kernels.pack(Weight(table)), 3.0, out)
    assert torch.equal(out, table[[5, 0]].float() * 3)


@pytest.mark.parametrize("into", ["delta", "residual"])
def test_add_norm_may_overwrite_an_input(kernels, into):
    buffers, weight = {"delta": torch.randn(3, 8), "residual": torch.randn(3, 8)}, torch.randn(8)
    expected = functional.rms_norm(buffers["delta"] + buffers["residual"], [8], weight, 0.1)
    kernels.add_norm(Count(3), buffers["delta"], buffers["residual"], Norm(weight, None, 0.1), buffers[into])
    torch.testing.assert_close(buffers[into], expected)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (modeling_llama, {}),
        (modeling_llama, {"q_norm": torch.linspace(1, 2, HEAD_DIM), "k_norm": torch.linspace(3, 1, HEAD_DIM)}),
        (modeling_glm, {"rotary_dims": HEAD_DIM // 2, "interleaved": True}),
    ],
    ids=["halves", "normed", "partial-interleaved"],
)
def test_rotary_matches_transformers(kernels, family, options):
    layer, qkv, cache = make_layer(**options), random_qkv(5), make_cache(kernels)
    queries, keys, values = split(qkv.clone())
    if layer.q_norm is not None:
        queries = functional.rms_norm(queries, [HEAD_DIM], layer.q_norm, layer.norm_eps)
        keys = functional.rms_norm(keys, [HEAD_DIM], layer.k_norm, layer.norm_eps)
    cos, sin = (table[None, 14:19].repeat(1, 1, 2) for table in (layer.cos, layer.sin))
    queries, keys = family.apply_rotary_pos_emb(queries, keys, cos, sin)

    kernels.rotary_store(make_batch(make_row([0] * 5, start=14, blocks=[3, 1])), layer, qkv, cache)

    slots = [62, 63, 16, 17, 18]
    torch.testing.assert_close(split(qkv)[0], queries)
    torch.testing.assert_close(cache.keys[slots], keys[0].transpose(0, 1))
    assert torch.equal(cache.values[slots], values[0].transpose(0, 1))


def test_a_padding_row_writes_nowhere(kernels):
    batch, cache = make_batch(make_row([0])), make_cache(kernels)
    batch.slots[0] = -1
    kernels.rotary_store(batch, make_layer(), random_qkv(1), cache)
    assert cache.keys.isnan().all()
    assert cache.values.isnan().all()


@pytest.mark.parametrize("window", [None, 1, 7])
def test_chunked_attention_over_shuffled_blocks_matches_sdpa(kernels, window):
    layer, qkv, cache, out = make_layer(window=window), random_qkv(40), make_cache(kernels), torch.empty(40, 64)
    for start, end in [(0, 17), (17, 18), (18, 40)]:
        batch = make_batch(make_row([0] * (end - start), start, blocks=[6, 2, 4]))
        kernels.rotary_store(batch, layer, qkv[start:end], cache)
        kernels.attend(batch, layer, qkv[start:end], cache, out[start:end])
    visible = torch.ones(40, 40, dtype=torch.bool).tril().triu(1 - (window or 40))
    expected = functional.scaled_dot_product_attention(*split(qkv), visible, scale=0.3, enable_gqa=True)
    torch.testing.assert_close(out, expected[0].transpose(0, 1).flatten(1))


def test_soft_cap_bounds_the_scores(kernels):
    layer = Attention(1, 1, 2, 1.0, torch.ones(2, 1), torch.zeros(2, 1), soft_cap=2.0)
    qkv, out = torch.tensor([[0.0, 0, 1, 0, 1, 0], [3, 0, 0, 0, 0, 1]]), torch.empty(2, 2)  # scores 3 and 0
    batch, cache = make_batch(make_row([0, 0])), kernels.allocate_cache(1, 1, 2)
    kernels.rotary_store(batch, layer, qkv, cache)
    kernels.attend(batch, layer, qkv, cache, out)
    torch.testing.assert_close(out[1], torch.tensor([2 * math.tanh(3 / 2), 0]).softmax(0))


def test_attention_in_slices_equals_attention_at_once(monkeypatch):
    layer = attention_layer(4, 2, 16, window=9)
    queries, keys, values = noise(21, 4, 16), noise(30, 2, 16, seed=1), noise(30, 2, 16, seed=2)
    at_once = reference._attend(queries, keys, values, layer)
    monkeypatch.setattr(reference, "MAX_SCORES", 300)
    torch.testing.assert_close(reference._attend(queries, keys, values, layer), at_once)
