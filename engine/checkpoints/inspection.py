"""Read a model folder into plain data. This imports transformers, so the engine runs it in a child process."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from headrace.bridge.errors import ModelError
from headrace.bridge.messages import Sampling
from headrace.engine.checkpoints.families import decoder_spec
from headrace.engine.checkpoints.folder import CONFIG, GENERATION_CONFIG, NO_OVERRIDES, read_json
from headrace.engine.checkpoints.spec import ModelSpec
from headrace.engine.checkpoints.tokenizer_files import read_tokenizer

SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def inspect_folder(folder: Path, overrides: Mapping[str, Any] = NO_OVERRIDES) -> ModelSpec:
    decoder = decoder_spec(folder, overrides)
    tokenizer, eos_token_ids = read_tokenizer(folder, decoder.family)
    eos_token_ids += _listed_eos_ids(folder / GENERATION_CONFIG) + _listed_eos_ids(folder / CONFIG, overrides)
    return ModelSpec(
        folder=str(folder),
        decoder=decoder,
        tokenizer=tokenizer,
        eos_token_ids=tuple(sorted({token_id for token_id in eos_token_ids if 0 <= token_id < decoder.vocab_size})),
        defaults=_generation_defaults(folder / GENERATION_CONFIG),
    )


def _listed_eos_ids(path: Path, overrides: Mapping[str, Any] = NO_OVERRIDES) -> list[int]:
    stored = _eos_entries(overrides) or _eos_entries(read_json(path))
    try:
        entries = msgspec.convert(stored, list[int | list[int] | None])
    except msgspec.ValidationError as error:
        raise ModelError(f"{path}: eos_token_id is not an id or a list of ids ({error}); correct it") from error
    return [token_id for entry in entries for token_id in ([entry] if isinstance(entry, int) else entry or [])]


def _eos_entries(config: Mapping[str, Any]) -> list[object]:
    """A multimodal config has them at the top, in its language model's part, or both."""
    levels = (config, config.get("text_config"))
    return [level["eos_token_id"] for level in levels if isinstance(level, Mapping) and "eos_token_id" in level]


def _generation_defaults(path: Path) -> Sampling:
    """Read from the file itself, because transformers fills the gaps with defaults of its own."""
    config = read_json(path)
    defaults = {name: config.get(name) for name in SAMPLING_DEFAULTS} | {"max_tokens": config.get("max_new_tokens")}
    if config.get("do_sample") is False:
        defaults["temperature"] = 0.0
    try:
        return msgspec.convert(defaults, Sampling)
    except msgspec.ValidationError as error:
        raise ModelError(f"{path} sets an unusable default ({error}); correct or remove it") from error
