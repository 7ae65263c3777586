"""The official packages and LangChain, on Responses and Messages, against `headrace serve` and a real model."""

from typing import Literal

import anthropic
import openai
import pydantic
import pytest
from langchain_core.messages import HumanMessage
from langchain_openai import ChatOpenAI

from support.checkpoints import SMOLLM
from support.other_apis import message_events, response_events, strict_message, strict_response
from support.servers import headrace_serve

FRANCE = "What is the capital of France? Answer in one sentence."
ASK = [{"role": "user", "content": FRANCE}]
RESPONSE = {"model": "any", "temperature": 0, "max_output_tokens": 60}
MESSAGE = {"model": "any", "max_tokens": 60, "extra_body": {"temperature": 0}}


class Capital(pydantic.BaseModel):
    """Records a capital."""

    model_config = pydantic.ConfigDict(extra="forbid")
    city: Literal["Paris", "Rome"]


@pytest.fixture(scope="module")
def server():
    with headrace_serve(SMOLLM, "--api-keys", "secret", "--max-model-len", 512) as server:
        server.http.headers["x-api-key"] = "secret"
        yield server.wait_until_ready()
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def responses(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="secret", max_retries=0) as client:
        yield client.responses


@pytest.fixture(scope="module")
def messages(server):
    with anthropic.Anthropic(base_url=server.url, api_key="secret", max_retries=0) as client:
        yield client.messages


def test_a_response_equals_the_chat_completion(server, responses):
    options = RESPONSE | {"instructions": "Be brief.", "input": FRANCE, "top_logprobs": 2}
    whole = responses.create(**options)
    strict_response(whole.to_dict())
    chat = {"messages": [{"role": "system", "content": "Be brief."}, *ASK], "temperature": 0, "logprobs": True}
    choice = server.http.post("/v1/chat/completions", json=chat).json()["choices"][0]
    assert "Paris" in whole.output_text and whole.output_text == choice["message"]["content"]
    logprobs = whole.output[0].content[0].logprobs
    assert [each.logprob for each in logprobs] == [each["logprob"] for each in choice["logprobs"]["content"]]
    assert {len(each.top_logprobs) for each in logprobs} == {2}

    events = response_events(server.http.post("/v1/responses", json=options | {"stream": True}).text)
    assert "".join(event.get("delta", "") for event in events) == whole.output_text
    assert events[-1]["response"]["output"][0]["content"] == whole.to_dict()["output"][0]["content"]
    cut = responses.create(**options | {"max_output_tokens": 2})
    assert (cut.status, cut.usage.output_tokens) == ("incomplete", 2)


def test_parsed_responses(responses):
    parsed = responses.parse(**RESPONSE, input=FRANCE, text_format=Capital).output_parsed
    with responses.stream(**RESPONSE, input=FRANCE, text_format=Capital) as stream:
        assert isinstance(parsed, Capital) and stream.get_final_response().output_parsed == parsed


def test_a_function_call_and_its_output(responses):
    options = RESPONSE | {"tools": [openai.pydantic_function_tool(Capital)], "parallel_tool_calls": False}
    first = responses.parse(**options, input=ASK, tool_choice="required")
    (call,) = first.output
    with responses.stream(**options, input=ASK, tool_choice={"type": "function", "name": "Capital"}) as stream:
        deltas = [event.delta for event in stream if event.type == "response.function_call_arguments.delta"]
    assert Capital.model_validate_json("".join(deltas)) == call.parsed_arguments
    output = {"type": "function_call_output", "call_id": call.call_id, "output": "Recorded."}
    second = responses.parse(**options | {"max_output_tokens": 4}, input=[*ASK, call, output], tool_choice="none")
    assert second.output_text


@pytest.mark.full
def test_langchain(server):
    llm = ChatOpenAI(
        base_url=f"{server.url}/v1", api_key="secret", model="any", temperature=0, max_tokens=60, use_responses_api=True
    )
    assert "Paris" in "".join(chunk.text for chunk in llm.stream(FRANCE))
    assert isinstance(llm.with_structured_output(Capital).invoke(FRANCE), Capital)
    asked = llm.bind_tools([Capital], tool_choice="Capital", parallel_tool_calls=False).invoke(FRANCE)
    (call,) = asked.tool_calls
    Capital(**call["args"])
    result = {"role": "tool", "tool_call_id": call["id"], "content": "Recorded."}
    assert llm.invoke([HumanMessage(FRANCE), asked, result], max_tokens=4).text


def test_a_message_whole_streamed_and_counted(server, messages):
    options = {"system": "Answer questions about geography, and keep it short.", "messages": ASK}
    whole = messages.create(**MESSAGE, **options)
    strict_message(whole.to_dict())
    assert "Paris" in whole.content[0].text and whole.stop_reason == "end_turn"
    with messages.stream(**MESSAGE, **options) as stream:
        assert "".join(stream.text_stream) == whole.content[0].text
        usage = stream.get_final_message().usage
    num_tokens = messages.count_tokens(model="any", **options).input_tokens
    assert usage.cache_read_input_tokens > 0 and usage.input_tokens + usage.cache_read_input_tokens == num_tokens
    events = message_events(server.http.post("/v1/messages", json=options | {"max_tokens": 2, "stream": True}).text)
    assert events[0]["message"]["usage"]["input_tokens"] == num_tokens


def test_a_prefill_and_a_stop_sequence(messages):
    prefilled = [*ASK, {"role": "assistant", "content": "The capital of"}]
    message = messages.create(**MESSAGE, messages=prefilled, stop_sequences=["never", "Paris"])
    assert message.content[0].text == " France is "
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "Paris")


def test_parsed_messages(messages):
    parsed = messages.parse(**MESSAGE, messages=ASK, output_format=Capital).parsed_output
    with messages.stream(**MESSAGE, messages=ASK, output_format=Capital) as stream:
        assert isinstance(parsed, Capital) and stream.get_final_message().parsed_output == parsed


def test_a_tool_use_and_its_result(messages):
    options = MESSAGE | {"tools": [{"name": "record", "input_schema": Capital.model_json_schema()}]}
    choice = {"type": "any", "disable_parallel_tool_use": True}
    first = messages.create(**options, messages=ASK, tool_choice=choice)
    (use,) = first.content
    assert strict_message(first.to_dict())["stop_reason"] == "tool_use" and Capital(**use.input)
    with messages.stream(**options, messages=ASK, tool_choice=choice) as stream:
        (streamed,) = stream.get_final_message().content
    assert streamed.input == use.input
    result = {"type": "tool_result", "tool_use_id": streamed.id, "content": "Recorded."}
    history = [*ASK, {"role": "assistant", "content": [streamed]}, {"role": "user", "content": [result]}]
    assert (
        messages.create(**options | {"max_tokens": 4}, messages=history, tool_choice={"type": "none"}).content[0].text
    )


@pytest.mark.full
def test_a_limit_beyond_the_context_ends_with_the_context(messages):
    options = {"model": "any", "max_tokens": 4096, "extra_body": {"ignore_eos": True}}
    message = messages.create(**options, messages=[{"role": "user", "content": "a " * 475}])
    usage = message.usage
    assert message.stop_reason == "model_context_window_exceeded"
    assert usage.input_tokens + usage.cache_read_input_tokens + usage.output_tokens == 512
    with pytest.raises(anthropic.BadRequestError, match="512"):
        messages.create(**options, messages=[{"role": "user", "content": "a " * 600}])


def test_the_packages_raise_their_own_errors(server, responses, messages):
    with (
        anthropic.Anthropic(base_url=server.url, api_key="wrong") as client,
        pytest.raises(anthropic.AuthenticationError),
    ):
        client.messages.create(**MESSAGE, messages=ASK)
    with pytest.raises(openai.BadRequestError) as caught:
        responses.create(
            **RESPONSE, input="Hi", text={"format": {"type": "json_schema", "name": "n", "schema": {"type": "banana"}}}
        )
    assert caught.value.param == "text.format"


def test_closing_a_stream_frees_its_blocks(server, responses, messages):
    endless = {"model": "any", "stream": True, "extra_body": {"ignore_eos": True}}
    for create, options in [
        (responses.create, {"input": "Hi"}),
        (messages.create, {"messages": ASK, "max_tokens": 450}),
    ]:
        with create(**endless, **options) as stream:
            next(event for event in stream if event.type.endswith("delta"))
            assert server.engine()["kv_blocks_used"] > 0
        server.wait_for_engine(5, running=0, kv_blocks_used=0)
