"""Which file of a hub repository `owner/repo:TAG` stands for."""

from collections.abc import Collection
from pathlib import Path

from huggingface_hub import errors, snapshot_download

from headrace.bridge.errors import ModelError
from headrace.engine.checkpoints.gguf_paths import SUFFIX, file_for_tag, models_by_tag, shard_names


def downloaded_file(name: str, tag: str, revision: str | None) -> Path | None:
    """If all of its shards are in the cache."""
    try:
        folder = Path(snapshot_download(name, revision=revision, ignore_patterns="*", local_files_only=True))
    except errors.LocalEntryNotFoundError:
        return None
    first = file_for_tag([str(path.relative_to(folder)) for path in folder.rglob(f"*{SUFFIX}")], tag)
    return folder / first if first and all((folder / shard).is_file() for shard in shard_names(first)) else None


def files_to_download(name: str, tag: str, files: Collection[str]) -> list[str]:
    if not (tags := models_by_tag(files)):
        raise ModelError(f"{name} has no GGUF files; leave out :{tag}, or choose a repository whose name ends in GGUF")
    if not (first := file_for_tag(files, tag)):
        raise ModelError(f"{name} has no GGUF file of the kind {tag}; give {name}:KIND with one of {', '.join(tags)}")
    if missing := [shard for shard in shard_names(first) if shard not in files]:
        raise ModelError(f"{name} lacks the shard {missing[0]}; choose another of its files")
    return shard_names(first)
