"""The files of a model folder, and the checks that need no more than JSON.

A model's "folder" may also be a GGUF file, which holds all that one would.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from headrace.bridge.errors import ModelError
from headrace.engine.checkpoints.gguf_paths import is_gguf, models_by_tag, shard_names

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
TOKENIZER = "tokenizer.json"
SENTENCEPIECE = "tokenizer.model"
# What transformers can build a tokenizer from when there is no tokenizer.json.
VOCABULARIES = (SENTENCEPIECE, "vocab.json")
WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"
# With the weights, these decide a model's answers. A change to this list would change every fingerprint.
DESCRIBING_FILES = (
    *(CONFIG, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG, *VOCABULARIES, "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json"),
)
NO_OVERRIDES: Mapping[str, Any] = MappingProxyType({})  # of the keys in config.json


def check_folder(folder: Path) -> None:
    if is_gguf(folder):  # reading its header checks it
        return
    if not folder.is_dir():
        raise ModelError(f"there is no folder {folder}; give a model's folder, or a hub name such as owner/model")
    if not (folder / CONFIG).is_file():
        if files := models_by_tag(path.name for path in folder.iterdir()):
            raise ModelError(f"{folder} holds GGUF files; give one of them, such as {folder / min(files.values())}")
        raise ModelError(f"{folder} has no {CONFIG}; give the folder that holds the model's config and weights")
    for name in (CONFIG, GENERATION_CONFIG, TOKENIZER_CONFIG):
        read_json(folder / name)
    if not has_tokenizer(folder):
        raise ModelError(f"{folder} has no tokenizer; copy the model's {TOKENIZER} and {TOKENIZER_CONFIG} into it")


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (TOKENIZER, *VOCABULARIES))


def is_chatglm(folder: Path) -> bool:
    return read_json(folder / CONFIG).get("model_type") == "chatglm"


def weight_names(folder: Path) -> list[str]:
    """The safetensors files that the model needs, whether or not they are there."""
    if (folder / WEIGHTS).is_file():
        return [WEIGHTS]
    weight_map = read_json(folder / WEIGHT_INDEX).get("weight_map")
    return sorted(set(weight_map.values())) if weight_map else [WEIGHTS]


def weight_paths(folder: Path) -> list[Path]:
    if is_gguf(folder):
        return [folder.with_name(name) for name in shard_names(folder.name)]
    return [folder / name for name in weight_names(folder)]


def snapshot_of(folder: Path) -> Path | None:
    """The snapshot in the hub's cache that holds the model, which is named for its commit."""
    candidates = folder.parents if is_gguf(folder) else [folder]
    return next((path for path in candidates if path.parent.name == "snapshots"), None)


def read_json(path: Path) -> dict[str, Any]:
    """A file that is absent sets nothing."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON ({error}); repair it or download it again") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} does not hold a JSON object; repair it or download it again")
    return content
