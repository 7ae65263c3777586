"""FP8 and compressed-tensors checkpoints against dense twins, and the settings w8a8 and int4."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from headrace.bridge.errors import ModelError
from headrace.engine.checkpoints.quantization import parse_quantization
from headrace.engine.doctor.blanks import load_blank_weights
from headrace.engine.worker import model_runner as runner_module
from headrace.engine.worker.model.loader import read_weights
from headrace.engine.worker.preflight import declared_weight_bytes
from headrace.engine.worker.ranks import Group
from headrace.engine.worker.weights.checkpoint import Checkpoint
from headrace.engine.worker.weights.packed_file import Contents, PackedFile
from headrace.engine.worker.weights.packer import Rounding
from headrace.kernels.cpu import CpuKernels
from headrace.kernels.cpu.pages import Arena
from support.checkpoints import write_tiny_model
from support.quantized import quantize_checkpoint
from support.steps import ThreadRank, generate, load_oracle, make_load, open_runner, random_prompt

PROMPTS = [random_prompt(length, seed=length) for length in (1, 45)]
SIZES = {"hidden_size": 256, "intermediate_size": 384, "dtype": torch.float32}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}
SCHEMES = {
    "W4A16": ("pack-quantized", INT4),
    "W4A16 with zeros": ("pack-quantized", INT4 | {"symmetric": False, "group_size": 32}),
    "W4A16 by channel": ("pack-quantized", {"type": "int", "num_bits": 4, "strategy": "channel"}),
    "W8A8": ("int-quantized", {"type": "int", "num_bits": 8, "strategy": "channel"}),
    "FP8 by tensor": ("float-quantized", {"type": "float", "num_bits": 8, "strategy": "tensor"}),
    "FP8 by channel": ("float-quantized", {"type": "float", "num_bits": 8, "strategy": "channel"}),
    "FP8 by block": (
        "float-quantized",
        {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [128, 128]},
    ),
}


def logits_of(folder, prompts=PROMPTS, num_tokens=1, **settings):
    runner = open_runner(folder, **settings)
    assert runner.ready.warnings == ()
    return generate(runner, prompts, num_tokens)[1]


def write_changed(source, target, tensors, quantization_config=None):
    shutil.copytree(source, target)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, target / "model.safetensors")
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": quantization_config}
    (target / "config.json").write_text(json.dumps(config))
    return target


def compress(tmp_path, layout, weights):
    """By the compressed-tensors library. Returns the checkpoint and its dense twin."""
    source = write_tiny_model(tmp_path / "source", "llama", **SIZES)
    model, twin = load_oracle(source), load_file(source / "model.safetensors")
    groups = {"all": {"targets": ["Linear"], "weights": weights, "format": layout}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"], format=layout))
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            arguments, matrix = module.quantization_scheme.weights, module.weight.data
            rows, columns = (*module.weight_scale.shape, 1)[:2]
            blocks = matrix.view(rows, -1, columns, matrix.shape[1] // columns)
            scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments)
            module.weight_scale.data = scale.half().float().view_as(module.weight_scale)
            if hasattr(module, "weight_zero_point"):
                module.weight_zero_point.data = zero.view_as(module.weight_zero_point)
            zero = getattr(module, "weight_zero_point", None)
            twin[f"{name}.weight"] = fake_quantize(matrix, module.weight_scale.data, zero, arguments)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=layout)
    compressor.compress_model(model)
    folder = write_changed(source, tmp_path / "model", model.state_dict())
    compressor.update_config(folder)
    return folder, write_changed(source, tmp_path / "twin", twin)


def to_fp8(tmp_path, family, block):
    """As Qwen and Mistral publish them: blocks that the layers need not fill, or one scalar."""
    source = write_tiny_model(tmp_path / "source", family, **SIZES | {"intermediate_size": 176})
    tensors, twin = load_file(source / "model.safetensors"), load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        matrix, (height, width) = tensors[name], block or tensors[name].shape
        grid = torch.rand(-(-len(matrix) // height), -(-matrix.shape[1] // width), generator=torch.manual_seed(0))
        grid = (1 + grid) / 500
        scales = grid.repeat_interleave(height, 0).repeat_interleave(width, 1)[: len(matrix), : matrix.shape[1]]
        tensors[name] = (matrix / scales).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"], twin[name] = grid if block else grid[0, 0], tensors[name].float() * scales
    config = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block, "activation_scheme": "dynamic"}
    return write_changed(source, tmp_path / "model", tensors, config), write_changed(source, tmp_path / "twin", twin)


def check_against_twin(folder, twin, monkeypatch, tolerance=2e-4):
    expected, together = logits_of(twin, kernels="reference"), logits_of(folder, num_tokens=3)
    torch.testing.assert_close(together[:, :1], expected, atol=tolerance, rtol=0)
    assert torch.equal(logits_of(folder, PROMPTS[-1:], 3, max_batch_tokens=7, threads=1)[0], together[-1])
    check_sizes(make_load(folder))

    parts, barrier = [None] * 2, threading.Barrier(2, timeout=60)
    monkeypatch.setattr(runner_module, "join_group", lambda load, *_: Group(ThreadRank(load.rank, parts, barrier)))
    load = make_load(folder, kernels="reference", tensor_parallel=2)

    def run_rank(rank):
        return generate(runner_module.ModelRunner(replace(load, rank=rank), lambda line: None), PROMPTS, 1)[1]

    with ThreadPoolExecutor(2) as threads:
        for logits in threads.map(run_rank, range(2)):
            torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)


def held_weights(load):
    rounding = Rounding.of(load.settings.quantization, load.decoder)
    return read_weights(CpuKernels(1), load.decoder, Checkpoint(Path(load.folder), print), rounding=rounding)


def check_sizes(load):
    """The layers stay packed, and the checks before a start know that."""
    held_bytes = Contents(held_weights(load)).num_bytes
    assert declared_weight_bytes(load, 4) == pytest.approx(held_bytes, rel=0.15)
    assert Contents(load_blank_weights(load, CpuKernels(1))).num_bytes == pytest.approx(held_bytes, rel=0.05)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_compressed_tensors_checkpoint(tmp_path, monkeypatch, scheme):
    check_against_twin(*compress(tmp_path, *SCHEMES[scheme]), monkeypatch, 5e-3 if scheme == "W8A8" else 2e-4)


@pytest.mark.parametrize(("family", "block"), [("qwen3", [128, 128]), ("qwen3_moe", [128, 128]), ("mistral3", None)])
def test_an_fp8_checkpoint(tmp_path, monkeypatch, family, block):
    check_against_twin(*to_fp8(tmp_path, family, block), monkeypatch)


def test_scales_that_do_not_fit_the_config_are_named(tmp_path):
    folder, _ = to_fp8(tmp_path, "llama", [128, 128])
    (folder / "config.json").write_text((folder / "config.json").read_text().replace("[128, 128]", "[64, 64]"))
    with pytest.raises(ModelError, match=r"q_proj.weight_scale_inv has the shape \[2, 2\], which does not fit"):
        open_runner(folder)


def compressed(layout="pack-quantized", weights=INT4, **others):
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"a": {"weights": weights}},
    } | others


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        ({"quant_method": "fp8", "fmt": "e5m2"}, "FP8 format 'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, r"block size \[128\]"),
        (compressed("nvfp4-pack-quantized", {"type": "float", "num_bits": 4}), "float weights of 4 bits"),
        (compressed(weights=INT4 | {"num_bits": 8}), "int weights of 8 bits by group"),
        (compressed("int-quantized", {"strategy": "channel", "symmetric": False}), "int weights of 8 bits"),
        (compressed(transform_config={"config_groups": {"u": {}}}), "transform_config"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
        (compressed(config_groups=None), "unusable config_groups"),
        (compressed(config_groups={"a": {"weights": INT4}, "b": {"weights": INT4 | {"group_size": 64}}}), "2 schemes"),
    ],
)
def test_a_scheme_that_would_be_misread_is_refused(stored, cause):
    with pytest.raises(ModelError, match=cause):
        parse_quantization({"quantization_config": stored})


@pytest.mark.parametrize(("quantization", "most"), [("w8a8", 0.05), ("int4", 0.5)])
@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe", "gpt_oss"])
def test_rounding_at_load_stays_close_and_gives_the_same_bits_in_any_batch(tmp_path, family, quantization, most):
    folder = write_tiny_model(tmp_path, family, dtype=torch.float32)
    exact, together = logits_of(folder), logits_of(folder, num_tokens=3, quantization=quantization)
    assert 0 < (together[:, :1] - exact).norm() < most * exact.norm()
    on_floats = logits_of(folder, quantization=quantization, kernels="reference")
    assert 0 < (together[:, :1] - on_floats).norm() < 0.05 * exact.norm()
    alone = logits_of(folder, PROMPTS[-1:], 3, quantization=quantization, max_batch_tokens=7, threads=1)
    assert torch.equal(alone[0], together[-1])


@pytest.mark.parametrize("quantization", ["w8a8", "int4"])
def test_rounded_layers_take_what_was_declared_and_come_back_from_the_cache(tmp_path, quantization):
    load = make_load(write_tiny_model(tmp_path, "llama", **SIZES), quantization=quantization)
    check_sizes(load)
    contents = Contents(held_weights(load))
    contents.write(tmp_path / "cached", "key")
    again = Contents(PackedFile(tmp_path / "cached").read(Arena().take, 1, lambda done: None))
    assert contents.tensors.keys() == again.tensors.keys()
    assert all(torch.equal(tensor, again.tensors[name]) for name, tensor in contents.tensors.items())


@pytest.mark.parametrize(("method", "desc_act"), [("awq", False), ("gptq", True)])
def test_an_int4_checkpoint_takes_integer_matmuls_only_when_asked(tmp_path, method, desc_act):
    source = write_tiny_model(tmp_path / "source", "llama", **SIZES)
    folder = quantize_checkpoint(source, tmp_path / "model", method, 128, desc_act=desc_act)
    exact, fast = logits_of(folder), logits_of(folder, quantization="int4")
    torch.testing.assert_close(exact, logits_of(folder, kernels="reference"), atol=2e-4, rtol=0)
    assert 1e-3 < (fast - exact).norm() / exact.norm() < 0.03
    with pytest.raises(ModelError, match="quantization is w8a8, but the checkpoint is already quantised"):
        open_runner(folder, quantization="w8a8")
