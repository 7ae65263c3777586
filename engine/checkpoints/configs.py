"""Turn each family's config into a DecoderSpec, with transformers' defaults. Workers never import this.

Errors read on from the name of the config file.
"""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from transformers import AutoConfig

from headrace.engine.checkpoints.architectures import ARCHITECTURES
from headrace.engine.checkpoints.rope import usable_context
from headrace.engine.checkpoints.spec import Activation, DecoderSpec

_ACTIVATIONS: Mapping[str, Activation] = MappingProxyType(
    {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
)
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


class Unsupported(Exception):
    """A valid config that the decoder would run wrongly."""


def spec_from_config(family: str, values: Mapping[str, Any]) -> DecoderSpec:
    """Raises Unsupported, or whatever transformers raises for a config that is not valid."""
    _require_off(values, *_MUST_BE_OFF)
    _require_on(values, "is_causal")
    for name in values.get("architectures") or ():
        if any(task in name for task in ("Classification", "QuestionAnswering", "Reward")):
            raise Unsupported(f"describes a {name}, which does not generate text")
    match family:
        case "gpt2":
            return _gpt2_spec(_config("gpt2", values))
        case "chatglm":
            return _rotary_spec(family, _config("glm", _chatglm_as_glm(values)))
        case "gemma3" | "gemma3_text":
            _require_off(values, "attn_logit_softcapping")  # implementations of Gemma 3 disagree on it
            return _rotary_spec(family, _config("gemma3_text", values))
        case _:
            return _rotary_spec(family, _config(family, values))


def _config(model_type: str, values: Mapping[str, Any]) -> Any:
    """Only transformers' own classes are reachable this way, never code in the model's folder."""
    return AutoConfig.for_model(**{**values, "model_type": model_type})


def _rotary_spec(family: str, config: Any) -> DecoderSpec:
    biases, is_gemma = ARCHITECTURES[family].biases, family.startswith("gemma")
    rope, window_rope = config.rope_parameters, None
    if family.startswith("gemma3"):
        rope, window_rope = rope["full_attention"], _completed(rope["sliding_attention"], config)
    rope = _completed(rope, config)
    activation = (is_gemma and getattr(config, "hidden_activation", None)) or config.hidden_act
    score_divisor = getattr(config, "query_pre_attn_scalar", None)
    window_layers = _window_layers(config) if ARCHITECTURES[family].has_windows else ()
    max_positions = usable_context(rope, config.max_position_embeddings)
    return DecoderSpec(
        family=family,
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        vocab_size=config.vocab_size,
        max_positions=max_positions,
        norm_eps=config.rms_norm_eps,
        rope=rope,
        tied_embeddings=config.tie_word_embeddings,
        attention_bias=biases == "always_qkv" or (biases != "none" and config.attention_bias),
        mlp_bias=family == "llama" and config.mlp_bias,
        activation=_activation(activation, "silu", "gelu_tanh"),
        score_scale=None if score_divisor is None else _positive(config, "query_pre_attn_scalar") ** -0.5,
        score_cap=_cap(config, "attn_logit_softcapping"),
        logit_cap=_cap(config, "final_logit_softcapping"),
        window=config.sliding_window if window_layers and config.sliding_window < max_positions else None,
        window_layers=window_layers,
        window_rope=window_rope,
    )


def _gpt2_spec(config: Any) -> DecoderSpec:
    _require_off(vars(config), "quantization_config", "rope_scaling")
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
        activation=_activation(config.activation_function, "gelu_tanh"),
        score_scale=None if config.scale_attn_weights else 1.0,
    )


def _chatglm_as_glm(values: Mapping[str, Any]) -> dict[str, Any]:
    """The same decoder as transformers' `glm`, under other keys."""
    _require_off(values, *_CHATGLM_MUST_BE_OFF)
    _require_on(values, "rmsnorm", "post_layer_norm")
    _require_on({"multi_query_attention": False, **values}, "multi_query_attention")  # else qkv is fused head by head
    if missing := [key for key in _CHATGLM_KEYS.values() if key not in values]:
        raise ValueError(f"it lacks {', '.join(missing)}")
    if "chatglm2" in str(values.get("_name_or_path")).lower():
        _require_off(values, "rope_ratio")  # which scales positions there, and not theta
    return {glm_key: values[key] for glm_key, key in _CHATGLM_KEYS.items()} | {
        "rope_theta": values.get("rope_theta", 10_000.0 * values.get("rope_ratio", 1)),
        "rope_scaling": values.get("rope_scaling"),
        "partial_rotary_factor": 0.5,
        "attention_bias": values.get("add_qkv_bias", False),
        "pad_token_id": None,
        "eos_token_id": [],
    }


def _completed(rope: Mapping[str, Any], config: Any) -> dict[str, Any]:
    """Without a factor, a scaling stretches the original context to the config's."""
    if rope.get("rope_type") in ("yarn", "longrope") and rope.get("factor") is None:
        return {**rope, "factor": config.max_position_embeddings / rope["original_max_position_embeddings"]}
    return dict(rope)


def _window_layers(config: Any) -> tuple[int, ...]:
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
        raise Unsupported(f"has the layer type {min(unknown)!r}. Supported: full_attention, sliding_attention")
    if config.sliding_window is None:
        return ()
    return tuple(index for index, kind in enumerate(kinds) if kind == "sliding_attention")


def _activation(name: str, *possible: Activation) -> Activation:
    supported = [known for known, activation in _ACTIVATIONS.items() if activation in possible]
    if name not in supported:
        raise Unsupported(f"has the activation {name!r}. Supported: {', '.join(supported)}")
    return _ACTIVATIONS[name]


def _cap(config: Any, key: str) -> float | None:
    return None if getattr(config, key, None) is None else _positive(config, key)


def _positive(config: Any, key: str) -> float:
    if not (value := float(getattr(config, key))) > 0:
        raise ValueError(f"{key} is {value}, but it must be positive")
    return value


def _require_off(values: Mapping[str, Any], *keys: str) -> None:
    for key in keys:
        if values.get(key):
            raise Unsupported(f"sets {key}, which is not supported for this model")


def _require_on(values: Mapping[str, Any], *keys: str) -> None:
    for key in keys:
        if values.get(key) is False:
            raise Unsupported(f"turns {key} off, which is not supported")
