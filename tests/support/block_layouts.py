"""The published tensors of experts, recurrent layers and Gemma 4, made from a tiny Llama's. Each edits `tensors`."""

import torch

MXFP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Maker:
    def __init__(self, config, tensors, generator):
        self.config, self.tensors, self.generator = config, tensors, generator
        self.hidden = config["hidden_size"]
        self.layers = [f"model.layers.{index}." for index in range(config["num_hidden_layers"])]

    def normal(self, *shape):
        return torch.randn(*shape, generator=self.generator)

    def matrix(self, *shape, gain=1.0):
        return self.normal(*shape) * gain / shape[-1] ** 0.5

    def linear(self, name, outputs, inputs, gain=1.0, bias=False):
        self.tensors[f"{name}.weight"] = self.matrix(outputs, inputs, gain=gain)
        if bias:
            self.tensors[f"{name}.bias"] = 0.2 * self.normal(outputs)

    def norm(self, name, width=None):
        self.tensors[f"{name}.weight"] = 1 + 0.2 * self.normal(width or self.hidden)

    def mlp(self, prefix, width, names=("gate_proj", "up_proj", "down_proj")):
        self.linear(prefix + names[0], width, self.hidden)
        self.linear(prefix + names[1], width, self.hidden)
        self.linear(prefix + names[2], self.hidden, width)

    def drop(self, prefix):
        for name in [name for name in self.tensors if name.startswith(prefix)]:
            del self.tensors[name]

    def stacks(self, up, down, count, width):
        self.tensors[up] = self.matrix(count, 2 * width, self.hidden)
        self.tensors[down] = self.matrix(count, self.hidden, width)

    def layers_of(self, kind):
        return [layer for layer, each in zip(self.layers, self.config["layer_types"], strict=True) if each == kind]


def qwen_experts(make, stacked=False):
    config = make.config
    count, width = config["num_experts"], config["moe_intermediate_size"]
    for index, layer in enumerate(make.layers):
        if index in config.get("mlp_only_layers", ()) or (index + 1) % config.get("decoder_sparse_step", 1):
            continue
        make.drop(layer + "mlp.")
        make.linear(layer + "mlp.gate", count, make.hidden, 2)
        if stacked:
            make.stacks(layer + "mlp.experts.gate_up_proj", layer + "mlp.experts.down_proj", count, width)
        for expert in range(0 if stacked else count):
            make.mlp(f"{layer}mlp.experts.{expert}.", width)
        if shared := config.get("shared_expert_intermediate_size"):
            make.mlp(layer + "mlp.shared_expert.", shared)
            make.linear(layer + "mlp.shared_expert_gate", 1, make.hidden)


def mixtral_experts(make):
    for layer in make.layers:
        make.drop(layer + "mlp.")
        make.linear(layer + "block_sparse_moe.gate", make.config["num_local_experts"], make.hidden, 2)
        for expert in range(make.config["num_local_experts"]):
            make.mlp(f"{layer}block_sparse_moe.experts.{expert}.", make.config["intermediate_size"], ("w1", "w3", "w2"))


def granite_experts(make):
    count, width = make.config["num_local_experts"], make.config["intermediate_size"]
    for layer in make.layers:
        make.drop(layer + "mlp.")
        prefix = layer + "block_sparse_moe."
        make.linear(prefix + "router.layer", count, make.hidden, 2)
        make.stacks(prefix + "input_linear.weight", prefix + "output_linear.weight", count, width)


def glm_experts(make):
    count, width = make.config["n_routed_experts"], make.config["moe_intermediate_size"]
    for layer in make.layers[make.config["first_k_dense_replace"] :]:
        make.drop(layer + "mlp.")
        make.linear(layer + "mlp.gate", count, make.hidden, 2)
        make.tensors[layer + "mlp.gate.e_score_correction_bias"] = 0.2 * make.normal(count)
        make.mlp(layer + "mlp.shared_experts.", width * make.config["n_shared_experts"])
        for expert in range(count):
            make.mlp(f"{layer}mlp.experts.{expert}.", width)
    make.linear(f"model.layers.{len(make.layers)}.eh_proj", make.hidden, 2 * make.hidden)  # of the draft layer


def gpt_oss(make):
    """With and without a quantization_config, the weights have the same values."""
    count, width = make.config["num_local_experts"], make.config["intermediate_size"]
    for layer in make.layers:
        make.drop(layer + "mlp.")
        make.tensors[layer + "self_attn.sinks"] = 2 + make.normal(make.config["num_attention_heads"])
        make.linear(layer + "mlp.router", count, make.hidden, 2, bias=True)
        # The gates are large enough to be clamped at times.
        for name, outputs, inputs, power in (("gate_up", 2 * width, make.hidden, -3), ("down", make.hidden, width, -9)):
            name = f"{layer}mlp.experts.{name}_proj"
            codes = torch.randint(16, (count, outputs, inputs // 32, 32), generator=make.generator)
            scales = torch.randint(power - 1, power + 2, codes.shape[:3], generator=make.generator)
            make.tensors[f"{name}_bias"] = 0.2 * make.normal(count, outputs)
            if "quantization_config" in make.config:
                make.tensors[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
                make.tensors[f"{name}_scales"] = (scales + 127).to(torch.uint8)
            else:
                make.tensors[name] = (MXFP4_VALUES[codes] * 2.0 ** scales[..., None]).flatten(2).mT.contiguous()


def olmo(make):
    for layer in make.layers:
        make.drop(layer + "input_layernorm")
        make.norm(layer + "post_feedforward_layernorm")
        for part in "qk":
            make.norm(f"{layer}self_attn.{part}_norm", len(make.tensors[f"{layer}self_attn.{part}_proj.weight"]))


def qwen3_5(make):
    config, hidden = make.config, make.hidden
    if "num_experts" in config:
        qwen_experts(make, stacked=True)
    for layer in make.layers_of("full_attention"):
        make.linear(layer + "self_attn.q_proj", 2 * config["num_attention_heads"] * config["head_dim"], hidden, 1.6)
    heads, dim = config["linear_num_value_heads"], config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * dim
    for layer in make.layers_of("linear_attention"):
        make.drop(layer + "self_attn.")
        prefix = layer + "linear_attn."
        for name, outputs in (("qkv", channels), ("z", heads * dim), ("a", heads), ("b", heads)):
            make.linear(f"{prefix}in_proj_{name}", outputs, hidden)
        make.linear(prefix + "out_proj", hidden, heads * dim)
        make.tensors[prefix + "conv1d.weight"] = make.matrix(channels, 1, config["linear_conv_kernel_dim"])
        make.tensors[prefix + "A_log"] = make.normal(heads) - 3  # so that a state lasts for many tokens
        make.tensors[prefix + "dt_bias"] = make.normal(heads)
    for name, tensor in make.tensors.items():
        make.tensors[name] = tensor - 1 if name.endswith("norm.weight") else tensor
    for layer in make.layers_of("linear_attention"):
        make.norm(layer + "linear_attn.norm", dim)


def lfm2(make):
    hidden, has_bias = make.hidden, make.config["conv_bias"]
    for layer in make.layers_of("conv"):
        make.drop(layer + "self_attn.")
        make.linear(layer + "conv.in_proj", 3 * hidden, hidden, bias=has_bias)
        make.linear(layer + "conv.out_proj", hidden, hidden, bias=has_bias)
        make.tensors[layer + "conv.conv.weight"] = make.matrix(hidden, 1, make.config["conv_L_cache"])
        if has_bias:
            make.tensors[layer + "conv.conv.bias"] = 0.2 * make.normal(hidden)


def gemma4(make):
    config, hidden, heads = make.config, make.hidden, make.config["num_attention_heads"]
    first_borrower = len(make.layers) - config["num_kv_shared_layers"]
    for index, layer in enumerate(make.layers):
        is_full = config["layer_types"][index] == "full_attention"
        lacks_values = is_full and config["attention_k_eq_v"]
        dim = config["global_head_dim" if is_full else "head_dim"]
        kv_heads = config["num_global_key_value_heads" if lacks_values else "num_key_value_heads"]
        make.drop(layer + "self_attn.")
        make.linear(layer + "self_attn.q_proj", heads * dim, hidden)
        make.linear(layer + "self_attn.o_proj", hidden, heads * dim)
        make.norm(layer + "self_attn.q_norm", dim)
        make.tensors[layer + "self_attn.q_norm.weight"] *= 2 / dim**0.5  # since scores are not scaled
        if index < first_borrower:
            make.norm(layer + "self_attn.k_norm", dim)
            for part in "k" if lacks_values else "kv":
                make.linear(f"{layer}self_attn.{part}_proj", kv_heads * dim, hidden)
        elif config["use_double_wide_mlp"]:
            make.mlp(layer + "mlp.", 2 * config["intermediate_size"])
        make.tensors[layer + "layer_scalar"] = 0.8 + 0.1 * make.normal(1)
        for name in ("pre_feedforward_layernorm", "post_feedforward_layernorm"):
            make.norm(layer + name)
        if config.get("enable_moe_block"):
            _gemma4_experts(make, layer)
    if width := config.get("hidden_size_per_layer_input"):
        make.linear("model.embed_tokens_per_layer", config["vocab_size"], len(make.layers) * width, 2)
        make.linear("model.per_layer_model_projection", len(make.layers) * width, hidden)
        make.norm("model.per_layer_projection_norm", width)
        for layer in make.layers:
            make.linear(layer + "per_layer_input_gate", width, hidden)
            make.linear(layer + "per_layer_projection", hidden, width)
            make.norm(layer + "post_per_layer_input_norm")


def _gemma4_experts(make, layer):
    count, width = make.config["num_experts"], make.config["moe_intermediate_size"]
    make.linear(layer + "router.proj", count, make.hidden, 16)
    make.tensors[layer + "router.scale"] = 1 + 0.2 * make.normal(make.hidden)
    make.tensors[layer + "router.per_expert_scale"] = 1 + 0.2 * make.normal(count)
    make.stacks(layer + "experts.gate_up_proj", layer + "experts.down_proj", count, width)
    for name in ("pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2"):
        make.norm(layer + name)
