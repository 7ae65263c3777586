"""Which quantised checkpoints can be read, by their config.json. Free of torch."""

from typing import Any, Literal

import msgspec

from headrace.bridge.errors import ModelError

GROUP_UNIT = 32  # the kernels' groups are multiples of this

# Keys with which a quantiser gives some layers other settings, or moves weights outside the int4 layout.
_OVERRIDES = ("extra_config", "adapter", "rotation")
_WAY_OUT = "Use a 4-bit AWQ (GEMM) or GPTQ release of the model, or its bfloat16, float16 or float32 one."


class Quantization(msgspec.Struct, frozen=True):
    method: Literal["awq", "gptq"]
    group_size: int  # inputs that share a scale and a zero, or -1 for all of a layer's
    zero_offset: int = 0  # to add to a stored zero: GPTQ's first format stores one less
    desc_act: bool = False  # the inputs of a group are scattered, and g_idx must say where

    def groups_of(self, num_inputs: int) -> tuple[int, int]:
        """How many groups the kernels hold for so many inputs, and their size."""
        size = self.group_size if self.group_size > 0 else -(-num_inputs // GROUP_UNIT) * GROUP_UNIT
        return -(-num_inputs // size), size


def parse_quantization(config: dict[str, Any]) -> Quantization | None:
    """`config` is the whole of config.json. Raises ModelError for a layout that would be misread."""
    if not (stored := config.get("quantization_config")):
        return None
    if not isinstance(stored, dict):
        raise _unsupported(f"is {stored!r}, not an object")
    method = str(stored.get("quant_method")).lower()
    if method not in ("awq", "gptq"):
        raise _unsupported(
            f"has the method {stored['quant_method']!r}" if "quant_method" in stored else "names no method"
        )
    if (bits := stored.get("bits", stored.get("w_bit", 4))) != 4:
        raise _unsupported(f"has weights of {bits!r} bits")
    group_size = stored.get("group_size", stored.get("q_group_size", 128))
    if type(group_size) is not int or (group_size != -1 and (group_size < 1 or group_size % GROUP_UNIT)):
        raise _unsupported(f"has the group size {group_size!r}, which is neither -1 nor a multiple of {GROUP_UNIT}")
    for key in _OVERRIDES:
        if stored.get(key):
            raise _unsupported(f"overrides settings module by module, with {key!r}")
    if not _only_skips_modules(stored.get("dynamic") or {}):
        raise _unsupported("overrides settings module by module, with 'dynamic'")
    if stored.get("lm_head"):
        raise _unsupported("quantises lm_head")
    if method == "awq":
        _check_awq(stored)
        return Quantization("awq", group_size)
    return Quantization("gptq", group_size, _gptq_zero_offset(stored), bool(stored.get("desc_act")))


def check_quantizable(stored: Quantization | None, wanted: str | None) -> None:
    """`wanted` is the setting `quantization`."""
    if stored and wanted:
        raise ModelError(
            f"quantization is {wanted}, but the checkpoint is already quantised ({stored.method.upper()}, 4 bits). "
            "Leave quantization unset, or use the model's bfloat16, float16 or float32 release."
        )


def _only_skips_modules(rules: object) -> bool:
    """GPTQ's rules that begin with "-:" leave modules unquantised, which the tensors themselves show."""
    return isinstance(rules, dict) and all(name.startswith("-:") or not rule for name, rule in rules.items())


def _check_awq(stored: dict[str, Any]) -> None:
    for key in ("version", "format", "checkpoint_format"):
        if (version := stored.get(key)) is not None and str(version).lower() != "gemm":
            raise _unsupported(f"has the AWQ {key} {version!r}")
    if not stored.get("zero_point", True):
        raise _unsupported("is AWQ without zero points")


def _gptq_zero_offset(stored: dict[str, Any]) -> int:
    named = "marlin" if stored.get("is_marlin_format") else stored.get("checkpoint_format") or stored.get("format")
    layout = str(named or "gptq").lower()
    if layout not in ("gptq", "gptq_v2"):
        raise _unsupported(f"has the GPTQ format {named!r}")
    return 1 if layout == "gptq" else 0


def _unsupported(cause: str) -> ModelError:
    return ModelError(f"This quantisation is not supported: quantization_config in config.json {cause}. {_WAY_OUT}")
