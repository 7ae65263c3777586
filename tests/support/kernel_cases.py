"""Seeded inputs for the kernels, and drivers that run them on any back end and return float32 on the CPU."""

import dataclasses
import functools
import math
import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from headrace.kernels.interface import BLOCK_SIZE, Activation, Attention, Batch, Count, Kernels, SamplingBatch, Scores
from headrace.kernels.layer_weights import AnyWeight, Int4Weight, Int8Weight, Weight

AnyKernels = Kernels[Any, Any]
SPARE_ROWS = 2


def noise(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def random_weight(
    outputs: int, inputs: int, dtype: torch.dtype = torch.bfloat16, *, bias: bool = False, seed: int = 1
) -> Weight:
    matrix = (noise(outputs, inputs, seed=seed) / math.sqrt(inputs)).to(dtype)
    return Weight(matrix, noise(outputs, seed=seed + 100).to(dtype) if bias else None)


def random_int8(outputs: int, inputs: int, *, bias: bool = False, seed: int = 1) -> Int8Weight:
    return Int8Weight.of(random_weight(outputs, inputs, bias=bias, seed=seed))


def random_int4(
    outputs: int, inputs: int, group_size: int, *, padding: int | None = None, bias: bool = False, seed: int = 1
) -> Int4Weight:
    """With `padding`, the columns are the inputs and that many unused ones, shuffled alike whatever the seed."""
    generator, columns = torch.Generator().manual_seed(seed), inputs + (padding or 0)
    groups = (outputs, columns // group_size)
    codes = torch.randint(256, (outputs, columns // 2), generator=generator, dtype=torch.uint8)
    zeros = torch.randint(17, groups, generator=generator, dtype=torch.uint8)
    scales = ((0.5 + torch.rand(groups, generator=generator)) / (7 * math.sqrt(inputs))).half()
    order = None
    if padding is not None:
        order = torch.randperm(columns, generator=generator.manual_seed(0), dtype=torch.int32)
        order[order >= inputs] = -1
    return Int4Weight(codes, zeros, scales, group_size, order, noise(outputs, seed=seed + 100).half() if bias else None)


def outputs_of(weight: AnyWeight) -> int:
    return len(weight.matrix if isinstance(weight, Weight) else weight.codes)


def ints(kernels: AnyKernels, values: Sequence[Any]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=kernels.device)


def blank(kernels: AnyKernels, rows: int, width: int) -> Tensor:
    """A buffer of NaN with spare rows, which no kernel may use or write."""
    return torch.full((rows + SPARE_ROWS, width), math.nan, dtype=kernels.dtype, device=kernels.device)


def buffer_of(kernels: AnyKernels, live: Tensor) -> Tensor:
    buffer = blank(kernels, *live.shape)
    buffer[: len(live)] = live
    return buffer


def live_rows(buffer: Tensor) -> Tensor:
    assert buffer[-SPARE_ROWS:].isnan().all(), "a kernel wrote past the live rows"
    return buffer[:-SPARE_ROWS].float().cpu()


def same_bits(left: Tensor, right: Tensor) -> bool:
    return torch.equal(left.view(torch.int32), right.view(torch.int32))


def run_linear(kernels: AnyKernels, x: Tensor, weight: AnyWeight) -> Tensor:
    out = blank(kernels, len(x), outputs_of(weight))
    kernels.linear(Count(len(x)), buffer_of(kernels, x), kernels.pack(weight), out)
    return live_rows(out)


def run_gated(kernels: AnyKernels, x: Tensor, gate: AnyWeight, up: AnyWeight, activation: Activation) -> Tensor:
    out = blank(kernels, len(x), outputs_of(gate))
    kernels.gated_linear(Count(len(x)), buffer_of(kernels, x), kernels.pack_gated(gate, up), activation, out)
    return live_rows(out)


def attention_layer(
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    *,
    rotary_dims: int | None = None,
    norms: bool = False,
    **options: Any,
) -> Attention:
    pairs = (head_dim if rotary_dims is None else rotary_dims) // 2
    angles = torch.arange(1024)[:, None] * 10_000 ** -(torch.arange(pairs) / pairs)
    if norms:
        options |= {"q_norm": 1 + noise(head_dim, seed=2) / 4, "k_norm": 1 + noise(head_dim, seed=3) / 4}
    return Attention(num_heads, num_kv_heads, head_dim, head_dim**-0.5, angles.cos(), angles.sin(), **options)


def random_qkv(layer: Attention, lengths: Sequence[int]) -> list[Tensor]:
    width = (layer.num_heads + 2 * layer.num_kv_heads) * layer.head_dim
    return [1.5 * noise(length, width, seed=10 + index) for index, length in enumerate(lengths)]


def make_batch(kernels: AnyKernels, tables: Sequence[Sequence[int]], spans: Sequence[range]) -> Batch:
    """The positions `spans[i]` of the sequence whose blocks are `tables[i]`. Unused entries point far outside."""
    width = max(map(len, tables)) + 1
    slots = [
        table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE
        for table, span in zip(tables, spans, strict=True)
        for position in span
    ]
    used = [table[: math.ceil(span.stop / BLOCK_SIZE)] for table, span in zip(tables, spans, strict=True)]
    return Batch(
        tokens=Count(len(slots)),
        sequences=Count(len(spans)),
        positions=ints(kernels, [position for span in spans for position in span]),
        slots=ints(kernels, slots),
        query_starts=ints(kernels, [sum(map(len, spans[:index])) for index in range(len(spans) + 1)]),
        context_lens=ints(kernels, [span.stop for span in spans]),
        block_tables=ints(kernels, [[*table, *[2**30] * (width - len(table))] for table in used]),
    )


def poisoned_cache(kernels: AnyKernels, layer: Attention, num_blocks: int) -> Any:
    """A cache with NaN in every slot."""
    cache = kernels.allocate_cache(num_blocks, layer.num_kv_heads, layer.head_dim)
    batch = make_batch(kernels, [[block] for block in range(num_blocks)], [range(BLOCK_SIZE)] * num_blocks)
    width = (layer.num_heads + 2 * layer.num_kv_heads) * layer.head_dim
    kernels.rotary_store(batch, layer, blank(kernels, num_blocks * BLOCK_SIZE, width), cache)
    return cache


def run_attention(
    kernels: AnyKernels, layer: Attention, qkv: Sequence[Tensor], chunks: Sequence[int], seed: int = 0
) -> Tensor:
    """Feed the sequences through shuffled blocks, each step taking a chunk of one of these sizes from each."""
    layer, rng = _moved(layer, kernels.device), random.Random(seed)
    sizes = [math.ceil(len(rows) / BLOCK_SIZE) for rows in qkv]
    free = rng.sample(range(sum(sizes)), sum(sizes))
    cache = poisoned_cache(kernels, layer, len(free))
    tables = [[free.pop() for _ in range(size)] for size in sizes]
    results = [torch.empty(0, layer.num_heads * layer.head_dim) for _ in qkv]
    while pending := [i for i in rng.sample(range(len(qkv)), len(qkv)) if len(results[i]) < len(qkv[i])]:
        spans = [range(len(results[i]), min(len(results[i]) + rng.choice(chunks), len(qkv[i]))) for i in pending]
        batch = make_batch(kernels, [tables[i] for i in pending], spans)
        rows = buffer_of(kernels, torch.cat([qkv[i][span] for i, span in zip(pending, spans, strict=True)]))
        out = blank(kernels, batch.tokens.value, layer.num_heads * layer.head_dim)
        kernels.rotary_store(batch, layer, rows, cache)
        kernels.attend(batch, layer, rows, cache, out)
        for i, result in zip(pending, live_rows(out).split([len(span) for span in spans]), strict=True):
            results[i] = torch.cat([results[i], result])
    return torch.cat(results)


def sampling_batch(rows: int, vocabulary: int, *, allowed: Tensor | None = None, **settings: Any) -> SamplingBatch:
    """Plain sampling at temperature 1. A setting is one value or one a row; `allowed` is [rows, vocabulary]."""
    floats = {"temperature": 1, "top_p": 1, "min_p": 0, "uniform": torch.special.ndtr(noise(rows, seed=4))}
    floats |= {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
    whole = {"top_k": 0, "history_lens": 0, "prompt_lens": 0, "has_mask": allowed is not None}
    whole |= {"bias_lens": 0, "num_top": -1, "targets": -1}
    columns = {
        name: torch.as_tensor(settings.pop(name, default)).to(dtype).expand(rows).contiguous()
        for defaults, dtype in ((floats, torch.float32), (whole, torch.int32))
        for name, default in defaults.items()
    }
    bits = torch.zeros(rows, math.ceil(vocabulary / 32) * 32, dtype=torch.int64)
    if allowed is not None:
        bits[:, :vocabulary] = allowed
    masks = (bits.view(rows, -1, 32) << torch.arange(32)).sum(-1).int()
    history = settings.pop("history", torch.zeros(rows, 1)).int()
    bias_ids = settings.pop("bias_ids", torch.zeros(rows, 1)).int().contiguous()
    biases = settings.pop("biases", torch.zeros(rows, 1))
    tables = {"history": history, "masks": masks, "bias_ids": bias_ids, "biases": biases}
    return SamplingBatch(rows=Count(rows), **tables, **columns, **settings)


def run_sample(kernels: AnyKernels, sampling: SamplingBatch, logits: Tensor) -> list[int]:
    out = ints(kernels, [-2] * len(logits))
    kernels.sample(_moved(sampling, kernels.device), logits.to(kernels.device, copy=True), out)
    return out.tolist()


def run_score(kernels: AnyKernels, sampling: SamplingBatch, logits: Tensor) -> tuple[list[int], Scores]:
    """Sample, then score. What no kernel wrote is 0."""
    sampling, out = _moved(sampling, kernels.device), ints(kernels, [-2] * len(logits))
    kept = blank(kernels, *logits.shape).float()
    scores = Scores.allocate(len(logits), functools.partial(torch.zeros, device=kernels.device))
    kernels.sample(sampling, logits.to(kernels.device, copy=True), out, kept)
    kernels.score(sampling, kept, out, scores)
    return out.tolist(), _moved(scores, torch.device("cpu"))


def _moved(fields: Any, device: torch.device) -> Any:
    tensors = {name: value.to(device) for name, value in vars(fields).items() if isinstance(value, Tensor)}
    return dataclasses.replace(fields, **tensors)
