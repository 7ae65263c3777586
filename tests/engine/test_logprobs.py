"""Log-probabilities and sampled frequencies through the whole engine, against transformers."""

from collections import Counter

import pytest
import torch
import transformers

from headrace.engine.checkpoints.download import fetch_snapshot
from headrace.engine.checkpoints.families import decoder_spec
from support.checkpoints import SMOLLM, write_tiny_llama, write_tiny_model
from support.faults import rig
from support.steps import load_oracle, oracle_logits, random_prompt

TOLERANCE = 1e-3
PROMPT = random_prompt(75)
ECHOED = {"echo": True, "logprobs": True, "top_logprobs": 5}
# None of these may show in a log-probability.
STEERED = {"temperature": 1.3, "top_k": 40, "repetition_penalty": 1.4, "logit_bias": {9: 6.0}, "min_tokens": 12}
PROBES = [
    ECHOED | {"max_tokens": 0},
    ECHOED | STEERED | {"max_tokens": 12, "seed": 3},
    {"logprobs": True, "top_logprobs": 20, "max_tokens": 12, "temperature": 0, "ignore_eos": True},
]


@pytest.fixture(scope="module", params=["capped", pytest.param("smollm", marks=pytest.mark.full)])
def model(request, tmp_path_factory):
    if request.param == "smollm":
        return str(fetch_snapshot(SMOLLM, print, decoder_spec))
    return str(write_tiny_model(tmp_path_factory.mktemp("capped"), "gemma2"))


@pytest.fixture(scope="module")
def llm(model):
    with rig(model, bridge="thread", device="cpu") as engine:
        yield engine.llm


@pytest.fixture(scope="module")
def alone(llm):
    return [llm.generate(PROMPT, cache_salt=str(index), **probe) for index, probe in enumerate(PROBES)]


def check_against_transformers(model, answers):
    oracle = load_oracle(model)
    for probe, answer in zip(PROBES, answers, strict=True):
        assert len(answer.token_ids) == probe["max_tokens"]
        tokens, entries = [*PROMPT, *answer.token_ids], answer.logprobs
        assert [entry.token_id for entry in entries] == (tokens if "echo" in probe else answer.token_ids)
        if "echo" in probe:
            first, *entries = entries
            assert first.logprob is None
        expected = oracle_logits(oracle, tokens[: -len(entries)], tokens[-len(entries) :]).log_softmax(-1)
        for entry, row in zip(entries, expected, strict=True):
            listed = [entry, *entry.top_logprobs]
            found = [each.logprob for each in listed]
            assert found == pytest.approx(row[[each.token_id for each in listed]].tolist(), abs=TOLERANCE)
            assert found[1:] == pytest.approx(row.topk(probe["top_logprobs"]).values.tolist(), abs=TOLERANCE)


def in_a_crowd(llm):
    crowd = [
        llm.submit(random_prompt(3 + 4 * index, seed=1 + index), max_tokens=8, **(ECHOED if index % 2 else {}))
        for index in range(6)
    ]
    futures = [llm.submit(PROMPT, **probe) for probe in PROBES]
    return [future.result() for future in crowd + futures][len(crowd) :]


def logprobs(answers):
    return [answer.logprobs for answer in answers]


def test_they_match_transformers(model, alone):
    check_against_transformers(model, alone)


def test_asking_for_them_changes_no_token(llm, alone):
    assert llm.generate(PROMPT, max_tokens=12, seed=3, **STEERED).token_ids == alone[1].token_ids


def test_they_are_the_same_in_a_crowd_and_from_the_prefix_cache(llm, alone):
    assert logprobs(in_a_crowd(llm)) == logprobs(alone)
    cached = [llm.generate(PROMPT, **probe) for probe in PROBES]
    assert logprobs(cached) == logprobs(alone)
    assert cached[-1].usage.cached_tokens > 0


def test_they_are_the_same_in_small_chunks_on_one_thread(model, alone):
    with rig(model, bridge="thread", device="cpu", max_batch_tokens=7, max_running=2, threads=1) as engine:
        assert logprobs(in_a_crowd(engine.llm)) == logprobs(alone)


@pytest.mark.full
@pytest.mark.parametrize("size", [2, 4])
def test_split_over_ranks_they_match_transformers_whatever_the_company(tmp_path, size):
    model = str(write_tiny_llama(tmp_path, vocab_size=323))
    with rig(model, device="cpu", tensor_parallel=size, kv_cache_bytes=1 << 20, prefix_cache=False) as engine:
        answers = [engine.llm.generate(PROMPT, **probe) for probe in PROBES]
        assert logprobs(in_a_crowd(engine.llm)) == logprobs(answers)
    check_against_transformers(model, answers)


def test_a_bias_bans_and_forces(llm, alone):
    best, second = (entry.token_id for entry in alone[2].logprobs[0].top_logprobs[:2])
    assert llm.generate(PROMPT, max_tokens=1, temperature=0, logit_bias={best: -100}).token_ids == [second]
    most = dict.fromkeys(range(300), -100) | {77: 100}
    assert llm.generate(PROMPT, max_tokens=5, temperature=1.5, logit_bias=most).token_ids == [77] * 5


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.7, "top_k": 8},
        {"temperature": 1.0, "top_p": 0.4},
        {"temperature": 0.8, "min_p": 0.4},
        {"temperature": 1.2, "top_k": 6, "logit_bias": {0: -100.0, 3: 1.0, 9: 2.0}},  # by rank
    ],
    ids=str,
)
def test_frequencies_match_the_distribution_of_transformers(model, llm, settings):
    prompt, count, settings = PROMPT[:1], 400, {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "logit_bias": {}} | settings
    logits = oracle_logits(load_oracle(model), prompt, [0]).clone()
    ranked = logits[0].argsort(descending=True).tolist()
    settings["logit_bias"] = {ranked[rank]: bias for rank, bias in settings["logit_bias"].items()}
    for token, bias in settings["logit_bias"].items():
        logits[0, token] += bias
    warpers = [
        transformers.TemperatureLogitsWarper(settings["temperature"]),
        transformers.TopKLogitsWarper(settings["top_k"] or logits.shape[1]),
        transformers.TopPLogitsWarper(settings["top_p"]),
        transformers.MinPLogitsWarper(settings["min_p"]),
    ]
    shares = transformers.LogitsProcessorList(warpers)(torch.tensor([prompt]), logits)[0].double().softmax(0)
    assert shares.max() < 0.9

    seen = Counter()
    for first in range(0, count, 100):
        options = {"max_tokens": 1, "ignore_eos": True} | settings
        futures = [llm.submit(prompt, seed=seed, **options) for seed in range(first, first + 100)]
        seen.update(future.result().token_ids[0] for future in futures)
    assert all(shares[token] > 0 for token in seen)

    # Pearson's test, with the rare tokens as one.
    common = (count * shares >= 5).nonzero().flatten().tolist()
    cells = [(seen[token], count * shares[token]) for token in common]
    if (rare := count - sum(expected for _, expected in cells)) > 1:
        cells.append((count - sum(found for found, _ in cells), rare))
    statistic = sum((found - expected) ** 2 / expected for found, expected in cells)
    assert torch.special.gammaincc(torch.tensor((len(cells) - 1) / 2), statistic / 2) > 0.001
