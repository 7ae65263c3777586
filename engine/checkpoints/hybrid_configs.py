"""How each family's config describes its recurrent layers. Errors read on from the name of the config file."""

from typing import Any

from headrace.engine.checkpoints.common_config import activation_of, layers_of_type
from headrace.engine.checkpoints.config_checks import Unsupported, positive
from headrace.engine.checkpoints.spec import DeltaHeads, Recurrence


def delta_net(config: Any) -> Recurrence | None:
    activation_of(config.hidden_act, "silu")
    num_key_heads, num_value_heads = int(positive(config, "linear_num_key_heads")), config.linear_num_value_heads
    if num_value_heads % num_key_heads:
        raise Unsupported(f"gives {num_value_heads} value heads, which {num_key_heads} key heads cannot share evenly")
    heads = DeltaHeads(num_key_heads, num_value_heads, config.linear_key_head_dim, config.linear_value_head_dim)
    return _recurrence(config, "linear_attention", config.linear_conv_kernel_dim, delta_heads=heads)


def short_convolution(config: Any) -> Recurrence | None:
    return _recurrence(config, "conv", config.conv_L_cache, has_biases=config.conv_bias)


def lfm2_channels(config: Any) -> int:
    """Of an MLP, which are not always as many as the config says."""
    channels = int(config.intermediate_size)
    if not config.block_auto_adjust_ff_dim:
        return channels
    unit = int(positive(config, "block_multiple_of"))
    return -(-int(config.block_ffn_dim_multiplier * (2 * channels // 3)) // unit) * unit


def _recurrence(config: Any, kind: str, taps: int, **own: Any) -> Recurrence | None:
    layers = layers_of_type(config.layer_types, kind)
    if len(layers) == config.num_hidden_layers:
        raise Unsupported("has no layer of full_attention, which is not supported")
    if taps < 2:
        raise Unsupported(f"gives its convolutions {taps} taps, but they need at least 2")
    return Recurrence(layers=layers, taps=taps, **own) if layers else None
