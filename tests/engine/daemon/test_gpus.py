import sys

import pytest

from headrace.engine.daemon import gpus


@pytest.mark.parametrize(
    ("source", "has_cuda"),
    [
        ("from typing import Optional\ncuda: Optional[str] = '12.8'\nhip = None\n", True),
        ("from typing import Optional\ncuda: Optional[str] = None\n", False),
        ("cuda = None  # a build for the CPU\n", False),
        ("hip = cuda = None\n", False),
    ],
)
def test_torchs_version_file_is_read_however_it_is_spelled(tmp_path, monkeypatch, source, has_cuda):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").write_text("raise RuntimeError('torch was imported')")
    (tmp_path / "torch" / "version.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    assert gpus.torch_has_cuda() is has_cuda
