"""What each token spells by itself, for log-probabilities and grammars."""

from tokenizers import Tokenizer

from headrace.engine.text.detokenizer import spelled_bytes


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Decoders drop a space from a text's first token, so each token is decoded behind this one.
        self._anchor: int = tokenizer.token_to_id("a") or 0
        self._num_anchor_chars = len(tokenizer.decode([self._anchor]))
        self._labels: dict[int, tuple[str, bytes]] = {}

    def text_bytes(self, token_id: int) -> bytes:
        """What it adds to a text, which for special and unknown tokens is nothing."""
        text: str = self._tokenizer.decode([self._anchor, token_id])[self._num_anchor_chars :]
        if "\ufffd" in text and (fragment := spelled_bytes(self._tokenizer.id_to_token(token_id) or "")):
            return fragment
        return text.encode()

    def label(self, token_id: int) -> tuple[str, bytes]:
        """As text and as bytes. A special token goes by its name."""
        if (label := self._labels.get(token_id)) is None:
            spelling = self.text_bytes(token_id) or (self._tokenizer.id_to_token(token_id) or "").encode()
            label = self._labels[token_id] = spelling.decode(errors="replace"), spelling
        return label
