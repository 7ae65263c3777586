"""ChatGLM3's prompts, built from its sentencepiece file as the code that comes with the model would."""

from collections.abc import Iterator
from types import MappingProxyType
from typing import Any, NamedTuple

from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer, decoders, models

# Numbered on from the file's last piece. The file does not know them, so no text encodes to one.
EXTRA_TOKENS = (
    "[MASK]",
    "[gMASK]",
    "[sMASK]",
    "sop",
    "eop",
    "<|system|>",
    "<|user|>",
    "<|assistant|>",
    "<|observation|>",
)
ROLE_TOKENS = MappingProxyType(
    {"system": "<|system|>", "user": "<|user|>", "assistant": "<|assistant|>", "tool": "<|observation|>"}
)


class Turn(NamedTuple):
    role: str
    metadata: str
    content: str


class ChatGlmFormat:
    def __init__(self, sentencepiece_model: bytes) -> None:
        self._pieces = SentencePieceProcessor(model_proto=sentencepiece_model)
        self._ids = {token: self._pieces.get_piece_size() + rank for rank, token in enumerate(EXTRA_TOKENS)}
        self.prefix_ids = (self._ids["[gMASK]"], self._ids["sop"])
        self.stop_ids = (self._pieces.eos_id(), self._ids["<|user|>"], self._ids["<|observation|>"])

    def encode(self, text: str) -> list[int]:
        token_ids: list[int] = self._pieces.encode(text)
        return token_ids

    def encode_chat(self, turns: list[Turn], *, add_generation_prompt: bool = True) -> list[int]:
        token_ids = list(self.prefix_ids)
        for role, metadata, content in turns:
            token_ids += [self._ids[ROLE_TOKENS[role]], *self.encode(f"{metadata}\n"), *self.encode(content)]
        return [*token_ids, self._ids["<|assistant|>"]] if add_generation_prompt else token_ids

    def decoding_tokenizer(self) -> Tokenizer:
        """For the detokenizer: it has no merges, so it cannot encode. The extra ids are unknown to it, so textless."""
        pieces = self._pieces
        vocabulary = {pieces.id_to_piece(token_id): token_id for token_id in range(pieces.get_piece_size())}
        tokenizer = Tokenizer(models.BPE(vocabulary, []))
        tokenizer.add_special_tokens(
            [piece for piece, id_ in vocabulary.items() if pieces.is_control(id_) or pieces.is_unknown(id_)]
        )
        tokenizer.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
        )
        return tokenizer


def turns_of(messages: list[dict[str, Any]]) -> Iterator[Turn]:
    """From normalised messages. A tool call is a turn of its own, whose metadata is the function's name."""
    for message in messages:
        calls = message.get("tool_calls", ())
        if message["content"] or not calls:
            yield Turn(message["role"], str(message.get("metadata", "")), message["content"])
        for function in (call["function"] for call in calls):
            arguments = ", ".join(f"{name}={value!r}" for name, value in function["arguments"].items())
            yield Turn(message["role"], function["name"], f"```python\ntool_call({arguments})\n```")
