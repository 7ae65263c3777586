"""Rotary tables. They are float32 throughout, as in transformers: more precision would give other angles."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def rotary_tables(rope: Mapping[str, Any], rotary_dims: int, num_positions: int) -> tuple[Tensor, Tensor]:
    """Cosines and sines, each [num_positions, rotary_dims / 2]."""
    exponents = torch.arange(0, rotary_dims, 2, dtype=torch.float32) / rotary_dims
    frequencies = _scaled(1 / rope["rope_theta"] ** exponents, rope)
    angles = torch.outer(torch.arange(num_positions, dtype=torch.float32), frequencies)
    return angles.cos(), angles.sin()


def _scaled(frequencies: Tensor, rope: Mapping[str, Any]) -> Tensor:
    match rope["rope_type"]:
        case "default":
            return frequencies
        case "linear":
            return frequencies / float(rope["factor"])
        case "llama3":
            # Pairs that turn often within the original context keep their speed, and slow ones are stretched.
            turns = rope["original_max_position_embeddings"] / (2 * math.pi / frequencies)
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept: Tensor = ((turns - low) / (high - low)).clamp(0, 1)
            return (1 - kept) * frequencies / float(rope["factor"]) + kept * frequencies
        case other:
            raise ValueError(f"Unknown rope type {other!r}")
