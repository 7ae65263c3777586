"""Today's code on what the last release left in Redis, which support/record_release.py has stored. It needs no git."""

import json

import msgspec
import pytest

from support.redis_server import RedisServer
from support.release import (
    ASKED,
    QUEUE,
    STORED,
    Build,
    approximately,
    ended_job,
    generate,
    post,
    replies,
    without_additions,
)
from support.servers import wait_until

PREFIX = f"headrace:{{{QUEUE}}}:"


@pytest.fixture(scope="module")
def stored():
    return json.loads((STORED / "redis.json").read_text())


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    return Build.today(tmp_path_factory.mktemp("today"))


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="module")
def server(today, redis):
    with today.server(redis) as running:
        yield running


@pytest.fixture(autouse=True)
def restore(redis, stored):
    redis.client.flushall()
    for command in stored["commands"]:
        redis.client.execute_command(*(word.encode(errors="surrogateescape") for word in command))


def test_its_gunicorn_file_configures_todays_server(server):
    assert server.http.get("/live").status_code == 200
    assert "Using worker: gevent" in server.log


def test_its_jobs_batches_and_files_give_the_replies_that_they_gave(server, stored):
    assert without_additions(replies(server, stored["replies"]), stored["replies"]) == stored["replies"]


def test_its_consumers_status_is_read(server, redis, stored):
    redis.client.delete(f"{PREFIX}live")  # which counts as waiting
    assert without_additions(server.http.get("/status").json()["engines"], stored["engines"]) == stored["engines"]


def test_the_same_call_is_stored_as_the_same_bytes(server, redis, stored):
    key = f"{PREFIX}job:{stored['queued_job']}"
    released = redis.client.hget(key, "request")
    redis.client.delete(key)
    assert post(server, "/v1/enqueue", json=ASKED | {"idempotency_key": "queued"})["id"] == stored["queued_job"]
    assert redis.client.hget(key, "request") == released


def test_todays_consumer_answers_its_waiting_job_and_live_request(today, server, redis, stored, tiny_model):
    redis.client.delete(f"{PREFIX}consumers")
    ((_, waiting),) = redis.client.xrange(f"{PREFIX}live")
    caller = waiting[b"attempt"].decode().partition(".")[0]

    def events_once_ended():
        entries = redis.client.xrange(f"{PREFIX}replies:{caller}")
        events = [event for _, fields in entries for event in msgspec.msgpack.decode(fields.get(b"events", b"\x90"))]
        return any("length" in event for event in events) and events

    with today.consumer(redis, tiny_model, server):
        accepted, *outputs = wait_until(events_once_ended, 60, "the live request's end")
        job, live = ended_job(server, stored["queued_job"]), generate(server, ASKED)
    assert without_additions(job["result"], live) == approximately(live)
    assert accepted[0] == "Accepted"
    assert [token for _, _, token_ids, *_ in outputs for token in token_ids] == live["token_ids"]
