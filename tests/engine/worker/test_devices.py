"""From the settings to a GPU: parsing them, choosing a number type, and one engine for each card."""

import asyncio
import os

import pytest
import torch

from headrace.bridge.errors import InvalidSettings, ModelError
from headrace.bridge.settings import EngineSettings, Settings
from headrace.bridge.shared.home import Home
from headrace.engine import gpus
from headrace.engine.claims import Claim
from headrace.engine.models.families import decoder_spec
from headrace.engine.worker.devices import choose_dtype
from support.checkpoints import write_tiny_llama
from support.cuda_stand_in import environment
from support.steps import open_runner

IMPATIENT = {"linger": 0.01, "drain_timeout": 0.01}


@pytest.mark.parametrize(("value", "expected"), [("2, 0", (2, 0)), ("1", (1,)), (0, (0,)), ([3, 1], (3, 1))])
def test_devices_are_a_list_or_comma_separated(value, expected):
    assert Settings.load({}, {"HEADRACE_DEVICES": value}).for_engine().devices == expected


@pytest.mark.parametrize(
    "keywords",
    [
        {"devices": "0,0"},
        {"devices": "-1"},
        {"devices": "first"},
        {"devices": [0], "device": "cpu"},
        {"dtype": "int8"},
        {"gpu_memory_utilization": 1.5},
    ],
)
def test_a_bad_setting_is_named(keywords):
    with pytest.raises(InvalidSettings, match=next(iter(keywords))):
        Settings.load(keywords)


@pytest.mark.parametrize(
    ("stored", "setting", "expected"),
    [
        (torch.bfloat16, "auto", torch.bfloat16),
        (torch.float16, "auto", torch.float16),
        (torch.float32, "auto", torch.float16),
        (torch.bfloat16, "float16", torch.float16),
        (torch.float32, "bfloat16", torch.bfloat16),
    ],
)
def test_the_type_follows_the_weights_whatever_the_config_says(tmp_path, stored, setting, expected):
    spec = decoder_spec(write_tiny_llama(tmp_path, dtype=stored, shards=2, torch_dtype="bfloat16"))
    assert choose_dtype(EngineSettings(dtype=setting), spec, torch.device("cuda")) == expected


def test_the_cpu_says_that_it_ignores_dtype(tiny_model):
    runner = open_runner(tiny_model, kernels="reference", dtype="float16")
    assert runner.ready.warnings == ("dtype is float16, but the CPU computes in float32.",)


def test_callers_that_see_other_gpus_get_another_engine(tmp_path, monkeypatch):
    homes = set()
    for visible in ("0", "1", "0"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        homes.add(Home.of(Settings(runtime_dir=str(tmp_path))))
    assert len(homes) == 2


def test_the_build_of_torch_is_known_without_importing_it():
    assert gpus.torch_has_cuda() == (torch.version.cuda is not None)


@pytest.fixture
def claim(tmp_path, monkeypatch):
    """Takes a claim on a host with two GPUs."""
    for name, value in environment(count=2).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(gpus, "torch_has_cuda", lambda: True)

    def claim(visible="0,1", report=lambda line: None, **settings):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        claim = Claim(tmp_path, EngineSettings(**settings))
        asyncio.run(claim.wait(report))
        return claim

    return claim


def test_a_gpu_is_not_shared_under_any_index_or_model(claim):
    first = claim(model="a", devices=(1,))
    with pytest.raises(ModelError, match=f"GPU 0 is held by the engine with pid {os.getpid()}.* after 0.02 s"):
        claim(visible="1", model="b", **IMPATIENT)
    assert first.is_wanted


@pytest.mark.parametrize("other", [{"devices": (1,)}, {"visible": "1"}, {"device": "cpu"}, {"visible": ""}])
def test_engines_on_other_devices_do_not_compete(claim, other):
    first = claim()
    second = claim(**other, **IMPATIENT)
    assert not first.is_wanted
    assert not second.is_wanted


def test_a_new_engine_names_the_old_one_and_takes_over_when_it_leaves(claim):
    old, seen = [claim()], []
    new = claim(model="b", report=lambda line: seen.append((line, old.pop().is_wanted)))
    assert seen == [(f"waiting for the engine with pid {os.getpid()}, which holds GPU 0", True)]
    assert not new.is_wanted
    with pytest.raises(ModelError):
        claim(**IMPATIENT)
