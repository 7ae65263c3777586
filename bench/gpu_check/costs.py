"""The least that a step of a model must read and compute."""

from gpu_check.sizes import Model, Workload

ITEM_BYTES = 2


def decode_bytes(model: Model, context: float) -> float:
    """For one token: every layer, the head, and the sequence's keys and values."""
    weights = model.layers * (_qkv_weights(model) + _other_weights(model)) + model.vocabulary * model.hidden
    return ITEM_BYTES * (weights + context * model.layers * 2 * model.kv_heads * model.head_dim)


def prefill_flops(model: Model, workload: Workload) -> float:
    """The last layer's output and MLP, and the head, are needed for only the last token of a prompt."""
    tokens = workload.prompt_tokens
    for_each = model.layers * _qkv_weights(model) + (model.layers - 1) * _other_weights(model)
    for_last = _other_weights(model) + model.vocabulary * model.hidden
    return workload.requests * (2 * (tokens * for_each + for_last) + model.layers * causal_flops(model, tokens))


def causal_flops(model: Model, tokens: int) -> float:
    return 4 * model.heads * model.head_dim * tokens * (tokens + 1) / 2


def _qkv_weights(model: Model) -> int:
    return model.hidden * (model.heads + 2 * model.kv_heads) * model.head_dim


def _other_weights(model: Model) -> int:
    return model.hidden * (model.heads * model.head_dim + 3 * model.intermediate)
