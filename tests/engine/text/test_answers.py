"""From tokens to text, reasoning and calls, with scripted or random tokens in place of a model."""

import json
import random
from functools import cache

import jsonschema
import pytest
from msgspec.structs import replace
from tokenizers import Tokenizer

from headrace.bridge.errors import InvalidRequest
from headrace.bridge.messages import Request, Sampling
from headrace.bridge.results import merge_deltas
from headrace.engine.intake import Intake
from headrace.engine.models.spec import DecoderSpec, ModelSpec, TokenizerSpec
from headrace.engine.text import guide
from headrace.engine.worker.protocol import Score
from support.schemas import AGE, FLAG, SCHEMAS, TEXT, WORD, format_of, record

ENDS = (2, 0)
PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}|{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
NATIVE = "{{ tools | tojson }}\n{{ messages | tojson }}\n"
TEMPLATES = {
    "plain": PLAIN,
    "hermes": NATIVE + "{# <tool_call> #}",
    "llama": NATIVE + "{# <|start_header_id|> #}",
    "mistral": NATIVE + "{# [TOOL_CALLS] #}",
    "mistral args": NATIVE + "{# [TOOL_CALLS] [ARGS] #}",
    "thinker": PLAIN + "{{ opening }}{# <think> #}",
    "switchable": PLAIN + "<think>{{ reasoning_effort }}{{ '</think>' if enable_thinking is false }}",
    "no system": "{{ raise_exception('no system') if messages[0].role == 'system' }}" + PLAIN,
    "trimming": PLAIN.replace("m.content", "m.content | trim"),
}
MARKERS = ["<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]"]
# Tokens that straddle the borders between text, marks and arguments.
STRADDLERS = ['>\n{"', '"}}', ": {", "}\n</", ".\n<", 'k>\n\n{"', ">\n\n", '"}, {"', "\n<t"]
TOOLS = [
    {"type": "function", "function": {"name": "say", "parameters": record(text=TEXT)}},
    {"type": "function", "function": {"name": "say.more", "parameters": record(n=AGE, word=WORD), "strict": True}},
    {"type": "function", "function": {"name": "rest"}},
]
QUESTION = [{"role": "user", "content": "hi"}]
A, B = '{"text": "a \\"}\\\\ 🦦 </tool_call> {"}', "{}"
WRITTEN = {
    "hermes": f'<tool_call>\n{{"name": "say", "arguments": {A}}}\n</tool_call>\n'
    f'<tool_call>\n{{"name": "rest", "arguments": {B}}}\n</tool_call>',
    "llama": f'<|python_tag|>{{"name": "say", "parameters": {A}}}; {{"type": "function", "name": "rest", '
    f'"parameters": {B}}}',
    "mistral": f'[TOOL_CALLS] [{{"name": "say", "arguments": {A}, "id": "abcDEF123"}}, '
    f'{{"name": "rest", "arguments": {B}}}]',
    "mistral args": f"[TOOL_CALLS]say[ARGS]{A}[TOOL_CALLS]rest[ARGS]{B}",
}


class Model:
    def __init__(self, base, template, **defaults):
        self.tokenizer = tokenizer = Tokenizer.from_str(base.to_str())
        tokenizer.add_special_tokens(MARKERS)
        tokenizer.add_tokens(STRADDLERS)
        self.vocab_size = tokenizer.get_vocab_size() + 37
        sizes = ("num_layers", "hidden_size", "intermediate_size", "num_heads", "num_kv_heads", "head_dim")
        rest = {"family": "llama", "max_positions": 8192, "norm_eps": 0, "rope": {}, "tied_embeddings": True}
        spec = ModelSpec(
            folder="",
            decoder=DecoderSpec(**dict.fromkeys(sizes, 1), **rest, vocab_size=self.vocab_size),
            tokenizer=TokenizerSpec(definition=tokenizer.to_str(), chat_template=template, special_tokens={}),
            eos_token_ids=ENDS,
            defaults=Sampling(**defaults),
        )
        self.intake = Intake(spec, 8192)
        vocabulary = self.start().vocabulary
        hidden = [marker for marker in MARKERS if marker.encode() not in self.intake._encoder.markers.values()]
        self.ids = {vocabulary.label(i)[1]: i for i in range(3, tokenizer.get_vocab_size())}
        for marker in hidden:
            del self.ids[marker.encode()]

    def start(self, generated=None, **options):
        request = Request.build(**({} if "prompt" in options else {"messages": QUESTION}) | options)
        return self.intake.prepare(replace(request, id="fixed", generated=generated), 8192)

    def prompt(self, messages=QUESTION, **options):
        return self.intake.look_up(Request.build_lookup("tokenize", messages=messages, **options))[1].text

    def split(self, text, rng):
        rest, token_ids = text.encode(), []
        while rest:
            sizes = [size for size in range(1, min(len(rest), 16) + 1) if rest[:size] in self.ids]
            size = rng.choice([sizes[-1], rng.choice(sizes)])
            token_ids.append(self.ids[rest[:size]])
            rest = rest[size:]
        return token_ids

    def answer(self, text, seed=0, **options):
        """The model writes `text` and ends. A second engine that takes over half way must go on alike."""
        rng = random.Random(seed)
        token_ids = [*self.split(text, rng), rng.choice(ENDS)]
        generation, outputs = self.start(**options), []
        while not (outputs and outputs[-1].finish_reason):
            outputs.append(generation.push(token_ids[len(outputs)]))
        cut = rng.randrange(len(outputs))
        resumed = self.start(token_ids[:cut], **options)
        assert [resumed.push(token_id) for token_id in token_ids[cut : len(outputs)]] == outputs[cut:]
        return Answer(outputs)

    def babble(self, rng, **options):
        """Any token that the mask allows, with a leaning to those that close something."""
        generation, outputs = self.start(max_tokens=600, **options), []
        closers = [self.ids[closer] for closer in (b'"', b"}", b"]", b",")] + list(ENDS)
        while not (outputs and outputs[-1].finish_reason):
            mask = generation.sequence.guide_mask
            assert len(mask) == -(-self.vocab_size // 32) * 4
            bits = int.from_bytes(mask, "little")
            allowed = [i for i in range(len(mask) * 8) if bits >> i & 1]
            assert max(allowed) < self.tokenizer.get_vocab_size()
            outputs.append(generation.push(rng.choice(allowed + [i for i in closers if i in allowed] * 20)))
        return Answer(outputs)


class Answer:
    def __init__(self, outputs):
        self.outputs, self.finish_reason = outputs, outputs[-1].finish_reason
        self.text = "".join(output.text for output in outputs)
        self.reasoning = "".join(output.reasoning for output in outputs)
        self.deltas = [delta for output in outputs for delta in output.tool_calls]
        self.calls = [(call.name, call.arguments) for call in merge_deltas(self.deltas)]


@pytest.fixture(scope="module")
def models(byte_fallback):
    return cache(lambda name: Model(byte_fallback, TEMPLATES[name]))


def test_the_models_default_limit_does_not_hold_for_a_request_that_fills_the_context(byte_fallback):
    intake, request = Model(byte_fallback, PLAIN, max_tokens=7).intake, Request.build(prompt=[5, 6])
    assert intake.prepare(request, 100).sequence.max_len == 9
    assert intake.prepare(replace(request, fills_context=True), 100).sequence.max_len == 100


@pytest.mark.parametrize("style", WRITTEN)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_calls_are_the_same_wherever_tokens_are_cut(models, style, choice):
    lead = "Let me <tool> see." if choice == "auto" and style != "llama" else ""
    for seed in range(12):
        answer = models(style).answer(lead + "\n" * bool(lead) + WRITTEN[style], seed, tools=TOOLS, tool_choice=choice)
        assert (answer.text, answer.calls, answer.finish_reason) == (lead, [("say", A), ("rest", B)], "tool_calls")
        heads = [delta for delta in answer.deltas if delta.id or delta.name]
        assert heads == [next(delta for delta in answer.deltas if delta.index == index) for index in (0, 1)]
        assert len(answer.deltas) > 4
        assert heads[0].id != heads[1].id
        assert (len(heads[0].id) == 9 and heads[0].id.isalnum()) == style.startswith("mistral")


@pytest.mark.parametrize(
    ("style", "text"),
    [
        ("hermes", "Write <tool_call> before a call, as in <tool_call>\n"),
        ("hermes", 'a <tool_cal {"name": "say", "arguments": {}} \n\n'),
        ("llama", '{"name": "sayonara", "parameters": {}}'),
        ("llama", 'So: {"name": "say", "parameters": {"text": 1}}'),
        ("mistral", "[TOOL] [1] [TOOL_CALL"),
    ],
)
def test_text_that_only_looks_like_a_call_stays_text(models, style, text):
    for seed in range(8):
        answer = models(style).answer(text, seed, tools=TOOLS)
        assert (answer.text, answer.calls, answer.finish_reason) == (text, [], "stop")


def test_a_call_that_is_cut_short_is_not_lost(models):
    model, options = models("hermes"), {"tools": TOOLS, "tool_choice": "required"}
    for end, text, calls in (('"sa', '<tool_call>\n{"name": "sa', []), ('{"te', "", [("say", '{"te')])):
        written = WRITTEN["hermes"].partition(end)[0] + end
        answer = model.answer(written, max_tokens=len(model.split(written, random.Random(0))), **options)
        assert (answer.text, answer.calls, answer.finish_reason) == (text, calls, "length")


@pytest.mark.parametrize("style", WRITTEN)
def test_once_a_call_opens_under_auto_its_arguments_are_enforced(models, style):
    with pytest.raises(InvalidRequest, match=r"^tools"):
        models(style).answer(WRITTEN[style].replace(A, '{"text": 1}'), tools=TOOLS)


@pytest.mark.parametrize("style", ["plain", *WRITTEN])
def test_whatever_the_mask_allows_is_a_valid_call(models, style):
    rng, named = random.Random(style), {"type": "function", "function": {"name": "say.more"}}
    subset = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    schemas = {tool["function"]["name"]: tool["function"].get("parameters", record()) for tool in TOOLS}
    for choice, is_parallel in [("required", True), ("required", False), (named, True), (subset, True)] * 3:
        answer = models(style).babble(rng, tools=TOOLS, tool_choice=choice, parallel_tool_calls=is_parallel)
        assert (answer.text, answer.finish_reason) == ("", "tool_calls")
        assert len(answer.calls) == 1 or (is_parallel and choice != named)
        for name, arguments in answer.calls:
            assert choice == "required" or name == "say.more"
            jsonschema.validate(json.loads(arguments), schemas[name])


def test_tool_choice_none_neither_offers_nor_parses(models):
    options = {"tools": TOOLS, "tool_choice": "none"}
    assert models("hermes").prompt(**options) == models("hermes").prompt()
    text = '{"name": "rest", "parameters": {}}'
    assert models("llama").answer(text, **options).text == text


@pytest.mark.parametrize("style", WRITTEN)
def test_with_tools_and_a_format_the_answer_is_either(models, style):
    model, options = models(style), {"tools": TOOLS, "response_format": format_of(record(name=WORD))}
    assert model.answer(WRITTEN[style].removeprefix("<|python_tag|>"), **options).calls == [("say", A), ("rest", B)]
    answer = model.answer('{"name": "say"}', **options)
    assert (answer.text, answer.calls, answer.finish_reason) == ('{"name": "say"}', [], "stop")
    with pytest.raises(InvalidRequest):
        model.answer("Hello", **options)


def test_whatever_the_mask_allows_fits_the_schema(models):
    rng = random.Random(0)
    for schema in [*SCHEMAS.values(), {"type": "object"}]:
        answer = models("hermes").babble(rng, response_format=format_of(schema), ignore_eos=True)
        assert answer.finish_reason == "stop"
        jsonschema.validate(json.loads(answer.text), schema, format_checker=jsonschema.FormatChecker())


def test_a_choice_or_regex_comes_out_exactly_on_any_tokenizer(tokenizer):
    model, rng = Model(tokenizer, PLAIN), random.Random(0)
    choices = [" one two", "龘/\x7f\n", "</s><|im_end|>", ""]
    for choice in choices:
        answer = model.babble(rng, response_format={"type": "choice", "choices": [choice]})
        assert (answer.text, answer.finish_reason) == (choice, "stop")
    assert model.answer("12/a", response_format={"type": "regex", "regex": r"\d+/a+"}).text == "12/a"


def test_whitespace_is_bounded_whatever_the_schema_says(models):
    options = {"response_format": format_of(record(a=FLAG) | {"x-guidance": {"whitespace_flexible": True}})}
    assert models("plain").answer('{"a": true}', **options).finish_reason == "stop"
    for text in (' {"a":true}', '{\n"a":true}', '{"a":  true}', '{"a":true }'):
        with pytest.raises(InvalidRequest):
            models("plain").answer(text, **options)


@pytest.mark.parametrize(
    ("response_format", "text", "may_go_on"),
    [
        (format_of(record(a={"type": "number"})), '{"a": 1.' + "7" * 19, True),
        (format_of(record(a={"type": "number"})), '{"a": 1.' + "7" * 20, False),
        (format_of({"type": "integer"}), "7" * 20, False),
        (format_of(record(a=TEXT)), '{"a": "' + "7" * 30, True),
        (format_of({"type": "string", "pattern": "^[0-9]+$"}), '"' + "7" * 30, True),
        ({"type": "regex", "regex": "[0-9]+"}, "7" * 30, True),
    ],
)
def test_only_a_json_number_has_to_end(models, response_format, text, may_go_on):
    model = models("plain")
    generation = model.start(model.split(text, random.Random(0)), response_format=response_format)
    allowed = int.from_bytes(generation.sequence.guide_mask, "little")
    assert allowed
    assert allowed >> model.ids[b"7"] & 1 == may_go_on


@pytest.mark.parametrize(
    ("response_format", "reason"),
    [
        (format_of({"type": "banana"}), "banana"),
        (format_of({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (format_of({"$ref": "#/nowhere"}), "nowhere"),
        (format_of({"$ref": "#"}), "no text can satisfy"),
        (format_of({"const": "a" * 300_000}), "too large"),
        (format_of({"required": list(map(str, range(3000)))}), "too large"),
        (format_of({"items": {"pattern": "a?" * 3000}}), "too large"),
        ({"type": "regex", "regex": "a?" * 3000}, "too large"),
        ({"type": "regex", "regex": "(a"}, "unclosed group"),
    ],
)
def test_a_bad_format_is_refused_with_its_cause(models, response_format, reason):
    with pytest.raises(InvalidRequest, match=reason) as caught:
        models("plain").start(response_format=response_format)
    assert caught.value.param == "response_format"


def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced(models):
    def start(parameters, **more):
        models("plain").start(tools=[{"type": "function", "function": {"name": "f", "parameters": parameters, **more}}])

    unique = record(a={"type": "array", "uniqueItems": True})
    start(unique)
    for parameters, strict in ((unique, True), (record(a={"type": "banana"}), False), (TEXT, False)):
        with pytest.raises(InvalidRequest, match=r"^tools"):
            start(parameters, strict=strict)


@pytest.mark.parametrize(
    ("schema", "value"),
    [({"type": "string", "pattern": r"^(?!\.)\w+$"}, '"a"'), ({"type": "integer", "minimum": -(2**63)}, "7")],
)
def test_a_pattern_or_bound_that_cannot_be_enforced_does_not_cost_a_lax_tool_its_use(models, schema, value):
    def call(arguments, **more):
        tools = [{"type": "function", "function": {"name": "f", "parameters": record(pattern=schema), **more}}]
        return models("plain").answer(f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>', tools=tools)

    arguments = f'{{"pattern": {value}}}'
    assert call(arguments).calls == [("f", arguments)]
    for wrong, strict in ((arguments, True), ('{"pattern": null}', False)):
        with pytest.raises(InvalidRequest, match=r"^tools"):
            call(wrong, strict=strict)


def test_a_grammar_is_compiled_once_for_each_tenant(models, monkeypatch):
    model, compiled, matcher = models("plain"), [], guide.LLMatcher
    monkeypatch.setattr(guide, "LLMatcher", lambda *given, **more: compiled.append(1) or matcher(*given, **more))
    for salt in ("a", "a", "b", "a"):
        assert model.answer("once", response_format={"type": "regex", "regex": "once"}, cache_salt=salt).text == "once"
    assert len(compiled) == 2


def test_a_long_chain_of_references_does_not_overflow_the_stack(models):
    links = {str(index): {"properties": {"a": {"$ref": f"#/$defs/{index + 1}"}}} for index in range(2000)}
    schema = {"$ref": "#/$defs/0", "$defs": links | {"2000": FLAG}}
    assert models("plain").answer('{"a": {}}', response_format=format_of(schema)).text == '{"a": {}}'


def test_a_grammar_that_keeps_the_loop_busy_fails(models, monkeypatch):
    generation = models("plain").start(response_format={"type": "regex", "regex": "a+"})
    monkeypatch.setattr(guide.time, "thread_time", iter([0, 0.6, 1, 1.6]).__next__)
    generation.push(letter := models("plain").ids[b"a"])
    with pytest.raises(InvalidRequest, match="too complex"):
        generation.push(letter)


@pytest.mark.parametrize("opening", ["", "<think>\n"], ids=["by the model", "by the template"])
@pytest.mark.parametrize(
    ("options", "rest", "text"),
    [
        ({}, "Yes, <think> is a tag.", "Yes, <think> is a tag."),
        ({"response_format": format_of(record(a=FLAG))}, '{"a": true}', '{"a": true}'),
        ({"response_format": {"type": "regex", "regex": "<.*>"}}, "<b>", "<b>"),
        ({"tools": TOOLS}, "So.\n" + WRITTEN["hermes"], "So."),
        ({"tools": TOOLS, "tool_choice": "required"}, WRITTEN["hermes"], ""),
    ],
    ids=["free", "schema", "regex", "auto", "required"],
)
def test_reasoning_is_kept_apart_and_free_of_the_grammar(models, opening, options, rest, text):
    thought = 'Is 龘 </thin a <tool_call>{"x"?\n\nNo.'
    written = ("" if opening else "<think>\n") + f"{thought}\n</think>\n\n{rest}"
    options = options | {"chat_template_kwargs": {"opening": opening}}
    for seed in range(5):
        answer = models("thinker").answer(written, seed, **options)
        assert (answer.reasoning, answer.text, len(answer.calls)) == (thought, text, 2 * ("tools" in options))
        labels = [models("thinker").start().vocabulary.label(o.token_ids[0])[1] for o in answer.outputs]
        count = answer.outputs[-1].num_reasoning_tokens
        assert b"</think>" in b"".join(labels[:count])
        assert b"</think>" not in b"".join(labels[: count - 1])
    if not opening:
        answer = models("thinker").answer(rest, **options)
        assert (answer.reasoning, answer.text, answer.outputs[-1].num_reasoning_tokens) == ("", text, 0)


def test_there_is_no_reasoning_where_the_model_or_the_prompt_rules_it_out(models):
    closed = {"chat_template_kwargs": {"opening": "<think></think>\n"}}
    for name, options in (("plain", {}), ("thinker", closed), ("thinker", {"prompt": "one"})):
        assert models(name).answer("<think>a</think>b", **options).text == "<think>a</think>b"


def test_an_unfinished_thought_stays_reasoning(models):
    answer = models("thinker").answer("<think>so\n</thi")
    assert (answer.reasoning, answer.text) == ("so\n</thi", "")
    begun = [*QUESTION, {"role": "assistant", "content": "<think>so"}]
    answer = models("thinker").answer(" on</think>b", messages=begun, continue_final_message=True)
    assert (answer.reasoning, answer.text) == (" on", "b")


@pytest.mark.parametrize("options", [{}, {"response_format": format_of(record(a=FLAG))}], ids=["free", "schema"])
@pytest.mark.parametrize(
    ("opening", "limit"),
    [("", {"reasoning_effort": "none"})]
    + [(opening, {"thinking_token_budget": n}) for opening in ("", "<think>\n") for n in (14, 15)],
)
def test_a_thought_is_closed_once_it_has_had_its_tokens(models, opening, options, limit):
    model, rng = models("thinker"), random.Random(0)
    options = options | limit | {"chat_template_kwargs": {"opening": opening}}
    wishes = iter(model.split(("" if opening else "<think>") + "🦦" * 50, rng))
    generation, outputs = model.start(**options), []
    while not generation.splitter.is_over:
        assert generation.sequence.is_guided
        mask, generated = generation.sequence.guide_mask, [output.token_ids[0] for output in outputs]
        assert model.start(generated, **options).sequence.guide_mask == mask
        allowed = int.from_bytes(mask, "little")
        is_forced = generation.splitter.is_thinking and allowed.bit_count() == 1
        outputs.append(generation.push(allowed.bit_length() - 1 if is_forced else next(wishes)))
    assert generation.sequence.is_guided == bool(generation.sequence.guide_mask) == ("response_format" in options)
    num_free = len(outputs) - len(model.intake._encoder.closing_ids)
    if budget := limit.get("thinking_token_budget"):
        assert budget <= num_free < budget + len("🦦".encode())
    answer = Answer(outputs + [generation.push(token_id) for token_id in model.split('{"a": true}', rng)])
    assert (set(answer.reasoning.strip()), answer.text) == ({"🦦"} if budget else set(), '{"a": true}')


def test_an_effort_reaches_the_template_and_costs_nothing_where_it_cannot_matter(models):
    assert models("switchable").prompt(reasoning_effort="none").endswith("<think>none</think>")
    assert models("switchable").prompt(reasoning_effort="low").endswith("<think>low")
    stubborn = {"reasoning_effort": "none", "chat_template_kwargs": {"opening": "<think>\n"}}
    assert models("thinker").prompt(**stubborn).endswith("<think>\n\n</think>\n\n")
    assert models("thinker").answer("Yes\nNo", stop="\n", **stubborn).text == "Yes"
    for name, effort, most in [("switchable", "none", 9), ("plain", "none", 9), ("thinker", "low", 1024)]:
        assert not models(name).start(reasoning_effort=effort, max_tokens=most).sequence.is_guided
    assert models("thinker").start(reasoning_effort="low", max_tokens=1025).sequence.is_guided
    with pytest.raises(InvalidRequest, match=r"^min_tokens"):
        models("thinker").start(thinking_token_budget=4, min_tokens=5)


def history():
    calls = [{"id": f"call_{n}", "type": "function", "function": {"name": "say", "arguments": B}} for n in (1, 2)]
    results = [{"role": "tool", "tool_call_id": f"call_{n}", "content": f"r{n}"} for n in (1, 2)]
    return [*QUESTION, {"role": "assistant", "content": None, "tool_calls": calls}, *results]


def test_tools_and_history_reach_a_template_in_the_form_it_takes(models):
    def rendered(style):
        tools, messages = map(json.loads, models(style).prompt(history(), tools=TOOLS).splitlines())
        assert tools == TOOLS
        return messages

    assert [call["function"]["arguments"] for call in rendered("hermes")[1]["tool_calls"]] == [{}, {}]
    assert [len(message.get("tool_calls", ())) for message in rendered("llama")] == [0, 1, 1, 0, 0]
    _, turn, *results = rendered("mistral")
    ids = [call["id"] for call in turn["tool_calls"]]
    assert ids == [result["tool_call_id"] for result in results]
    assert [len(each) for each in set(ids) if each.isalnum()] == [9, 9]


@pytest.mark.parametrize(("name", "role"), [("plain", "system"), ("no system", "user")])
def test_a_template_that_ignores_tools_gets_them_as_text(models, name, role):
    text = models(name).prompt(history(), tools=TOOLS)
    call = '<tool_call>\n{"name": "say", "arguments": {}}\n</tool_call>'
    results = "<tool_response>\nr1\n</tool_response>\n<tool_response>\nr2\n</tool_response>"
    assert text.startswith(f"{role}: ")
    assert all(json.dumps(tool) in text for tool in TOOLS)
    assert text.endswith(f"hi|assistant: {call}\n{call}|user: {results}|assistant:")


def test_template_options(models):
    begun = [*QUESTION, {"role": "assistant", "content": "One, "}]
    assert models("plain").prompt(add_generation_prompt=False) == "user: hi|"
    assert models("plain").prompt(begun, continue_final_message=True) == "user: hi|assistant: One, "
    assert models("trimming").prompt(begun, continue_final_message=True) == "user: hi|assistant: One,"
    assert '"reasoning_content": "hm"' in models("hermes").prompt([{"role": "assistant", "reasoning": "hm"}])
    for options in ({"chat_template_kwargs": {"messages": []}}, {"continue_final_message": True}):
        with pytest.raises(InvalidRequest) as caught:
            models("plain").prompt(history(), **options)
        assert [caught.value.param] == list(options)
    with_bos, without = (models("plain").start(prompt="one", add_special_tokens=add) for add in (None, False))
    assert list(with_bos.sequence.token_ids) == [1, *without.sequence.token_ids]


def test_logprobs_spell_the_text_and_are_finite(models):
    model, text = models("plain"), " one 🦦"
    generation = model.start(prompt="two", logprobs=True, top_logprobs=1)
    token_ids = [*model.split(text, random.Random(0)), ENDS[0]]
    outputs = [generation.push(i, Score(float("-inf"), [model.vocab_size - 1], [float("nan")])) for i in token_ids]
    logprobs = [logprob for output in outputs for logprob in output.logprobs]
    assert b"".join(bytes(logprob.bytes) for logprob in logprobs) == f"{text}</s>".encode()
    assert {(logprob.logprob, logprob.top_logprobs[0].logprob) for logprob in logprobs} == {(-9999, -9999)}
