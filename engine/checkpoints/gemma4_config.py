"""Gemma 4's config. Errors read on from the name of the config file."""

from collections.abc import Mapping
from typing import Any

from headrace.engine.checkpoints.common_config import config_of, rotary_spec
from headrace.engine.checkpoints.config_checks import Unsupported
from headrace.engine.checkpoints.expert_configs import experts_of
from headrace.engine.checkpoints.overrides import with_rope_by_layer_type
from headrace.engine.checkpoints.spec import DecoderSpec, Experts

_PER_LAYER_KEYS = frozenset({"head_dim", "num_key_value_heads"})


def gemma4_spec(family: str, values: Mapping[str, Any]) -> DecoderSpec:
    if values.get("use_bidirectional_attention") == "all":  # "vision" leaves text causal
        raise Unsupported("sets use_bidirectional_attention for all tokens, which is not supported")
    for own in (values.get("per_layer_config") or {}).values():
        if unknown := own.keys() - _PER_LAYER_KEYS:
            raise Unsupported(f"sets {min(unknown)} in per_layer_config, which is not supported")
    config = config_of(family.removesuffix("_text") + "_text", with_rope_by_layer_type(values))
    by_type = {kind: config.per_layer_config[kind] for kind in set(config.layer_types)}
    full = by_type["full_attention"]
    windowed = by_type.get("sliding_attention", full)
    if config.num_kv_shared_layers >= config.num_hidden_layers:
        raise Unsupported("describes an assistant, which has no keys and values of its own")
    is_whole = config.model_type == "gemma4_text"  # the unified models lack experts and per-layer embeddings
    return rotary_spec(
        family,
        full,
        score_scale=1.0,
        window_head_dim=windowed.head_dim,
        window_kv_heads=windowed.num_key_value_heads,
        keys_are_values=config.attention_k_eq_v,
        borrowing_layers=tuple(index for index, mode in enumerate(config.kv_sharing_modes) if mode == "reuse"),
        doubles_borrowing_mlps=config.use_double_wide_mlp,
        layer_input_size=_layer_input_size(config) if is_whole else None,
        experts=_experts(config) if is_whole and config.enable_moe_block else None,
    )


def _layer_input_size(config: Any) -> int | None:
    if config.hidden_size_per_layer_input and config.vocab_size_per_layer_input != config.vocab_size:
        raise Unsupported("gives vocab_size_per_layer_input another value than vocab_size, which is not supported")
    return config.hidden_size_per_layer_input or None


def _experts(config: Any) -> Experts:
    count, per_token = config.num_experts, config.top_k_experts
    return experts_of(config, count=count, per_token=per_token, width=int(config.moe_intermediate_size))
