"""The tensors of a model's checkpoint, under their published names."""

from typing import Literal, NamedTuple

from gpu_check.sizes import DeltaNet, Model

Values = Literal["noise", "gains", "log_rates"]


class Stored(NamedTuple):
    shape: tuple[int, ...]
    values: Values = "noise"


def tensors_of(model: Model) -> dict[str, Stored]:
    root = "model.language_model." if model.delta_net else "model."
    table, norm = Stored((model.vocabulary, model.hidden)), _norm(model, model.hidden)
    tensors = {f"{root}embed_tokens.weight": table, f"{root}norm.weight": norm}
    for index in range(model.layers):
        net = model.delta_net if index < model.layers - 1 else None
        layer = {"input_layernorm.weight": norm, "post_attention_layernorm.weight": norm}
        layer |= _under("linear_attn.", _delta_net(model, net)) if net else _under("self_attn.", _attention(model))
        tensors |= _under(f"{root}layers.{index}.", layer | _under("mlp.", _feed_forward(model)))
    return tensors if model.is_tied else tensors | {"lm_head.weight": table}


def _under(prefix: str, tensors: dict[str, Stored]) -> dict[str, Stored]:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def _norm(model: Model, width: int) -> Stored:
    """Qwen3.5 adds 1 to what is stored."""
    return Stored((width,), "noise" if model.delta_net else "gains")


def _attention(model: Model) -> dict[str, Stored]:
    hidden, queries, keys = model.hidden, model.heads * model.head_dim, model.kv_heads * model.head_dim
    tensors = {
        "q_proj.weight": Stored((2 * queries if model.delta_net else queries, hidden)),  # Qwen3.5's hold gates too
        "k_proj.weight": Stored((keys, hidden)),
        "v_proj.weight": Stored((keys, hidden)),
        "o_proj.weight": Stored((hidden, queries)),
    }
    if model.model_type.startswith("qwen3"):
        tensors |= dict.fromkeys(("q_norm.weight", "k_norm.weight"), _norm(model, model.head_dim))
    return tensors


def _delta_net(model: Model, net: DeltaNet) -> dict[str, Stored]:
    hidden, values = model.hidden, net.value_heads * net.head_dim
    channels = 2 * net.key_heads * net.head_dim + values
    return {
        "in_proj_qkv.weight": Stored((channels, hidden)),
        "in_proj_z.weight": Stored((values, hidden)),
        "in_proj_a.weight": Stored((net.value_heads, hidden)),
        "in_proj_b.weight": Stored((net.value_heads, hidden)),
        "conv1d.weight": Stored((channels, 1, net.taps), "gains"),
        "A_log": Stored((net.value_heads,), "log_rates"),
        "dt_bias": Stored((net.value_heads,)),
        "norm.weight": Stored((net.head_dim,), "gains"),
        "out_proj.weight": Stored((hidden, values)),
    }


def _feed_forward(model: Model) -> dict[str, Stored]:
    up, down = Stored((model.intermediate, model.hidden)), Stored((model.hidden, model.intermediate))
    mlp = {"gate_proj.weight": up, "up_proj.weight": up, "down_proj.weight": down}
    if model.mixture is None:
        return mlp
    tensors = {"gate.weight": Stored((model.mixture.count, model.hidden))}
    for expert in range(model.mixture.count):
        tensors |= _under(f"experts.{expert}.", mlp)
    return tensors
