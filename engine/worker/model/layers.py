"""Turn a checkpoint's tensors into a back end's packed layers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, cast

import torch
from torch import Tensor

from headrace.engine.checkpoints.rope import rotary_tables
from headrace.engine.checkpoints.sharding import Shard, plan_shard
from headrace.engine.checkpoints.spec import DecoderSpec
from headrace.engine.worker.weights.checkpoint import Checkpoint
from headrace.engine.worker.weights.linear import LinearReader, check_fusable, stacked
from headrace.kernels.interface import AnyWeight, Attention, Kernels, Matrix, Screening, Weight

# With a smaller share of a step's weights, the output layer is not worth the memory of a screen.
LEAST_SCREENED_SHARE = 0.08

Quantize = Callable[[Weight], AnyWeight]


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor | None = None  # set for a layer norm, and not for an RMS norm


@dataclass(frozen=True)
class Layer(Generic[Matrix]):
    attention_norm: Norm
    qkv: Matrix
    attention: Attention
    attention_out: Matrix
    attention_output_norm: Norm | None
    mlp_norm: Norm
    gate_up: Matrix  # `up` alone in a family without a gate
    down: Matrix
    mlp_output_norm: Norm | None


@dataclass(frozen=True)
class Model(Generic[Matrix]):
    """One rank's part. Among several ranks, `embedding` and `head` end in zeros, up to `table_rows`."""

    spec: DecoderSpec
    shard: Shard
    embedding: Matrix
    positions: Matrix | None  # whole on every rank
    layers: list[Layer[Matrix]]
    final_norm: Norm
    head: Matrix
    screen: Any = None  # from a `Screening` back end


def shard_of(spec: DecoderSpec, rank: int = 0, size: int = 1) -> Shard:
    return plan_shard(spec, rank, size, spec.quantization.group_size if spec.quantization else None)


def table_rows(shard: Shard) -> int:
    """The row after a rank's own tokens stands for all the tokens that other ranks hold."""
    return shard.vocabulary_stride if shard.size == 1 else (shard.vocabulary_stride // 16 + 1) * 16


def load_model(
    kernels: Kernels[Matrix, Any],
    spec: DecoderSpec,
    checkpoint: Checkpoint,
    max_model_len: int,
    rank: int = 0,
    size: int = 1,
    quantize: Quantize | None = None,
) -> Model[Matrix]:
    """`quantize` is applied to every dense linear layer and to the head, but not to the embedding."""
    shard = shard_of(spec, rank, size)
    checkpoint.expect_share(1 / size)
    loader = _Loader(kernels, spec, shard, checkpoint, quantize)
    # The largest tensors come first, while their passing copies add least to the peak.
    embedding, (head, screen) = loader.embedding_and_head()
    full, windowed = attentions(spec, shard, max_model_len, kernels.device)
    layers = [
        loader.layer(index, windowed if index in spec.window_layers else full) for index in range(spec.num_layers)
    ]
    return Model(spec, shard, embedding, loader.positions(), layers, loader.final_norm(), head, screen)


def attentions(
    spec: DecoderSpec, shard: Shard, max_model_len: int, device: torch.device
) -> tuple[Attention, Attention]:
    """For layers without a window and with one. All the layers of a kind share its rotary tables."""

    def tables(rope: dict[str, Any]) -> Iterator[Tensor]:
        return (table.to(device) for table in rotary_tables(rope, spec.rotary_dims, max_model_len))

    cos, sin = tables(spec.rope)
    full = Attention(
        num_heads=len(shard.heads),
        num_kv_heads=len(shard.kv_heads),
        head_dim=spec.head_dim,
        scale=spec.score_scale or spec.head_dim**-0.5,
        cos=cos,
        sin=sin,
        interleaved=spec.architecture.interleaved_rotary,
        norm_eps=spec.norm_eps,
        soft_cap=spec.score_cap,
    )
    if spec.window_rope:
        cos, sin = tables(spec.window_rope)
    return full, replace(full, cos=cos, sin=sin, window=spec.window)


class _Projection(NamedTuple):
    name: str
    num_outputs: int
    own_outputs: range


class _Loader(Generic[Matrix]):
    def __init__(
        self,
        kernels: Kernels[Matrix, Any],
        spec: DecoderSpec,
        shard: Shard,
        checkpoint: Checkpoint,
        quantize: Quantize | None,
    ) -> None:
        self._quantize = quantize
        self._kernels = kernels
        self._spec = spec
        self._shard = shard
        self._checkpoint = checkpoint
        self._linears = LinearReader(checkpoint, spec.quantization)
        self._names = names = spec.architecture.names
        self._root = self._first_stored(names.roots, f"{names.final_norm}.weight")

    def embedding_and_head(self) -> tuple[Matrix, tuple[Matrix, Any]]:
        table_name, name = self._root + self._names.embedding, self._first_stored(self._names.heads, ".weight")
        if self._spec.tied_embeddings and not all(f"{each}.weight" in self._checkpoint for each in (table_name, name)):
            # Most writers keep the embedding, but some AWQ releases have the head alone.
            table = self._table(self._first_stored((table_name, name), ".weight"))
            embedding = self._kernels.pack(Weight(table))
            return embedding, self._head(table, embedding)
        table = self._table(table_name)
        embedding = self._kernels.pack(Weight(table))
        head = self._table(name)
        # A fine-tune may have trained its head apart and left the config tied. transformers then uses the head.
        is_tied = self._spec.tied_embeddings and torch.equal(head, table)
        return embedding, self._head(head, embedding if is_tied else None)

    def _head(self, matrix: Tensor, packed: Matrix | None) -> tuple[Matrix, Any]:
        """The output layer and its screen. A cap could make two logits equal, and a rank sees only its own."""
        if self._quantize:
            return self._pack(Weight(matrix)), None
        spec, kernels, screen = self._spec, self._kernels, None
        attention = 2 * (spec.num_heads + spec.num_kv_heads) * spec.head_dim
        share = spec.vocab_size / (spec.vocab_size + spec.num_layers * (attention + 3 * spec.intermediate_size))
        is_worth_it = share >= LEAST_SCREENED_SHARE and self._shard.size == 1 and not spec.logit_cap
        if is_worth_it and isinstance(kernels, Screening):
            screen = kernels.pack_screen(Weight(matrix))
        return kernels.pack(Weight(matrix)) if packed is None else packed, screen

    def positions(self) -> Matrix | None:
        if self._names.positions is None:
            return None
        name, spec = f"{self._root}{self._names.positions}.weight", self._spec
        return self._kernels.pack(Weight(self._checkpoint.read(name, spec.max_positions, spec.hidden_size)))

    def final_norm(self) -> Norm:
        return self._norm(self._root + self._names.final_norm, self._spec.hidden_size)

    def layer(self, index: int, attention: Attention) -> Layer[Matrix]:
        spec, shard, names, pack = self._spec, self._shard, self._names, self._pack
        layer, hidden = f"{self._root}{names.layers}.{index}.", spec.hidden_size
        query_size, kv_size = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        queries, keys = (
            range(part.start * spec.head_dim, part.stop * spec.head_dim) for part in (shard.heads, shard.kv_heads)
        )
        q, k, v = (layer + name for name in names.qkv)
        qkv = [_Projection(q, query_size, queries), _Projection(k, kv_size, keys), _Projection(v, kv_size, keys)]
        if names.head_norms:
            q_norm, k_norm = (self._norm(layer + name, spec.head_dim).weight for name in names.head_norms)
            attention = replace(attention, q_norm=q_norm, k_norm=k_norm)
        output_norms = [self._norm(layer + name, hidden) for name in names.output_norms or ()]
        return Layer(
            attention_norm=self._norm(layer + names.attention_norm, hidden),
            qkv=pack(stacked(self._projections(qkv, spec.attention_bias))),
            attention=attention,
            attention_out=pack(self._summed(layer + names.attention_out, query_size, queries, spec.attention_out_bias)),
            attention_output_norm=output_norms[0] if output_norms else None,
            mlp_norm=self._norm(layer + names.mlp_norm, hidden),
            gate_up=self._gate_up(layer),
            down=pack(self._summed(layer + names.down, spec.intermediate_size, shard.channels, spec.mlp_bias)),
            mlp_output_norm=output_norms[1] if output_norms else None,
        )

    def _gate_up(self, layer: str) -> Matrix:
        spec, names = self._spec, filter(None, (self._names.gate, self._names.up))
        parts = [_Projection(layer + name, spec.intermediate_size, self._shard.channels) for name in names]
        weights = self._projections(parts, spec.mlp_bias)
        check_fusable(weights)
        return self._pack(*weights)

    def _pack(self, *parts: AnyWeight) -> Matrix:
        """One linear layer, or a gate and its up."""
        if quantize := self._quantize:
            parts = tuple(quantize(part) if isinstance(part, Weight) else part for part in parts)
        return self._kernels.pack(*parts) if len(parts) == 1 else self._kernels.pack_gated(*parts)

    def _projections(self, parts: Sequence[_Projection], bias: bool) -> list[AnyWeight]:
        """Layers that are cut by outputs. Each part of a fused tensor is cut by itself."""
        weights, hidden = [], self._spec.hidden_size
        for index, (name, _, own) in enumerate(parts):
            sizes = [part.num_outputs if part.name == name else 0 for part in parts]
            outputs = range(sum(sizes[:index]) + own.start, sum(sizes[:index]) + own.stop)
            weights.append(self._linear(name, (sum(sizes), hidden), outputs, range(hidden), bias))
        return weights

    def _summed(self, name: str, num_inputs: int, own_inputs: range, bias: bool) -> AnyWeight:
        """A layer that is cut by inputs. The ranks add up their results, so only one of them has the bias."""
        hidden = self._spec.hidden_size
        return self._linear(name, (hidden, num_inputs), range(hidden), own_inputs, bias and self._shard.rank == 0)

    def _linear(self, name: str, shape: tuple[int, int], outputs: range, inputs: range, bias: bool) -> AnyWeight:
        if not self._spec.architecture.transposed:
            return self._linears.read(name, shape, outputs=outputs, inputs=inputs, bias=bias)
        stored = self._linears.read(name, (shape[1], shape[0]), outputs=inputs, inputs=outputs)
        matrix = cast(Weight, stored).matrix.T.contiguous()  # such a family is refused when it is quantised
        return Weight(matrix, self._checkpoint.read(f"{name}.bias", shape[0], rows=outputs) if bias else None)

    def _table(self, name: str) -> Tensor:
        spec, shard = self._spec, self._shard
        rows = self._checkpoint.read(f"{name}.weight", spec.vocab_size, spec.hidden_size, rows=shard.vocabulary)
        return rows if shard.size == 1 else torch.nn.functional.pad(rows, (0, 0, 0, table_rows(shard) - len(rows)))

    def _norm(self, name: str, width: int) -> Norm:
        def read(part: str) -> Tensor:
            return self._checkpoint.read(f"{name}.{part}", width).to(self._kernels.device, torch.float32)

        match self._spec.architecture.norm:
            case "rms":
                return Norm(read("weight"))
            case "rms_plus_one":
                return Norm(read("weight") + 1)
            case "layer":
                return Norm(read("weight"), read("bias"))

    def _first_stored(self, beginnings: Sequence[str], ending: str) -> str:
        """If none is stored, the usual one, for an error to name."""
        return next((name for name in beginnings if name + ending in self._checkpoint), beginnings[0])
