"""How each family's published files differ from Llama's. Written apart from the engine's own table, to check it."""

import re

import torch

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
}
TIED = ("gemma", "gemma2", "gemma3_text", "gemma3", "gpt2")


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

    if family in ("qwen2", "glm", "glm4", "chatglm"):
        tensors = {name: tensor for name, tensor in tensors.items() if not name.endswith("o_proj.bias")}
    if family in ("qwen3", "gemma3_text", "gemma3"):
        add_norms(config["head_dim"], "self_attn.q_norm", "self_attn.k_norm")
    if family in ("gemma2", "gemma3_text", "gemma3"):
        add_norms(config["hidden_size"], "pre_feedforward_layernorm", "post_feedforward_layernorm")
    if family == "glm4":
        add_norms(config["hidden_size"], "post_self_attn_layernorm", "post_mlp_layernorm")
    if family in ("phi3", "glm", "glm4", "chatglm"):
        fuse("mlp.gate_up_proj", "mlp.gate_proj", "mlp.up_proj")
    if family in ("phi3", "chatglm", "gpt2"):
        fuse("self_attn.qkv_proj", "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    if family.startswith("gemma"):
        tensors = {name: tensor - 1 if name.endswith("norm.weight") else tensor for name, tensor in tensors.items()}
    rewrite = {"gemma3": _with_vision, "chatglm": _chatglm, "gpt2": _gpt2}.get(family)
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
