import os
import shutil
import time
from pathlib import Path
from unittest import mock

import pytest

from headrace.engine.checkpoints import spec_cache
from headrace.engine.checkpoints.inspection import inspect_folder
from support.sources import copy_package

NAME = "owner/model"


@pytest.fixture
def spec(tiny_model, tmp_path, monkeypatch):
    """A snapshot in the hub's layout, whose description is in the cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    copy_package(tmp_path, monkeypatch)
    folder = Path(shutil.copytree(tiny_model, tmp_path / "snapshots" / "first"))
    (tmp_path / "refs").mkdir()
    (tmp_path / "refs" / "main").write_text("first")
    spec = inspect_folder(folder)
    spec_cache.store(NAME, spec_cache.stamp_of(folder), spec)
    assert spec_cache.load(NAME) == spec
    return spec


@pytest.mark.parametrize(
    "path",
    [
        "snapshots/first/config.json",
        "snapshots/first/chat_template.jinja",
        "refs/main",
        "headrace/engine/checkpoints/families.py",
    ],
)
def test_a_changed_or_new_file_makes_a_miss(spec, tmp_path, path):
    (tmp_path / path).write_text("changed")
    assert spec_cache.load(NAME) is None


def test_a_removed_file_or_folder_makes_a_miss(spec):
    os.unlink(f"{spec.folder}/model.safetensors")
    assert spec_cache.load(NAME) is None
    shutil.rmtree(spec.folder)
    assert spec_cache.load(NAME) is None


def test_another_transformers_makes_a_miss(spec, monkeypatch):
    monkeypatch.setattr(spec_cache.metadata, "version", lambda package: "0.1")
    assert spec_cache.load(NAME) is None


def test_other_overrides_have_a_record_of_their_own(spec):
    assert spec_cache.load(NAME, {"rope_theta": 5}) is None
    spec_cache.store(NAME, spec_cache.stamp_of(Path(spec.folder)), spec, {"rope_theta": 5})
    assert spec_cache.load(NAME, {"rope_theta": 5}) == spec_cache.load(NAME) == spec


def test_another_hub_cache_makes_a_miss(spec, monkeypatch):
    monkeypatch.setenv("HF_HOME", "/elsewhere")
    assert spec_cache.load(NAME) is None


def test_a_damaged_record_makes_a_miss(spec, tmp_path):
    assert spec_cache.load_by_digest(NAME, spec.digest) == spec
    for record in (tmp_path / "cache" / "headrace" / "models").iterdir():
        record.write_bytes(record.read_bytes()[:100])
    assert spec_cache.load(NAME) is spec_cache.load_by_digest(NAME, spec.digest) is None


def test_a_cache_that_cannot_be_written_makes_a_miss(spec, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", f"{spec.folder}/config.json")
    spec_cache.store(NAME, spec_cache.stamp_of(Path(spec.folder)), spec)
    assert spec_cache.load(NAME) is None


def test_storing_removes_the_records_that_no_start_has_used_for_a_month(spec, tmp_path):
    folder = tmp_path / "cache" / "headrace" / "models"
    (folder / "unused.msgpack").touch()
    (folder / "unused.0123.tmp").touch()
    for path in folder.iterdir():
        os.utime(path, (time.time() - 31 * 86400,) * 2)
    assert spec_cache.load(NAME) == spec
    spec_cache.store("other", spec_cache.stamp_of(Path(spec.folder)), spec)
    assert not list(folder.glob("unused.*"))
    assert spec_cache.load(NAME) == spec_cache.load("other") == spec


def test_a_read_only_cache_still_makes_a_hit(spec, monkeypatch):
    monkeypatch.setattr(os, "utime", mock.Mock(side_effect=PermissionError))
    assert spec_cache.load(NAME) == spec
