"""quantization="int8", against dense twins that hold the weights which the codes stand for."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace.bridge.errors import InvalidSettings, ModelError
from headrace.bridge.settings import Settings
from headrace.engine.doctor.blanks import load_blank_weights
from headrace.engine.doctor.fit import fit_on_cpu
from headrace.engine.worker.loading import load_weights
from headrace.engine.worker.preflight import rank_weight_bytes
from headrace.engine.worker.weights.checkpoint import Checkpoint
from headrace.engine.worker.weights.packed_file import Contents
from headrace.kernels.layer_weights import Int8Weight, Weight
from headrace.kernels.reference import ReferenceKernels
from support.checkpoints import write_tiny_llama, write_tiny_model
from support.cuda_stand_in import stand_in
from support.faults import rig
from support.steps import BACK_ENDS, generate, make_load, make_row, open_runner, random_prompt, run_for_logits

PROMPTS = [random_prompt(length, seed=length) for length in (1, 19, 40)]


def rounded(matrix):
    scales = matrix.float().abs().amax(1, keepdim=True) / 127
    return (matrix.float() / scales).round() * scales


def write_twin(folder, **options):
    """The head is stored apart even if the config is tied, as a fine-tune may have it."""
    path = write_tiny_llama(folder, **options) / "model.safetensors"
    tensors = load_file(path)
    tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])
    linears = {name: rounded(each) for name, each in tensors.items() if name.endswith(("proj.weight", "head.weight"))}
    save_file({name: tensor.clone() for name, tensor in (tensors | linears).items()}, path)
    return folder


@pytest.mark.parametrize("kernels", BACK_ENDS)
@pytest.mark.parametrize(
    "options",
    [{"tied": True}, {"tied": True, "store_lm_head": True}, {"attention_bias": True, "mlp_bias": True}],
    ids=str,
)
def test_it_gives_the_twins_logits_and_tokens(tmp_path, options, kernels):
    source, twin = write_tiny_llama(tmp_path / "source", **options), write_twin(tmp_path / "twin", **options)
    runner = open_runner(source, quantization="int8", kernels=kernels, threads=1)
    assert runner.ready.warnings == () and runner.ready.kernels == {"auto": "cpu"}.get(kernels, kernels)
    tokens, logits = generate(runner, PROMPTS, 4)
    twin_tokens, twin_logits = generate(open_runner(twin, kernels="reference", threads=1), PROMPTS, 4)
    torch.testing.assert_close(logits, twin_logits, atol=1e-4 if kernels == "reference" else 3e-3, rtol=0)
    assert tokens == twin_tokens


@pytest.mark.full
def test_the_triton_kernels_pass_the_self_test_and_give_the_twins_logits(tmp_path):
    sizes = {"num_hidden_layers": 1, "intermediate_size": 80, "num_attention_heads": 2, "num_key_value_heads": 1}
    options = {"dtype": torch.float16, "attention_bias": True, **sizes}
    source, twin = write_tiny_llama(tmp_path / "source", **options), write_twin(tmp_path / "twin", **options)
    prompt, limits = random_prompt(7), {"num_blocks": 2, "max_model_len": 16, "max_running": 1, "max_batch_tokens": 8}
    (tokens,), expected = generate(open_runner(twin, kernels="reference", threads=1), [prompt], 1)
    with stand_in():
        runner = open_runner(source, device="cuda", quantization="int8", **limits)
        assert (runner.ready.kernels, runner.self_test.warnings) == ("triton", ())
        samples, logits = run_for_logits(runner, make_row(prompt, blocks=[1]))
        torch.testing.assert_close(logits.cpu(), expected[0], atol=0.05, rtol=0)  # of float16 activations
        assert samples == tokens


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.full)])
def test_an_answer_does_not_depend_on_its_company(tiny_model, size):
    sampling = {"max_tokens": 8, "ignore_eos": True, "temperature": 1.0, "seed": 3, "logprobs": True}
    settings = {"quantization": "int8", "tensor_parallel": size, "max_batch_tokens": 48, "prefix_cache": False}
    with rig(tiny_model, bridge="thread", device="cpu", **settings) as engine:
        alone = [engine.llm.generate(prompt, **sampling).logprobs for prompt in PROMPTS]
        crowd = [engine.llm.submit(prompt, **sampling) for prompt in PROMPTS * 8]
        assert [future.result().logprobs for future in crowd] == alone * 8
    _, plain = generate(open_runner(tiny_model, kernels="reference"), PROMPTS, 1)
    for (first, *_), (logits,) in zip(alone, plain, strict=True):
        assert 1e-5 < abs(first.logprob - logits.log_softmax(0)[first.token_id]) < 0.2


@pytest.mark.parametrize(("family", "size"), [("llama", 1), ("llama", 2), ("gpt2", 1), ("gemma2", 1)])
def test_the_memory_checks_count_what_is_loaded(tmp_path, family, size):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "dtype": torch.float32}
    folder = write_tiny_llama(tmp_path, **sizes) if family == "llama" else write_tiny_model(tmp_path, family, **sizes)
    load = make_load(folder, quantization="int8", tensor_parallel=size, max_model_len=1)
    weights = load_weights(load, ReferenceKernels(), Checkpoint(folder, print), print)
    (output,) = (value for name, value in weights.items() if name.endswith(".output"))
    assert isinstance(weights["0.tokens"], Weight) and isinstance(output.matrix, Int8Weight)
    loaded = Contents(weights).num_bytes
    counted = rank_weight_bytes(load, folder, torch.device("cpu"))
    assert counted == pytest.approx(loaded, rel=0.02)
    assert fit_on_cpu(load, SimpleNamespace(dtype=torch.float32, cache_dtype=torch.float32)).weight_bytes == counted
    blank = load_blank_weights(load, ReferenceKernels())
    assert blank["2.up"].codes.shape == weights["2.up"].codes.shape


def test_a_quantised_checkpoint_is_refused(tmp_path):
    folder = write_tiny_llama(tmp_path, quantization_config={"quant_method": "awq"})
    with pytest.raises(ModelError, match=r"already quantised \(AWQ.*Leave quantization unset"):
        open_runner(folder, quantization="int8")


def test_other_kinds_are_refused():
    with pytest.raises(InvalidSettings, match="quantization"):
        Settings.load({"quantization": "int2"})
