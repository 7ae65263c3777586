"""Several copies of a model behind one inbox."""

import os
import signal

import pytest

from headrace.bridge.errors import GenerationFailed
from support.faults import read_all, rig
from support.servers import wait_until

LONG = {"max_tokens": 200, "ignore_eos": True, "temperature": 0}


@pytest.fixture(scope="module")
def two_replicas(tiny_model):
    with rig(tiny_model, replicas=2) as engine:
        yield engine


@pytest.fixture
def engine(two_replicas):
    two_replicas.faults.set(step_s=0.05)
    wait_for(two_replicas, "state", ["ready", "ready"])
    yield two_replicas
    two_replicas.faults.set()
    wait_for(two_replicas, "kv_blocks_used", [0, 0])


def column(engine, name):
    return [getattr(status, name) for status in engine.transport.status()]


def wait_for(engine, name, values):
    wait_until(lambda: column(engine, name) == values, 120, f"{name} to be {values}")


def test_unrelated_requests_spread_evenly(engine):
    streams = [engine.llm.stream([5, n], **LONG) for n in range(8)]
    wait_for(engine, "running", [4, 4])
    assert column(engine, "replica") == [0, 1] and len({workers[0].pid for workers in column(engine, "workers")}) == 2
    for stream in streams:
        stream.close()


def test_requests_follow_their_prefix_until_its_replica_is_busy(engine):
    streams = [engine.llm.stream([7] * 700 + [n], **LONG) for n in range(4)]
    wait_until(lambda: sorted(column(engine, "running")) == [0, 4], what="all four on one replica")
    streams += [engine.llm.stream([7] * 700 + [n], **LONG) for n in range(4, 16)]
    wait_until(lambda: sum(column(engine, "running")) == 16)
    assert min(column(engine, "running")) >= 4
    for stream in streams:
        stream.close()


def test_requests_on_a_lost_replica_finish_on_the_other(engine):
    streams = [engine.llm.stream([6, n], **LONG) for n in range(4)]
    wait_for(engine, "running", [2, 2])
    engine.faults.set(at_start="raise", step_s=0.05)  # so it stays lost
    os.kill(column(engine, "workers")[0][0].pid, signal.SIGKILL)
    wait_for(engine, "running", [0, 4])
    engine.faults.set(at_start="raise")
    answers = [read_all(stream) for stream in streams]
    wait_for(engine, "state", ["failed", "ready"])
    assert answers == [read_all(engine.llm.stream([6, n], **LONG)) for n in range(4)]


@pytest.mark.full
def test_a_request_that_crashes_one_replica_after_another_is_still_convicted(engine):
    engine.faults.set(poison_seed=666, how="raise")
    assert isinstance(engine.llm.submit("poison", seed=666).exception(), GenerationFailed)
    assert engine.llm.generate("fine", max_tokens=2).finish_reason == "length"
