"""Each family against transformers: on every back end, split over ranks, and with real weights."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from headrace.engine.checkpoints.download import fetch_snapshot
from headrace.engine.checkpoints.families import FAMILIES, decoder_spec
from headrace.engine.worker import model_runner as runner_module
from headrace.engine.worker.ranks import Group
from headrace.kernels.cuda import TritonKernels
from headrace.kernels.selftest import SelfTest
from support.checkpoints import write_tiny_model
from support.family_layouts import WINDOW, every_family
from support.steps import (
    BACK_ENDS,
    ThreadRank,
    generate,
    load_oracle,
    make_load,
    make_row,
    open_runner,
    oracle_logits,
    random_prompt,
    run,
    write_with_oracle,
)
from support.triton_interpreter import INTERPRETED

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LONG_ROPE = {
    "partial_rotary_factor": 0.75,
    "sliding_window": None,
    "rope_scaling": {"type": "su", "short_factor": [1, 1.1, 1.2, 1.3, 1.5, 2], "long_factor": [1, 2, 3, 5, 9, 20]},
}
VARIANTS = {family: (family, {}) for family in FAMILIES} | {
    "qwen2-yarn": ("qwen2", {"rope_scaling": YARN}),
    "qwen2-window": ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen3-biases": ("qwen3", {"attention_bias": True}),
    "mistral-layer-types": ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
    "phi3-short-rope": ("phi3", LONG_ROPE | {"original_max_position_embeddings": 256}),
    "qwen2_moe-window": ("qwen2_moe", {"use_sliding_window": True, "sliding_window": WINDOW, "mlp_only_layers": []}),
    "qwen3_moe-sparse-step": ("qwen3_moe", {"decoder_sparse_step": 2, "norm_topk_prob": False}),
    "glm4_moe-one-group": ("glm4_moe", {"n_group": 1, "topk_group": 1, "use_qk_norm": False}),
    "gpt_oss-unquantised": ("gpt_oss", {"quantization_config": None}),
    "lfm2-no-biases": ("lfm2", {"conv_bias": False}),
}
PROMPTS = [random_prompt(length, seed=length) for length in (1, WINDOW, 45)]


def check_against(oracle, prompts, answers, logits, tolerance=2e-4):
    for prompt, answer, ours in zip(prompts, answers, logits, strict=True):
        expected = oracle_logits(oracle, prompt, answer)
        torch.testing.assert_close(ours.cpu(), expected, atol=tolerance, rtol=0)
        assert (expected.amax(-1) - expected[range(len(answer)), answer]).max() < tolerance


@pytest.mark.parametrize(("family", "options"), VARIANTS.values(), ids=VARIANTS)
def test_the_reference_and_the_cpu_match_transformers(tmp_path, family, options):
    folder, oracle = write_with_oracle(tmp_path, family, **options)
    for kernels in BACK_ENDS:
        runner = open_runner(folder, kernels=kernels, max_batch_tokens=29)
        assert runner.self_test.warnings == ()
        answers, logits = generate(runner, PROMPTS, 4)
        check_against(oracle, PROMPTS, answers, logits)
        # With no scores asked for, the output layer may be screened.
        assert run(runner, make_row(PROMPTS[1] + answers[1][:-1], num_samples=4)) == answers[1]


@pytest.mark.full
@pytest.mark.parametrize("family", FAMILIES)
def test_triton_matches_transformers(tmp_path, monkeypatch, family):
    folder, oracle = write_with_oracle(tmp_path, family)
    if INTERPRETED:
        monkeypatch.setattr(runner_module, "open_back_end", lambda *_: TritonKernels("cpu", torch.float32))
        # The self-test would take longer than the model, and would hide a fault behind the reference.
        monkeypatch.setattr(runner_module, "checked", lambda kernels, *_: (kernels, SelfTest((), (), True, False)))
    runner = open_runner(folder, **({} if INTERPRETED else {"device": "cuda", "dtype": "float16"}))
    assert runner.ready.kernels == "triton"
    if not INTERPRETED:  # only there did the self-test run, and could the reference stand in for a kernel
        assert runner.self_test.warnings == ()
    prompts = [random_prompt(WINDOW + 3)]
    check_against(oracle, prompts, *generate(runner, prompts, 2), tolerance=2e-4 if INTERPRETED else 0.1)


def test_long_rope_takes_its_long_factors_when_max_model_len_passes_the_original_context(tmp_path):
    folder, oracle = write_with_oracle(tmp_path, "phi3", original_max_position_embeddings=32, **LONG_ROPE)
    for max_model_len, prompts in ((32, PROMPTS[1:2]), (64, PROMPTS[2:])):
        runner = open_runner(folder, kernels="reference", max_model_len=max_model_len)
        check_against(oracle, prompts, *generate(runner, prompts, 4))


@pytest.mark.parametrize(
    ("family", "old", "new"),
    [("gpt2", "", "transformer."), ("gemma3", "language_model.model.", "model.language_model.")],
)
def test_the_other_layout_of_keys_gives_the_same_logits(tmp_path, family, old, new):
    path = write_tiny_model(tmp_path, family) / "model.safetensors"
    _, before = generate(open_runner(tmp_path, kernels="reference"), PROMPTS, 1)
    save_file({name.replace(old, new, 1): tensor.clone() for name, tensor in load_file(path).items()}, path)
    _, after = generate(open_runner(tmp_path, kernels="reference"), PROMPTS, 1)
    assert torch.equal(before, after)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe", "mixtral", "granitemoe", "gemma4", "mistral3"])
def test_a_model_that_transformers_saved_again_gives_the_same_logits(tmp_path, family):
    folder, oracle = write_with_oracle(tmp_path, family)
    oracle.save_pretrained(tmp_path / "saved")
    before, after = (
        generate(open_runner(each, kernels="reference"), PROMPTS, 1)[1] for each in (folder, tmp_path / "saved")
    )
    assert torch.equal(before, after)


@pytest.mark.parametrize("family", every_family())
def test_the_bits_are_the_same_alone_and_in_other_chunks(tmp_path, family):
    folder = write_tiny_model(tmp_path, family)
    _, together = generate(open_runner(folder), PROMPTS, 3)
    _, alone = generate(open_runner(folder, max_batch_tokens=7, threads=1), PROMPTS[-1:], 3)
    assert torch.equal(together[-1], alone[0])


@pytest.mark.parametrize("size", [pytest.param(2, marks=pytest.mark.full), 4])
@pytest.mark.parametrize("family", every_family())
def test_ranks_give_the_logits_of_one(tmp_path, monkeypatch, family, size):
    folder = write_tiny_model(tmp_path, family, vocab_size=323)
    answers, logits = generate(open_runner(folder, kernels="reference"), PROMPTS[-1:], 2)
    parts, barrier = [None] * size, threading.Barrier(size, timeout=60)
    monkeypatch.setattr(runner_module, "join_group", lambda load, *_: Group(ThreadRank(load.rank, parts, barrier)))
    load = make_load(folder, kernels="reference", tensor_parallel=size)

    def run_rank(rank):
        return generate(runner_module.ModelRunner(replace(load, rank=rank), lambda line: None), PROMPTS[-1:], 2)

    with ThreadPoolExecutor(size) as threads:
        for split_answers, split_logits in threads.map(run_rank, range(size)):
            torch.testing.assert_close(split_logits, logits, atol=1e-4, rtol=0)
            assert split_answers == answers


TEXTS = [
    "The river turned the wheel of the mill, and",
    "def fibonacci(n):\n",
    "1, 1, 2, 3, 5, 8,",
    "The three largest cities of Japan are",
    "Question: Why is the sky blue?\nAnswer:",
    "Il était une fois, dans un petit village au bord de la mer,",
    "SELECT name, COUNT(*) FROM orders",
    "To bake bread you need flour, water, salt and yeast. First,",
    '{"name": "Ada Lovelace", "born":',
    "水は百度で",
]


@pytest.mark.full
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "name",
    ["ibm-granite/granite-3.1-1b-a400m-instruct", "allenai/OLMo-2-0425-1B-Instruct", "HuggingFaceTB/SmolLM3-3B"],
)
def test_real_weights_give_the_greedy_tokens_of_transformers(name):
    folder = fetch_snapshot(name, print, decoder_spec)
    prompts = AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids
    runner = open_runner(folder, num_blocks=40, max_model_len=64)
    assert (runner.ready.kernels, runner.ready.warnings) == ("cpu", ())
    answers, logits = generate(runner, prompts, 24)
    del runner  # or both copies of the weights would be in memory
    oracle = load_oracle(folder)
    for prompt, answer, ours in zip(prompts, answers, logits, strict=True):
        expected = oracle_logits(oracle, prompt, answer)
        assert expected.argmax(-1).tolist() == answer
        torch.testing.assert_close(ours, expected, atol=2e-3, rtol=0)


@pytest.mark.full
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-1.7B-Instruct"])
def test_real_weights_match_transformers(name):
    folder = fetch_snapshot(name, print, decoder_spec)
    prompts = AutoTokenizer.from_pretrained(folder)(TEXTS[:3]).input_ids
    runner = open_runner(folder, num_blocks=8, max_model_len=64)
    assert runner.ready.kernels == "cpu"
    answers, logits = generate(runner, prompts, 4)
    del runner  # or both copies of the weights would be in memory
    check_against(load_oracle(folder), prompts, answers, logits, tolerance=2e-3)
