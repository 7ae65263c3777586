"""A copy of the package's source that tests may edit, to see which caches notice."""

import shutil

from headrace import sources


def copy_package(folder, monkeypatch):
    """From now on, digests of the source are taken from the returned copy."""
    package = shutil.copytree(sources.PACKAGE, folder / "headrace", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(sources, "PACKAGE", package)
    return package


def edit_each(folder):
    """Edits the Python files under `folder`, at any depth, yielding after each."""
    paths = sorted(folder.rglob("*.py"))
    assert paths
    for path in paths:
        path.write_text(path.read_text() + "# edited\n")
        yield path
