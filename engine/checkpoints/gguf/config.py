"""A GGUF file's metadata as the config.json that it was converted from.

What the converter leaves out is taken as llama.cpp takes it. Biases and tied tables show only in the tensors.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from headrace.bridge.errors import ModelError
from headrace.engine.checkpoints.gguf.container import Header

Config = dict[str, Any]

_FULL, _SLIDING = "full_attention", "sliding_attention"
_STILL = 1e29  # Gemma 4 divides the speed of a pair that does not turn by more than this


def gguf_config(header: Header) -> Config:
    if (own := ARCHITECTURES.get(header.architecture)) is None:
        raise ModelError(
            f"The architecture {header.architecture!r:.80} in {header.path} is not supported. "
            "The supported families are listed in docs/models.md."
        )
    try:
        common = _common(header)
        config = common | own(header, common)
        return {key: value for key, value in config.items() if value or key != "rope_scaling"}
    except (TypeError, ValueError, LookupError, ArithmeticError) as error:
        raise ModelError(f"{header.path} has unusable metadata: {error!r:.200}. Convert the model again.") from error


def _common(header: Header) -> Config:
    hidden, heads = header["embedding_length"], header["attention.head_count"]
    num_layers = header["block_count"] - header.get("nextn_predict_layers", 0)
    if num_layers > len(header.tensors) or "token_embd.weight" not in header.tensors:
        raise ModelError(f"{header.path} lacks the tensors of its {num_layers} layers. Give a whole model's file.")
    head_dim = header.get("attention.key_length", hidden // heads)
    return {
        "is_causal": header.get("attention.causal", True),
        "num_hidden_layers": num_layers,
        "hidden_size": hidden,
        "intermediate_size": min(_by_layer(header.get("feed_forward_length") or hidden, num_layers)),
        "num_attention_heads": heads,
        "num_key_value_heads": max(_by_layer(header.get("attention.head_count_kv", heads), num_layers)),
        "head_dim": head_dim,
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "max_position_embeddings": header["context_length"],
        "rms_norm_eps": header.get("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "attention_bias": _has(header, "attn_q.bias") or _has(header, "attn_qkv.bias"),
        "mlp_bias": _has(header, "ffn_down.bias"),
        "rope_theta": header.get("rope.freq_base", 10_000.0),
        "partial_rotary_factor": header.get("rope.dimension_count", head_dim) / head_dim,
        "rope_scaling": _rope_scaling(header),
        "sliding_window": header.get("attention.sliding_window") or None,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def _rope_scaling(header: Header) -> Config | None:
    context = header["context_length"]
    original = header.get("rope.scaling.original_context_length", context)
    # Llama 3's scaling survives only as a divisor for each pair's speed, which is how LongRoPE is given.
    if long := header.floats("rope_factors_long.weight") or header.floats("rope_freqs.weight"):
        return {
            "rope_type": "longrope",
            "long_factor": long,
            "short_factor": header.floats("rope_factors_short.weight") or long,
            "factor": context / original,
            "original_max_position_embeddings": original,
            "attention_factor": header.get("rope.scaling.attn_factor", 1.0),
        }
    kind = header.get("rope.scaling.type", "linear")
    factor = header.get("rope.scaling.factor") or header.get("rope.scale_linear")
    if kind == "none" or not factor:
        return None
    if kind != "yarn":
        return {"rope_type": kind, "factor": factor}
    # Not yarn_attn_factor, which the converter fills from two keys of different meanings.
    options = {name: header.get(f"rope.scaling.yarn_{name}") for name in ("beta_fast", "beta_slow")}
    if log_multiplier := header.get("rope.scaling.yarn_log_multiplier"):
        options |= {"mscale": 1.0, "mscale_all_dim": log_multiplier}
    options["truncate"] = header.get("rope.scaling.yarn_truncate", header.architecture != "gpt-oss")
    options |= {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
    return {key: value for key, value in options.items() if value is not None}


def _has(header: Header, ending: str) -> bool:
    return any(name.endswith(f".{ending}") for name in header.tensors)


def _by_layer(value: Any, num_layers: int) -> list[Any]:
    return value[:num_layers] if isinstance(value, list) else [value] * num_layers


def _layer_types(pattern: int | list[bool], common: Config, kind: str) -> Config:
    """`pattern` says for each layer whether it is of that kind, or else that every so manieth is not."""
    count = common["num_hidden_layers"]
    flags = pattern[:count] if isinstance(pattern, list) else [(index + 1) % pattern for index in range(count)]
    return {"layer_types": [kind if flag else _FULL for flag in flags]}


def _windows(header: Header, common: Config, period: int) -> Config:
    return _layer_types(header.get("attention.sliding_window_pattern", period), common, _SLIDING)


def _named(model_type: str) -> Callable[[Header, Config], Config]:
    return lambda header, common: {"model_type": model_type}


def _llama(header: Header, common: Config) -> Config:
    return _mixtral(header) | {"model_type": "mixtral"} if header.get("expert_count") else {"model_type": "llama"}


def _mixtral(header: Header) -> Config:
    return {"num_local_experts": header["expert_count"], "num_experts_per_tok": header["expert_used_count"]}


def _mistral3(header: Header, common: Config) -> Config:
    if not (growth := header.get("attention.temperature_scale")):
        return {"model_type": "mistral"}
    scaling = common["rope_scaling"] | {"llama_4_scaling_beta": growth, "rope_theta": common["rope_theta"]}
    return {"model_type": "ministral3", "rope_scaling": scaling}


def _granite(header: Header, common: Config) -> Config:
    scales = {
        "embedding_multiplier": header.get("embedding_scale", 1.0),
        "attention_multiplier": header.get("attention.scale") or common["head_dim"] ** -0.5,
        "residual_multiplier": header.get("residual_scale", 1.0),
        "logits_scaling": header["logit_scale"],
    }
    return scales | (
        _mixtral(header) | {"model_type": "granitemoe"} if header.get("expert_count") else {"model_type": "granite"}
    )


def _experts(header: Header) -> Config:
    """The widths come from the tensors, since older files do not state them."""

    def width(ending: str) -> int | None:
        return next((tensor.shape[-1] for name, tensor in header.tensors.items() if name.endswith(ending)), None)

    sizes = {
        "num_experts": header["expert_count"],
        "num_experts_per_tok": header["expert_used_count"],
        "moe_intermediate_size": width(".ffn_down_exps.weight"),
        "shared_expert_intermediate_size": width(".ffn_down_shexp.weight"),
    }
    return {key: value for key, value in sizes.items() if value is not None}


def _qwen_experts(header: Header, common: Config) -> Config:
    is_qwen3 = header.architecture == "qwen3moe"
    return _experts(header) | {
        "model_type": "qwen3_moe" if is_qwen3 else "qwen2_moe",
        "norm_topk_prob": header.get("expert_weights_norm", is_qwen3),
    }


def _qwen3_5(header: Header, common: Config) -> Config:
    pattern = header.get("attention.recurrent_layers") or header.get("full_attention_interval", 4)
    return {
        **(
            {"model_type": "qwen3_5_moe_text", **_experts(header)}
            if header.get("expert_count")
            else {"model_type": "qwen3_5_text"}
        ),
        **_layer_types(pattern, common, "linear_attention"),
        "linear_conv_kernel_dim": header["ssm.conv_kernel"],
        "linear_num_key_heads": header["ssm.group_count"],
        "linear_num_value_heads": header["ssm.time_step_rank"],
        "linear_key_head_dim": header["ssm.state_size"],
        "linear_value_head_dim": header["ssm.inner_size"] // header["ssm.time_step_rank"],
    }


def _gemma(header: Header, common: Config) -> Config:
    return {"model_type": "gemma", "hidden_act": "gelu_pytorch_tanh"}


def _later_gemma(header: Header, common: Config) -> Config:
    """The scale of attention's scores is not stored, and only the 27B models have an unusual one."""
    is_second = header.architecture == "gemma2"
    is_27b = common["num_hidden_layers"] == (46 if is_second else 62)
    own = {
        "query_pre_attn_scalar": common["hidden_size"] // common["num_attention_heads"]
        if is_27b
        else common["head_dim"],
        "attn_logit_softcapping": header.get("attn_logit_softcapping"),
        "final_logit_softcapping": header.get("final_logit_softcapping"),
        **_windows(header, common, 2 if is_second else 6),
    }
    if is_second:
        return own | {"model_type": "gemma2"}
    # Ollama's converter has keys of its own, and leaves out some.
    return own | {
        "model_type": "gemma3_text",
        "rms_norm_eps": common["rms_norm_eps"] or 1e-6,
        "rope_theta": header.get("rope.freq_base") or header.get("rope.global.freq_base", 1e6),
        "rope_local_base_freq": header.get("rope.freq_base_swa") or header.get("rope.local.freq_base", 10_000.0),
    }


def _gemma4(header: Header, common: Config) -> Config:
    count, windows = common["num_hidden_layers"], _windows(header, common, 6)
    kv_heads = dict(zip(windows["layer_types"], _by_layer(header["attention.head_count_kv"], count), strict=True))
    divisors = header.floats("rope_freqs.weight") or [1.0]
    turning = sum(divisor < _STILL for divisor in divisors) / len(divisors)
    experts = _experts(header) if header.get("expert_count") else {}
    return {
        **windows,
        **experts,
        "model_type": "gemma4_text",
        "enable_moe_block": bool(experts),
        "top_k_experts": experts.get("num_experts_per_tok"),
        "head_dim": header["attention.key_length_swa"],
        "global_head_dim": common["head_dim"],
        "num_key_value_heads": kv_heads.get(_SLIDING, kv_heads[_FULL]),
        "num_global_key_value_heads": kv_heads[_FULL],
        "attention_k_eq_v": f"blk.{windows['layer_types'].index(_FULL)}.attn_v.weight" not in header.tensors,
        "num_kv_shared_layers": header.get("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": max(_by_layer(header["feed_forward_length"], count)) > common["intermediate_size"],
        "hidden_size_per_layer_input": header.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": common["vocab_size"],
        "final_logit_softcapping": header.get("final_logit_softcapping"),
        "rope_scaling": {"rope_type": "proportional"},
        "partial_rotary_factor": turning,
        "rope_local_base_freq": header.get("rope.freq_base_swa", 10_000.0),
    }


def _phi3(header: Header, common: Config) -> Config:
    original = header.get("rope.scaling.original_context_length", common["max_position_embeddings"])
    return {"model_type": "phi3", "original_max_position_embeddings": original}


def _chatglm(header: Header, common: Config) -> Config:
    """Its converter takes a head's size from the hidden size, and always turns half of it."""
    attended = header.tensors["blk.0.attn_output.weight"].shape[-1]
    return {"model_type": "glm", "head_dim": attended // common["num_attention_heads"], "partial_rotary_factor": 0.5}


def _glm_experts(header: Header, common: Config) -> Config:
    return {
        "model_type": "glm4_moe",
        "n_routed_experts": header["expert_count"],
        "num_experts_per_tok": header["expert_used_count"],
        "moe_intermediate_size": header["expert_feed_forward_length"],
        "n_shared_experts": header.get("expert_shared_count", 0),
        "n_group": header.get("expert_group_count", 1),
        "topk_group": header.get("expert_group_used_count", 1),
        "routed_scaling_factor": header.get("expert_weights_scale", 1.0),
        "norm_topk_prob": header.get("expert_weights_norm", True),
        "first_k_dense_replace": header.get("leading_dense_block_count", 0),
        "use_qk_norm": _has(header, "attn_q_norm.weight"),
    }


def _gpt_oss(header: Header, common: Config) -> Config:
    return _mixtral(header) | _windows(header, common, 2) | {"model_type": "gpt_oss"}


def _smollm3(header: Header, common: Config) -> Config:
    pattern = header.get("attention.rope_pattern")
    return {"model_type": "smollm3", "no_rope_layers": pattern and [int(rotates) for rotates in pattern]}


def _olmo(header: Header, common: Config) -> Config:
    if not common["sliding_window"]:
        return {"model_type": "olmo2"}
    local = header.get("rope.freq_base_swa", common["rope_theta"])
    return {"model_type": "olmo3", "rope_local_base_freq": local, **_windows(header, common, 4)}


def _lfm2(header: Header, common: Config) -> Config:
    kv_heads = _by_layer(header["attention.head_count_kv"], common["num_hidden_layers"])
    return _layer_types([not count for count in kv_heads], common, "conv") | {
        "model_type": "lfm2",
        "norm_eps": common["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
        "conv_L_cache": header["shortconv.l_cache"],
        "conv_bias": _has(header, "shortconv.conv.bias"),
    }


def _gpt2(header: Header, common: Config) -> Config:
    return {
        "model_type": "gpt2",
        "n_inner": header.tensors["blk.0.ffn_down.weight"].shape[-1],
        "layer_norm_epsilon": header["attention.layer_norm_epsilon"],
    }


# By general.architecture: the keys that it adds to the common ones.
ARCHITECTURES: Mapping[str, Callable[[Header, Config], Config]] = MappingProxyType(
    {
        "llama": _llama,
        "mistral3": _mistral3,
        "qwen2": _named("qwen2"),
        "qwen2moe": _qwen_experts,
        "qwen3": _named("qwen3"),
        "qwen3moe": _qwen_experts,
        "qwen35": _qwen3_5,
        "qwen35moe": _qwen3_5,
        "gemma": _gemma,
        "gemma2": _later_gemma,
        "gemma3": _later_gemma,
        "gemma4": _gemma4,
        "phi3": _phi3,
        "chatglm": _chatglm,
        "glm4": _named("glm4"),
        "glm4moe": _glm_experts,
        "granite": _granite,
        "granitemoe": _granite,
        "smollm3": _smollm3,
        "olmo2": _olmo,
        "lfm2": _lfm2,
        "gpt-oss": _gpt_oss,
        "gpt2": _gpt2,
    }
)
