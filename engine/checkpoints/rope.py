"""Rotary tables. They are float32 throughout, as in transformers: more precision would give other angles."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

Rope = Mapping[str, Any]

# Dynamic scaling is left out: it changes the angles as a sequence grows, and cached keys would go stale.
ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope", "proportional")
ROPE_KEYS = frozenset(
    {"rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "original_max_position_embeddings"}
    | {"low_freq_factor", "high_freq_factor", "short_factor", "long_factor"}
    | {"attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", "finetuned"}
)


def usable_context(rope: Rope, max_position_embeddings: int) -> int:
    """YaRN is added to configs whose own limit stays at the original length."""
    if rope.get("rope_type") == "yarn":
        return int(rope["original_max_position_embeddings"] * float(rope["factor"]))
    return max_position_embeddings


def rotary_tables(rope: Rope, rotary_dims: int, num_positions: int) -> tuple[Tensor, Tensor]:
    """Cosines and sines, each [num_positions, rotary_dims / 2]."""
    angles = torch.outer(torch.arange(num_positions, dtype=torch.float32), _speeds(rope, rotary_dims, num_positions))
    gain = _gain(rope)
    return angles.cos().mul_(gain), angles.sin_().mul_(gain)


def _speeds(rope: Rope, rotary_dims: int, num_positions: int) -> Tensor:
    """Radians per position, for each pair."""
    if rope["rope_type"] == "none" or not rotary_dims:
        return torch.zeros(rotary_dims // 2)
    slowness: Tensor = rope["rope_theta"] ** (torch.arange(0, rotary_dims, 2, dtype=torch.float32) / rotary_dims)
    speeds = slowness.reciprocal()
    match rope["rope_type"]:
        case "default":
            return speeds
        case "linear":
            return speeds / float(rope["factor"])
        case "proportional":
            speeds[int(rope.get("partial_rotary_factor", 1) * rotary_dims // 2) :] = 0
            return speeds / float(rope.get("factor", 1))
        case "llama3":
            # Pairs that turn often within the original context keep their speed, and slow ones are stretched.
            turns = rope["original_max_position_embeddings"] / (2 * math.pi / speeds)
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept: Tensor = ((turns - low) / (high - low)).clamp(0, 1)
            return (1 - kept) * speeds / float(rope["factor"]) + kept * speeds
        case "yarn":
            kept = 1 - _yarn_ramp(rope, rotary_dims)
            return (1 - kept) * (slowness * float(rope["factor"])).reciprocal() + kept * speeds
        case "longrope":
            # One set serves every sequence, since a switch on the way would leave cached keys stale.
            is_long = num_positions > rope["original_max_position_embeddings"]
            factors = torch.tensor(rope["long_factor" if is_long else "short_factor"], dtype=torch.float32)
            return (slowness * factors).reciprocal()
        case other:
            raise ValueError(f"Unknown rope type {other!r}")


def _yarn_ramp(rope: Rope, rotary_dims: int) -> Tensor:
    """0 for pairs that turn more than beta_fast times in the original context, and 1 below beta_slow times."""

    def pair_that_turns(times: float) -> float:
        slowness = rope["original_max_position_embeddings"] / (2 * math.pi * times)
        return rotary_dims / 2 * math.log(slowness, rope["rope_theta"])

    first, last = pair_that_turns(rope.get("beta_fast") or 32), pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rotary_dims - 1)
    return ((torch.arange(rotary_dims // 2, dtype=torch.float32) - first) / ((last - first) or 1e-3)).clamp(0, 1)


def _gain(rope: Rope) -> float:
    """Multiplies queries and keys alike, to keep attention sharp over a stretched context."""
    if rope["rope_type"] not in ("yarn", "longrope"):
        return 1.0
    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    stretch = math.log(max(rope["factor"], 1))
    if rope["rope_type"] == "longrope":
        return math.sqrt(1 + stretch / math.log(rope["original_max_position_embeddings"]))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + 0.1 * rope["mscale"] * stretch) / (1 + 0.1 * rope["mscale_all_dim"] * stretch))
    return 1 + 0.1 * stretch
