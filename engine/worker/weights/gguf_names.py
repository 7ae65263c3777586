"""Where a tensor of transformers' layout lies in a GGUF file, and what the converter did to it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import MappingProxyType

import gguf
import torch
from torch import Tensor

from headrace.engine.checkpoints.gguf.container import Header

# These store the two dimensions of a rotary pair side by side.
_PAIRED_ROTARY = ("llama", "mistral3", "granite", "granitemoe", "smollm3")
_NORMS_PLUS_ONE = ("gemma", "gemma2", "gemma3", "qwen35", "qwen35moe")
# What the converter renames before it consults the package's table, and what that table lacks.
_RESPELLED = (
    (r"(sinks|layer_scalar)$", r"\1.weight"),
    (r"dt_bias$", "dt_proj.bias"),
    (r"e_score_correction_bias$", "e_score_correction.bias"),
)
_OWN_NAMES = (
    (r".*\.(\d+)\.router\.scale", r"blk.\1.ffn_gate_inp.scale"),
    (r".*\.(\d+)\.router\.per_expert_scale", r"blk.\1.ffn_down_exps.scale"),
)
# Layers that a file may keep in one tensor: its role, and how many of their own lengths before its end they begin.
_FUSED = MappingProxyType(
    {
        "attn_q": ("attn_qkv", None),  # None: at its start
        "attn_k": ("attn_qkv", 2),
        "attn_v": ("attn_qkv", 1),
        "attn_qkv": ("attn_qkv_gate", None),
        "attn_gate": ("attn_qkv_gate", 1),
        "ssm_beta": ("ssm_beta_alpha", None),
        "ssm_alpha": ("ssm_beta_alpha", 1),
    }
)


@dataclass(frozen=True)
class TensorPlace:
    name: str
    rows: Tensor | None = None  # the stored row of each; None: the same
    columns: Tensor | None = None
    restore: Callable[[Tensor], Tensor] | None = None  # the values of a small tensor
    is_part: bool = False  # the tensor has other rows too


class GgufNames:
    def __init__(self, header: Header) -> None:
        self._header = header
        (architecture,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == header.architecture)
        self._table = gguf.get_tensor_name_map(architecture, header["block_count"])

    def stored_name(self, name: str) -> str | None:
        """The one that it would have. None if the architecture has no such tensor."""
        name = name.replace("language_model.", "")
        for pattern, own in _OWN_NAMES:
            if re.fullmatch(pattern, name):
                return re.sub(pattern, own, name)
        for pattern, replacement in _RESPELLED:
            name = re.sub(pattern, replacement, name)
        return self._table.get_name(name, try_suffixes=(".weight", ".bias"))

    def place(self, name: str, shape: tuple[int, ...]) -> TensorPlace:
        header, place = self._header, TensorPlace(self.stored_name(name) or name)
        role = place.name.split(".")[2] if place.name.startswith("blk.") else place.name
        if header.architecture in _PAIRED_ROTARY and role in ("attn_q", "attn_k"):
            head_dim = (
                header.get("attention.key_length") or header["embedding_length"] // header["attention.head_count"]
            )
            place = replace(place, rows=torch.arange(shape[0]).view(-1, head_dim // 2, 2).mT.flatten())
        elif ".linear_attn." in name:
            place = self._in_delta_net(place, role, shape)
        elif header.architecture in _NORMS_PLUS_ONE and name.endswith("norm.weight"):
            place = replace(place, restore=lambda weights: weights - 1)
        return (
            self._within_fused(place, role, shape[0]) if role in _FUSED and place.name not in header.tensors else place
        )

    def _within_fused(self, place: TensorPlace, role: str, count: int) -> TensorPlace:
        fused_role, from_end = _FUSED[role]
        if (fused := self._header.tensors.get(name := place.name.replace(role, fused_role))) is None:
            return place
        first = max(0, fused.shape[0] - from_end * count) if from_end else 0
        rows = torch.arange(count) if place.rows is None else place.rows
        return replace(place, name=name, rows=first + rows, is_part=True)

    def _in_delta_net(self, place: TensorPlace, role: str, shape: tuple[int, ...]) -> TensorPlace:
        """The value heads are stored so that head j goes with key head j modulo their number."""
        header = self._header
        key_heads, value_heads = header["ssm.group_count"], header["ssm.time_step_rank"]
        if role == "ssm_a":
            place = replace(place, restore=lambda rates: rates.neg().log())
        if key_heads == value_heads or role == "ssm_norm":
            return place
        size = value_heads if shape[0] == value_heads and role != "ssm_out" else header["ssm.inner_size"]
        order = torch.arange(size).view(value_heads // key_heads, key_heads, -1).transpose(0, 1).flatten()
        if role == "ssm_out":
            return replace(place, columns=order)
        return replace(place, rows=torch.cat([torch.arange(shape[0] - size), shape[0] - size + order]))
