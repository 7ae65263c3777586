"""What sets each family apart, whatever its config says. Plain data, free of torch and transformers."""

from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Literal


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
    names: Names = Names()
    norm: Literal["rms", "rms_plus_one", "layer"] = "rms"
    # Which attention projections have a bias. "qkv" and "all" depend on the config's attention_bias.
    biases: Literal["none", "always_qkv", "qkv", "all"] = "all"
    has_windows: bool = False  # whether the config's sliding_window counts
    scales_embedding: bool = False  # by the root of the hidden size
    partial_rotary: bool = False
    interleaved_rotary: bool = False
    transposed: bool = False  # linear layers are stored as [inputs, outputs]


def _fused(name: str) -> tuple[str, str, str]:
    return name, name, name


_HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
_FUSED_MLP = Names(gate="mlp.gate_up_proj", up="mlp.gate_up_proj")

_GEMMA = Architecture(norm="rms_plus_one", scales_embedding=True)
_GEMMA2 = replace(
    _GEMMA,
    names=Names(
        mlp_norm="pre_feedforward_layernorm", output_norms=("post_attention_layernorm", "post_feedforward_layernorm")
    ),
    has_windows=True,
)
_GEMMA3 = replace(_GEMMA2, names=replace(_GEMMA2.names, head_norms=_HEAD_NORMS))
_GEMMA3_WITH_VISION = replace(
    _GEMMA3,
    names=replace(
        _GEMMA3.names,
        roots=("language_model.model.", "model.language_model."),
        heads=("language_model.lm_head", "lm_head"),
    ),
)
_PHI3 = Architecture(
    names=replace(_FUSED_MLP, qkv=_fused("self_attn.qkv_proj")), biases="none", has_windows=True, partial_rotary=True
)
_GLM = Architecture(names=_FUSED_MLP, biases="qkv", partial_rotary=True, interleaved_rotary=True)
_GLM4 = replace(_GLM, names=replace(_FUSED_MLP, output_norms=("post_self_attn_layernorm", "post_mlp_layernorm")))
_CHATGLM = replace(
    _GLM,
    names=Names(
        roots=("transformer.",),
        heads=("transformer.output_layer",),
        embedding="embedding.word_embeddings",
        final_norm="encoder.final_layernorm",
        layers="encoder.layers",
        qkv=_fused("self_attention.query_key_value"),
        attention_out="self_attention.dense",
        gate="mlp.dense_h_to_4h",
        up="mlp.dense_h_to_4h",
        down="mlp.dense_4h_to_h",
    ),
)
_GPT2 = Architecture(
    names=Names(
        roots=("", "transformer."),
        embedding="wte",
        positions="wpe",
        final_norm="ln_f",
        layers="h",
        attention_norm="ln_1",
        qkv=_fused("attn.c_attn"),
        attention_out="attn.c_proj",
        mlp_norm="ln_2",
        gate=None,
        up="mlp.c_fc",
        down="mlp.c_proj",
    ),
    norm="layer",
    transposed=True,
)

# By config.json's model_type.
ARCHITECTURES = MappingProxyType(
    {
        "llama": Architecture(),
        "mistral": Architecture(biases="none", has_windows=True),
        "qwen2": Architecture(biases="always_qkv", has_windows=True),
        "qwen3": Architecture(names=Names(head_norms=_HEAD_NORMS), has_windows=True),
        "gemma": _GEMMA,
        "gemma2": _GEMMA2,
        "gemma3_text": _GEMMA3,
        "gemma3": _GEMMA3_WITH_VISION,
        "phi3": _PHI3,
        "glm": _GLM,
        "glm4": _GLM4,
        "chatglm": _CHATGLM,
        "gpt2": _GPT2,
    }
)
