"""The reader of batch files, and the routes' answer without Redis."""

import itertools
import json
import tracemalloc

import pytest

from headrace import create_app
from headrace.gateway.api.batches.batch_input import BadLine, read_batch
from headrace.testing import ScriptedTransport

# In UTF-16, U+0A15 U+0100 U+0A15 holds the bytes of a line feed, astride two characters.
PROMPTS = ["one", "a\u2028b\x85c 🦦", "\u0a15\u0100\u0a15"]


def line(custom_id, prompt="hi", **body):
    fields = {"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": {"prompt": prompt, **body}}
    return json.dumps(fields, ensure_ascii=False)


def read(data, chunk_bytes=1 << 16):
    return list(read_batch((data[at : at + chunk_bytes] for at in range(0, len(data), chunk_bytes)), 300))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_any_way_of_saving_gives_the_same_lines(encoding, newline, mark):
    first, second, third = (line(str(number), prompt) for number, prompt in enumerate(PROMPTS))
    for ending, chunk_bytes in (("", 1), (newline, 7), (2 * newline, 4096)):
        data = (mark + newline.join([first, "", " ", second, third]) + ending).encode(encoding)
        found = [(each.number, json.loads(each.job_request)["prompt"]) for each in read(data, chunk_bytes)]
        assert found == list(zip([1, 4, 5], PROMPTS, strict=True))


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        (b"{oops", "the line is not valid JSON"),
        (b"[1]", "must be a JSON object"),
        (line("b", "café").encode("latin-1"), "not valid UTF-8"),
        (line("b", "x" * 400).encode(), "longer than the limit of 300"),
        (line("a").encode(), "'a' is already on line 1"),
        (line(7).encode(), "custom_id"),
        (line("b", temperature=-1).encode(), "temperature"),
        (line("b", stream=True).encode(), "stream"),
        (line("b").replace("completions", "embeddings").encode(), "url"),
    ],
)
def test_a_bad_line_is_named_and_spoils_no_other(bad, complaint):
    first, second, third = read(b"\n".join([line("a").encode(), bad, line("c").encode()]), 50)
    assert (first.custom_id, third.custom_id) == ("a", "c")
    assert isinstance(second, BadLine) and second.line == 2 and complaint in second.message


def test_a_wide_file_that_is_cut_in_a_character_loses_only_that_line():
    first, second = read(f"{line('a')}\n{line('b')}".encode("utf-16")[:-1])
    assert (first.custom_id, second.line) == ("a", 2) and "UTF-16" in second.message


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32", "utf-32-be"])
@pytest.mark.parametrize("half", ["\ud800", "\udc00"])
def test_half_a_character_at_a_lines_end_loses_only_that_line(encoding, half):
    data = f"{line('a')}\nabc{half}\n{line('c')}".encode(encoding, "surrogatepass")
    first, second, third = read(data, 3)
    assert (first.custom_id, third.custom_id, third.number) == ("a", "c", 3)
    assert second.message == f"character 4 is not valid {encoding.upper()}; save it as UTF-8"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_limit_is_on_a_lines_bytes_in_utf_8(encoding, newline):
    room = 300 - len(line("a", ""))
    lines = [line("a", "x" * room), line("b", "x" * (room + 1)), line("c", "é" + "x" * (room - 1)), line("d")]
    first, second, third, fourth = read(newline.join(lines).encode(encoding))
    assert (first.custom_id, fourth.custom_id, fourth.number) == ("a", "d", 4)
    assert (second.code, third.code) == ("request_too_large", "request_too_large")


def test_a_line_of_any_length_is_passed_over_in_little_memory():
    chunks = itertools.chain(itertools.repeat(b"x" * (1 << 16), 512), [b"", b"\n" + line("b").encode()])
    tracemalloc.start()
    try:
        first, second = read_batch(chunks, 300)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (first.code, second.number) == ("request_too_large", 2) and peak_bytes < 4 << 20


@pytest.mark.parametrize("route", ["POST files", "GET files", "GET files/x/content", "POST batches", "GET batches/x"])
def test_without_redis_the_routes_say_what_to_set(route):
    method, path = route.split()
    response = create_app(transport=ScriptedTransport()).test_client().open(f"/v1/{path}", method=method)
    assert response.status_code == 501 and "HEADRACE_BRIDGE" in response.json["error"]["message"]
