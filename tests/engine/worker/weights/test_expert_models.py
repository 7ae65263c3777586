"""Quantised experts, against dense twins that hold the weights which the codes stand for."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace.bridge.errors import ModelError
from headrace.engine.worker.weights.packed_file import Contents
from headrace.kernels.layer_weights import Int8Weight, Weight
from support.checkpoints import write_tiny_model
from support.quantized import quantize_checkpoint
from support.steps import BACK_ENDS, generate, open_runner, random_prompt

PROMPTS = [random_prompt(length, seed=length) for length in (1, 19, 40)]
PRECISE = ("mlp.gate.", "moe.gate.", "shared_expert_gate", "in_proj_a", "in_proj_b")


def check_against_twin(folder, twin, tolerance, **settings):
    twin_tokens, twin_logits = generate(open_runner(twin, kernels="reference"), PROMPTS, 4)
    for kernels in BACK_ENDS:
        runner = open_runner(folder, kernels=kernels, **settings)
        assert runner.ready.warnings == ()
        tokens, logits = generate(runner, PROMPTS, 4)
        torch.testing.assert_close(logits, twin_logits, atol=tolerance, rtol=0)
        assert tokens == twin_tokens


def unstack(folder):
    """As quantisers save Qwen3.5: each expert in linear layers of its own."""
    tensors = load_file(path := folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("gate_up_proj")]:
        prefix = name.removesuffix("gate_up_proj")
        for expert, (up, down) in enumerate(zip(tensors.pop(name), tensors.pop(prefix + "down_proj"), strict=True)):
            parts = zip(("gate", "up", "down"), (*up.chunk(2), down), strict=True)
            tensors |= {f"{prefix}{expert}.{part}_proj.weight": matrix.clone() for part, matrix in parts}
    save_file(tensors, path)
    return folder


@pytest.mark.parametrize(
    ("family", "method", "options"),
    [("mixtral", "awq", {}), ("qwen3_moe", "gptq", {"desc_act": True}), ("qwen3_5_moe", "gptq_v2", {})],
)
def test_int4_experts(tmp_path, family, method, options):
    dense, twin = unstack(write_tiny_model(tmp_path / "dense", family)), tmp_path / "twin"
    folder = quantize_checkpoint(dense, tmp_path / "int4", method, keep_dense=PRECISE, twin_folder=twin, **options)
    check_against_twin(folder, twin, 3e-3)


def test_gptq_rules_that_leave_modules_dense_are_followed(tmp_path):
    dense, twin = unstack(write_tiny_model(tmp_path / "dense", "qwen3_5_moe")), tmp_path / "twin"
    skipped = ("attn", "shared_expert")
    folder = quantize_checkpoint(dense, tmp_path / "int4", "gptq", keep_dense=PRECISE + skipped, twin_folder=twin)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["dynamic"] = {f"-:.*{word}.*": {} for word in skipped}
    (folder / "config.json").write_text(json.dumps(config))
    check_against_twin(folder, twin, 3e-3)


def test_int8_rounds_the_experts_but_not_what_steers(tmp_path):
    def rounded(tensor):
        layer = Int8Weight.of(Weight(tensor.flatten(0, -2)))
        return (layer.codes * layer.scales[:, None]).view(tensor.shape)

    def is_rounded(name):
        return any(word in name for word in ("proj", "lm_head")) and not any(word in name for word in PRECISE)

    folder, twin = (write_tiny_model(tmp_path / name, "qwen3_5_moe") for name in ("model", "twin"))
    tensors = load_file(path := twin / "model.safetensors")
    save_file({name: rounded(each) if is_rounded(name) else each for name, each in tensors.items()}, path)
    check_against_twin(folder, twin, 3e-3, quantization="int8")


def test_experts_of_which_only_some_are_quantised_are_refused(tmp_path):
    dense = write_tiny_model(tmp_path / "dense", "qwen3_moe")
    folder = quantize_checkpoint(dense, tmp_path / "int4", "awq", keep_dense=(*PRECISE, "experts.4."))
    with pytest.raises(ModelError, match=r"Only some of model\.layers\.0\.mlp\.experts are quantised"):
        open_runner(folder, kernels="reference")


def test_mxfp4_experts_stay_packed(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "layer_types": ["full_attention"]}
    weights = open_runner(write_tiny_model(tmp_path, "gpt_oss", **sizes)).decoder._model.weights
    experts = Contents({role: each for role, each in weights.items() if "experts" in role})
    assert 8 * experts.num_bytes / (10 * 3 * 256 * 256) < 5.2  # bits a weight, with exponents and biases
