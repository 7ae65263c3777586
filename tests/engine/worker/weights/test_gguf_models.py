"""GGUF files from llama.cpp's converter give what their checkpoints give, in every family and type."""

import json
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from headrace.bridge.errors import ModelError
from headrace.engine.checkpoints.download import fetch_snapshot
from headrace.engine.checkpoints.gguf.config import ARCHITECTURES
from headrace.engine.checkpoints.gguf.container import read_model_header
from headrace.engine.checkpoints.gguf.tensor_types import INTEGER_FORMATS
from headrace.engine.checkpoints.inspection import inspect_folder
from headrace.engine.doctor.blanks import load_blank_weights
from headrace.engine.worker import model_runner as runner_module
from headrace.engine.worker.model.loader import read_weights
from headrace.engine.worker.preflight import rank_weight_bytes
from headrace.engine.worker.ranks import Group
from headrace.engine.worker.weights.opening import checkpoint_at
from headrace.engine.worker.weights.packed_file import Contents
from headrace.kernels.cpu import CpuKernels
from support.checkpoints import SMOLLM, write_tiny_model
from support.family_layouts import FULL, SLIDING
from support.gguf_files import CONVERTER, WIDE, convert, rewrite
from support.steps import ThreadRank, generate, make_load, open_runner, random_prompt

PROMPTS = [random_prompt(length, seed=length) for length in (1, 45)]
LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
LONG_ROPE = {"type": "longrope", "short_factor": [1, 1.1, 1.2, 1.3, 1.5, 2], "long_factor": [1, 2, 3, 5, 9, 20]}
GEMMA3 = {"query_pre_attn_scalar": 32, "sliding_window_pattern": 6, "num_hidden_layers": 6}
# A name, and then its family and what it overrides: GGUF has no keys for some of the tiny configs' options.
MODELS = {
    "llama": ("llama", {}),
    "llama3": ("llama", {"rope_scaling": {"rope_type": "llama3", **LLAMA3_ROPE}, "tie_word_embeddings": True}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": 4096}),
    "mixtral": ("mixtral", {}),
    "mistral3": ("mistral3", {}),
    "qwen2": ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}}),
    "qwen2_moe": ("qwen2_moe", {"mlp_only_layers": []}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3_moe", {}),
    "qwen3_5": ("qwen3_5", {}),
    "qwen3_5_moe": ("qwen3_5_moe", {}),
    "gemma": ("gemma", {"rope_theta": 10_000.0}),
    "gemma2": ("gemma2", {"query_pre_attn_scalar": 32, "rope_theta": 10_000.0}),
    "gemma3": ("gemma3_text", GEMMA3 | {"rope_local_base_freq": 10_000.0}),
    "gemma4": ("gemma4", {"num_global_key_value_heads": 2}),
    "gemma4_moe": ("gemma4_text", {}),
    "phi3": ("phi3", {"original_max_position_embeddings": 2048}),
    "phi3-long": (
        "phi3",
        {"original_max_position_embeddings": 32, "partial_rotary_factor": 0.75, "rope_scaling": LONG_ROPE},
    ),
    "glm": ("glm", {"rope_theta": 10_000.0, "seq_length": 2048}),
    "glm4": ("glm4", {}),
    "glm4_moe": ("glm4_moe", {"norm_topk_prob": True}),
    "granite": ("granite", {}),
    "granitemoe": ("granitemoe", {}),
    "smollm3": ("smollm3", {}),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", {}),
    "lfm2": ("lfm2", {"conv_bias": False}),
    "gpt_oss": ("gpt_oss", {"layer_types": [SLIDING, FULL]}),
    "gpt2": ("gpt2", {}),
    "wide": ("llama", WIDE | {"tie_word_embeddings": True}),
    "wide-hybrid": ("qwen3_5_moe", WIDE | {"linear_value_head_dim": 64, "moe_intermediate_size": 32}),
}
STRAY = r"mtp|visual|eh_proj|\.attn\.bias"
FUSED = ("llama-biases", "qwen3_5_moe")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A folder for each of MODELS, and beside it its float32 file."""
    root = tmp_path_factory.mktemp("gguf")
    for name, (family, overrides) in MODELS.items():
        config = write_tiny_model(root / name, family, **overrides) / "config.json"
        weights = config.with_name("model.safetensors")
        # The converter refuses the made-up tensors that a reader of safetensors must skip.
        kept = {key: each for key, each in load_file(weights).items() if not re.search(STRAY, key)}
        save_file({key: each.clone() for key, each in kept.items()}, weights)
        if family == "gpt2":
            config.write_text(json.dumps(json.loads(config.read_text()) | {"n_ctx": 256}))
    fusing = {"fuse_qkv": True, "fuse_gate_up_exps": True}
    convert(
        *((root / name, root / f"{name}.gguf", "ALL_F32", {}) for name in MODELS),
        *((root / name, root / f"{name}-fused.gguf", "ALL_F32", fusing) for name in FUSED),
        *((root / "llama", root / f"llama-{kind}.gguf", f"MOSTLY_{kind}", {}) for kind in ("F16", "BF16", "Q8_0")),
    )
    return root


def logits_of(model, prompts=PROMPTS, num_tokens=3, **settings):
    runner = open_runner(model, **settings)
    assert runner.self_test.warnings == ()
    return generate(runner, prompts, num_tokens)[1]


def like_q4_k_m(name):
    """With the fallbacks of rows that are no multiple of 256."""
    if "gate_inp" in name or "conv1d" in name:
        return None
    return "Q5_0" if "down_exps" in name else "Q6_K" if "attn_v" in name or "token_embd" in name else "Q4_K"


def test_every_architecture_is_tried(files):
    assert {read_model_header(files / f"{name}.gguf").architecture for name in MODELS} == set(ARCHITECTURES)


@pytest.mark.parametrize("name", [*MODELS, *(f"{name}-fused" for name in FUSED), "llama-BF16"])
def test_a_file_gives_the_logits_of_its_checkpoint(files, name):
    folder = files / name.removesuffix("-fused").removesuffix("-BF16")
    ours, expected = (logits_of(each, kernels="reference") for each in (files / f"{name}.gguf", folder))
    torch.testing.assert_close(ours, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(("kind", "most"), [("F16", 1e-4), ("Q8_0", 0.1)])
def test_the_converters_own_rounding_stays_close(files, kind, most):
    ours, expected = (logits_of(each, num_tokens=1) for each in (files / f"llama-{kind}.gguf", files / "llama"))
    assert (ours - expected).norm() < most * expected.norm()


@pytest.mark.parametrize("kind", [*INTEGER_FORMATS, "mixed"])
def test_a_quantised_file_stays_packed_and_gives_its_values_in_any_batch(files, tmp_path, kind):
    types = like_q4_k_m if kind == "mixed" else lambda name: kind
    path = rewrite(files / "wide.gguf", tmp_path / "model.gguf", types=types, twin=tmp_path / "twin.gguf")
    expected = logits_of(tmp_path / "twin.gguf", num_tokens=1, kernels="reference")
    torch.testing.assert_close(logits_of(path, num_tokens=1, kernels="reference"), expected, atol=2e-4, rtol=0)
    together = logits_of(path)
    assert (together[:, :1] - expected).norm() < 0.03 * expected.norm()
    assert torch.equal(logits_of(path, PROMPTS[-1:], max_batch_tokens=7, threads=1)[0], together[-1])

    load = make_load(path)
    held_bytes = Contents(read_weights(CpuKernels(1), load.decoder, checkpoint_at(path, print))).num_bytes
    assert held_bytes < 1.2 * load.decoder.gguf.file_bytes
    assert rank_weight_bytes(load, path, torch.device("cpu")) == pytest.approx(held_bytes, rel=0.01)
    assert Contents(load_blank_weights(load, CpuKernels(1))).num_bytes > 0.85 * held_bytes


@pytest.mark.parametrize("name", ["wide-hybrid", "gpt_oss", "gemma4"])
def test_quantised_experts_hybrids_and_layer_tables_in_any_batch(files, tmp_path, name):
    types = like_q4_k_m if name == "wide-hybrid" else lambda tensor: like_q4_k_m(tensor) and "Q8_0"
    path = rewrite(files / f"{name}.gguf", tmp_path / "model.gguf", types=types, twin=tmp_path / "twin.gguf")
    expected = logits_of(tmp_path / "twin.gguf", num_tokens=1, kernels="reference")
    torch.testing.assert_close(logits_of(path, num_tokens=1, kernels="reference"), expected, atol=2e-4, rtol=0)
    together = logits_of(path)
    assert (together[:, :1] - expected).norm() < 0.1 * expected.norm()
    assert torch.equal(logits_of(path, PROMPTS[-1:], max_batch_tokens=7, threads=1)[0], together[-1])


@pytest.mark.parametrize(("name", "kernels", "most"), [("wide-hybrid", "reference", 1e-5), ("wide", "auto", 0.03)])
def test_ranks_may_cut_through_blocks(files, tmp_path, monkeypatch, name, kernels, most):
    path = rewrite(files / f"{name}.gguf", tmp_path / "model.gguf", types=like_q4_k_m)
    expected, parts, barrier = (
        logits_of(path, num_tokens=1, kernels=kernels),
        [None] * 2,
        threading.Barrier(2, timeout=60),
    )
    monkeypatch.setattr(runner_module, "join_group", lambda load, *_: Group(ThreadRank(load.rank, parts, barrier)))
    load = make_load(path, kernels=kernels, tensor_parallel=2)

    def run_rank(rank):
        return generate(runner_module.ModelRunner(replace(load, rank=rank), lambda line: None), PROMPTS, 1)[1]

    with ThreadPoolExecutor(2) as threads:
        for logits in threads.map(run_rank, range(2)):
            assert (logits - expected).norm() < most * expected.norm()


def test_a_type_without_kernels_is_widened_with_a_warning_that_gives_the_cost(files, tmp_path):
    def types(name):
        return "Q4_K" if "ffn_up" in name else "IQ3_S"

    path = rewrite(files / "wide.gguf", tmp_path / "model.gguf", types=types, twin=tmp_path / "twin.gguf")
    runner = open_runner(path)
    (warning,) = runner.ready.warnings
    assert "IQ3_S, Q4_K (in a gate and up of two types) have no kernels" in warning
    assert "this 1 MB file take about 3 MB" in warning
    expected = logits_of(tmp_path / "twin.gguf", num_tokens=1)
    assert (generate(runner, PROMPTS, 1)[1] - expected).norm() < 0.003 * expected.norm()


def test_a_dense_tensor_beside_quantised_ones_widens_none_of_them(files, tmp_path):
    def types(name):
        return None if "attn_k" in name else "Q4_K"

    path = rewrite(files / "wide.gguf", tmp_path / "model.gguf", types=types, twin=tmp_path / "twin.gguf")
    load, expected = make_load(path), logits_of(tmp_path / "twin.gguf", num_tokens=1)
    held = read_weights(CpuKernels(1), load.decoder, checkpoint_at(path, print))
    assert Contents(held).num_bytes == pytest.approx(load.decoder.gguf.file_bytes, rel=0.03)
    assert (logits_of(path, num_tokens=1) - expected).norm() < 0.03 * expected.norm()


def test_gemma_3_as_ollama_converts_it(files, tmp_path):
    keys = {"gemma3.rope.freq_base": None, "gemma3.rope.global.freq_base": 50_000.0}
    path = rewrite(
        files / "gemma3.gguf", tmp_path / "blob", keys=keys | {"gemma3.attention.layer_norm_rms_epsilon": None}
    )
    assert torch.equal(logits_of(path), logits_of(files / "gemma3.gguf"))


@pytest.mark.parametrize("given", ["00001", "00003"])
def test_a_split_set_gives_the_same_bits(files, tmp_path, given):
    rewrite(files / "llama.gguf", tmp_path / "model.gguf", split_max_tensors=11, small_first_shard=True)
    assert torch.equal(logits_of(tmp_path / f"model-{given}-of-00003.gguf"), logits_of(files / "llama.gguf"))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"blk.1.ffn_up.weight": None}, "lacks the tensor blk.1.ffn_up.weight"),
        ({"blk.0.attn_k.weight": np.zeros((64, 32), np.float32)}, r"attn_k.weight in .* has the shape \[64, 32\]"),
        (
            {"blk.0.ffn_up_shexp.weight": np.zeros((8, 64), np.float32)},
            "shexp.weight, which a llama model does not use",
        ),
    ],
)
def test_tensors_that_do_not_fit_the_model_are_named(files, tmp_path, tensors, message):
    with pytest.raises(ModelError, match=message):
        open_runner(rewrite(files / "llama.gguf", tmp_path / "model.gguf", tensors=tensors))


def test_only_an_unquantised_file_can_be_rounded_at_load(files):
    rounded = (logits_of(each, quantization="w8a8") for each in (files / "llama-BF16.gguf", files / "llama"))
    assert torch.equal(*rounded)
    with pytest.raises(ModelError, match=r"already quantised \(GGUF Q8_0\)"):
        open_runner(files / "llama-Q8_0.gguf", quantization="int8")


@pytest.mark.full
def test_a_real_models_float32_file_has_its_tokenizer_and_gives_its_tokens(tmp_path):
    folder, path = fetch_snapshot(SMOLLM, print, lambda folder: None), tmp_path / "model.gguf"
    command = [sys.executable, CONVERTER / "convert_hf_to_gguf.py", folder, "--outtype", "f32", "--outfile", path]
    subprocess.run(command, check=True, capture_output=True)
    ours, theirs = (inspect_folder(each).tokenizer for each in (path, folder))
    texts = [
        "In 1234567 it's 3.14,   or  \t so\n\n",
        "🦦👩‍👩‍👧 你好，世界 水は百度で",
        "<|im_start|>user\nHi<|im_end|>",
    ]
    prompts = [Tokenizer.from_str(ours.definition).encode(text).ids for text in texts]
    assert prompts == AutoTokenizer.from_pretrained(folder)(texts).input_ids
    assert ours.chat_template == theirs.chat_template
    assert generate(open_runner(path), prompts, 32)[0] == generate(open_runner(folder), prompts, 32)[0]
