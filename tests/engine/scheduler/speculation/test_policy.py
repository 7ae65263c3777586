"""What gets drafted, through the real scheduler, for a worker that knows its answers by heart."""

import random
from array import array

import pytest

from headrace.engine.protocol import Sampled, SamplingParams
from headrace.engine.scheduler.kv_cache_manager import KvCacheManager
from headrace.engine.scheduler.scheduler import Scheduler
from headrace.engine.scheduler.sequence import Sequence
from headrace.engine.scheduler.speculation.lookup import Lookup
from headrace.engine.scheduler.speculation.policy import CPU_STEP_ROWS, GPU_STEP_ROWS, Speculator

TEXT = list(range(100, 300))


def noise(length, vocabulary, seed=0):
    return random.Random(seed).choices(range(vocabulary), k=length)


def serve(cases, speculator, *, steps_in_flight=1, model_is_right=True, num_blocks=10_000):
    """Each case is a prompt and its answer. Returns the scheduler, the plans and how many overlapped another."""
    scheduler = Scheduler(KvCacheManager(num_blocks, 16, prefix_cache=False), 256, speculator)
    texts = [prompt + rest for prompt, rest in cases]
    for number, (prompt, _) in enumerate(cases):
        params = SamplingParams(seed=number, num_prompt_tokens=len(prompt))
        scheduler.add(Sequence(prompt, params, max_len=len(texts[number]), arrival=number))
    plans, in_flight, num_overlaps = [], [], 0
    while scheduler.running or scheduler.waiting:
        while len(in_flight) < steps_in_flight and (plan := scheduler.plan(8192)):
            num_overlaps += len(in_flight)
            in_flight.append(plan)
        plans.append(plan := in_flight.pop(0))
        samples = [texts[row.params.seed][row.end : row.end + row.num_samples] for row in plan.rows]
        if model_is_right is None and plan.uses_draft_model:  # it drafts nothing
            samples = [tokens[:1] for tokens in samples]
        drafts = [[token + (not model_is_right) for token in tokens[:-1]] for tokens in samples]
        sampled = Sampled([token for tokens in samples for token in tokens], drafts=drafts)
        for sequence, *_ in scheduler.commit(plan, sampled):
            if len(sequence.token_ids) == sequence.max_len:
                assert sequence.token_ids.tolist() == texts[sequence.params.seed]
                scheduler.remove(sequence)
    return scheduler, plans, num_overlaps


def test_a_lookup_takes_the_longest_match_and_of_those_the_latest():
    def draft(*tokens, reach=100):
        lookup, token_ids = Lookup(), array("i", tokens)
        return lookup.follow(token_ids, reach) and lookup.draft(token_ids, 3)

    assert draft(1, 2, 3, 4, 5, 9, 2, 3, 6, 1, 2, 3) == [4, 5, 9]
    assert draft(1, 2, 3, 1, 2, 4, 5, 1, 2) == [4, 5, 1]
    assert draft(7, 8, 7, 8) == [7, 8, 7]
    assert not draft(1, 2, 3, 2) and not draft(1)
    assert not draft(1, 2, *TEXT, 1, 2)  # out of reach
    assert not draft(256, 512, 0, 9, 1, 2)  # the same bytes, across the tokens' borders


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_a_quotation_takes_few_steps_even_from_far_back(steps_in_flight):
    speculator = Speculator(15, CPU_STEP_ROWS, overlaps=steps_in_flight > 1)
    scheduler, plans, _ = serve([(TEXT + noise(100_000, 90), TEXT)], speculator, steps_in_flight=steps_in_flight)
    assert sum(plan.num_samples > 0 for plan in plans) < 25
    assert scheduler.num_accepted == scheduler.num_drafted > 170


def test_matches_that_mislead_are_soon_ignored_and_steps_overlap_again():
    speculator = Speculator(15, CPU_STEP_ROWS, overlaps=True)
    scheduler, plans, num_overlaps = serve([(noise(2000, 30), noise(1000, 30, 1))], speculator, steps_in_flight=2)
    assert scheduler.num_drafted < 30 and num_overlaps > 0.97 * len(plans)


def test_a_crowd_gets_a_doubtful_draft_only_where_rows_are_cheap():
    cases = [(TEXT, [100, 101, 102, 7, 8, 9])] * 32
    assert serve(cases, Speculator(15, CPU_STEP_ROWS))[0].num_drafted == 0
    assert serve(cases, Speculator(15, GPU_STEP_ROWS))[0].num_drafted > 0


def test_drafts_make_do_with_the_blocks_that_are_free():
    scheduler, *_ = serve([(TEXT[:40], TEXT[:24])] * 2, Speculator(64, GPU_STEP_ROWS), num_blocks=8)
    assert scheduler.num_accepted > 30 and scheduler.num_preemptions == 0


def test_a_draft_model_is_used_only_while_it_pays():
    def share(prompt=(1,), answer=TEXT, cost=0.1, **options):
        _, plans, _ = serve([(list(prompt), answer)], Speculator(15, CPU_STEP_ROWS, model_cost=cost), **options)
        return sum(plan.uses_draft_model for plan in plans) / len(plans)

    assert share() > 0.8
    assert 0 < share(answer=list(range(2, 2000)), model_is_right=False) < 0.02
    assert share(cost=1.0) == 0
    assert share(prompt=range(1000, 5000), answer=TEXT[:30]) == 0  # it would have to read all that first


def test_a_draft_model_past_its_context_is_seldom_asked():
    speculator = Speculator(15, CPU_STEP_ROWS, model_cost=0.1)
    _, plans, _ = serve([([1, 2], TEXT)], speculator, model_is_right=None)
    assert 0 < sum(plan.uses_draft_model for plan in plans) < len(plans) / 4
