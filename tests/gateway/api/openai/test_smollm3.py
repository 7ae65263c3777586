"""The official package against a real model that reasons and calls tools."""

import json

import openai
import pytest

from headrace.engine.checkpoints.download import fetch_snapshot
from support.servers import START_TIMEOUT_S, headrace_serve, wait_until

SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "description": "The weather now.", "parameters": CITY}}
]
# Without a system message, the template writes one of two hundred tokens.
BRIEF = {"role": "system", "content": "Be brief."}
THOUGHT_TOKENS = 24

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def client():
    fetch_snapshot(SMOLLM3, print, lambda folder: None)  # the download can take longer than a start may
    with headrace_serve(SMOLLM3, "--max-model-len", 1024) as server:
        # On a busy machine, /health says "failed" for a moment while the engine indexes so large a vocabulary.
        wait_until(lambda: server.http.get("/health").status_code == 200, START_TIMEOUT_S, "/health")
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
            yield client
        assert "Traceback" not in server.log


def test_its_reasoning_is_kept_apart_from_its_answer(client):
    answer = client.chat.completions.create(
        model=SMOLLM3,
        messages=[{"role": "user", "content": "What is the capital of Norway?"}],
        temperature=0,
        max_tokens=THOUGHT_TOKENS + 24,
        extra_body={"thinking_token_budget": THOUGHT_TOKENS},
    )
    message = answer.choices[0].message
    assert "Norway" in message.reasoning_content
    assert "Oslo" in message.content
    assert "think>" not in message.reasoning_content + message.content
    assert 0 < answer.usage.completion_tokens_details.reasoning_tokens < answer.usage.completion_tokens


def test_it_calls_a_tool_and_reads_the_result(client):
    messages = [BRIEF, {"role": "user", "content": "What is the weather in Oslo?"}]
    options = {"model": SMOLLM3, "tools": TOOLS, "temperature": 0, "max_tokens": 96}
    answer = client.chat.completions.create(
        messages=messages, extra_body={"thinking_token_budget": THOUGHT_TOKENS}, **options
    )
    (choice,) = answer.choices
    (call,) = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})
    assert choice.finish_reason == "tool_calls"
    assert "<" not in (choice.message.content or "")

    messages += [choice.message.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": "17 degrees"}]
    chunks = client.chat.completions.create(
        messages=messages, stream=True, extra_body={"thinking_token_budget": THOUGHT_TOKENS}, **options
    )
    choices = [chunk.choices[0] for chunk in chunks]
    text = "".join(choice.delta.content or "" for choice in choices)
    assert "17" in text
    assert "think>" not in text
    assert choices[-1].finish_reason == "stop"
