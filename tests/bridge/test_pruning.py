"""Which folders of past engines are removed from `runtime_dir`."""

import fcntl
import os
import time

import pytest

from headrace import Headrace
from headrace.bridge.settings import Settings
from headrace.bridge.shared import locks
from headrace.bridge.shared.control import stop_engines
from headrace.bridge.shared.launcher import Launcher
from headrace.bridge.shared.locks import FileLock, is_held
from headrace.bridge.shared.runtime_dir import EngineDir, remove_abandoned
from support.servers import wait_until

LONG_AGO = (time.time() - 8 * 86400,) * 2


def abandon(engine_dir):
    """Leaves it as an engine did that exited eight days ago."""
    engine_dir.path.mkdir(exist_ok=True)
    files = [engine_dir.engine_lock, engine_dir.election_lock, engine_dir.users_lock, engine_dir.path / "engine.json"]
    for path in [*files, engine_dir.path]:
        path.touch()
        os.utime(path, LONG_AGO)
    return engine_dir


@pytest.fixture
def old(tmp_path):
    return abandon(EngineDir.of(Settings(runtime_dir=str(tmp_path))))


@pytest.mark.parametrize("held", ["path", "engine_lock", "election_lock", "users_lock"])
def test_a_folder_stays_while_any_of_its_locks_is_held(old, tmp_path, held):
    lock = FileLock.shared(getattr(old, held))
    remove_abandoned(tmp_path)
    assert lock.is_on(getattr(old, held))
    lock.close()
    remove_abandoned(tmp_path)
    assert not old.path.exists()


def test_a_new_folder_and_a_recent_engines_log_stay(old, tmp_path):
    old.record_file.touch()
    (new := tmp_path / f"engine-{'0' * 16}").mkdir()
    remove_abandoned(tmp_path)
    assert set(tmp_path.iterdir()) == {old.path, new}


def test_what_no_engine_made_stays(tmp_path):
    notes = abandon(EngineDir(tmp_path / "engine-notes"))
    (link := tmp_path / f"engine-{'0' * 16}").symlink_to(notes.path)
    remove_abandoned(tmp_path)
    assert link.is_symlink() and notes.engine_lock.exists()


@pytest.mark.parametrize(("module", "step"), [(locks, "_open"), (fcntl, "flock")])
def test_a_folder_that_is_removed_just_before_its_lease_is_made_again(old, tmp_path, monkeypatch, module, step):
    def remove_first(*arguments):
        monkeypatch.undo()
        remove_abandoned(tmp_path)
        assert not old.path.exists()
        return getattr(module, step)(*arguments)

    monkeypatch.setattr(module, step, remove_first)
    launcher = Launcher(Settings(runtime_dir=str(tmp_path)))
    assert is_held(old.path)
    launcher.close()


def test_stopping_overlooks_a_folder_that_has_just_been_removed(old, tmp_path):
    remove_abandoned(tmp_path)
    old.mark_stopped(time.time())
    assert not old.path.exists()


def test_an_engine_removes_them_as_it_starts(old, tmp_path, tiny_model):
    with Headrace(model=tiny_model, runtime_dir=str(tmp_path)) as llm:
        try:
            llm._transport().status()
            wait_until(lambda: not old.path.exists())
        finally:
            stop_engines(Settings(runtime_dir=str(tmp_path)))
