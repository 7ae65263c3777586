"""A model's sizes as the worker takes them."""

from gpu_check.sizes import Model
from headrace.engine.checkpoints.spec import DecoderSpec


def spec_of(model: Model) -> DecoderSpec:
    """Written out, because reading the config would import transformers into every part."""
    return DecoderSpec(
        family=model.model_type,
        num_layers=model.layers,
        hidden_size=model.hidden,
        intermediate_size=model.intermediate,
        num_heads=model.heads,
        num_kv_heads=model.kv_heads,
        head_dim=model.head_dim,
        vocab_size=model.vocabulary,
        max_positions=model.positions,
        norm_eps=1e-5,
        rope={"rope_type": "default", "rope_theta": 500_000.0},
        tied_embeddings=model.is_tied,
    )
