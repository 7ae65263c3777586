"""What sets each family apart, whatever its config says. Plain data, free of torch and transformers."""

from dataclasses import replace
from types import MappingProxyType

from headrace.engine.checkpoints.transformer import Architecture, Names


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
