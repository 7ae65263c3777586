"""Tiny random checkpoints in the layout of published ones, written without the network or transformers."""

import json
from pathlib import Path

import tokenizers
import torch
from safetensors.torch import save_file

from support import family_layouts

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 0, 1 and 2
EOS_TOKEN_ID = 2
VOCAB_SIZE = 320  # a few more than the tokenizer knows, as in many real models
ENDLESS_TOP_K = 64  # special tokens rank near the middle of the vocabulary
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
# Each word is built up a letter at a time, until the vocabulary is full. "Ġ" is the byte-level space.
WORDS = "Ġthe Ġand Ġof Ġto Ġin Ġis Ġit Ġyou Ġwas Ġfor Ġone Ġtwo Ġthree Ġriver ing er ed user assistant system Hello"


def write_tiny_llama(folder, *, seed=0, dtype=torch.bfloat16, shards=1, tied=False, store_lm_head=None, **overrides):
    """`overrides` replace keys of config.json, and None removes one. Tied models omit lm_head by default."""
    config = _llama_config(dtype, tied, overrides)
    tensors = _random_tensors(config, seed, tied)
    if not (not tied if store_lm_head is None else store_lm_head):
        del tensors["lm_head.weight"]
    return _write_folder(folder, config, tensors, dtype, shards, config["vocab_size"])


def write_endless_llama(folder, **options):
    """A tiny Llama that never samples an end unless steered to, so that a test needs no seed to count on a length."""
    folder = write_tiny_llama(folder, **options)
    path = folder / "generation_config.json"
    _write_json(path, json.loads(path.read_text()) | {"top_k": ENDLESS_TOP_K})
    return folder


def write_tiny_model(folder, family, *, seed=0, dtype=torch.bfloat16, shards=1, **overrides):
    """`family` is a model_type. `overrides` go by Llama's keys, also where the family has others."""
    overrides = family_layouts.CONFIGS[family] | {"model_type": family} | overrides
    config = _llama_config(dtype, False, overrides)
    tied = family in family_layouts.TIED or config.get("tie_word_embeddings")
    tensors = _random_tensors(config | ({"attention_bias": True} if family.startswith("qwen2") else {}), seed, tied)
    if tied:
        del tensors["lm_head.weight"]
    return _write_folder(folder, *family_layouts.convert(config, tensors, seed), dtype, shards, config["vocab_size"])


def write_tiny_qwen2(folder, **options):
    return write_tiny_model(folder, "qwen2", **options)


def _llama_config(dtype, tied, overrides):
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": 2,
        "hidden_size": 64,
        "intermediate_size": 176,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "hidden_act": "silu",
        "vocab_size": VOCAB_SIZE,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "rope_theta": 50000.0,
        "tie_word_embeddings": tied,
        "torch_dtype": str(dtype).removeprefix("torch."),
        "bos_token_id": 1,
        "eos_token_id": EOS_TOKEN_ID,
    } | overrides
    return {key: value for key, value in config.items() if value is not None}


def _write_folder(folder, config, tensors, dtype, shards, vocab_size):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    _write_json(folder / "config.json", config)
    _write_json(folder / "generation_config.json", {key: config.get(key) for key in ("bos_token_id", "eos_token_id")})
    tensors = {name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}
    _write_weights(folder, tensors, shards)
    _write_tokenizer(folder, vocab_size)
    return folder


def _random_tensors(config, seed, tied):
    generator = torch.Generator().manual_seed(seed)
    hidden, intermediate, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head_dim = config.get("head_dim", hidden // heads)
    kv_size = config.get("num_key_value_heads", heads) * head_dim
    tensors = {}

    def normal(*shape):
        return torch.randn(*shape, generator=generator)

    def add_norm(name):
        tensors[f"{name}.weight"] = 1 + 0.2 * normal(hidden)

    def add_linear(name, outputs, inputs, gain, bias=False):
        tensors[f"{name}.weight"] = normal(outputs, inputs) * gain / inputs**0.5
        if bias:
            tensors[f"{name}.bias"] = 0.2 * normal(outputs)

    # Attention is sharp and outweighs the embedding, so an answer follows from the whole prompt and does not loop.
    add_linear("model.embed_tokens", config["vocab_size"], hidden, 2)
    attention_bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        add_norm(f"{layer}.input_layernorm")
        add_linear(f"{layer}.self_attn.q_proj", heads * head_dim, hidden, 1.6, attention_bias)
        add_linear(f"{layer}.self_attn.k_proj", kv_size, hidden, 1.6, attention_bias)
        add_linear(f"{layer}.self_attn.v_proj", kv_size, hidden, 1, attention_bias)
        add_linear(f"{layer}.self_attn.o_proj", hidden, heads * head_dim, 1, attention_bias)
        add_norm(f"{layer}.post_attention_layernorm")
        add_linear(f"{layer}.mlp.gate_proj", intermediate, hidden, 1, mlp_bias)
        add_linear(f"{layer}.mlp.up_proj", intermediate, hidden, 1, mlp_bias)
        add_linear(f"{layer}.mlp.down_proj", hidden, intermediate, 1, mlp_bias)
    add_norm("model.norm")
    add_linear("lm_head", config["vocab_size"], hidden, 2)

    # Special tokens get logits near zero, which the largest of hundreds of others always beats.
    tensors["model.embed_tokens.weight" if tied else "lm_head.weight"][: len(SPECIAL_TOKENS)] *= 0.05
    if tied:
        tensors["model.norm.weight"][::2] *= -1  # or each token would vote for itself
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    return tensors


def _write_weights(folder, tensors, shards):
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return
    files = [f"model-{index + 1:05}-of-{shards:05}.safetensors" for index in range(shards)]
    weight_map = {name: files[index * shards // len(tensors)] for index, name in enumerate(tensors)}
    for file in files:
        save_file(
            {name: tensors[name] for name in tensors if weight_map[name] == file}, folder / file, {"format": "pt"}
        )
    total_size = sum(tensor.nbytes for tensor in tensors.values())
    _write_json(
        folder / "model.safetensors.index.json", {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    )


def _write_tokenizer(folder, vocab_size):
    pieces = SPECIAL_TOKENS + sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = []
    for word in WORDS.split():
        for end in range(2, len(word) + 1):
            if word[:end] not in pieces and len(pieces) < min(VOCAB_SIZE, vocab_size):
                pieces.append(word[:end])
                merges.append((word[: end - 1], word[end - 1]))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    _write_json(
        folder / "tokenizer_config.json",
        {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": "<|im_start|>",
            "eos_token": "<|im_end|>",
            "pad_token": "<|endoftext|>",
            "clean_up_tokenization_spaces": False,
            "chat_template": CHAT_TEMPLATE,
        },
    )


def _write_json(path, value):
    path.write_text(json.dumps(value, indent=2))
