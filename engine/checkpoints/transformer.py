"""The usual list of blocks: embedding, attention and MLP for each layer, and head."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from headrace.engine.checkpoints.blocks.attention import AttentionSpec
from headrace.engine.checkpoints.blocks.base import BlockSpec
from headrace.engine.checkpoints.blocks.mlp import MlpSpec
from headrace.engine.checkpoints.blocks.vocabulary import EmbeddingSpec, HeadSpec
from headrace.engine.checkpoints.blocks.weights import NormKind, NormSpec
from headrace.engine.checkpoints.spec import DecoderSpec

ROOT = "{root}"


@dataclass(frozen=True, kw_only=True)
class Names:
    """Tensors without ".weight". A part that a family lacks is None."""

    roots: tuple[str, ...] = ("model.",)  # one of them begins every name but the head's
    heads: tuple[str, ...] = ("lm_head",)
    embedding: str = "embed_tokens"
    positions: str | None = None  # learned, in place of rotary embeddings
    final_norm: str = "norm"
    layers: str = "layers"
    # Within a layer. Parts that share a name are consecutive outputs of one tensor.
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, str, str] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    head_norms: tuple[str, str] | None = None
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    gate: str | None = "mlp.gate_proj"  # without one, the MLP applies GELU to `up`
    up: str = "mlp.up_proj"
    down: str = "mlp.down_proj"
    output_norms: tuple[str, str] | None = None  # of attention's output and the MLP's, before they join the residual


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A family with another kind of layer overrides `layer`."""

    names: Names = Names()
    norm: NormKind = "rms"
    # Which attention projections have a bias. "qkv" and "all" depend on the config's attention_bias.
    biases: Literal["none", "always_qkv", "qkv", "all"] = "all"
    has_windows: bool = False  # whether the config's sliding_window counts
    scales_embedding: bool = False  # by the root of the hidden size
    partial_rotary: bool = False
    interleaved_rotary: bool = False
    transposed: bool = False  # linear layers are stored as [inputs, outputs]

    def blocks(self, spec: DecoderSpec) -> list[BlockSpec]:
        names = self.names
        # Most writers keep a tied model's embedding, but some AWQ releases have the head alone.
        tables = (ROOT + names.embedding, *(names.heads if spec.tied_embeddings else ()))
        embedding = EmbeddingSpec(
            hidden_size=spec.hidden_size,
            names=tables,
            vocab_size=spec.vocab_size,
            scale=math.sqrt(spec.hidden_size) if self.scales_embedding else 1.0,
            positions=names.positions and ROOT + names.positions,
            max_positions=spec.max_positions,
        )
        head = HeadSpec(
            hidden_size=spec.hidden_size,
            names=names.heads,
            vocab_size=spec.vocab_size,
            norm=self._norm(spec, ROOT + names.final_norm),
            tied_to=tables if spec.tied_embeddings else (),
            logit_cap=spec.logit_cap,
        )
        return [embedding, *(block for index in range(spec.num_layers) for block in self.layer(spec, index)), head]

    def layer(self, spec: DecoderSpec, index: int) -> list[BlockSpec]:
        names, layer, is_windowed = self.names, f"{ROOT}{self.names.layers}.{index}.", index in spec.window_layers
        out_norms = [self._norm(spec, layer + name) if name else None for name in names.output_norms or ("", "")]
        common: dict[str, Any] = {"hidden_size": spec.hidden_size, "is_transposed": self.transposed}
        attention = AttentionSpec(
            **common,
            norm=self._norm(spec, layer + names.attention_norm),
            qkv=tuple(layer + name for name in names.qkv),
            qkv_bias=spec.attention_bias,
            head_norms=tuple(self._norm(spec, layer + name, spec.head_dim) for name in names.head_norms or ()),
            num_heads=spec.num_heads,
            num_kv_heads=spec.num_kv_heads,
            head_dim=spec.head_dim,
            scale=spec.score_scale,
            soft_cap=spec.score_cap,
            window=spec.window if is_windowed else None,
            rope=spec.window_rope if is_windowed and spec.window_rope else spec.rope,
            rotary_dims=spec.rotary_dims,
            is_interleaved=self.interleaved_rotary,
            out=layer + names.attention_out,
            out_bias=spec.attention_bias and self.biases == "all",
            out_norm=out_norms[0],
        )
        mlp = MlpSpec(
            **common,
            norm=self._norm(spec, layer + names.mlp_norm),
            gate=names.gate and layer + names.gate,
            up=layer + names.up,
            up_bias=spec.mlp_bias,
            num_channels=spec.intermediate_size,
            activation=spec.activation,
            out=layer + names.down,
            out_bias=spec.mlp_bias,
            out_norm=out_norms[1],
        )
        return [attention, mlp]

    def _norm(self, spec: DecoderSpec, name: str, width: int | None = None) -> NormSpec:
        return NormSpec(name, width or spec.hidden_size, self.norm, spec.norm_eps)
