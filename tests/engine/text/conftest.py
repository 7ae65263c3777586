from functools import cache

import pytest
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE

from support.checkpoints import SMOLLM
from support.scripted_model import TEMPLATES, Model

WORDS = ["▁one", "▁two", "▁three", "▁four", "▁the", "ing", "▁▁", "▁é"]


@pytest.fixture(scope="session")
def byte_level():
    return Tokenizer.from_file(
        try_to_load_from_cache(SMOLLM, "tokenizer.json") or hf_hub_download(SMOLLM, "tokenizer.json")
    )


def _sentencepiece_like():
    """Id 1 is BOS, and byte b is id b + 3."""
    pieces = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *"▁abcdefghijklmnopqrstuvwxyz,é\ufffd",
    ]
    merges = []
    for word in WORDS:
        for end in range(2, len(word) + 1):
            if word[:end] not in pieces:
                pieces.append(word[:end])
                merges.append((word[: end - 1], word[end - 1]))
    vocabulary = {piece: token_id for token_id, piece in enumerate(pieces)}
    tokenizer = Tokenizer(BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


@pytest.fixture(scope="session")
def byte_fallback():
    """Set up as Llama 2's is."""
    tokenizer = _sentencepiece_like()
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    return tokenizer


@pytest.fixture(scope="session")
def metaspace():
    tokenizer = _sentencepiece_like()
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace(prepend_scheme="first")])
    return tokenizer


@pytest.fixture(params=["byte_level", "byte_fallback", "metaspace"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def models(byte_fallback):
    return cache(lambda name: Model(byte_fallback, TEMPLATES[name]))
