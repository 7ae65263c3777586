"""`headrace chat`: a conversation in the terminal."""

import contextlib
import re
import sys
from dataclasses import dataclass
from typing import Any

import click

from headrace.bridge.calling import Messages
from headrace.bridge.errors import HeadraceError, PromptTooLong
from headrace.bridge.messages import MAX_REQUEST_BYTES
from headrace.client.blocking import Client

# Control characters but tab and line feed, and those that reorder text.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def harmless(text: str) -> str:
    """What a terminal would obey is spelled out. Each character stands alone, so chunks may be cut anywhere."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


@dataclass
class Chat:
    client: Client
    system: str | None
    sampling: dict[str, Any]

    def run(self) -> None:
        try:
            if sys.stdin.isatty():
                self._converse()
            else:
                self._answer_input()
        except HeadraceError as error:
            raise click.ClickException(harmless(error.message)) from error

    def _answer_input(self) -> None:
        data = sys.stdin.buffer.read(MAX_REQUEST_BYTES + 1)  # one more is refused as too large
        if not (text := data.decode(errors="replace").strip()):
            raise click.ClickException("standard input has no message")
        self._answer([{"role": "user", "content": text}], [])

    def _converse(self) -> None:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` line editing and a history)
        click.echo("Ctrl-C stops an answer, /clear forgets the conversation, Ctrl-D leaves.", err=True)
        history: Messages = []
        while True:
            try:
                text = input("> ").strip()
                if text == "/clear":
                    history.clear()
                elif text:
                    self._take_turn(history, text)
            except KeyboardInterrupt:
                click.echo()
            except EOFError:
                return click.echo()

    def _take_turn(self, history: Messages, text: str) -> None:
        """A turn that brought no text is forgotten; one that was stopped is kept as far as it was shown."""
        question = {"role": "user", "content": text}
        said: list[str] = []
        try:
            self._answer([*history, question], said)
        except HeadraceError as error:
            remedy = "; /clear starts afresh" if history and isinstance(error, PromptTooLong) else ""
            click.echo(f"Error: {harmless(error.message)}{remedy}", err=True)
        finally:
            if answer := "".join(said):
                history += [question, {"role": "assistant", "content": answer}]

    def _answer(self, turns: Messages, said: list[str]) -> None:
        """Reasoning goes to standard error, so that a pipe gets the answer alone."""
        opening = [{"role": "system", "content": self.system}] if self.system else []
        is_reasoning = False
        with self.client.stream([*opening, *turns], **self.sampling) as stream:
            for chunk in stream:
                if chunk.reasoning:
                    is_reasoning = True
                    click.secho(harmless(chunk.reasoning), nl=False, err=True, dim=True)
                if is_reasoning and chunk.text:
                    is_reasoning = False
                    click.echo(err=True)
                said.append(chunk.text)
                click.echo(harmless(chunk.text), nl=False)
        click.echo()
