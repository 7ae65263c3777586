"""Whole AWQ and GPTQ checkpoints, against dense twins that hold the weights which their codes stand for."""

import shutil
from unittest import mock

import pytest
import torch
from tokenizers import Tokenizer

from headrace.engine.checkpoints.download import fetch_snapshot
from headrace.engine.checkpoints.families import decoder_spec
from headrace.engine.worker import model_runner as runner_module
from headrace.kernels.selftest import SelfTest
from support.checkpoints import SMOLLM, write_tiny_llama
from support.cuda_stand_in import stand_in
from support.quantized import quantize_checkpoint
from support.steps import BACK_ENDS, generate, make_row, open_runner, random_prompt, run_for_logits

LAYOUTS = {
    "awq": {"method": "awq"},
    "awq with dense layers": {"method": "awq", "group_size": 64, "keep_dense": ["o_proj", "layers.1.mlp"]},
    "old gptq": {"method": "gptq", "group_size": -1, "sym": True, "zero_biases": True},
    "gptq with desc_act": {"method": "gptq", "desc_act": True},
    "gptq_v2": {"method": "gptq_v2"},
}
PROMPTS = [random_prompt(length, seed=length) for length in (1, 19, 40)]


@pytest.fixture(autouse=True)
def without_the_self_test():
    """It has its own tests, and would take most of the time of these."""
    passed = SelfTest((), (), is_deterministic=True, can_capture=True)
    with mock.patch.object(runner_module, "checked", lambda kernels, shapes, report: (kernels, passed)):
        yield


def quantised_and_twin(source, folder, **layout):
    return quantize_checkpoint(source, folder / "int4", twin_folder=folder / "twin", **layout), folder / "twin"


@pytest.mark.parametrize("kernels", BACK_ENDS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_checkpoint_gives_its_twins_logits_and_tokens(tmp_path, layout, kernels):
    source = write_tiny_llama(tmp_path / "dense", dtype=torch.float16, attention_bias=True)
    (tokens, logits), (twin_tokens, twin_logits) = (
        generate(open_runner(folder, kernels=kernels, threads=1), PROMPTS, 8)
        for folder in quantised_and_twin(source, tmp_path, **LAYOUTS[layout])
    )
    torch.testing.assert_close(logits, twin_logits, atol=1e-4, rtol=0)
    assert tokens == twin_tokens


@pytest.mark.parametrize("layout", ["awq", pytest.param("gptq with desc_act", marks=pytest.mark.full)])
def test_the_triton_kernels_give_the_twins_logits_and_tokens(tmp_path, layout):
    sizes = {"num_hidden_layers": 1, "intermediate_size": 80, "num_attention_heads": 2, "num_key_value_heads": 1}
    source = write_tiny_llama(tmp_path / "dense", dtype=torch.float16, attention_bias=True, **sizes)
    quantised, twin = quantised_and_twin(source, tmp_path, **LAYOUTS[layout])
    prompt = random_prompt(7)
    ((first, second),), expected = generate(open_runner(twin, kernels="reference", threads=1), [prompt], 2)
    with stand_in():
        runner = open_runner(
            quantised, device="cuda", num_blocks=2, max_model_len=16, max_running=1, max_batch_tokens=8
        )
        assert runner.ready.kernels == "triton"
        rows = make_row(prompt, blocks=[1]), make_row([first], len(prompt), blocks=[1])
        for row, token, twin_logits in zip(rows, (first, second), expected[0], strict=True):
            samples, logits = run_for_logits(runner, row)
            torch.testing.assert_close(logits.cpu()[0], twin_logits, atol=0.05, rtol=0)  # of float16 activations
            assert samples == [token]


def packed_bytes(runner):
    """Of the CPU back end's matrices: those of the layers, and those of the embedding and the head."""
    weights = runner.decoder._model.weights
    layers = [matrix for name, matrix in weights.items() if name.endswith((".qkv", ".up", ".out"))]
    ends = weights["0.tokens"], weights[f"{len(runner.decoder._model.blocks) - 1}.output"].matrix
    tables = {id(matrix): matrix for matrix in ends}.values()
    return tuple(sum(matrix.weights.nbytes for matrix in matrices) for matrices in (layers, tables))


@pytest.mark.full
@pytest.mark.parametrize("layout", [{"method": "awq"}, {"method": "gptq", "desc_act": True}], ids=["awq", "gptq"])
def test_a_real_model_gives_its_twins_tokens_in_under_half_the_memory(tmp_path, layout):
    source = fetch_snapshot(SMOLLM, print, decoder_spec)
    dense_layers, dense_tables = packed_bytes(open_runner(source))
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    texts = ["The capital of France is", "def fibonacci(n):\n    ", "Once upon a time, in a village under the hills,"]
    prompts = [tokenizer.encode(text).ids for text in texts]
    quantised, twin = quantised_and_twin(source, tmp_path, group_size=64, **layout)

    twin_tokens, twin_logits = generate(open_runner(twin), prompts, 16)
    shutil.rmtree(twin)  # half a gigabyte
    runner = open_runner(quantised)
    tokens, logits = generate(runner, prompts, 16)

    torch.testing.assert_close(logits, twin_logits, atol=1e-3, rtol=0)
    assert tokens == twin_tokens
    layers, tables = packed_bytes(runner)
    assert layers / dense_layers == 4.5 / 16
    assert (layers + tables) / (dense_layers + dense_tables) < 0.5
