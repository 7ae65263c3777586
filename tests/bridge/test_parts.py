import itertools
import os
import random
import subprocess
import sys
from unittest import mock

import msgspec
import pytest

from headrace.bridge import errors
from headrace.bridge.inbox import Inbox, Ticket
from headrace.bridge.messages import EngineStatus, Event, Output, Request
from headrace.bridge.per_process import PerProcess
from headrace.bridge.settings import Settings
from headrace.bridge.shared.runtime_dir import EngineDir
from headrace.bridge.transport import wait_until_serving
from headrace.bridge.wire import Unframer, frame
from support.sources import copy_package

ERRORS = [kind for kind in vars(errors).values() if isinstance(kind, type) and issubclass(kind, errors.HeadraceError)]


@pytest.mark.parametrize("kind", ERRORS)
def test_an_error_crosses_the_wire_whole(kind):
    error = kind("why", param="where", retry_after=2)
    error.add_note("a traceback")
    copy = msgspec.msgpack.decode(msgspec.msgpack.encode(errors.ErrorRecord.of(error)), type=errors.ErrorRecord)
    copy = copy.to_error()
    assert (type(copy), str(copy), copy.param, copy.retry_after) == (kind, "why", "where", 2)
    assert copy.__notes__ == ["a traceback"]


def test_messages_survive_any_cut():
    draw = random.Random(0)
    messages = [Output("id", [n], "龘" * n) for n in range(50)]
    data, unframer, received = b"".join(map(frame, messages)), Unframer(Event), []
    while data:
        cut = draw.randrange(1, 90)
        received += unframer.feed(data[:cut])
        data = data[cut:]
    assert received == messages


@pytest.mark.parametrize("garbage", [b"GET / HTTP/1.1\r\n", frame({"not": "an event"})])
def test_garbage_is_a_broken_connection(garbage):
    with pytest.raises(ConnectionError):
        Unframer(Event).feed(garbage)


def test_the_inbox_is_bounded_and_gives_back_what_nobody_took():
    inbox, events = Inbox(2), []
    tickets = [Ticket(Request.build(prompt="hi"), events.append) for _ in range(4)]
    for ticket in tickets[:3]:
        inbox.put(ticket)
    assert inbox.close() == tickets[:2]
    inbox.put(tickets[3])
    assert [event.error.code for event in events] == ["overloaded", "unavailable"]


def test_a_start_that_never_gets_anywhere_is_given_up_on():
    pids = itertools.count()
    transport = mock.Mock(status=lambda: [EngineStatus(model="m", state="starting", pid=next(pids) // 2)])
    with pytest.raises(errors.EngineUnreachable, match="keeps exiting"):
        wait_until_serving(transport)


def test_a_thread_that_cannot_start_is_tried_again():
    broken, sound = mock.Mock(**{"start.side_effect": RuntimeError}), mock.Mock()
    threads = PerProcess(iter([broken, sound]).__next__)
    with pytest.raises(RuntimeError):
        threads.current()
    assert threads.current() is sound is threads.current()


def test_keywords_beat_config_and_config_beats_the_environment(monkeypatch):
    for name in ("MAX_WAITING", "MAX_RUNNING", "THREADS"):
        monkeypatch.setenv(f"HEADRACE_{name}", "1")
    monkeypatch.setenv("HEADRACE_AUTOSTART", "false")
    settings = Settings.load({"threads": 3}, {"HEADRACE_THREADS": 2, "HEADRACE_MAX_RUNNING": 2})
    assert (settings.max_waiting, settings.max_running, settings.threads, settings.autostart) == (1, 2, 3, False)


@pytest.mark.parametrize("bad", [{"max_waiting": 0}, {"max_wating": 1}, {"bridge": "pigeon"}, {"api_keys": "a,,b"}])
def test_a_bad_setting_is_named(bad):
    with pytest.raises(errors.InvalidSettings, match=next(iter(bad))):
        Settings.load(bad)


def test_only_the_engines_settings_choose_the_engine(tmp_path, monkeypatch):
    def engine_dir(**settings):
        return EngineDir.of(Settings(runtime_dir=str(tmp_path), **settings))

    monkeypatch.chdir(tmp_path)
    assert engine_dir() == engine_dir(api_keys=("key",), served_model_name="name") != engine_dir(max_running=3)
    assert engine_dir(model="./folder") == engine_dir(model=str(tmp_path / "folder"))


def test_changed_code_gets_an_engine_of_its_own(tmp_path, monkeypatch):
    settings = Settings(runtime_dir=str(tmp_path / "runtime"))
    source = copy_package(tmp_path, monkeypatch) / "engine" / "worker" / "model" / "decoder.py"
    engine_dirs = []
    for code in ("old", "new", "old"):
        source.write_text(code)
        engine_dirs.append(EngineDir.of(settings))
    assert engine_dirs[0] == engine_dirs[2] != engine_dirs[1]


def test_a_runtime_folder_that_others_could_tamper_with_is_refused(tmp_path):
    (tmp_path / "open").mkdir()
    os.chmod(tmp_path / "open", 0o777)
    (tmp_path / "link").symlink_to(tmp_path)
    for name in ("open", "link"):
        with pytest.raises(errors.InvalidSettings, match="runtime_dir"):
            EngineDir.of(Settings(runtime_dir=str(tmp_path / name)))


def test_the_thread_bridge_is_refused_under_gevent():
    script = (
        "from gevent import monkey; monkey.patch_all(); import headrace; headrace.Headrace(bridge='thread').start()"
    )
    assert (
        "cannot run under gevent" in subprocess.run([sys.executable, "-c", script], capture_output=True).stderr.decode()
    )
