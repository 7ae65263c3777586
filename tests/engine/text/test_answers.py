"""A plain answer's length limit and log-probabilities."""

import random

from msgspec.structs import replace

from headrace.bridge.messages import Request
from headrace.engine.protocol import Score
from support.scripted_model import ENDS, PLAIN, Model


def test_the_models_default_limit_does_not_hold_for_a_request_that_fills_the_context(byte_fallback):
    input_processor, request = Model(byte_fallback, PLAIN, max_tokens=7).input_processor, Request.build(prompt=[5, 6])
    assert input_processor.prepare(request, 100).sequence.max_len == 9
    assert input_processor.prepare(replace(request, fills_context=True), 100).sequence.max_len == 100


def test_logprobs_spell_the_text_and_are_finite(models):
    model, text = models("plain"), " one 🦦"
    generation = model.start(prompt="two", logprobs=True, top_logprobs=1)
    token_ids = [*model.split(text, random.Random(0)), ENDS[0]]
    outputs = [generation.push(i, Score(float("-inf"), [model.vocab_size - 1], [float("nan")])) for i in token_ids]
    logprobs = [logprob for output in outputs for logprob in output.logprobs]
    assert b"".join(bytes(logprob.bytes) for logprob in logprobs) == f"{text}</s>".encode()
    assert {(logprob.logprob, logprob.top_logprobs[0].logprob) for logprob in logprobs} == {(-9999, -9999)}
