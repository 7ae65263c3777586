"""The real scheduler and block pool against a worker made of lists."""

from headrace.engine.protocol import Sampled
from headrace.engine.scheduler.block_pool import BlockPool
from headrace.engine.scheduler.kv_cache_manager import KvCacheManager
from headrace.engine.scheduler.pacing import LEAST_CHUNK
from headrace.engine.scheduler.scheduler import Scheduler
from headrace.engine.scheduler.sequence import PRIORITY_STEP_S
from headrace.engine.scheduler.step_budget import row_work
from support.scheduling import BLOCK, ListWorker, answer, finish, sequence, step


def test_requests_that_arrive_together_compute_their_prefix_once():
    scheduler = Scheduler(KvCacheManager(100, BLOCK), 8)
    for own in range(5):
        scheduler.add(sequence([9] * 40 + [own], count=1))
    assert sum(plan.num_tokens for plan in finish(scheduler, ListWorker(), budget=16)) == 40 + 5


def test_a_long_prefill_leaves_room_for_streams_and_short_prompts():
    scheduler, worker = Scheduler(KvCacheManager(200, BLOCK), 8), ListWorker()
    stream, long, short = sequence([1], 50), sequence([2] * 400), sequence([3, 4], arrival=1.0)
    scheduler.add(stream)
    step(scheduler, worker)
    scheduler.add(long)
    step(scheduler, worker, 16)
    scheduler.add(short)
    plan = step(scheduler, worker, 16)
    assert [(owner, len(row.token_ids)) for (owner, _), row in zip(plan.owners, plan.rows, strict=True)] == [
        (stream, 1),
        (short, 2),
        (long, 13),
    ]


def test_a_prefill_is_bounded_by_its_work_only_while_a_stream_waits():
    def chunks(max_work, *others):
        scheduler, worker, plans = Scheduler(KvCacheManager(2000, BLOCK), 8), ListWorker(), []
        for other in others:
            scheduler.add(other)
            step(scheduler, worker)
        scheduler.add(long := sequence([2] * 4096, arrival=1.0))
        while long.num_computed < 4096:
            plans.append(plan := scheduler.plan(256, 8, lambda demand: max_work))
            list(scheduler.commit(plan, Sampled([0] * plan.num_samples)))
        return [len(plan.rows[-1].token_ids) for plan in plans], max(row_work(plan.rows[-1:]) for plan in plans)

    assert set(chunks(280)[0]) == {256}
    sizes, most_work = chunks(280, sequence([1], 500))
    assert sizes[0] == 255 and sizes[-2] < 150 and most_work <= 280
    assert set(chunks(1, sequence([1], 500))[0]) == {LEAST_CHUNK}


def test_only_a_steps_first_chunk_may_overdraw_its_work():
    scheduler = Scheduler(KvCacheManager(100, BLOCK), 8)
    scheduler.add(sequence([1], 50))
    step(scheduler, ListWorker())
    for own in (2, 3):
        scheduler.add(sequence([own] * 20, arrival=own))
    assert [len(row.token_ids) for row in scheduler.plan(256, 8, lambda demand: 24).rows] == [1, 20, 4]


def test_priority_is_a_head_start_that_waiting_makes_up_for():
    scheduler = Scheduler(KvCacheManager(10, BLOCK), 1)
    plain = sequence([1], 1, arrival=0)
    urgent = sequence([2], 1, arrival=1, priority=-1)
    urgent_but_late = sequence([3], 1, arrival=PRIORITY_STEP_S + 1, priority=-1)
    for one in (urgent_but_late, plain, urgent):
        scheduler.add(one)
    assert [plan.owners[0][0] for plan in finish(scheduler, ListWorker())] == [urgent, plain, urgent_but_late]


def test_a_full_pool_preempts_the_latest_request_and_all_finish():
    scheduler = Scheduler(KvCacheManager(8, BLOCK), 8)
    sequences = [sequence([n, n], 28, arrival=n) for n in range(3)]
    for one in sequences:
        scheduler.add(one)
    finish(scheduler, ListWorker())
    assert scheduler.num_preemptions > 0
    assert sequences[0].epoch == 1  # it lost its blocks only by finishing
    assert [one.token_ids.tolist() for one in sequences] == [answer([n, n], 28) for n in range(3)]


def test_only_the_request_that_crashes_alone_is_convicted():
    scheduler, worker = Scheduler(KvCacheManager(40, BLOCK), 8), ListWorker()
    sequences = [sequence([n], arrival=n) for n in range(4)]
    for one in sequences:
        scheduler.add(one)
    convicted = []
    while scheduler.running or scheduler.waiting:
        plan = scheduler.plan(64)
        if any(owner is sequences[2] for owner, _ in plan.owners):
            convicted += scheduler.blame([plan])
            for culprit in convicted:
                scheduler.remove(culprit)
            scheduler.reset()
            continue
        for done, *_ in scheduler.commit(plan, worker.run(plan)):
            if len(done.token_ids) == done.max_len:
                scheduler.remove(done)
    assert convicted == [sequences[2]]
    assert [len(one.token_ids) for one in sequences] == [5, 5, 1, 5]


def test_crashes_at_different_chunks_convict_only_when_they_never_end():
    scheduler, long = Scheduler(KvCacheManager(40, BLOCK), 8), sequence([1] * 100)
    scheduler.add(long)
    verdicts = []
    for num_chunks in (5, 1, 3, 0, 4, 2, 0):
        worker = ListWorker()
        for _ in range(num_chunks):
            step(scheduler, worker, 10)
        verdicts.append(bool(scheduler.blame([scheduler.plan(10)])))
        scheduler.reset()
    assert verdicts == [False] * 6 + [True]


def test_a_token_clears_suspicion():
    scheduler, lonely = Scheduler(KvCacheManager(40, BLOCK), 8), sequence([1], 10)
    scheduler.add(lonely)
    for _ in range(5):
        for _ in range(2):
            assert scheduler.blame([scheduler.plan(64)]) == []
            scheduler.reset()
        step(scheduler, ListWorker())
    assert len(lonely.token_ids) == 6


def test_the_pool_prefers_blank_blocks_then_untouched_ones_then_the_stalest_cached():
    pool = BlockPool(4)
    old, new, blank = (pool.allocate() for _ in range(3))
    pool.publish(old, b"old")
    pool.publish(new, b"new")
    for block in (old, blank, new):
        pool.release(block)
    assert [pool.allocate() for _ in range(3)] == [blank, 3, old]
    assert (pool.find(b"old"), pool.find(b"new")) == (None, new)


def test_only_requests_with_the_same_salt_share_blocks():
    scheduler, worker = Scheduler(KvCacheManager(64, BLOCK), 4), ListWorker()
    cached = []
    for salt in (b"", b"a", b"b", b"a", b""):
        scheduler.add(request := sequence([1] * 13, salt=salt))
        finish(scheduler, worker)
        cached.append(request.num_cached)
    assert cached == [0, 0, 0, 12, 12]


def test_a_history_is_sent_once_and_again_after_a_preemption():
    scheduler, worker = Scheduler(KvCacheManager(64, BLOCK), 4), ListWorker()
    scheduler.add(penalised := sequence([1] * 10, 8, penalty=1.0))
    sent = [len(step(scheduler, worker).rows[0].history) // 4 for _ in range(4)]
    scheduler._preempt(penalised)
    sent += [len(plan.rows[0].history) // 4 for plan in finish(scheduler, worker)]
    assert sent == [0, 10, 1, 1, 12, 2, 1, 1]


def test_a_window_holds_a_few_blocks_however_long_its_sequence_is():
    windows = (8, 8, None)
    scheduler, worker = Scheduler(KvCacheManager(999, BLOCK, windows, chunk_tokens=16), 4), ListWorker(windows)
    scheduler.add(long := sequence([n % 7 for n in range(200)], 40))
    most_held = 0
    while long.length < long.max_len:
        assert step(scheduler, worker, 16).num_tokens in (16, 8, 1)
        most_held = max(most_held, *(len(table.blocks) - table.num_freed for table in long.tables[:2]))
    assert most_held == (8 + 16) // BLOCK + 1


def test_a_hit_is_one_that_every_group_can_serve():
    windows, prompt = (None, 8), list(range(41))
    cache = KvCacheManager(999, BLOCK, windows)
    scheduler, worker, cached = Scheduler(cache, 4), ListWorker(windows), []
    for group, lost_block in ((0, None), (1, 2), (1, 9), (1, 8), (0, 4)):
        scheduler.add(request := sequence(prompt, 1))
        if lost_block:
            block = cache.pool._block_of.pop(request.prefix(lost_block, BLOCK) + bytes([group]))
            del cache.pool._prefix_of[block]
        finish(scheduler, worker)
        cached.append(request.num_cached // BLOCK)
    # The last hit would end at block 4, but its window would then need block 2.
    assert cached == [0, 10, 9, 8, 2]


def test_a_shared_prefix_outlasts_the_blocks_that_long_answers_push_through_a_full_pool():
    windows, prefix = (None, 8, 8, 8), [0, 1, 2, 1] * 6
    scheduler, worker = Scheduler(KvCacheManager(80, BLOCK, windows, chunk_tokens=8), 8), ListWorker(windows)
    requests = [sequence([*prefix, 3 + n], count=100 if n else 1) for n in range(4)]
    for request in requests:
        scheduler.add(request)
        finish(scheduler, worker, budget=8)
    assert [request.num_cached for request in requests] == [0, 24, 24, 24]


def test_the_longest_sequence_counts_full_groups_whole_and_windows_once():
    def most_tokens(*windows):
        return KvCacheManager(100, BLOCK, windows, chunk_tokens=8).most_tokens(context=1000)

    assert [most_tokens(None), most_tokens(None, None), most_tokens(9), most_tokens(9, 9, None)] == [
        400,
        200,
        1000,
        360,
    ]
