"""The integer tile in the instructions of processors that the tests may not be running on."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from headrace.engine.checkpoints.gguf.tensor_types import INTEGER_FORMATS


def tiles_for(*arguments):
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-P", "-m", "support.foreign_tiles", *arguments]
    found = json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}))
    assert list(found) == list(INTEGER_FORMATS)
    return found


@pytest.mark.parametrize(
    ("machine", "features", "instruction", "register"),
    [
        ("x86_64", "+avx512f,+avx512bw,+avx512vnni", "vpdpbusd", "zmm"),
        pytest.param("x86_64", "+avx512f,+avx512bw", "vpmaddubsw", "zmm", marks=pytest.mark.full),
        pytest.param("x86_64", "+avx2,+fma,+f16c,+avxvnni", "vpdpbusd", "ymm", marks=pytest.mark.full),
        pytest.param("x86_64", "+avx2,+fma,+f16c", "vpmaddubsw", "ymm", marks=pytest.mark.full),
        pytest.param("aarch64", "+neon,+dotprod", "sdot", ".16b", marks=pytest.mark.full),
    ],
)
def test_every_format_compiles_to_the_processors_dot_product(machine, features, instruction, register):
    for kind, assembly in tiles_for(machine, features).items():
        assert sum(instruction in line and register in line for line in assembly.splitlines()) >= 16, kind


@pytest.mark.full
@pytest.mark.parametrize("features", ["+neon,+dotprod", "+neon"])
def test_every_format_is_right_on_an_emulated_arm(tmp_path, features):
    assert max(tiles_for("aarch64", features, tmp_path).values()) < 1e-4
