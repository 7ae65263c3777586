"""How each family's published files differ from Llama's. Written apart from the engine's own table, to check it."""

import re

import pytest
import torch

from support import block_layouts

WINDOW = 11
GEMMA = {"head_dim": 32, "hidden_act": "gelu", "tie_word_embeddings": None, "rms_norm_eps": 1e-6}
GEMMA2 = GEMMA | {
    "hidden_act": "gelu_pytorch_tanh",
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 24,
    "sliding_window": WINDOW,
}
GEMMA3 = GEMMA2 | {
    "hidden_act": None,
    "sliding_window_pattern": 2,
    "rope_local_base_freq": 300.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GLM = {"head_dim": 32, "attention_bias": True, "partial_rotary_factor": 0.5, "pad_token_id": 0}
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
YARN = {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 32}
MIXTRAL = {"num_local_experts": 10, "num_experts_per_tok": 3, "intermediate_size": 40}
QWEN_EXPERTS = {"num_experts": 10, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
SHARED_EXPERT = {"shared_expert_intermediate_size": 56}
GRANITE = {"embedding_multiplier": 3, "attention_multiplier": 0.2, "residual_multiplier": 0.6, "logits_scaling": 0.7}
MINISTRAL = {
    "head_dim": 32,
    "rope_theta": None,
    "rope_parameters": YARN | {"rope_theta": 5e4, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
}
QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "head_dim": 32,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
    "linear_conv_kernel_dim": 4,
    "rope_theta": None,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 5e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
QWEN3_5_MOE = QWEN3_5 | QWEN_EXPERTS | SHARED_EXPERT | {"num_hidden_layers": 2, "layer_types": [LINEAR, FULL]}
GEMMA4 = {
    "hidden_act": None,
    "tie_word_embeddings": True,
    "layer_types": [SLIDING, FULL],
    "sliding_window": WINDOW,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "num_kv_shared_layers": 0,
    "use_bidirectional_attention": "vision",
    "final_logit_softcapping": 4.0,
    "rope_theta": None,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 300.0},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 5e4},
    },
}
GEMMA4_SMALL = GEMMA4 | {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 24,
}
GEMMA4_MOE = GEMMA4 | {
    "enable_moe_block": True,
    "num_experts": 10,
    "top_k_experts": 3,
    "moe_intermediate_size": 40,
    "hidden_size_per_layer_input": 0,
}
# Over the tiny Llama's config. None removes a key.
CONFIGS = {
    "llama": {},
    "mistral": {"architectures": ["MistralForCausalLM"], "sliding_window": WINDOW, "head_dim": 32},
    "qwen2": {"architectures": ["Qwen2ForCausalLM"], "sliding_window": WINDOW, "use_sliding_window": False},
    "qwen3": {"architectures": ["Qwen3ForCausalLM"], "head_dim": 32, "attention_bias": False},
    "gemma": GEMMA | {"architectures": ["GemmaForCausalLM"]},
    "gemma2": GEMMA2
    | {"architectures": ["Gemma2ForCausalLM"], "attn_logit_softcapping": 5.0, "final_logit_softcapping": 4.0},
    "gemma3_text": GEMMA3 | {"architectures": ["Gemma3ForCausalLM"]},
    "gemma3": GEMMA3 | {"architectures": ["Gemma3ForConditionalGeneration"]},
    "phi3": {"architectures": ["Phi3ForCausalLM"], "sliding_window": WINDOW, "pad_token_id": 0},
    "glm": GLM | {"architectures": ["GlmForCausalLM"]},
    "glm4": GLM | {"architectures": ["Glm4ForCausalLM"]},
    "chatglm": GLM | {"architectures": ["ChatGLMModel"]},  # with the weights of the `glm` of the same seed
    "gpt2": {"architectures": ["GPT2LMHeadModel"], "num_key_value_heads": 4, "attention_bias": True, "mlp_bias": True},
    "mixtral": MIXTRAL | {"architectures": ["MixtralForCausalLM"]},
    "qwen2_moe": QWEN_EXPERTS | SHARED_EXPERT | {"architectures": ["Qwen2MoeForCausalLM"], "mlp_only_layers": [0]},
    "qwen3_moe": QWEN_EXPERTS | {"architectures": ["Qwen3MoeForCausalLM"], "head_dim": 32, "norm_topk_prob": True},
    "glm4_moe": GLM
    | {
        "architectures": ["Glm4MoeForCausalLM"],
        "n_routed_experts": 10,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 40,
        "n_shared_experts": 1,
        "n_group": 5,
        "topk_group": 2,
        "routed_scaling_factor": 1.5,
        "first_k_dense_replace": 1,
        "use_qk_norm": True,
    },
    "granite": GRANITE | {"architectures": ["GraniteForCausalLM"]},
    "granitemoe": GRANITE | MIXTRAL | {"architectures": ["GraniteMoeForCausalLM"]},
    "gpt_oss": MIXTRAL
    | {
        "architectures": ["GptOssForCausalLM"],
        "intermediate_size": 96,
        "head_dim": 16,
        "attention_bias": True,
        "sliding_window": WINDOW,
        "rope_scaling": YARN | {"truncate": False},
        "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
    },
    "smollm3": {"architectures": ["SmolLM3ForCausalLM"], "no_rope_layers": [1, 0], "pad_token_id": 0},
    "olmo2": {"architectures": ["Olmo2ForCausalLM"]},
    "olmo3": {
        "architectures": ["Olmo3ForCausalLM"],
        "layer_types": [SLIDING, FULL],
        "sliding_window": WINDOW,
        "rope_theta": 500000.0,
        "rope_scaling": YARN,
    },
    "ministral3": MINISTRAL | {"architectures": ["Ministral3ForCausalLM"]},
    "mistral3": MINISTRAL | {"architectures": ["Mistral3ForConditionalGeneration"], "tie_word_embeddings": True},
    "qwen3_5": QWEN3_5 | {"architectures": ["Qwen3_5ForConditionalGeneration"], "tie_word_embeddings": True},
    "qwen3_5_text": QWEN3_5 | {"architectures": ["Qwen3_5ForCausalLM"]},
    "qwen3_5_moe": QWEN3_5_MOE | {"architectures": ["Qwen3_5MoeForConditionalGeneration"]},
    "qwen3_5_moe_text": QWEN3_5_MOE | {"architectures": ["Qwen3_5MoeForCausalLM"]},
    "lfm2": {
        "architectures": ["Lfm2ForCausalLM"],
        "num_hidden_layers": 3,
        "layer_types": ["conv", FULL, "conv"],
        "conv_L_cache": 3,
        "conv_bias": True,
    },
    "gemma4": GEMMA4_SMALL | {"architectures": ["Gemma4ForConditionalGeneration"]},
    "gemma4_text": GEMMA4_MOE | {"architectures": ["Gemma4ForCausalLM"]},
    "gemma4_unified": GEMMA4 | {"architectures": ["Gemma4UnifiedForConditionalGeneration"]},
    "gemma4_unified_text": GEMMA4 | {"architectures": ["Gemma4UnifiedForCausalLM"]},
}
# By the start of a model_type.
BLOCKS = {
    "mixtral": block_layouts.mixtral_experts,
    "qwen2_moe": block_layouts.qwen_experts,
    "qwen3_moe": block_layouts.qwen_experts,
    "glm4_moe": block_layouts.glm_experts,
    "granitemoe": block_layouts.granite_experts,
    "gpt_oss": block_layouts.gpt_oss,
    "olmo": block_layouts.olmo,
    "qwen3_5": block_layouts.qwen3_5,
    "lfm2": block_layouts.lfm2,
    "gemma4": block_layouts.gemma4,
}
# Between them, these use every kind of block and every option of one.
REPRESENTATIVES = (
    "gemma2",
    "gpt2",
    "chatglm",
    "glm4_moe",
    "granitemoe",
    "gpt_oss",
    "olmo3",
    "mistral3",
    "qwen3_5_moe",
    "lfm2",
    "gemma4",
    "gemma4_text",
)
TIED = ("gemma", "gemma2", "gemma3_text", "gemma3", "gpt2")


def every_family(quick=REPRESENTATIVES):
    """Parameters of a test, which runs for the others in the full suite."""
    return [pytest.param(family, marks=() if family in quick else pytest.mark.full) for family in CONFIGS]


def convert(config, tensors, seed):
    """From a config with Llama's keys, and tensors with Llama's names, to the family's own."""
    family, generator = config["model_type"], torch.Generator().manual_seed(seed + 1)
    layers = [f"model.layers.{index}." for index in range(config["num_hidden_layers"])]

    def add_norms(width, *names):
        for name in (layer + name for layer in layers for name in names):
            tensors[f"{name}.weight"] = 1 + 0.2 * torch.randn(width, generator=generator)

    def fuse(name, *parts):
        for layer, kind in ((layer, kind) for layer in layers for kind in ("weight", "bias")):
            if f"{layer}{parts[0]}.{kind}" in tensors:
                tensors[f"{layer}{name}.{kind}"] = torch.cat([tensors.pop(f"{layer}{part}.{kind}") for part in parts])

    if family in ("qwen2", "qwen2_moe", "glm", "glm4", "glm4_moe", "chatglm"):
        tensors = {name: tensor for name, tensor in tensors.items() if not name.endswith("o_proj.bias")}
    if family.startswith(("qwen3", "gemma3", "lfm2")) or config.get("use_qk_norm"):
        add_norms(
            config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"],
            "self_attn.q_norm",
            "self_attn.k_norm",
        )
    if family in ("gemma2", "gemma3_text", "gemma3"):
        add_norms(config["hidden_size"], "pre_feedforward_layernorm", "post_feedforward_layernorm")
    if family == "glm4":
        add_norms(config["hidden_size"], "post_self_attn_layernorm", "post_mlp_layernorm")
    if family in ("phi3", "glm", "glm4", "chatglm"):
        fuse("mlp.gate_up_proj", "mlp.gate_proj", "mlp.up_proj")
    if family in ("phi3", "chatglm", "gpt2"):
        fuse("self_attn.qkv_proj", "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    if family in ("gemma", "gemma2", "gemma3_text", "gemma3"):
        tensors = {name: tensor - 1 if name.endswith("norm.weight") else tensor for name, tensor in tensors.items()}
    if config.get("hidden_size_per_layer_input"):
        config = config | {"vocab_size_per_layer_input": config["vocab_size"]}
    for start, add_blocks in BLOCKS.items():
        if family.startswith(start):
            add_blocks(block_layouts.Maker(config, tensors, generator))
    rewrites = {"gemma3": _with_vision, "chatglm": _chatglm, "gpt2": _gpt2, "lfm2": _lfm2}
    rewrites |= dict.fromkeys(("mistral3", "qwen3_5", "qwen3_5_moe", "gemma4", "gemma4_unified"), _multimodal)
    rewrite = rewrites.get(family)
    return rewrite(config, tensors, generator) if rewrite else (config, tensors)


def _renamed(tensors, replacements):
    def rename(name):
        for pattern, replacement in replacements.items():
            name = re.sub(pattern, replacement, name)
        return name

    return {rename(name): tensor for name, tensor in tensors.items()}


def _with_vision(config, tensors, generator):
    outer = {key: config[key] for key in ("architectures", "model_type", "torch_dtype", "eos_token_id")}
    text = {key: value for key, value in config.items() if key not in outer} | {"model_type": "gemma3_text"}
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    vision = {"model_type": "siglip_vision_model", "image_size": 8, "patch_size": 4, "vision_use_head": False} | sizes
    projector = {"multi_modal_projector.mm_input_projection_weight": torch.zeros(8, config["hidden_size"])}
    config = outer | {"text_config": text, "vision_config": vision, "mm_tokens_per_image": 4}
    return config, _renamed(tensors, {"^": "language_model."}) | projector


def _multimodal(config, tensors, generator):
    family = config["model_type"]
    outer = {key: config[key] for key in ("architectures", "model_type", "torch_dtype", "eos_token_id")}
    text = {key: value for key, value in config.items() if key not in outer}
    outer["tie_word_embeddings"] = config["tie_word_embeddings"]
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    if family == "mistral3":
        text["model_type"], vision["model_type"] = "ministral3", "pixtral"
        tensors = _renamed(tensors, {"^": "language_model."})
    else:
        text["model_type"], vision = f"{family}_text", None
        tensors = _renamed(tensors, {"^model.": "model.language_model."})
    others = {"model.visual.unread.weight": torch.zeros(8, 8), "mtp.fc.weight": torch.zeros(8, 8)}
    return outer | {"text_config": text} | ({"vision_config": vision} if vision else {}), tensors | others


def _lfm2(config, tensors, generator):
    names = {
        "^model.norm": "model.embedding_norm",
        "input_layernorm": "operator_norm",
        "post_attention_layernorm": "ffn_norm",
        r"\.([qk])_norm": r".\1_layernorm",
        "o_proj": "out_proj",
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.up_proj": "feed_forward.w3",
        "mlp.down_proj": "feed_forward.w2",
    }
    width = config["intermediate_size"]  # which the model finds as two thirds of the stated one, rounded up
    own = {"norm_eps": config["rms_norm_eps"], "block_ff_dim": width * 3 // 2 - 4, "block_multiple_of": 8}
    dropped = ("rms_norm_eps", "hidden_act", "intermediate_size")
    return {key: value for key, value in config.items() if key not in dropped} | own, _renamed(tensors, names)


def _chatglm(config, tensors, generator):
    tensors = _renamed(
        tensors,
        {
            "^model.embed_tokens": "transformer.embedding.word_embeddings",
            "^model.layers": "transformer.encoder.layers",
            "^model.norm": "transformer.encoder.final_layernorm",
            "^lm_head": "transformer.output_layer",
            "self_attn.qkv_proj": "self_attention.query_key_value",
            "self_attn.o_proj": "self_attention.dense",
            "gate_up_proj": "dense_h_to_4h",
            "down_proj": "dense_4h_to_h",
        },
    )
    tensors["transformer.rotary_pos_emb.inv_freq"] = torch.ones(config["head_dim"] // 4)
    on = "multi_query_attention add_qkv_bias rmsnorm post_layer_norm original_rope apply_query_key_layer_scaling"
    off = "add_bias_linear apply_residual_connection_post_layernorm fp32_residual_connection tie_word_embeddings"
    kept = "architectures model_type hidden_size num_attention_heads torch_dtype eos_token_id pad_token_id"
    return {
        **{key: config[key] for key in kept.split()},
        **dict.fromkeys(on.split(), True),
        **dict.fromkeys(off.split(), False),
        "auto_map": {"AutoConfig": "configuration_chatglm.ChatGLMConfig"},
        "num_layers": config["num_hidden_layers"],
        "multi_query_group_num": config["num_key_value_heads"],
        "kv_channels": config["head_dim"],
        "ffn_hidden_size": config["intermediate_size"],
        "padded_vocab_size": config["vocab_size"],
        "seq_length": config["max_position_embeddings"],
        "layernorm_epsilon": config["rms_norm_eps"],
        "rope_ratio": config["rope_theta"] / 10_000,
    }, tensors


def _gpt2(config, tensors, generator):
    hidden, positions = config["hidden_size"], 256
    tensors = _renamed(
        {name: tensor for name, tensor in tensors.items() if "gate_proj" not in name},
        {
            "^model.embed_tokens": "wte",
            "^model.layers": "h",
            "^model.norm": "ln_f",
            "input_layernorm": "ln_1",
            "post_attention_layernorm": "ln_2",
            "self_attn.qkv_proj": "attn.c_attn",
            "self_attn.o_proj": "attn.c_proj",
            "up_proj": "c_fc",
            "down_proj": "c_proj",
        },
    )
    for name, tensor in list(tensors.items()):
        if "ln_" in name:
            tensors[name.replace("weight", "bias")] = 0.2 * torch.randn(hidden, generator=generator)
        elif ".c_" in name and tensor.dim() == 2:
            tensors[name] = tensor.T.contiguous()
    tensors["wpe.weight"] = 0.1 + 0.3 * torch.randn(positions, hidden, generator=generator)
    tensors["h.0.attn.bias"] = torch.ones(1, 1, positions, positions).tril()  # a mask, which looks like a bias
    kept = "architectures model_type vocab_size bos_token_id eos_token_id"
    return {key: config[key] for key in kept.split()} | {
        "n_layer": config["num_hidden_layers"],
        "n_embd": hidden,
        "n_inner": config["intermediate_size"],
        "n_head": config["num_attention_heads"],
        "n_positions": positions,
        "layer_norm_epsilon": config["rms_norm_eps"],
        "activation_function": "gelu_new",
    }, tensors
