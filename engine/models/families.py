"""Which checkpoints the decoder can run, and how their configs describe it. Workers never import this."""

import json
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from msgspec.structs import replace
from transformers import AutoConfig

from headrace.bridge.errors import ModelError
from headrace.engine.models.folder import CONFIG
from headrace.engine.models.overrides import overridden
from headrace.engine.models.quantization import parse_quantization
from headrace.engine.models.spec import DecoderSpec
from headrace.engine.models.stored_dtype import stored_dtype

FAMILIES = ("llama",)
ROPE_TYPES = ("default", "linear", "llama3")


def decoder_spec(folder: Path, overrides: Mapping[str, Any] = MappingProxyType({})) -> DecoderSpec:
    """Raises ModelError for a checkpoint that the decoder would run wrongly or not at all."""
    path = folder / CONFIG
    values = overridden(_read_config(path), overrides)
    if (model_type := values.get("model_type")) not in FAMILIES:
        raise ModelError(f"The model type {model_type!r} in {path} is not supported. Supported: {', '.join(FAMILIES)}.")
    quantization = parse_quantization(values)
    try:
        config = AutoConfig.for_model(**values)
        spec = _llama_spec(config)
    except Exception as error:  # transformers' validators share no base class
        raise ModelError(f"{path} is not a valid config: {error}") from error
    if config.hidden_act not in ("silu", "swish"):
        raise ModelError(f"The activation {config.hidden_act!r} in {path} is not supported. Supported: silu.")
    _check_sizes(spec, path)
    _check_rope(spec.rope, path)
    return replace(spec, quantization=quantization, stored_dtype=stored_dtype(folder))


def _read_config(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot read {path}: {error}. Use a model folder in the Hugging Face layout.") from error
    if not isinstance(stored, dict):
        raise ModelError(f"{path} does not hold a JSON object. Use a model folder in the Hugging Face layout.")
    return stored


def _llama_spec(config: Any) -> DecoderSpec:
    return DecoderSpec(
        family=config.model_type,
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        vocab_size=config.vocab_size,
        max_positions=config.max_position_embeddings,
        norm_eps=config.rms_norm_eps,
        rope=dict(config.rope_parameters),
        tied_embeddings=config.tie_word_embeddings,
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
    )


def _check_sizes(spec: DecoderSpec, path: Path) -> None:
    for name in spec.__struct_fields__:
        if type(size := getattr(spec, name)) is int and size < 1:
            raise ModelError(f"{path} gives {name} {size}, but it must be positive.")
    if spec.num_heads % spec.num_kv_heads:
        raise ModelError(
            f"{path} gives {spec.num_heads} heads, which {spec.num_kv_heads} KV heads cannot share evenly."
        )
    if spec.head_dim % 2:
        raise ModelError(f"{path} gives head_dim {spec.head_dim}, but rotary embeddings need an even one.")


def _check_rope(rope: dict[str, Any], path: Path) -> None:
    if (rope_type := rope.get("rope_type")) not in ROPE_TYPES:
        raise ModelError(f"The rope type {rope_type!r} in {path} is not supported. Supported: {', '.join(ROPE_TYPES)}.")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise ModelError(f"{path} sets partial_rotary_factor, but a llama model rotates whole heads.")
