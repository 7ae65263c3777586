import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace.engine.checkpoints.families import decoder_spec
from headrace.engine.worker.model.loader import read_weights
from headrace.engine.worker.weights.checkpoint import Checkpoint
from headrace.kernels.reference import ReferenceKernels
from support.checkpoints import EOS_TOKEN_ID, write_tiny_llama
from support.steps import BACK_ENDS, generate, load_oracle, open_runner, oracle_logits, random_prompt

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
CHECKPOINTS = {
    "bfloat16": {},
    "float16": {"dtype": torch.float16},
    "float32": {"dtype": torch.float32},
    "sharded": {"shards": 3},
    "tied": {"tied": True},
    "tied-with-head": {"tied": True, "store_lm_head": True},
    "tied-in-config-alone": {"tie_word_embeddings": True},
    "attention-bias": {"attention_bias": True},
    "mlp-bias": {"mlp_bias": True},
    "wide-heads": {"head_dim": 32},
    "no-kv-heads-key": {"num_key_value_heads": None},
    "one-layer": {"num_hidden_layers": 1},
    "odd-sizes": {"hidden_size": 60, "num_attention_heads": 6, "intermediate_size": 101, "vocab_size": 333},
    "large-eps": {"rms_norm_eps": 0.1},
    "linear-rope": {"rope_scaling": {"type": "linear", "factor": 3.0}},
    "llama3-rope": {"rope_scaling": LLAMA3},
    "rope-parameters": {"rope_theta": None, "rope_parameters": LLAMA3 | {"rope_theta": 500.0}},
}


@pytest.mark.parametrize("kernels", BACK_ENDS)
@pytest.mark.parametrize("options", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_logits_and_greedy_tokens_match_transformers(tmp_path, options, kernels):
    folder = write_tiny_llama(tmp_path, **options)
    prompts = [random_prompt(length, seed=length) for length in (1, 16, 75)]
    answers, logits = generate(open_runner(folder, kernels=kernels, max_batch_tokens=29), prompts, 6)
    oracle = load_oracle(folder)
    for prompt, answer, ours in zip(prompts, answers, logits, strict=True):
        expected = oracle_logits(oracle, prompt, answer)
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)
        assert answer == expected.argmax(-1).tolist()


def is_tied(weights):
    (output,) = (value for name, value in weights.items() if name.endswith(".output"))
    return output.matrix is weights["0.tokens"]


@pytest.mark.parametrize("store_lm_head", [False, True])
def test_tied_weights_are_packed_once(tmp_path, store_lm_head):
    folder = write_tiny_llama(tmp_path, tied=True, store_lm_head=store_lm_head)
    weights = read_weights(ReferenceKernels(), decoder_spec(folder), Checkpoint(folder, print))
    assert is_tied(weights)


def test_a_tied_model_may_store_its_head_alone(tmp_path):
    path = write_tiny_llama(tmp_path, tied=True, store_lm_head=True) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    table = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, path)
    weights = read_weights(ReferenceKernels(), decoder_spec(tmp_path), Checkpoint(tmp_path, print))
    assert is_tied(weights) and torch.equal(weights["0.tokens"].matrix, table.float())


def test_tensors_that_the_decoder_has_no_use_for_are_ignored(tmp_path, tiny_model):
    path = write_tiny_llama(tmp_path) / "model.safetensors"
    extra = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8), "step": torch.tensor(7)}
    save_file({name: tensor.clone() for name, tensor in load_file(path).items()} | extra, path)
    ours, plain = (generate(open_runner(f, kernels="reference"), [[5, 6]], 4)[0] for f in (tmp_path, tiny_model))
    assert ours == plain


@pytest.mark.parametrize("tied", [False, True])
def test_the_tiny_model_gives_answers_that_tell_prompts_apart(tmp_path, tied):
    """Tests all over the suite would pass by accident on a model that repeats itself."""
    prompt = random_prompt(24)
    runner = open_runner(write_tiny_llama(tmp_path, tied=tied), kernels="reference")
    (answer, other), _ = generate(runner, [prompt, [prompt[0] + 1, *prompt[1:]]], 48)
    assert answer != other
    assert len(set(answer)) > 20
    assert EOS_TOKEN_ID not in answer + other
