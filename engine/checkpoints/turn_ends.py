"""The tokens that end an assistant's turn, which published configs often leave out."""

from types import MappingProxyType

from tokenizers import Tokenizer

# By the start of a family's name.
TURN_ENDS = MappingProxyType(
    {
        "gemma": ("<end_of_turn>",),
        "gemma4": ("<turn|>", "<|tool_response>"),
        "glm": ("<|user|>", "<|observation|>"),
        "gpt_oss": ("<|return|>", "<|call|>"),  # <|end|> only parts the messages of one answer
        "granite": ("<|end_of_text|>",),
        "lfm2": ("<|im_end|>",),
        "llama": ("<|eot_id|>", "<|eom_id|>"),
        "olmo3": ("<|im_end|>",),
        "phi3": ("<|end|>", "<|im_end|>"),
        "qwen": ("<|im_end|>",),
        "smollm3": ("<|im_end|>",),
    }
)


def turn_end_ids(tokenizer: Tokenizer, family: str) -> list[int]:
    tokens = [token for stem, tokens in TURN_ENDS.items() if family.startswith(stem) for token in tokens]
    return [token_id for token_id in map(tokenizer.token_to_id, tokens) if token_id is not None]
