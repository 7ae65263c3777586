"""Where a hybrid's snapshots are taken, and which later prompts they serve."""

from headrace.engine.scheduler.hybrid_cache import HybridCacheManager
from headrace.engine.scheduler.scheduler import Scheduler
from support.scheduling import BLOCK, ListWorker, answer, finish, sequence, step

HISTORY = [n % 7 for n in range(64)]
OPENING = [9, 8, 9, 8, 9]  # of the answer, which a template renders otherwise in the next turn


def hybrid(num_states=24, max_running=8, **options):
    return Scheduler(HybridCacheManager(num_states, 999, BLOCK, (None,), **options), max_running), ListWorker()


def num_cached(scheduler, worker, prompt, count=4):
    scheduler.add(request := sequence(prompt, count))
    finish(scheduler, worker)
    assert request.token_ids.tolist() == answer(prompt, count)
    return request.num_cached


def test_a_second_turn_that_repeats_the_answer_goes_on_from_its_end():
    scheduler, worker = hybrid()
    assert num_cached(scheduler, worker, HISTORY, 30) == 0
    assert num_cached(scheduler, worker, [*answer(HISTORY, 30), 5, 5]) == 92


def test_a_second_turn_that_rewrites_the_answer_goes_on_from_before_it():
    scheduler, worker = hybrid()
    num_cached(scheduler, worker, HISTORY + OPENING, 200)
    assert num_cached(scheduler, worker, [*HISTORY, 5, 5, 5, 5, 5, 5]) == 52


def test_a_system_prompt_is_cached_once_two_requests_have_shared_it():
    scheduler, worker = hybrid()
    assert [num_cached(scheduler, worker, HISTORY + [own] * 40) for own in (10, 11, 12)] == [0, 0, 64]


def test_second_turns_go_on_from_their_ends_while_a_third_of_the_slots_belong_to_running_requests():
    scheduler, worker = hybrid(num_states=24)
    prompts = [[10 + own, *HISTORY[: 40 + own]] for own in range(7)]
    for arrival, prompt in enumerate(prompts):
        scheduler.add(sequence(prompt, 60, arrival=arrival))
    finish(scheduler, worker)
    for prompt in prompts:
        scheduler.cache.open(second_turn := sequence([*answer(prompt, 60), 5, 5], 4))
        assert scheduler.cache.find_hit(second_turn) * BLOCK >= len(prompt) + 60 - 2 * BLOCK


def test_a_long_answer_keeps_to_a_few_slots():
    scheduler, worker = hybrid()
    num_cached(scheduler, worker, HISTORY, 400)
    assert len(worker.states) <= 4  # its own, the two snapshots, and one that is being replaced


def test_without_a_prefix_cache_a_sequence_keeps_to_one_slot():
    scheduler, worker = hybrid(prefix_cache=False)
    assert [num_cached(scheduler, worker, HISTORY, 20) for _ in range(2)] == [0, 0]
    assert len(worker.states) == 1


def test_a_preempted_sequence_goes_on_from_its_last_whole_block():
    scheduler, worker = hybrid()
    scheduler.add(request := sequence(HISTORY, 40))
    for _ in range(23):
        step(scheduler, worker)
    scheduler._preempt(request)
    assert step(scheduler, worker).rows[0].start == 84


def test_few_slots_limit_how_many_run_and_all_finish():
    scheduler, worker = hybrid(num_states=4)
    requests = [sequence([n] * 30, 10, arrival=n) for n in range(8)]
    for request in requests:
        scheduler.add(request)
    assert max(len(plan.rows) for plan in finish(scheduler, worker, budget=256)) == 3
    assert [request.token_ids.tolist() for request in requests] == [answer([n] * 30, 10) for n in range(8)]
