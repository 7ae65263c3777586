"""Turn a request's prompt or messages into token ids that are safe to give to the model."""

import itertools
import os
import sys
from typing import Any

from tokenizers import Tokenizer

from headrace.bridge.errors import InvalidRequest, PromptTooLong
from headrace.bridge.messages import Request
from headrace.engine.models.spec import TokenizerSpec
from headrace.engine.text.chat import ChatTemplate
from headrace.engine.text.chatglm import ChatGlmFormat, turns_of
from headrace.engine.text.conversation import normalize_messages

SLICE_CHARS = 1 << 17
SEAM_TOKENS = 256  # the most that cutting a word in two is taken to add


class PromptEncoder:
    """Any number of threads may call `encode` at once."""

    def __init__(self, spec: TokenizerSpec, vocab_size: int, context: int = sys.maxsize) -> None:
        # The only switch that tokenizers offers. Its pool would gain nothing on one text, and warn after a fork.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        self.tokenizer = Tokenizer.from_str(spec.definition)
        self._template = ChatTemplate(spec.chat_template, spec.special_tokens)
        self._chatglm = ChatGlmFormat(spec.chatglm_model) if spec.chatglm_model else None
        self._required_bos_id = spec.required_bos_id
        self._vocab_size = vocab_size
        self._context = context

    @property
    def replies_open_with_metadata(self) -> bool:
        """ChatGLM3 begins a reply with a line that is blank unless it names a tool."""
        return self._chatglm is not None

    def encode(self, request: Request) -> list[int]:
        if request.messages is not None:
            return self._checked(self._encode_chat(normalize_messages(request.messages)), "messages")
        if isinstance(request.prompt, str):
            self._refuse_huge(request.prompt, "prompt")
            return self._checked(self._with_bos(self._tokenize(request.prompt, add_special_tokens=True)), "prompt")
        return self._checked(list(request.prompt), "prompt")

    def _encode_chat(self, messages: list[dict[str, Any]]) -> list[int]:
        if self._chatglm:
            turns = list(turns_of(messages))
            self._refuse_huge("".join(turn.metadata + turn.content for turn in turns), "messages")
            return self._chatglm.encode_chat(turns)
        # The template writes the special tokens itself.
        text = self._template.render(messages)
        self._refuse_huge(text, "messages")
        return self._with_bos(self._tokenize(text, add_special_tokens=False))

    def _with_bos(self, token_ids: list[int]) -> list[int]:
        if (bos_id := self._required_bos_id) is None:
            return token_ids
        return [bos_id, *itertools.dropwhile(lambda token_id: token_id == bos_id, token_ids)]

    def _refuse_huge(self, text: str, param: str) -> None:
        """Tokenising megabytes takes seconds and gigabytes, so count by slices and stop once past the context."""
        num_tokens = 0
        for end in range(SLICE_CHARS, len(text), SLICE_CHARS):
            num_tokens += len(self._tokenize(text[end - SLICE_CHARS : end], add_special_tokens=False)) - SEAM_TOKENS
            if num_tokens > self._context:
                reason = f"over {num_tokens} tokens do not fit the model's context of {self._context} tokens"
                raise PromptTooLong(f"{param}: {reason}", param=param)

    def _tokenize(self, text: str, *, add_special_tokens: bool) -> list[int]:
        if chatglm := self._chatglm:
            return [*(chatglm.prefix_ids if add_special_tokens else ()), *chatglm.encode(text)]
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
