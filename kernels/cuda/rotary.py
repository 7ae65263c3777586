"""The norms and rotation of queries and keys, and the write of keys and values to the cache, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.attention import PagedCache
from headrace.kernels.interface import Attention, Batch

_ELEMENTS = 2048  # of one token's heads, for each program


def rotary_store(batch: Batch, layer: Attention, qkv: Tensor, cache: PagedCache) -> None:
    if batch.tokens.value == 0:
        return
    dims, pairs = triton.next_power_of_2(layer.head_dim), layer.cos.shape[1]
    heads = layer.num_heads + layer.num_kv_heads
    rows = min(_ELEMENTS // dims, triton.next_power_of_2(heads))
    _rotate_and_store[(batch.tokens.value, triton.cdiv(heads, rows))](
        qkv,
        cache.keys,
        cache.values,
        batch.positions,
        batch.slots,
        layer.cos,
        layer.sin,
        layer.q_norm,
        layer.k_norm,
        EPS=layer.norm_eps,
        HEADS=layer.num_heads,
        KV_HEADS=layer.num_kv_heads,
        HEAD_DIM=layer.head_dim,
        DIMS=dims,
        PAIRS=pairs,
        PAIR_LANES=triton.next_power_of_2(max(pairs, 1)),
        INTERLEAVED=layer.interleaved,
        ROWS=rows,
    )


@triton.jit
def _norm(
    x: tl.tensor,
    inverse_rms: tl.tensor,
    is_key: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    dims: tl.tensor,
    real: tl.tensor,
) -> tl.tensor:
    """`x` holds the dimensions `dims` of some heads, of which `real` exist."""
    x = x.to(tl.float32)
    if q_norm is not None:
        x = tl.where(is_key, x, x * inverse_rms * tl.load(q_norm + dims, real, other=0.0))
    if k_norm is not None:
        x = tl.where(is_key, x * inverse_rms * tl.load(k_norm + dims, real, other=0.0), x)
    return x


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    cos_table: tl.tensor,
    sin_table: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    PAIRS: tl.constexpr,
    PAIR_LANES: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program takes ROWS of one token's query and key heads, and the value head of each key head among them."""
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    position = tl.load(positions + token).to(tl.int64)
    heads = (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[:, None]
    is_head, is_key = heads < HEADS + KV_HEADS, heads >= HEADS
    is_stored = is_head & is_key & (slot >= 0)
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * HEAD_DIM
    target = (slot * KV_HEADS + heads - HEADS) * HEAD_DIM

    dims, pairs = tl.arange(0, DIMS)[None, :], tl.arange(0, PAIR_LANES)[None, :]
    is_dim, is_pair = dims < HEAD_DIM, pairs < PAIRS
    x_dims = 2 * pairs if INTERLEAVED else pairs
    y_dims = x_dims + (1 if INTERLEAVED else PAIRS)
    whole = tl.load(source + dims, is_head & is_dim, other=0.0).to(tl.float32)
    x = tl.load(source + x_dims, is_head & is_pair, other=0.0)
    y = tl.load(source + y_dims, is_head & is_pair, other=0.0)
    value = tl.load(source + KV_HEADS * HEAD_DIM + dims, is_stored & is_dim)
    cos = tl.load(cos_table + position * PAIRS + pairs, is_pair, other=0.0)
    sin = tl.load(sin_table + position * PAIRS + pairs, is_pair, other=0.0)

    inverse_rms = tl.rsqrt(tl.sum(whole * whole, 1) / HEAD_DIM + EPS)[:, None]
    x = _norm(x, inverse_rms, is_key, q_norm, k_norm, x_dims, is_pair)
    y = _norm(y, inverse_rms, is_key, q_norm, k_norm, y_dims, is_pair)
    x, y = x * cos - y * sin, y * cos + x * sin

    # The heads change in place, and the thread that writes an element is not the only one to read it.
    tl.debug_barrier()
    tl.store(source + x_dims, x, is_head & is_pair)
    tl.store(source + y_dims, y, is_head & is_pair)
    tl.store(keys + target + x_dims, x, is_stored & is_pair)
    tl.store(keys + target + y_dims, y, is_stored & is_pair)
    tl.store(values + target + dims, value, is_stored & is_dim)
    if 2 * PAIRS < HEAD_DIM:
        unturned = is_dim & (dims >= 2 * PAIRS)
        whole = _norm(whole, inverse_rms, is_key, q_norm, k_norm, dims, is_dim)
        tl.store(source + dims, whole, is_head & unturned)
        tl.store(keys + target + dims, whole, is_stored & unturned)
