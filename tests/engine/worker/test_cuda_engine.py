"""The whole engine in real processes, with its worker on the stand-in for a card."""

import os
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

from support.checkpoints import write_tiny_llama
from support.cuda_stand_in import environment
from support.faults import rig
from support.steps import load_oracle, oracle_logits, random_prompt

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

PROMPTS = [random_prompt(length, seed=length) for length in (3, 19, 6)]
NEAR_TIE = 0.05
SETTINGS = {"max_running": 4, "max_batch_tokens": 16, "max_model_len": 32, "stall_timeout": 60, "recovery_timeout": 600}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    return str(write_tiny_llama(tmp_path_factory.mktemp("model"), dtype=torch.float16, **sizes))


@pytest.fixture(scope="module")
def engine(model):
    with mock.patch.dict(os.environ, environment(count=2)), rig(model, devices=[1], **SETTINGS) as engine:
        engine.llm.start()
        engine.wait_for(timeout_s=600, state="ready")
        yield engine


def answers(engine, prompts, **sampling):
    futures = [engine.llm.submit(prompt, max_tokens=4, **sampling) for prompt in prompts]
    return [list(future.result().token_ids) for future in futures]


def test_it_gives_the_references_tokens_without_a_warning(engine, model):
    oracle = load_oracle(model)
    for prompt, answer in zip(PROMPTS, answers(engine, PROMPTS, temperature=0), strict=True):
        logits = oracle_logits(oracle, prompt, answer)
        assert (logits.max(-1).values - logits[range(4), answer]).max() < NEAR_TIE
    status = engine.status()
    assert (status.workers[0].device, status.warnings, status.restarts) == ("cuda:1", (), 0)
    assert not any("torch" in region.path for region in psutil.Process(status.pid).memory_maps())


def test_a_lack_of_memory_keeps_the_worker_and_a_cuda_error_replaces_it(engine):
    def answer(**faults):
        engine.faults.set(**faults)
        return answers(engine, PROMPTS[2:], temperature=1.0, seed=3, frequency_penalty=1.0)

    expected, before = answer(), engine.status()
    assert answer(memory_for_tokens=3) == expected
    assert engine.faults.step_sizes()[0] > 3
    assert engine.status().workers == before.workers

    assert answer(once="cuda") == expected
    after = engine.status()
    assert (after.restarts, after.kv_blocks_total, after.warnings) == (before.restarts + 1, before.kv_blocks_total, ())
    (log,) = Path(engine.settings.runtime_dir).glob("engine-*/engine.log")
    assert "lost the worker: AcceleratorError: CUDA error: an illegal memory access" in log.read_text()
