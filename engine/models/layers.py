"""Turn a checkpoint's tensors into a back end's packed layers. Only this module knows their names."""

from dataclasses import dataclass
from typing import Any, Generic

import torch
from torch import Tensor

from headrace.engine.models.linear import LinearReader, stacked
from headrace.engine.models.rope import rotary_tables
from headrace.engine.models.sharding import Shard, plan_shard
from headrace.engine.models.spec import DecoderSpec
from headrace.engine.models.weights import Checkpoint
from headrace.kernels.interface import Attention, Kernels, Matrix, Weight


@dataclass(frozen=True)
class Layer(Generic[Matrix]):
    attention_norm: Tensor
    qkv: Matrix
    attention: Attention
    attention_out: Matrix
    mlp_norm: Tensor
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Model(Generic[Matrix]):
    """One rank's part. Among several ranks, `embedding` and `head` end in zeros, up to `table_rows`."""

    spec: DecoderSpec
    shard: Shard
    embedding: Matrix
    layers: list[Layer[Matrix]]
    final_norm: Tensor
    head: Matrix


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
) -> Model[Matrix]:
    shard = shard_of(spec, rank, size)
    checkpoint.expect_share(1 / size)
    loader = _Loader(kernels, spec, shard, checkpoint, LinearReader(checkpoint, spec.quantization))
    # The largest tensors come first, while their passing copies add least to the peak.
    embedding, head = loader.embedding_and_head()
    cos, sin = (table.to(kernels.device) for table in rotary_tables(spec.rope, spec.head_dim, max_model_len))
    attention = Attention(len(shard.heads), len(shard.kv_heads), spec.head_dim, spec.head_dim**-0.5, cos, sin)
    layers = [loader.layer(f"model.layers.{index}", attention) for index in range(spec.num_layers)]
    return Model(spec, shard, embedding, layers, loader.norm("model.norm"), head)


@dataclass(frozen=True)
class _Loader(Generic[Matrix]):
    kernels: Kernels[Matrix, Any]
    spec: DecoderSpec
    shard: Shard
    checkpoint: Checkpoint
    linears: LinearReader

    def embedding_and_head(self) -> tuple[Matrix, Matrix]:
        table = self.table("model.embed_tokens")
        embedding = self.kernels.pack(Weight(table))
        if self.spec.tied_embeddings and "lm_head.weight" not in self.checkpoint:
            return embedding, embedding
        head = self.table("lm_head")
        # A fine-tune may have trained its head apart and left the config tied. transformers then uses the head.
        if self.spec.tied_embeddings and torch.equal(head, table):
            return embedding, embedding
        return embedding, self.kernels.pack(Weight(head))

    def table(self, name: str) -> Tensor:
        spec, shard = self.spec, self.shard
        rows = self.checkpoint.read(f"{name}.weight", spec.vocab_size, spec.hidden_size, rows=shard.vocabulary)
        return rows if shard.size == 1 else torch.nn.functional.pad(rows, (0, 0, 0, table_rows(shard) - len(rows)))

    def layer(self, name: str, attention: Attention) -> Layer[Matrix]:
        spec, shard, pack, read = self.spec, self.shard, self.kernels.pack, self.linears.read
        hidden, intermediate = spec.hidden_size, spec.intermediate_size
        query_size, kv_size = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        queries, keys = (
            range(part.start * spec.head_dim, part.stop * spec.head_dim) for part in (shard.heads, shard.kv_heads)
        )
        projections = [
            read(f"{name}.self_attn.{part}_proj", (size, hidden), outputs=outputs, bias=spec.attention_bias)
            for part, size, outputs in (("q", query_size, queries), ("k", kv_size, keys), ("v", kv_size, keys))
        ]
        gate, up = (
            read(f"{name}.mlp.{part}_proj", (intermediate, hidden), outputs=shard.channels, bias=spec.mlp_bias)
            for part in ("gate", "up")
        )
        adds_bias = shard.rank == 0  # to a sum over the ranks, and so only once
        out = read(
            f"{name}.self_attn.o_proj", (hidden, query_size), inputs=queries, bias=spec.attention_bias and adds_bias
        )
        down = read(
            f"{name}.mlp.down_proj", (hidden, intermediate), inputs=shard.channels, bias=spec.mlp_bias and adds_bias
        )
        return Layer(
            attention_norm=self.norm(f"{name}.input_layernorm"),
            qkv=pack(stacked(projections)),
            attention=attention,
            attention_out=pack(out),
            mlp_norm=self.norm(f"{name}.post_attention_layernorm"),
            gate_up=self.kernels.pack_gated(gate, up),
            down=pack(down),
        )

    def norm(self, name: str) -> Tensor:
        return self.checkpoint.read(f"{name}.weight", self.spec.hidden_size).to(self.kernels.device, torch.float32)
