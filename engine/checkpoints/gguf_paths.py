"""Which files make up a GGUF model. Such a model's path is that of its file, or of any one of a split set."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

SUFFIX = ".gguf"
DEFAULT_TAG = "Q4_K_M"

_SPLIT = re.compile(r"(.+)-\d{5}-of-(\d{5})\.gguf")
_TAG = re.compile(r"(?:^|[-._])((?:UD-)?(?:[IT]?Q\d\w*|B?F\d\d|FP\d\d|[MN][XV]FP4\w*))(?=[-.])", re.IGNORECASE)
_COMPANIONS = re.compile(r"mmproj|^mtp-|imatrix", re.IGNORECASE)  # GGUF files beside a model's that are no model


def is_gguf(model: Path) -> bool:
    """Any file is taken for one, since some programs keep them under their checksums."""
    return model.is_file() or (model.suffix.lower() == SUFFIX and not model.is_dir())


def shard_names(name: str) -> list[str]:
    """All of the set that this file belongs to, whether or not they are there."""
    if not (split := _SPLIT.fullmatch(name)) or not int(split[2]):
        return [name]
    return [f"{split[1]}-{number + 1:05}-of-{split[2]}{SUFFIX}" for number in range(int(split[2]))]


def models_by_tag(names: Iterable[str]) -> dict[str, str]:
    """The first file of each model among a repository's files, by its kind of quantisation in capitals."""
    found: dict[str, str] = {}
    for name in sorted(names, key=lambda name: (len(name), name)):
        path = PurePosixPath(name)
        if path.suffix == SUFFIX and not _COMPANIONS.search(path.name):
            tags = _TAG.findall(path.name) or [path.stem]
            found.setdefault(tags[-1].upper(), shard_names(name)[0])
    return found


def file_for_tag(names: Iterable[str], tag: str) -> str | None:
    found = models_by_tag(names)
    return found.get(tag.upper()) or found.get(f"UD-{tag.upper()}")
