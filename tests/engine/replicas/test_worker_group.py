import asyncio
import socket
from types import SimpleNamespace

import pytest

from headrace.bridge.settings import EngineSettings
from headrace.engine.checkpoints.spec import TYPICAL_DECODER
from headrace.engine.protocol import Load
from headrace.engine.replicas import worker_group
from headrace.engine.replicas.worker_group import WorkerGroup, WorkerLost


def test_the_time_of_a_download_does_not_count_against_the_load(monkeypatch):
    monkeypatch.setattr(worker_group, "LOAD_STAGE_TIMEOUT_S", 0)

    async def download_and_load(connection):
        busy = SimpleNamespace(connection=connection, host="127.0.0.1", gpu_index=None, activity=object)
        async with WorkerGroup([busy], 60, print, asyncio.Event()).connected() as group:
            await asyncio.sleep(2 * worker_group.TICK_S)
            assert not group.is_lost
            with pytest.raises(WorkerLost, match="did not advance"):
                await group.load(Load(EngineSettings(), "", TYPICAL_DECODER, 16, None))

    ours, theirs = socket.socketpair()
    with ours, theirs:
        asyncio.run(download_and_load(ours))
