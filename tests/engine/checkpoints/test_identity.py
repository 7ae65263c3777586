"""The digests that tell one model from another."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace.bridge.fingerprints import fingerprint_of, may_go_on, model_digest_of
from headrace.engine.checkpoints import identity
from headrace.engine.checkpoints.identity import model_digest, weight_files
from support.checkpoints import write_tiny_llama


@pytest.fixture(params=["whole", "sampled"])
def folder(request, tmp_path, monkeypatch):
    if request.param == "sampled":
        monkeypatch.setattr(identity, "WHOLE_BYTES", 0)
        monkeypatch.setattr(identity, "MOST_PIECES", 8)
        monkeypatch.setattr(identity, "PIECE_BYTES", 64)
    return write_tiny_llama(tmp_path / "model", shards=2)


def digest(folder, **overrides):
    return model_digest(folder, weight_files(folder, print), overrides)


def test_a_copy_is_the_same_model_whatever_else_lies_beside_it(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    (copy / "README.md").write_text("notes")
    assert digest(copy) == digest(folder) and weight_files(folder, print).are_in(copy, print)


def test_a_change_to_any_one_tensor_shows(folder):
    original, digests = weight_files(folder, print), [digest(folder)]
    for path in folder.glob("*.safetensors"):
        tensors, stored = load_file(path), path.read_bytes()
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        save_file(tensors, path)
        digests.append(digest(folder) + "unchanged")
        for name in tensors:
            save_file(tensors | {name: tensors[name] + 1}, path)
            digests.append(digest(folder))
            assert not original.are_in(folder, print) and digests[-1] + "unchanged" not in digests
        path.write_bytes(stored)
    changed = [each for each in digests if not each.endswith("unchanged")]
    assert len(set(changed)) == len(changed) > 20 and original.are_in(folder, print)


def test_config_tokenizer_templates_and_overrides_count(folder):
    digests = [digest(folder), digest(folder, rope_theta=5)]
    (folder / "additional_chat_templates").mkdir()
    names = "config.json generation_config.json tokenizer.json tokenizer_config.json chat_template.jinja"
    for name in (*names.split(), "additional_chat_templates/tool_use.jinja"):
        with (folder / name).open("a") as file:
            file.write(" ")
        digests.append(digest(folder))
    assert len(set(digests)) == len(digests)


@pytest.mark.parametrize(
    "header", [b"", b"[]", b'{"a": {"data_offsets": [9, -9]}}', b'{"a": {"data_offsets": [0, 1e30]}}']
)
def test_a_damaged_file_is_other_weights_and_no_error(folder, header):
    original = weight_files(folder, print)
    next(folder.glob("*.safetensors")).write_bytes(len(header).to_bytes(8, "little") + header)
    assert not original.are_in(folder, print)


def test_of_100_gigabytes_little_is_read(tmp_path, monkeypatch):
    size = 100 << 20
    header = json.dumps({f"t{n}": {"data_offsets": [n * size, (n + 1) * size]} for n in range(1000)}).encode()
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + 1000 * size)  # a hole, which takes no room
    lengths, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda file, length, offset: lengths.append(length) or pread(file, length, offset))
    weight_files(tmp_path, print)
    assert len(lengths) >= 1000 and sum(lengths) <= 128 << 20


@pytest.mark.parametrize(("whole_bytes", "expected"), [(1 << 20, "665de3e9be806774"), (0, "34ecf2018602a856")])
def test_the_same_files_keep_their_digest_in_every_release(tmp_path, monkeypatch, whole_bytes, expected):
    monkeypatch.setattr(identity, "WHOLE_BYTES", whole_bytes)
    data = torch.arange(100_000, dtype=torch.int32).numpy().tobytes()
    header = b'{"__metadata__": {"format": "pt"}, "a": {"data_offsets": [0, 400000]}}'
    (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data)
    (tmp_path / "config.json").write_text("{}")
    assert digest(tmp_path, rope_theta=5) == expected


def test_only_the_weights_decide_whether_an_answer_may_go_on():
    began = fingerprint_of("aaaa", None, "one processor")
    elsewhere, rounded = fingerprint_of("aaaa", None, "another"), fingerprint_of("aaaa", "int8", "one processor")
    assert elsewhere != began and may_go_on(began, elsewhere)
    assert not may_go_on(began, rounded) and not may_go_on(began, fingerprint_of("bbbb", None, "one processor"))
    assert may_go_on("", began) and may_go_on(began, "")
    assert model_digest_of(rounded) == "aaaa"


def test_a_slow_read_is_reported(folder, monkeypatch):
    monkeypatch.setattr(identity, "REPORT_INTERVAL_S", 0)
    lines = []
    weight_files(folder, lines.append)
    assert lines[-1] == "identifying the weights: model-00002-of-00002.safetensors"
