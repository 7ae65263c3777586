"""A plain answer's length limit, sampling parameters and log-probabilities."""

import random

from msgspec.structs import replace

from headrace.bridge.messages import Request, Sampling
from headrace.engine.protocol import SamplingParams, Score
from headrace.engine.requests import input_processor as inputs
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


def test_a_parameter_is_the_callers_or_else_the_models_or_else_neutral(byte_fallback):
    model = Model(byte_fallback, PLAIN, top_k=40, top_p=0.9, min_p=0.1)
    params = model.start(prompt=[5, 6], seed=7, top_k=-1, min_p=0, logit_bias={3: 2}).sequence.params
    assert params == SamplingParams(seed=7, temperature=1, top_p=0.9, num_prompt_tokens=2, logit_bias=((3, 2),))


def test_a_new_parameter_needs_only_its_two_fields(byte_fallback, monkeypatch):
    class NewSampling(Sampling, frozen=True, kw_only=True):
        typical_p: float | None = None

    class NewParams(SamplingParams, frozen=True):
        typical_p: float = 1.0

    monkeypatch.setattr(inputs, "SamplingParams", NewParams)
    input_processor = Model(byte_fallback, PLAIN).input_processor
    for given, expected in ((0.5, 0.5), (None, 1.0)):
        request = replace(Request.build(prompt=[5]), sampling=NewSampling(typical_p=given))
        assert input_processor.prepare(request, 100).sequence.params.typical_p == expected
