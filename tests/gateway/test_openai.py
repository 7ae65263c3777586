"""The official package against `headrace serve` and a real model."""

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from support.checkpoints import SMOLLM
from support.servers import headrace_serve

FRANCE = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]
STORY = [{"role": "user", "content": "Write a long story."}]

# The package marks its /v1/completions method so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def server():
    with headrace_serve(SMOLLM, "--api-keys", "secret") as server:
        server.http.headers["Authorization"] = "Bearer secret"
        yield server.wait_until_ready()
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="secret", max_retries=0) as client:
        yield client


def test_chat_whole_and_streamed(client):
    options = {"model": "any", "messages": FRANCE, "temperature": 0, "max_tokens": None}
    whole = client.chat.completions.create(**options)
    ChatCompletion.model_validate(whole.to_dict())
    assert "Paris" in whole.choices[0].message.content
    assert (whole.choices[0].finish_reason, whole.model) == ("stop", SMOLLM)

    *chunks, last = client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
    for chunk in [*chunks, last]:
        ChatCompletionChunk.model_validate(chunk.to_dict())
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "stop")
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_the_stream_helper_and_a_token_limit(client):
    with client.chat.completions.stream(model="any", messages=STORY, max_completion_tokens=3) as stream:
        list(stream)
        assert stream.current_completion_snapshot.choices[0].finish_reason == "length"
    assert client.chat.completions.create(model="any", messages=STORY, max_tokens=3).usage.completion_tokens == 3


def complete_both_ways(client, **options):
    whole = client.completions.create(model="any", temperature=0, **options)
    Completion.model_validate(whole.to_dict())
    choices = [
        chunk.choices[0] for chunk in client.completions.create(model="any", temperature=0, stream=True, **options)
    ]
    assert "".join(choice.text for choice in choices) == whole.choices[0].text
    assert choices[-1].finish_reason == whole.choices[0].finish_reason
    return whole.choices[0]


def test_a_stop_string_across_tokens(client):
    choice = complete_both_ways(client, prompt="one, two, three, four\n" * 4, stop=["ree, fo"])
    assert (choice.text, choice.finish_reason) == ("one, two, th", "stop")


@pytest.mark.parametrize("character", ["龘", "🦦", "\u2028"])
def test_characters_of_several_tokens_arrive_whole(client, character):
    text = complete_both_ways(client, prompt=f"a{character}b " * 12 + "a", max_tokens=6).text
    assert text.startswith(f"{character}b")


def test_models(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve(SMOLLM).id] == [SMOLLM]


def test_the_packages_own_errors(client):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model="any", messages=[{"role": "user", "content": "a " * 9000}], stream=True)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "messages")
    assert "8192" in caught.value.message
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.NotFoundError):
        client.embeddings.create(model="any", input="a")


def test_a_failure_in_mid_stream_is_raised(client):
    extra = {"timeout": 2, "ignore_eos": True}
    stream = client.chat.completions.create(model="any", messages=STORY, stream=True, extra_body=extra)
    with pytest.raises(openai.APIError) as caught:
        list(stream)
    assert caught.value.code == "timeout"


def test_closing_a_stream_frees_its_blocks(client, server):
    with client.completions.create(
        model="any", prompt="1", max_tokens=8000, stream=True, extra_body={"ignore_eos": True}
    ) as stream:
        next(stream)
        assert server.engine()["kv_blocks_used"] > 0
    server.wait_for_engine(5, running=0, kv_blocks_used=0)
