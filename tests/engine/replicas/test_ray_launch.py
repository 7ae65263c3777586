"""The parts of a launch on Ray that need no cluster. `make test-ray` has the rest."""

import asyncio
import contextlib
import importlib.util
import socket

import pytest
from msgspec.structs import replace

from headrace.bridge.errors import ModelError
from headrace.bridge.settings import EngineSettings
from headrace.engine.checkpoints import download
from headrace.engine.replicas.ray.launch import RayLauncher, admit
from headrace.engine.replicas.ray.protocol import TOKEN_BYTES
from headrace.engine.system import listen_on
from headrace.engine.worker.weights.local_copy import find_local_copy
from support.steps import make_load


def test_only_a_ranks_token_opens_its_connection():
    first, second, wrong = (bytes([number]) * TOKEN_BYTES for number in range(3))
    with listen_on("127.0.0.1") as listener, contextlib.ExitStack() as stack:
        callers = []
        for greeting in (b"", wrong, second + b"two", first + b"one"):
            callers.append(stack.enter_context(socket.create_connection(listener.getsockname(), 30)))
            callers[-1].sendall(greeting)
        admitted = map(stack.enter_context, asyncio.run(admit(listener, [first, second])))
        assert [connection.recv(3) for connection in admitted] == [b"one", b"two"]
        assert [caller.recv(1) for caller in callers[:2]] == [b"", b""]


def test_a_missing_ray_is_named(monkeypatch):
    async def launch():
        async with RayLauncher(EngineSettings(ray_address="auto"), print).launch(1):
            pass

    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ModelError, match=r"pip install .headrace\[ray\]"):
        asyncio.run(launch())


def test_a_folder_must_be_on_the_ranks_host(tiny_model):
    load = replace(make_load(tiny_model, ray_address="auto"), folder="/absent")
    with pytest.raises(ModelError, match="has no folder"):
        find_local_copy(load, print)


def test_a_hub_model_is_fetched_on_the_ranks_host_at_the_engines_revision(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "fetch_snapshot", lambda name, report, check, revision: tmp_path / revision)
    load = replace(make_load(tiny_model), settings=EngineSettings(model="owner/model", ray_address="auto"))
    assert find_local_copy(replace(load, folder="/elsewhere/abc"), print) == tmp_path / "abc"
    assert find_local_copy(replace(load, folder="/elsewhere/def"), print) == tmp_path / "def"
