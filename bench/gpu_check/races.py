"""Each kernel beside torch's way to do the same work."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from gpu_check.costs import ITEM_BYTES, causal_flops
from gpu_check.sizes import Model, Sizes
from gpu_check.steps import attention_layer, even_batch, slots_of
from gpu_check.timing import DEVICE, Call
from headrace.kernels.cuda import TritonKernels
from headrace.kernels.interface import BLOCK_SIZE, Count, Norm, SamplingBatch, Scores
from headrace.kernels.layer_weights import Int4Weight, Weight

MOST_SAMPLES = 256
SDPA_BACK_ENDS = (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)


@dataclass(frozen=True)
class Race:
    name: str
    ours: list[Call]
    rivals: dict[str, list[Call]]
    num_bytes: float  # the least that must be read and written
    flops: float = 0


class Races:
    """Builds each as it is taken, so that their buffers are not all held at once."""

    def __init__(self, kernels: TritonKernels, model: Model, sizes: Sizes) -> None:
        self._kernels, self._model, self._sizes = kernels, model, sizes
        self._qkv_width = (model.heads + 2 * model.kv_heads) * model.head_dim

    def __iter__(self) -> Iterator[Race]:
        model, sizes = self._model, self._sizes
        for rows in sizes.matmul_rows:
            yield self._linear("qkv", rows, self._qkv_width, model.hidden)
            yield self._linear("out", rows, model.hidden, model.heads * model.head_dim)
            yield self._gated(rows)
            yield self._linear("down", rows, model.hidden, model.intermediate)
            yield self._int4(rows)
            if rows <= MOST_SAMPLES:
                yield self._linear("head", rows, model.vocabulary, model.hidden)
                yield self._sample(rows, temperature=0)
                yield self._sample(rows, temperature=1)
                yield self._score(rows)
        for sequences, context in sizes.decode_steps:
            yield self._attend(sequences, context, new_tokens=1)
        yield self._attend(1, sizes.prefill_tokens, new_tokens=sizes.prefill_tokens)
        for rows in (1, sizes.prefill_tokens):
            yield self._norm(rows)
            yield self._rotary(rows)
            yield from self._lookups(rows)

    def _noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self._kernels.dtype, device=DEVICE)

    def _copies(self, num_bytes: float) -> range:
        """Enough that each has left the L2 cache before its next turn."""
        cache_bytes = torch.cuda.get_device_properties(DEVICE).L2_cache_size
        return range(min(math.ceil(4 * cache_bytes / num_bytes), self._sizes.most_copies))

    def _matrices(self, outputs: int, inputs: int) -> list[Tensor]:
        return [self._noise(outputs, inputs).mul_(inputs**-0.5) for _ in self._copies(ITEM_BYTES * outputs * inputs)]

    def _linear(self, name: str, rows: int, outputs: int, inputs: int) -> Race:
        kernels, x, out = self._kernels, self._noise(rows, inputs), self._noise(rows, outputs)
        matrices, our_out = self._matrices(outputs, inputs), out.float() if name == "head" else out
        return Race(
            f"linear, {name}, {rows} rows",
            [partial(kernels.linear, Count(rows), x, kernels.pack(Weight(matrix)), our_out) for matrix in matrices],
            {"cuBLAS": [partial(torch.mm, x, matrix.T, out=out) for matrix in matrices]},
            ITEM_BYTES * outputs * inputs + x.nbytes + our_out.nbytes,
            2 * rows * outputs * inputs,
        )

    def _gated(self, rows: int) -> Race:
        kernels, outputs, inputs = self._kernels, self._model.intermediate, self._model.hidden
        x, out, matrices = self._noise(rows, inputs), self._noise(rows, outputs), self._matrices(2 * outputs, inputs)
        packed = [kernels.pack_gated(Weight(matrix[:outputs]), Weight(matrix[outputs:])) for matrix in matrices]

        def with_torch(matrix: Tensor) -> Tensor:
            gate, up = (x @ matrix.T).chunk(2, dim=1)
            return functional.silu(gate) * up

        return Race(
            f"gated_linear, {rows} rows",
            [partial(kernels.gated_linear, Count(rows), x, matrix, "silu", out) for matrix in packed],
            {"cuBLAS": [partial(with_torch, matrix) for matrix in matrices]},
            2 * ITEM_BYTES * outputs * inputs + x.nbytes + out.nbytes,
            4 * rows * outputs * inputs,
        )

    def _int4(self, rows: int) -> Race:
        kernels, outputs, inputs = self._kernels, self._model.hidden, self._model.intermediate
        x, out, group_size = self._noise(rows, inputs), self._noise(rows, outputs), min(128, inputs)
        codes = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, device=DEVICE)
        zeros = torch.randint(16, (outputs, inputs // group_size), dtype=torch.uint8, device=DEVICE)
        weight = Int4Weight(codes, zeros, (self._noise(*zeros.shape) / 100).half(), group_size)
        num_bytes = codes.nbytes + zeros.nbytes + weight.scales.nbytes
        return Race(
            f"linear, down in int4, {rows} rows",
            [partial(kernels.linear, Count(rows), x, kernels.pack(weight), out) for _ in self._copies(num_bytes)],
            {
                "cuBLAS, 16 bits": [
                    partial(torch.mm, x, matrix.T, out=out) for matrix in self._matrices(outputs, inputs)
                ]
            },
            num_bytes + x.nbytes + out.nbytes,
            2 * rows * outputs * inputs,
        )

    def _attend(self, sequences: int, context: int, new_tokens: int) -> Race:
        """Ours reads shuffled blocks, and torch contiguous keys and values."""
        kernels, model, tokens = self._kernels, self._model, sequences * new_tokens
        num_blocks = sequences * context // BLOCK_SIZE
        tables = torch.randperm(num_blocks, dtype=torch.int32, device=DEVICE).view(sequences, -1)
        batch, layer = even_batch(tables, new_tokens), attention_layer(model, context)
        qkv, out = self._noise(tokens, self._qkv_width), self._noise(tokens, model.heads * model.head_dim)
        queries = qkv.view(sequences, new_tokens, -1, model.head_dim)[:, :, : model.heads].transpose(1, 2).contiguous()
        num_bytes = 2 * ITEM_BYTES * sequences * context * model.kv_heads * model.head_dim
        caches = [kernels.allocate_cache(num_blocks, model.kv_heads, model.head_dim) for _ in self._copies(num_bytes)]
        dense = [
            [half.normal_()[slots_of(tables)].transpose(1, 2).contiguous() for half in (cache.keys, cache.values)]
            for cache in caches
        ]

        def with_torch(back_end: SDPBackend, keys: Tensor, values: Tensor) -> Tensor:
            with sdpa_kernel(back_end):
                return functional.scaled_dot_product_attention(
                    queries, keys, values, is_causal=new_tokens > 1, enable_gqa=True
                )

        is_prefill = new_tokens > 1
        return Race(
            f"attend, {'prefill' if is_prefill else 'decode'}, {sequences} x {context} tokens",
            [partial(kernels.attend, batch, layer, qkv, cache, out) for cache in caches],
            {f"SDPA, {end.name}": [partial(with_torch, end, *pair) for pair in dense] for end in SDPA_BACK_ENDS},
            num_bytes + 2 * out.nbytes,
            sequences * (causal_flops(model, context) if is_prefill else 4 * model.heads * model.head_dim * context),
        )

    def _norm(self, rows: int) -> Race:
        width = self._model.hidden
        buffers = [self._noise(3, rows, width) for _ in self._copies(3 * ITEM_BYTES * rows * width)]
        weight = self._noise(width)
        ours = partial(self._kernels.add_norm, Count(rows))

        def with_torch(delta: Tensor, residual: Tensor) -> Tensor:
            return functional.rms_norm(residual.add_(delta), [width], weight, 1e-5)

        return Race(
            f"add_norm, {rows} rows",
            [partial(ours, delta, residual, Norm(weight.float(), None, 1e-5), out) for delta, residual, out in buffers],
            {"torch": [partial(with_torch, delta, residual) for delta, residual, _ in buffers]},
            4 * ITEM_BYTES * rows * width,
        )

    def _rotary(self, rows: int) -> Race:
        kernels, model, num_blocks = self._kernels, self._model, math.ceil(rows / BLOCK_SIZE)
        batch = even_batch(torch.randperm(num_blocks, dtype=torch.int32, device=DEVICE)[None], rows)
        layer = attention_layer(model, num_blocks * BLOCK_SIZE)
        cache = kernels.allocate_cache(num_blocks, model.kv_heads, model.head_dim)
        buffers = [self._noise(rows, self._qkv_width) for _ in self._copies(ITEM_BYTES * rows * self._qkv_width)]
        cos, sin = (table[batch.positions, None].to(kernels.dtype) for table in (layer.cos, layer.sin))
        slots = batch.slots.long()

        def with_torch(qkv: Tensor) -> None:
            heads = qkv.view(rows, -1, model.head_dim)
            first, second = heads[:, : -model.kv_heads].chunk(2, dim=-1)
            rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
            cache.keys.index_copy_(0, slots, rotated[:, model.heads :])
            cache.values.index_copy_(0, slots, heads[:, -model.kv_heads :])

        return Race(
            f"rotary_store, {rows} rows",
            [partial(kernels.rotary_store, batch, layer, qkv, cache) for qkv in buffers],
            {"torch": [partial(with_torch, qkv) for qkv in buffers]},
            2 * buffers[0].nbytes,
        )

    def _lookups(self, rows: int) -> Iterator[Race]:
        kernels, model = self._kernels, self._model
        table, out = self._noise(model.vocabulary, model.hidden), self._noise(rows, model.hidden)
        packed = kernels.pack(Weight(table))
        picks = [torch.randint(len(table), (rows,), dtype=torch.int32, device=DEVICE) for _ in self._copies(out.nbytes)]
        rivals: dict[str, list[Call]] = {"torch": [partial(torch.index_select, table, 0, ids) for ids in picks]}
        embeds: list[Call] = [partial(kernels.embed, Count(rows), ids, packed, 1.0, out) for ids in picks]
        gathers: list[Call] = [partial(kernels.gather, Count(rows), ids, table, out) for ids in picks]
        yield Race(f"embed, {rows} rows", embeds, rivals, 2 * out.nbytes)
        yield Race(f"gather, {rows} rows", gathers, rivals, 2 * out.nbytes)

    def _sampling(self, uniform: Tensor, temperature: float, top_p: float, num_top: int = -1) -> SamplingBatch:
        rows, vocabulary, ones = len(uniform), self._model.vocabulary, torch.ones_like(uniform)
        zeros = torch.zeros(rows * 16, dtype=torch.int32, device=DEVICE)
        return SamplingBatch(
            rows=Count(rows),
            temperature=temperature * ones,
            top_k=zeros,
            top_p=top_p * ones,
            min_p=0 * ones,
            uniform=uniform,
            repetition_penalty=ones,
            presence_penalty=0 * ones,
            frequency_penalty=0 * ones,
            history=zeros.view(rows, -1),
            history_lens=zeros,
            prompt_lens=zeros,
            masks=torch.zeros(rows, math.ceil(vocabulary / 32), dtype=torch.int32, device=DEVICE),
            has_mask=zeros,
            bias_ids=zeros.view(rows, -1),
            biases=zeros.view(rows, -1).float(),
            bias_lens=zeros,
            num_top=zeros + num_top,
            targets=zeros - 1,
        )

    def _score(self, rows: int, num_top: int = 5) -> Race:
        logits = 3 * torch.randn(rows, self._model.vocabulary, device=DEVICE)
        sampling = self._sampling(torch.zeros(rows, device=DEVICE), 0, 1, num_top)
        tokens = torch.zeros(rows, dtype=torch.int32, device=DEVICE)
        scores = Scores.allocate(rows, partial(torch.empty, device=DEVICE))
        return Race(
            f"score, {rows} rows",
            [partial(self._kernels.score, sampling, logits, tokens, scores)],
            {"torch": [lambda: logits.log_softmax(1).topk(num_top)]},
            logits.nbytes,
        )

    def _sample(self, rows: int, temperature: float) -> Race:
        """Sampling may spoil its logits, so both sides first copy them."""
        vocabulary, top_p = self._model.vocabulary, 0.9
        fresh = 3 * torch.randn(rows, vocabulary, device=DEVICE)
        logits, uniform = fresh.clone(), torch.rand(rows, device=DEVICE)
        out = torch.zeros(rows, dtype=torch.int32, device=DEVICE)
        sampling = self._sampling(uniform, temperature, top_p)

        def with_torch() -> Tensor:
            logits.copy_(fresh)
            if temperature == 0:
                return logits.argmax(1)
            shares, ids = logits.softmax(1).sort(descending=True)
            return ids.gather(1, (shares.cumsum(1) < top_p * uniform[:, None]).sum(1, keepdim=True))

        return Race(
            f"sample, {'top_p' if temperature else 'greedy'}, {rows} rows",
            [lambda: self._kernels.sample(sampling, logits.copy_(fresh), out)],
            {"torch": [with_torch]},
            3 * fresh.nbytes,
        )
