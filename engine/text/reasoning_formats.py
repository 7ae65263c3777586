"""How model families mark their reasoning. The same data serves the splitters and the grammar, so they agree."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

MAX_NEWLINES = 2  # next to a tag, so many belong to it
NEWLINES = rf"\n{{0,{MAX_NEWLINES}}}"

# Where an answer begins: the model may open a thought, the prompt has opened one, or there is none.
Thinking = Literal["possible", "open", "none"]


@dataclass(frozen=True, slots=True, kw_only=True)
class ReasoningFormat:
    """An answer is `(opening THOUGHT closing sequel)? text_opening TEXT`."""

    opening: str
    closing: str
    sequel: str = NEWLINES  # a pattern
    text_opening: str = ""  # a pattern
    wrapper: tuple[str, str] | None = None  # tags around the text that follows a thought
    markers: tuple[str, ...] = ()  # they may be special tokens
    reserved: tuple[str, ...] = ()  # what a thought cannot hold, besides `closing`
    forced_closing: str  # ends a thought that has had its tokens
    forced_text_opening: str = ""  # follows that, unless a call may
    prompt_closing: str  # ends one that the prompt has opened, when no reasoning is wanted
    switch: str = "enable_thinking"  # the template's variable
    nearest_efforts: tuple[tuple[str, str], ...] = ()  # for those that the model was not trained on

    def variables(self, effort: str) -> dict[str, Any]:
        """What tells the template of an effort."""
        switches = dict.fromkeys(("enable_thinking", self.switch), effort != "none")
        return switches | {"reasoning_effort": dict(self.nearest_efforts).get(effort, effort)}

    def thinking_after(self, prompt: str, answer_so_far: str) -> Thinking:
        if answer_so_far.strip():
            is_open = answer_so_far.lstrip().startswith(self.opening) and self.closing not in answer_so_far
            return "open" if is_open else "none"
        prompt = prompt.rstrip()
        if prompt.endswith(self.opening):
            return "open"
        return "none" if prompt.endswith(self.forced_text_opening or self.closing) else "possible"


THINK_TAGS = ReasoningFormat(
    opening="<think>",
    closing="</think>",
    markers=("<think>", "</think>"),
    forced_closing="\n</think>",
    prompt_closing="\n</think>\n\n",
)
GRANITE_TAGS = ReasoningFormat(
    opening="<think>",
    closing="</think>",
    sequel=f"{NEWLINES}<response>",
    wrapper=("<response>", "</response>"),
    markers=("<think>", "</think>", "<response>", "</response>"),
    forced_closing="</think>",
    prompt_closing="</think>",
    switch="thinking",
)
MISTRAL_TAGS = ReasoningFormat(
    opening="[THINK]",
    closing="[/THINK]",
    markers=("[THINK]", "[/THINK]"),
    forced_closing="[/THINK]",
    prompt_closing="[/THINK]",
)
GEMMA_CHANNEL = ReasoningFormat(
    opening="<|channel>thought",
    closing="<channel|>",
    markers=("<|channel>", "<channel|>"),
    forced_closing="\n<channel|>",
    prompt_closing="<channel|>",
)
HARMONY_CHANNELS = ReasoningFormat(
    opening="<|channel|>analysis<|message|>",
    closing="<|end|>",
    sequel=r"<\|start\|>assistant",
    text_opening=r"<\|channel\|>final(?: ?<\|constrain\|>(?:json|JSON))?<\|message\|>",
    markers=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
    reserved=("<|start|>", "<|channel|>", "<|message|>"),
    forced_closing="<|end|><|start|>assistant",
    forced_text_opening="<|channel|>final<|message|>",
    prompt_closing="<|end|><|start|>assistant<|channel|>final<|message|>",
    nearest_efforts=(("none", "low"), ("minimal", "low"), ("xhigh", "high"), ("max", "high")),
)


def reasoning_format_in(template: str, is_token: Callable[[str], bool]) -> ReasoningFormat | None:
    """The template decides. Some never mention the tags that their model writes, and then the vocabulary does."""
    if "<|channel|>" in template and "<|message|>" in template:
        return HARMONY_CHANNELS
    if "<response>" in template and "<|start_of_role|>" in template:  # others put that tag around a tool's result
        return GRANITE_TAGS
    tagged = (THINK_TAGS, MISTRAL_TAGS, GEMMA_CHANNEL)
    mentioned = [each for each in tagged if each.opening in template or each.closing in template]
    return next(iter(mentioned or [each for each in tagged if is_token(each.closing)]), None)
