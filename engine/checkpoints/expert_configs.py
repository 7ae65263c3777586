"""How each family's config describes its experts. Errors read on from the name of the config file."""

from collections.abc import Mapping
from typing import Any

from headrace.engine.checkpoints.config_checks import Unsupported, positive
from headrace.engine.checkpoints.spec import Experts
from headrace.kernels.interface import CLAMP, CLAMPED_SLOPE
from headrace.kernels.layer_weights import MXFP4_GROUP


def has_mxfp4_experts(family: str, values: Mapping[str, Any]) -> bool:
    stored = values.get("quantization_config")
    return family == "gpt_oss" and isinstance(stored, dict) and stored.get("quant_method") == "mxfp4"


def mixtral(config: Any, **own: Any) -> Experts:
    count, per_token = config.num_local_experts, config.num_experts_per_tok
    return experts_of(config, count=count, per_token=per_token, width=config.intermediate_size, **own)


def gpt_oss(config: Any) -> Experts:
    if (config.swiglu_alpha, config.swiglu_limit) != (CLAMPED_SLOPE, CLAMP):
        raise Unsupported(f"sets swiglu_alpha or swiglu_limit, which must be {CLAMPED_SLOPE} and {CLAMP}")
    is_mxfp4 = has_mxfp4_experts("gpt_oss", vars(config))
    if is_mxfp4 and (config.hidden_size % MXFP4_GROUP or config.intermediate_size % MXFP4_GROUP):
        raise ValueError(f"MXFP4 needs a hidden_size and an intermediate_size that are multiples of {MXFP4_GROUP}")
    return mixtral(config, is_mxfp4=is_mxfp4)


def qwen(config: Any, shared_width: int | None = None) -> Experts:
    step = int(positive(config, "decoder_sparse_step"))
    sparse = range(step - 1, config.num_hidden_layers, step)
    return experts_of(
        config,
        layers=tuple(index for index in sparse if index not in config.mlp_only_layers),
        count=config.num_experts,
        per_token=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        shared_width=shared_width,
        normalises=config.norm_topk_prob,
    )


def qwen3_5(config: Any) -> Experts:
    return experts_of(
        config,
        count=config.num_experts,
        per_token=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        shared_width=config.shared_expert_intermediate_size,
    )


def glm(config: Any) -> Experts:
    count, num_groups, top_groups = config.n_routed_experts, int(positive(config, "n_group")), config.topk_group
    if count % num_groups or count < 2 * num_groups or not 0 < top_groups <= num_groups:
        raise ValueError(f"{count} experts cannot form {num_groups} groups of which {top_groups} compete")
    if config.num_experts_per_tok > count // num_groups * top_groups:
        raise ValueError(f"{top_groups} groups hold fewer experts than the {config.num_experts_per_tok} a token takes")
    return experts_of(
        config,
        layers=tuple(range(config.first_k_dense_replace, config.num_hidden_layers)),
        count=count,
        per_token=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        shared_width=config.moe_intermediate_size * config.n_shared_experts or None,
        scoring="sigmoid",
        normalises=config.norm_topk_prob,
        gain=float(config.routed_scaling_factor),
        num_groups=num_groups,
        top_groups=top_groups,
    )


def experts_of(config: Any, **fields: Any) -> Experts:
    """They are in every layer, unless `layers` is given."""
    fields.setdefault("layers", tuple(range(config.num_hidden_layers)))
    experts = Experts(**fields)
    if not 0 < experts.per_token <= experts.count:
        raise ValueError(f"a token cannot take {experts.per_token} of {experts.count} experts")
    return experts
