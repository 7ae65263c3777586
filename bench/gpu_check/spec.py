"""A model's sizes as the worker takes them."""

from gpu_check.sizes import Model
from headrace.engine.checkpoints.spec import DecoderSpec, DeltaHeads, Experts, Recurrence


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
        rope=_rope_of(model),
        tied_embeddings=model.is_tied,
        experts=_experts_of(model),
        recurrence=_recurrence_of(model),
    )


def _rope_of(model: Model) -> dict[str, object]:
    rope = {"rope_type": "default", "rope_theta": 500_000.0}
    return rope | {"partial_rotary_factor": 0.25} if model.delta_net else rope


def _experts_of(model: Model) -> Experts | None:
    if (mixture := model.mixture) is None:
        return None
    layers = tuple(range(model.layers))
    return Experts(layers=layers, count=mixture.count, per_token=mixture.per_token, width=model.intermediate)


def _recurrence_of(model: Model) -> Recurrence | None:
    if (net := model.delta_net) is None:
        return None
    heads = DeltaHeads(net.key_heads, net.value_heads, net.head_dim, net.head_dim)
    return Recurrence(layers=tuple(range(model.layers - 1)), taps=net.taps, delta_heads=heads)
