"""Turn each family's config into a DecoderSpec. Workers never import this.

Errors read on from the name of the config file.
"""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from headrace.engine.checkpoints import expert_configs, hybrid_configs
from headrace.engine.checkpoints.common_config import activation_of, config_of, rotary_spec
from headrace.engine.checkpoints.config_checks import Unsupported, positive, require_off, require_on
from headrace.engine.checkpoints.gemma4_config import gemma4_spec
from headrace.engine.checkpoints.overrides import with_rope_by_layer_type
from headrace.engine.checkpoints.spec import DecoderSpec

# Each of these would change the result. Null counts as absent.
_MUST_BE_OFF = (
    "add_cross_attention",
    "dual_chunk_attention_config",
    "interleaved_sliding_window",
    "per_layer_config",
    "scale_attn_by_inverse_layer_idx",
    "use_bidirectional_attention",
)
_CHATGLM_MUST_BE_OFF = (
    "add_bias_linear",
    "apply_residual_connection_post_layernorm",
    "position_encoding_2d",
    "pre_seq_len",
    "quantization_bit",
)
_CHATGLM_KEYS = MappingProxyType(
    {
        "num_hidden_layers": "num_layers",
        "hidden_size": "hidden_size",
        "intermediate_size": "ffn_hidden_size",
        "num_attention_heads": "num_attention_heads",
        "num_key_value_heads": "multi_query_group_num",
        "head_dim": "kv_channels",
        "vocab_size": "padded_vocab_size",
        "max_position_embeddings": "seq_length",
        "rms_norm_eps": "layernorm_epsilon",
    }
)


def spec_from_config(family: str, values: Mapping[str, Any]) -> DecoderSpec:
    """Raises Unsupported, or whatever transformers raises for a config that is not valid."""
    require_on(values, "is_causal")
    for name in values.get("architectures") or ():
        if any(task in name for task in ("Classification", "QuestionAnswering", "Reward")):
            raise Unsupported(f"describes a {name}, which does not generate text")
    if family.startswith("gemma4"):
        return gemma4_spec(family, values)
    require_off(values, *_MUST_BE_OFF)
    match family:
        case "gpt2":
            return _gpt2_spec(config_of("gpt2", values))
        case "chatglm":
            return rotary_spec(family, config_of("glm", _chatglm_as_glm(values)))
        case "gemma3" | "gemma3_text":
            require_off(values, "attn_logit_softcapping")  # implementations of Gemma 3 disagree on it
            return rotary_spec(family, config_of("gemma3_text", values))
        case "olmo3":
            return rotary_spec(family, config_of(family, with_rope_by_layer_type(values)))
        case "mistral3":
            if (inner := values["model_type"]) not in ("mistral", "ministral3"):
                raise Unsupported(f"has a language model of the type {inner!r}. Supported: mistral, ministral3")
            config = config_of(inner, {"tie_word_embeddings": True, **values})
        case _ if family.startswith("qwen3_5"):
            config = config_of(family.removesuffix("_text") + "_text", values)
        case _:
            config = config_of(family, values)
    return rotary_spec(family, config, **_own_fields(config))


def _own_fields(config: Any) -> dict[str, Any]:
    """Also gives the config the common keys that the family spells otherwise."""
    match config.model_type:
        case "llama":
            return {"mlp_bias": config.mlp_bias}
        case "smollm3":
            if not config.use_sliding_window:
                config.sliding_window = None
            rotates = config.no_rope_layers  # despite its name
            unrotated = tuple(index for index in range(config.num_hidden_layers) if not rotates[index])
            return {"mlp_bias": config.mlp_bias, "unrotated_layers": unrotated}
        case "ministral3":
            growth = config.rope_parameters.get("llama_4_scaling_beta")
            if growth and "original_max_position_embeddings" not in config.rope_parameters:
                raise ValueError("its rope has llama_4_scaling_beta without original_max_position_embeddings")
            return {"query_growth": float(growth) if growth else None}
        case "granite":
            return _granite_scales(config) | {"mlp_bias": config.mlp_bias}
        case "granitemoe":
            return _granite_scales(config) | {"experts": expert_configs.mixtral(config)}
        case "mixtral":
            return {"experts": expert_configs.mixtral(config)}
        case "qwen2_moe":
            config.attention_bias = config.qkv_bias
            return {"experts": expert_configs.qwen(config, config.shared_expert_intermediate_size)}
        case "qwen3_moe":
            return {"experts": expert_configs.qwen(config)}
        case "glm4_moe":
            return {"experts": expert_configs.glm(config), "has_head_norms": config.use_qk_norm}
        case "gpt_oss":
            return {"experts": expert_configs.gpt_oss(config), "activation": "clamped_silu"}
        case "qwen3_5_text":
            return {"recurrence": hybrid_configs.delta_net(config)}
        case "qwen3_5_moe_text":
            config.intermediate_size = config.shared_expert_intermediate_size
            return {"recurrence": hybrid_configs.delta_net(config), "experts": expert_configs.qwen3_5(config)}
        case "lfm2":
            config.rms_norm_eps, config.hidden_act = config.norm_eps, "silu"
            config.intermediate_size = hybrid_configs.lfm2_channels(config)
            return {"recurrence": hybrid_configs.short_convolution(config)}
        case _:
            return {}


def _granite_scales(config: Any) -> dict[str, Any]:
    return {
        "embedding_scale": positive(config, "embedding_multiplier"),
        "score_scale": positive(config, "attention_multiplier"),
        "branch_scale": positive(config, "residual_multiplier"),
        "logit_scale": 1 / positive(config, "logits_scaling"),
    }


def _gpt2_spec(config: Any) -> DecoderSpec:
    require_off(vars(config), "quantization_config", "rope_scaling")
    return DecoderSpec(
        family="gpt2",
        num_layers=config.n_layer,
        hidden_size=config.n_embd,
        intermediate_size=config.n_inner or 4 * config.n_embd,
        num_heads=config.n_head,
        num_kv_heads=config.n_head,
        head_dim=config.n_embd // config.n_head,
        vocab_size=config.vocab_size,
        max_positions=config.n_positions,
        norm_eps=config.layer_norm_epsilon,
        rope={"rope_type": "none"},
        tied_embeddings=config.tie_word_embeddings,
        attention_bias=True,
        mlp_bias=True,
        activation=activation_of(config.activation_function, "gelu_tanh"),
        score_scale=None if config.scale_attn_weights else 1.0,
    )


def _chatglm_as_glm(values: Mapping[str, Any]) -> dict[str, Any]:
    """The same decoder as transformers' `glm`, under other keys."""
    require_off(values, *_CHATGLM_MUST_BE_OFF)
    require_on(values, "rmsnorm", "post_layer_norm")
    require_on({"multi_query_attention": False, **values}, "multi_query_attention")  # else qkv is fused head by head
    if missing := [key for key in _CHATGLM_KEYS.values() if key not in values]:
        raise ValueError(f"it lacks {', '.join(missing)}")
    if "chatglm2" in str(values.get("_name_or_path")).lower():
        require_off(values, "rope_ratio")  # which scales positions there, and not theta
    return {glm_key: values[key] for glm_key, key in _CHATGLM_KEYS.items()} | {
        "rope_theta": values.get("rope_theta", 10_000.0 * values.get("rope_ratio", 1)),
        "rope_scaling": values.get("rope_scaling"),
        "partial_rotary_factor": 0.5,
        "attention_bias": values.get("add_qkv_bias", False),
        "pad_token_id": None,
        "eos_token_id": [],
    }
