"""Read a model folder into plain data. This imports transformers, so the engine runs it in a child process."""

from pathlib import Path
from typing import Any

import msgspec
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from headrace.bridge.errors import ModelError
from headrace.bridge.messages import Sampling
from headrace.engine.models.families import decoder_spec
from headrace.engine.models.folder import CONFIG, GENERATION_CONFIG, read_json
from headrace.engine.models.spec import ModelSpec, TokenizerSpec

SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def inspect_folder(folder: Path) -> ModelSpec:
    decoder = decoder_spec(folder)
    tokenizer = _load_tokenizer(folder)
    eos_token_ids = [*_listed_eos_ids(folder / GENERATION_CONFIG), *_listed_eos_ids(folder / CONFIG)]
    if tokenizer.eos_token_id is not None:
        eos_token_ids.append(tokenizer.eos_token_id)
    return ModelSpec(
        folder=str(folder),
        decoder=decoder,
        tokenizer=_export_tokenizer(tokenizer),
        eos_token_ids=tuple(sorted({token_id for token_id in eos_token_ids if 0 <= token_id < decoder.vocab_size})),
        defaults=_generation_defaults(folder / GENERATION_CONFIG),
    )


def _load_tokenizer(folder: Path) -> Any:
    remedy = "put a working tokenizer.json there (code that comes with a model is never run)"
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception as error:  # tokenizers raises plain Exception
        reason = " ".join(str(error).split())[:300]
        raise ModelError(f"cannot load the tokenizer in {folder} ({reason}); {remedy}") from error
    if not isinstance(getattr(tokenizer, "backend_tokenizer", None), Tokenizer):
        raise ModelError(f"the tokenizer in {folder}, {type(tokenizer).__name__}, runs only in transformers; {remedy}")
    return tokenizer


def _export_tokenizer(tokenizer: Any) -> TokenizerSpec:
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    template = tokenizer.chat_template
    return TokenizerSpec(
        definition=backend.to_str(),
        chat_template=template.get("default") if isinstance(template, dict) else template,
        special_tokens={name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)},
    )


def _listed_eos_ids(path: Path) -> list[int]:
    try:
        listed: int | list[int] | None = msgspec.convert(read_json(path).get("eos_token_id"), int | list[int] | None)
    except msgspec.ValidationError as error:
        raise ModelError(f"{path}: eos_token_id is not an id or a list of ids ({error}); correct it") from error
    return [listed] if isinstance(listed, int) else listed or []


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
