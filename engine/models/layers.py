"""Turn a checkpoint's tensors into a back end's packed layers. Only this module knows their names."""

from dataclasses import dataclass
from functools import reduce
from typing import Any, Generic

import torch
from torch import Tensor

from headrace.engine.models.rope import rotary_tables
from headrace.engine.models.spec import DecoderSpec
from headrace.engine.models.weights import Checkpoint, transient_tensor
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
    spec: DecoderSpec
    embedding: Matrix
    layers: list[Layer[Matrix]]
    final_norm: Tensor
    head: Matrix


def load_model(
    kernels: Kernels[Matrix, Any], spec: DecoderSpec, checkpoint: Checkpoint, max_model_len: int
) -> Model[Matrix]:
    loader = _Loader(kernels, spec, checkpoint)
    # The largest tensors come first, while their passing copies add least to the peak.
    embedding, head = loader.embedding_and_head()
    cos, sin = (table.to(kernels.device) for table in rotary_tables(spec.rope, spec.head_dim, max_model_len))
    attention = Attention(spec.num_heads, spec.num_kv_heads, spec.head_dim, spec.head_dim**-0.5, cos, sin)
    layers = [loader.layer(f"model.layers.{index}", attention) for index in range(spec.num_layers)]
    return Model(spec, embedding, layers, loader.norm("model.norm"), head)


@dataclass(frozen=True)
class _Loader(Generic[Matrix]):
    kernels: Kernels[Matrix, Any]
    spec: DecoderSpec
    checkpoint: Checkpoint

    def embedding_and_head(self) -> tuple[Matrix, Matrix]:
        shape = self.spec.vocab_size, self.spec.hidden_size
        table = self.linear("model.embed_tokens", *shape)
        embedding = self.kernels.pack(table)
        if self.spec.tied_embeddings and "lm_head.weight" not in self.checkpoint:
            return embedding, embedding
        head = self.linear("lm_head", *shape)
        # A fine-tune may have trained its head apart and left the config tied. transformers then uses the head.
        if self.spec.tied_embeddings and torch.equal(head.matrix, table.matrix):
            return embedding, embedding
        return embedding, self.kernels.pack(head)

    def layer(self, name: str, attention: Attention) -> Layer[Matrix]:
        spec, pack = self.spec, self.kernels.pack
        hidden, intermediate = spec.hidden_size, spec.intermediate_size
        query_size, kv_size = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        projections = [
            self.linear(f"{name}.self_attn.{part}_proj", size, hidden, spec.attention_bias)
            for part, size in (("q", query_size), ("k", kv_size), ("v", kv_size))
        ]
        return Layer(
            attention_norm=self.norm(f"{name}.input_layernorm"),
            qkv=pack(_stacked(projections)),
            attention=attention,
            attention_out=pack(self.linear(f"{name}.self_attn.o_proj", hidden, query_size, spec.attention_bias)),
            mlp_norm=self.norm(f"{name}.post_attention_layernorm"),
            gate_up=self.kernels.pack_gated(
                self.linear(f"{name}.mlp.gate_proj", intermediate, hidden, spec.mlp_bias),
                self.linear(f"{name}.mlp.up_proj", intermediate, hidden, spec.mlp_bias),
            ),
            down=pack(self.linear(f"{name}.mlp.down_proj", hidden, intermediate, spec.mlp_bias)),
        )

    def linear(self, name: str, outputs: int, inputs: int, has_bias: bool = False) -> Weight:
        matrix = self.checkpoint.read(f"{name}.weight", outputs, inputs)
        return Weight(matrix, self.checkpoint.read(f"{name}.bias", outputs) if has_bias else None)

    def norm(self, name: str) -> Tensor:
        return self.checkpoint.read(f"{name}.weight", self.spec.hidden_size).to(self.kernels.device, torch.float32)


def _stacked(weights: list[Weight]) -> Weight:
    matrices = [weight.matrix for weight in weights]
    dtype = reduce(torch.promote_types, (matrix.dtype for matrix in matrices))
    stack = transient_tensor((sum(map(len, matrices)), matrices[0].shape[1]), dtype)
    biases = [weight.bias for weight in weights if weight.bias is not None]
    return Weight(torch.cat(matrices, out=stack), torch.cat(biases) if biases else None)
