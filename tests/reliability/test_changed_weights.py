"""An answer belongs to one set of weights, whatever happens to the model's files while it is being written."""

import os
import shutil
from pathlib import Path

import pytest

from headrace import GenerationFailed
from support.checkpoints import write_endless_llama
from support.faults import read_all, rig, wait_until_gone
from support.hub import COMMIT, files_of, only_hub
from support.servers import wait_until

PROMPT = [5, 6]
OPTIONS = {"max_tokens": 40, "ignore_eos": True, "temperature": 1.0, "seed": 5}
CACHED = {"hidden_size": 1024, "intermediate_size": 6144}  # large enough for its packed weights to be kept


def answer(engine):
    return list(engine.llm.generate(PROMPT, **OPTIONS).token_ids)


def begin(engine):
    """A stream that has a few tokens, and whose worker then holds still."""
    engine.faults.set(hold_after=4)
    stream = engine.llm.stream(PROMPT, **OPTIONS)
    return stream, [next(stream)]


def kill(engine, victim):
    wait_until_gone(engine.signal_worker() if victim == "worker" else engine.signal_engine())
    engine.faults.set()


def replace_weights(folder, tmp_path, **sizes):
    other = write_endless_llama(tmp_path / "other", seed=1, **sizes)
    os.replace(other / "model.safetensors", folder / "model.safetensors")


@pytest.mark.parametrize(
    ("bridge", "victim"),
    [
        ("shared", "worker"),
        pytest.param("shared", "engine", marks=pytest.mark.full),
        pytest.param("thread", "worker", marks=pytest.mark.full),
        pytest.param("redis", "worker", marks=pytest.mark.full),
    ],
)
def test_a_started_answer_fails_when_its_weights_are_gone_and_a_waiting_one_gets_the_new(tmp_path, bridge, victim):
    folder = write_endless_llama(tmp_path / "model")
    with rig(str(folder), bridge=bridge, max_running=1, recovery_timeout=20) as engine:
        old, old_fingerprint = answer(engine), engine.wait_for(state="ready").fingerprint
        stream, chunks = begin(engine)
        waiting = engine.llm.stream(PROMPT, **OPTIONS)
        replace_weights(folder, tmp_path)
        kill(engine, victim)
        with pytest.raises(GenerationFailed, match="the model changed") as failure:
            chunks.extend(stream)
        received = [token for chunk in chunks for token in chunk.token_ids]
        assert failure.value.code == "model_changed" and received == old[: len(received)]
        assert read_all(waiting)[1] == answer(engine) != old
        status = engine.wait_for(state="ready", kv_blocks_used=0)
        assert status.fingerprint not in ("", old_fingerprint)


@pytest.mark.full
def test_the_same_weights_in_a_new_file_go_on_and_an_edited_config_waits_for_the_next_start(tmp_path):
    folder = write_endless_llama(tmp_path / "model")
    with rig(str(folder), bridge="shared") as engine:
        old, fingerprint = answer(engine), engine.status().fingerprint
        stream, first = begin(engine)
        os.replace(shutil.copy(folder / "model.safetensors", tmp_path), folder / "model.safetensors")
        (folder / "generation_config.json").write_text('{"top_k": 2}')
        kill(engine, "engine")
        assert read_all(stream, first)[1] == old and engine.status().fingerprint == fingerprint
        kill(engine, "engine")  # with no answer open
        assert answer(engine) != old and engine.status().fingerprint != fingerprint


@pytest.mark.full
def test_the_packed_cache_finishes_an_answer_whose_files_are_replaced_or_removed(tmp_path):
    folder = write_endless_llama(tmp_path / "model", **CACHED)
    cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "headrace" / "weights"
    with rig(str(folder), bridge="shared") as engine:
        old = answer(engine)
        wait_until(lambda: written_by(cache, folder), 60, "the packed weights")
        replace_weights(folder, tmp_path, **CACHED)
        for victim in ("worker", "engine"):
            stream, first = begin(engine)
            kill(engine, victim)
            assert read_all(stream, first)[1] == old
            shutil.rmtree(folder, ignore_errors=True)


def written_by(cache, folder):
    began, size = (folder / "config.json").stat().st_mtime, (folder / "model.safetensors").stat().st_size
    return any(path.stat().st_mtime > began and path.stat().st_size > size / 2 for path in cache.glob("*.weights"))


@pytest.mark.full
def test_after_main_has_moved_a_restart_takes_the_answers_snapshot_for_as_long_as_that_exists(tmp_path, monkeypatch):
    with only_hub(tmp_path, monkeypatch) as hub:
        hub.files = files_of(write_endless_llama(tmp_path / "first"))
        with rig("owner/model", bridge="shared") as engine:
            old = answer(engine)
            stream, first = begin(engine)
            repository = tmp_path / "hf" / "hub" / "models--owner--model"
            write_endless_llama(repository / "snapshots" / ("b" * 40), seed=1)  # as `hf download` leaves it
            (repository / "refs" / "main").write_text("b" * 40)
            kill(engine, "engine")
            assert read_all(stream, first)[1] == old

            stream, _ = begin(engine)
            shutil.rmtree(repository / "snapshots" / COMMIT)
            kill(engine, "engine")
            with pytest.raises(GenerationFailed, match="the model changed"):
                read_all(stream)
            assert answer(engine) != old


@pytest.mark.full
def test_a_replica_with_the_old_weights_finishes_and_no_two_serve_different_ones(tmp_path):
    folder = write_endless_llama(tmp_path / "model")
    with rig(str(folder), bridge="shared", replicas=2, threads=1) as engine:

        def when(*states):
            return wait_until(
                lambda: (found := engine.transport.status()) and [s.state for s in found] == list(states) and found,
                120,
                str(states),
            )

        old, before = answer(engine), when("ready", "ready")
        replace_weights(folder, tmp_path)
        os.kill(before[0].workers[0].pid, 9)
        assert "other weights" in when("failed", "ready")[0].detail and answer(engine) == old
        os.kill(before[1].workers[0].pid, 9)
        (fingerprint,) = {status.fingerprint for status in when("ready", "ready")}
        assert fingerprint != before[0].fingerprint and answer(engine) != old
