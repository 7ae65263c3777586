#!/usr/bin/env python3
"""Write random weights in the shape of Qwen3.5-0.8B, to measure speed on a hybrid. Its answers mean nothing.

usage: random_hybrid.py FOLDER
"""

import json
import shutil
import sys
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from load import MODEL
from transformers import AutoConfig, AutoModelForCausalLM

VOCAB_SIZE = 248_320


def write_weights(folder: Path) -> None:
    config = AutoConfig.for_model(
        "qwen3_5_text",
        hidden_size=1024,
        num_hidden_layers=24,
        intermediate_size=3584,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        vocab_size=VOCAB_SIZE,
        tie_word_embeddings=True,
        bos_token_id=1,
        eos_token_id=2,
        rope_parameters={"rope_theta": 1e7, "mrope_section": [11, 11, 10], "mrope_interleaved": True},
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def write_tokenizer(folder: Path) -> None:
    """SmolLM2's, so that the workloads have their usual lengths, with made-up words for the ids that it lacks."""
    shutil.copyfile(hf_hub_download(MODEL, "tokenizer_config.json"), folder / "tokenizer_config.json")
    tokenizer = json.loads(Path(hf_hub_download(MODEL, "tokenizer.json")).read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"Ġword{token_id}": token_id for token_id in range(len(vocabulary), VOCAB_SIZE)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    write_weights(Path(sys.argv[1]))
    write_tokenizer(Path(sys.argv[1]))
