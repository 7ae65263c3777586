"""`headrace chat`, on a pipe and on a terminal."""

import os
import select
import signal
import socket
import subprocess
import sys

from click.testing import CliRunner

from headrace import PromptTooLong
from headrace.cli import main
from support.servers import wait_until


def test_piped_input_is_one_message_and_escapes_are_spelled_out(serve):
    url, transport = serve(["a\x1b", "[2J\x9b\r\x07\u202e", "\n\t🦦"], api_keys=["k"])
    flags = ["--system", "Be brief", "--max-tokens", "9", "--temperature", "0"]
    result = CliRunner().invoke(main, ["chat", url, *flags], input="one\ntwo\n", env={"HEADRACE_API_KEY": "k"})
    assert (result.exit_code, result.output) == (0, "a\\x1b[2J\\x9b\\r\\x07\\u202e\n\t🦦\n")
    (sent,) = transport.requests
    assert sent.messages == [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "one\ntwo"}]
    assert (sent.sampling.max_tokens, sent.sampling.temperature) == (9, 0)


def test_failures_are_one_line(monkeypatch):
    monkeypatch.setattr("headrace.client.retries.FIRST_PAUSE_S", 0.001)
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        for text, cause in (("Hi", f"no server answers at {url}"), (" \n", "standard input has no message")):
            result = CliRunner().invoke(main, ["chat", url], input=text)
            assert result.exit_code == 1 and result.output.startswith(f"Error: {cause}")


def test_a_conversation_on_a_terminal(serve):
    url, transport = serve("Paris", ["Once upon", ...], PromptTooLong("too long"), "Yes", "Hello")
    ours, theirs = os.openpty()
    command = [sys.executable, "-P", "-m", "headrace", "chat", url]
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would pass on its ignoring
    chat = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, start_new_session=True)
    signal.signal(signal.SIGINT, usual)
    screen = bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 4096))
        return text in screen

    def after(text, keys=b""):
        wait_until(lambda: shows(text), what=(text, screen))
        del screen[: screen.index(text) + len(text)]
        os.write(ours, keys)

    try:
        after(b"> ", b"France?\n")
        after(b"> ", b"A story\n")
        after(b"Once upon")
        chat.send_signal(signal.SIGINT)
        after(b"> ", b"Refused\n")
        after(b"too long; /clear")
        for keys in (b"Sure?\n", b"/clear\n", b"Hi\n", b"\x04"):
            after(b"> ", keys)
        assert chat.wait(30) == 0
    finally:
        chat.kill()
        os.close(ours)
        os.close(theirs)
    *_, longest, afresh = ([turn["content"] for turn in sent.messages] for sent in transport.requests)
    assert (longest, afresh) == (["France?", "Paris", "A story", "Once upon", "Sure?"], ["Hi"])
    wait_until(lambda: transport.cancelled == transport.requests[1:2])
