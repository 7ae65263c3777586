"""The manual's pages, parsed. CONTRIBUTING.md says which comments may stand before a block."""

import re
import shlex
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

from support.servers import REPOSITORY

SHELLS = ("sh", "bash")


@dataclass(frozen=True)
class Block:
    line: int  # of the opening fence
    language: str
    code: str
    comment: str

    @property
    def is_run(self):
        return not re.fullmatch(r"not run: \S+ \S.*", self.comment)

    @property
    def file_name(self):
        return self.comment.removeprefix("file: ") if self.comment.startswith("file: ") else None

    @property
    def commands(self):
        """A shell block's lines, joined where they are continued, and without comments."""
        lines = self.code.replace("\\\n", "").splitlines() if self.language in SHELLS else []
        return [command for line in lines if (command := re.sub(r"(^|\s)#\s.*", "", line).strip())]


@dataclass(frozen=True)
class Page:
    path: Path

    def __str__(self):
        return self.path.name

    @cached_property
    def text(self):
        return self.path.read_text()

    @cached_property
    def _tokens(self):
        return MarkdownIt("commonmark").enable("table").parse(self.text)

    @cached_property
    def blocks(self):
        return [
            Block(token.map[0] + 1, token.info, token.content, _comment_in(before))
            for before, token in pairwise(self._tokens)
            if token.type in ("fence", "code_block")
        ]

    @property
    def anchors(self):
        """As GitHub makes them."""
        headings = [token.content for before, token in pairwise(self._tokens) if before.type == "heading_open"]
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    @property
    def links(self):
        return [token.attrs.get("href") or token.attrs["src"] for token in self._inline("link_open", "image")]

    @property
    def code_spans(self):
        return [token.content for token in self._inline("code_inline")]

    def _inline(self, *kinds):
        return [child for token in self._tokens for child in token.children or () if child.type in kinds]


def _comment_in(token):
    found = token.type == "html_block" and re.fullmatch(r"<!--(.*)-->\s*", token.content, re.DOTALL)
    return " ".join(found[1].split()) if found else ""


def calls_in(command):
    """The words of each program in a line of shell, without the variables that are set for it."""
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    calls = [[]]
    for word in lexer:
        if word in ("|", "&&", "||", ";", "&"):
            calls.append([])
        elif calls[-1] or not re.match(r"\w+=", word):
            calls[-1].append(word)
    return [words for words in calls if words]


def pages():
    paths = [REPOSITORY / "README.md", REPOSITORY / "CONTRIBUTING.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]
    return [Page(path) for path in paths]
