"""Turn a request's prompt or messages into token ids that are safe to give to the model."""

import os

from tokenizers import Tokenizer

from headrace.bridge.errors import InvalidRequest
from headrace.bridge.messages import Request
from headrace.engine.models.spec import TokenizerSpec
from headrace.engine.text.chat import ChatTemplate
from headrace.engine.text.conversation import normalize_messages


class PromptEncoder:
    """Any number of threads may call `encode` at once."""

    def __init__(self, spec: TokenizerSpec, vocab_size: int) -> None:
        # The only switch that tokenizers offers. Its pool would gain nothing on one text, and warn after a fork.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        self.tokenizer = Tokenizer.from_str(spec.definition)
        self._template = ChatTemplate(spec.chat_template, spec.special_tokens)
        self._vocab_size = vocab_size

    def encode(self, request: Request) -> list[int]:
        if request.messages is not None:
            # The template writes the special tokens itself.
            text = self._template.render(normalize_messages(request.messages))
            return self._checked(self._tokenize(text, add_special_tokens=False), "messages")
        if isinstance(request.prompt, str):
            return self._checked(self._tokenize(request.prompt, add_special_tokens=True), "prompt")
        return self._checked(list(request.prompt), "prompt")

    def _tokenize(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # The batch call releases the GIL, so a long prompt does not hold up the engine loop.
        (encoding,) = self.tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        token_ids: list[int] = encoding.ids
        return token_ids

    def _checked(self, token_ids: list[int], param: str) -> list[int]:
        """Text is checked too: a tokenizer can have added tokens that the model has no row for."""
        if not token_ids:
            raise InvalidRequest(f"{param}: is empty; the model needs at least one token", param=param)
        for token_id in (min(token_ids), max(token_ids)):
            if not 0 <= token_id < self._vocab_size:
                message = f"{param}: token id {token_id} is outside the vocabulary of {self._vocab_size} tokens"
                raise InvalidRequest(message, param=param)
        return token_ids
