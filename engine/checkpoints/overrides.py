"""Lay the settings' overrides over config.json. Free of torch and transformers."""

from collections.abc import Mapping
from typing import Any

_BESIDE_SCALING = ("rope_theta", "partial_rotary_factor")


def overridden(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Top-level keys replace stored ones, however either side spells rope. A new scaling keeps the stored theta."""
    return _in_published_spelling(stored) | _in_published_spelling(overrides)


def with_rope_by_layer_type(config: Mapping[str, Any]) -> dict[str, Any]:
    """Gathers again what `overridden` has spread, for a family that knows no `rope_local_base_freq`."""
    rest = dict(config)
    if not rest.keys() & {"rope_parameters", "rope_scaling"}:
        return rest
    full = {"rope_type": "default"} | (rest.pop("rope_scaling", None) or {})
    full |= {key: rest.pop(key) for key in _BESIDE_SCALING if key in rest}
    local = {"rope_type": "default"} | rest.get("rope_parameters", {}).get("sliding_attention", {})
    if "rope_local_base_freq" in rest:
        local["rope_theta"] = rest.pop("rope_local_base_freq")
    return rest | {"rope_parameters": {"full_attention": full, "sliding_attention": local}}


def _in_published_spelling(config: Mapping[str, Any]) -> dict[str, Any]:
    """`rope_parameters` holds in one key what published configs spread over several."""
    spread = dict(config)
    if "rope_parameters" not in config and "rope_scaling" not in config:
        return spread
    parameters = spread.pop("rope_parameters", None)
    scaling = config.get("rope_scaling")
    if isinstance(parameters, Mapping) and parameters.keys() & {"full_attention", "sliding_attention"}:
        if local := dict(parameters.get("sliding_attention") or {}):
            if "rope_theta" in local:
                spread["rope_local_base_freq"] = local.pop("rope_theta")
            local.setdefault("rope_type", local.pop("type", "default"))
            spread["rope_parameters"] = {"full_attention": {}, "sliding_attention": local}
        if "full_attention" not in parameters:
            return spread
        parameters = parameters["full_attention"]
    scaling = scaling or parameters
    if isinstance(scaling, Mapping):
        scaling = dict(scaling)
        spread |= {key: scaling.pop(key) for key in _BESIDE_SCALING if key in scaling}
        if "type" in scaling:
            scaling.setdefault("rope_type", scaling.pop("type"))
    return spread | {"rope_scaling": scaling or None}
