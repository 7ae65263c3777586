"""Checkpoints of random weights that take a second to write, whatever the model's size.

Every matrix is a window, at an offset of its own, on one pool of noise as large as the largest of them. headrace's
reader allows tensors to overlap in a file; the safetensors library does not.
"""

import json
import math
from pathlib import Path
from typing import Any

import tokenizers
import torch

from gpu_check.sizes import Model

NOISE_PERIOD = 4_000_037  # a prime, so that no two rows of a matrix are alike
WINDOW_STEP = 1024
GAIN = 1.3  # of a layer that reads the hidden state: enough for attention to pick out tokens


def config_of(model: Model, dtype: str) -> dict[str, Any]:
    return {
        "model_type": model.model_type,
        "num_hidden_layers": model.layers,
        "hidden_size": model.hidden,
        "intermediate_size": model.intermediate,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_dim,
        "vocab_size": model.vocabulary,
        "max_position_embeddings": model.positions,
        "tie_word_embeddings": model.is_tied,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500_000.0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "dtype": dtype,
    }


def write_config(folder: Path, model: Model, dtype: str) -> Path:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config_of(model, dtype)))
    return folder


def write_checkpoint(folder: Path, model: Model, dtype: str) -> Path:
    write_config(folder, model, dtype)
    _write_weights(folder / "model.safetensors", model, getattr(torch, dtype))
    words = {f"w{index}": index for index in range(model.vocabulary)}
    tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0")).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    return folder


def _write_weights(path: Path, model: Model, dtype: torch.dtype) -> None:
    shapes = _tensor_shapes(model)
    slack = WINDOW_STEP * len(shapes)
    generator = torch.Generator().manual_seed(0)
    norms = 1 + torch.randn(model.hidden + slack, generator=generator) / 5
    pool_size = max(map(math.prod, shapes.values())) + slack
    noise = torch.randn(min(pool_size, NOISE_PERIOD), generator=generator) * GAIN / model.hidden**0.5
    header = {}
    for index, (name, shape) in enumerate(shapes.items()):
        first = WINDOW_STEP * index + (len(norms) if len(shape) > 1 else 0)
        offsets = [dtype.itemsize * first, dtype.itemsize * (first + math.prod(shape))]
        header[name] = {"dtype": "BF16" if dtype == torch.bfloat16 else "F16", "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    norm_bytes, noise_bytes = (part.to(dtype).view(torch.uint8).numpy().tobytes() for part in (norms, noise))
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text + norm_bytes)
        for _ in range(math.ceil(pool_size / len(noise))):
            file.write(noise_bytes)


def _tensor_shapes(model: Model) -> dict[str, tuple[int, ...]]:
    hidden, queries, keys = model.hidden, model.heads * model.head_dim, model.kv_heads * model.head_dim
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (model.intermediate, hidden),
        "mlp.up_proj": (model.intermediate, hidden),
        "mlp.down_proj": (hidden, model.intermediate),
    }
    if model.model_type == "qwen3":
        layer |= {"self_attn.q_norm": (model.head_dim,), "self_attn.k_norm": (model.head_dim,)}
    shapes = {f"model.layers.{index}.{name}": shape for index in range(model.layers) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": (model.vocabulary, hidden), "model.norm": (hidden,)}
    if not model.is_tied:
        shapes["lm_head"] = (model.vocabulary, hidden)
    return {f"{name}.weight": shape for name, shape in shapes.items()}
