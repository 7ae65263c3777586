"""The real scheduler and block pool against a worker made of lists."""

import zlib
from array import array
from collections import Counter, deque

import msgspec
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from headrace.engine.histories import HistoryCache
from headrace.engine.protocol import Sampled, SamplingParams, Score, Step
from headrace.engine.scheduler.block_pool import BlockPool
from headrace.engine.scheduler.kv_cache_manager import KvCacheManager
from headrace.engine.scheduler.scheduler import Scheduler
from headrace.engine.scheduler.sequence import PRIORITY_STEP_S, Sequence
from headrace.engine.scheduler.speculation.policy import Speculator
from headrace.engine.scheduler.step_budget import LEAST_CHUNK, work_of

BLOCK = 4
LONGEST = 32  # of the machine's requests


def next_token(tokens):
    return zlib.crc32(bytes(tokens)) % 3


def answer(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens


def score_of(tokens):
    return Score(float(zlib.crc32(bytes(tokens))), [], [])


def sequence(prompt, count=4, penalty=0.0, **options):
    top_logprobs = 0 if options.get("scores_prompt") else None
    params = SamplingParams(seed=0, num_prompt_tokens=len(prompt), top_logprobs=top_logprobs, presence_penalty=penalty)
    return Sequence(prompt, params, max_len=len(prompt) + count, **options)


class ListWorker:
    """A slot holds its whole prefix, as a real key does, so a stale or wrongly shared block shows."""

    def __init__(self, windows=(None,)):
        self.windows, self.slots, self.samples, self.histories = windows, {}, [], HistoryCache()

    def run(self, plan):
        def slot(row, position, group=0):
            return array("i", row.block_tables[group])[position // BLOCK], position % BLOCK

        def prefix_at(row, position):
            return self.slots[slot(row, position)][1] if position >= 0 else ()

        def with_guesses(row):
            """Mostly right, and at times fewer than were asked for."""
            known = row.token_ids[: row.end - row.start]
            tokens = [*prefix_at(row, row.start - 1), *known]
            count = max(0, row.num_drafts - row.start % 3)
            draft = [2 if n % 5 == 0 else token for n, token in enumerate(answer(tokens, count))][row.end :]
            return msgspec.structs.replace(row, token_ids=known + draft, num_drafts=count, num_samples=1 + count)

        rows = self.histories.complete(Step(plan.rows)).rows
        rows = [with_guesses(row) if plan.uses_draft_model and row.num_drafts else row for row in rows]
        written = Counter()
        for row in rows:
            prefix = prefix_at(row, row.start - 1)
            for position, token in enumerate(row.token_ids, row.start):
                prefix += (token if token >= 0 else self.samples[~token],)
                for group in range(len(self.windows)):
                    self.slots[slot(row, position, group)] = group, prefix
                    written[slot(row, position, group)] += 1
        assert set(written.values()) == {1}
        self.samples, scores = [], []
        for row in rows:
            end = row.start + len(row.token_ids)
            tokens = prefix_at(row, end - 1)
            for group, window in enumerate(self.windows):
                seen = range(max(0, row.start - window + 1) if window else 0, end)
                assert [self.slots[slot(row, n, group)] for n in seen] == [(group, tokens[: n + 1]) for n in seen]
            if row.num_samples and row.params.has_penalties:
                assert tuple(array("i", row.history)) == tokens[: row.start]
            for index in range(row.num_samples):
                seen = tokens[: end - row.num_samples + index + 1]
                self.samples.append(row.targets[index] if index < len(row.targets) else next_token(seen))
                if row.params.top_logprobs is not None:
                    scores.append(score_of((*seen, self.samples[-1])))
        return Sampled(self.samples, scores, [row.draft for row in rows] if plan.uses_draft_model else [])


def step(scheduler, worker, budget=64):
    plan = scheduler.plan(budget)
    for done, *_ in scheduler.commit(plan, worker.run(plan)):
        if len(done.token_ids) == done.max_len:
            scheduler.remove(done)
    return plan


def finish(scheduler, worker, budget=64):
    plans = []
    while scheduler.running or scheduler.waiting:
        plans.append(step(scheduler, worker, budget))
    return plans


class Machine(RuleBasedStateMachine):
    @initialize(
        num_blocks=st.integers(8, 20),
        max_running=st.integers(1, 6),
        cache=st.booleans(),
        drafts=st.sampled_from([6, 2, 0]),
        model_cost=st.sampled_from([None, 0.01]),
        windows=st.sampled_from([(None,), (None,), (5,), (2,), (4, None), (None, 6, 6), (3, 9)]),
        is_tight=st.booleans(),
    )
    def start(self, num_blocks, max_running, cache, drafts, model_cost, windows, is_tight):
        speculator = Speculator(drafts, step_rows=1000, model_cost=model_cost) if drafts else None
        sizes = range(1, 99) if is_tight else [num_blocks * len(windows)]
        managers = (KvCacheManager(size, BLOCK, windows, chunk_tokens=24, prefix_cache=cache) for size in sizes)
        manager = next(each for each in managers if each.most_tokens(LONGEST) >= LONGEST)
        self.scheduler, self.worker = Scheduler(manager, max_running, speculator), ListWorker(windows)
        self.in_flight, self.live, self.endings, self.submitted = deque(), {}, Counter(), []

    def end(self, ended):
        self.scheduler.remove(ended)
        del self.live[ended]
        self.endings[ended] += 1

    @rule(
        shared=st.integers(0, 14),
        own=st.lists(st.integers(0, 1), min_size=1, max_size=6),
        count=st.integers(1, 12),
        ends_after=st.integers(1, 24),
        priority=st.integers(-1, 1),
        scored=st.booleans(),
        min_tokens=st.integers(0, 6),
        guided=st.sampled_from([False, False, True]),
        penalty=st.sampled_from([0.0, 1.0]),
        call_id=st.sampled_from(["", "a", "b"]),
    )
    def submit(self, shared, own, count, ends_after, priority, scored, min_tokens, guided, penalty, call_id):
        options = {"arrival": len(self.submitted), "priority": priority, "scores_prompt": scored, "call_id": call_id}
        new = sequence([1] * shared + own, count, penalty, **options)
        new.min_len, new.early_mask, new.is_guided = len(new.token_ids) + min_tokens, b"early", guided
        self.live[new] = answer(new.token_ids, min(count, ends_after))  # as at a stop string, which nobody foresees
        self.submitted.append(new)
        self.scheduler.add(new)

    @precondition(lambda self: self.live)
    @rule(index=st.integers(0, 20))
    def cancel(self, index):
        self.end(list(self.live)[index % len(self.live)])

    @precondition(lambda self: len(self.in_flight) < 2)
    @rule(budget=st.integers(1, 24), max_samples=st.integers(1, 8), max_work=st.integers(1, 60))
    def plan(self, budget, max_samples=6, max_work=60):
        if plan := self.scheduler.plan(budget, max_samples, max_work):
            assert not any(earlier.has_drafts for earlier in self.in_flight)
            for row, (owner, _) in zip(plan.rows, plan.owners, strict=True):
                end = row.start + len(row.token_ids)
                assert end < owner.max_len and not (row.num_drafts and owner.is_guided)
                if row.num_samples > len(row.targets):
                    assert bool(row.mask) == (row.end < owner.min_len) == (end < owner.min_len)
            assert plan.num_tokens <= budget
            assert sum(row.num_samples for row in plan.rows) <= max_samples
            self.in_flight.append(plan)
        else:
            assert self.in_flight or not self.live, "idle with work to do"

    @precondition(lambda self: self.in_flight)
    @rule()
    def commit(self):
        plan = self.in_flight.popleft()
        for advanced, _, score in self.scheduler.commit(plan, self.worker.run(plan)):
            assert score == (None if advanced.params.top_logprobs is None else score_of(advanced.token_ids.tolist()))
            wanted = range(2, advanced.num_scores_wanted + 2)
            assert advanced.prompt_scores == [score_of(tuple(advanced.token_ids[:end])) for end in wanted]
            expected = self.live[advanced]
            assert advanced.token_ids.tolist() == expected[: len(advanced.token_ids)]
            if len(advanced.token_ids) == len(expected):
                self.end(advanced)

    @rule(count=st.integers(1, 8), budget=st.integers(1, 24))
    def run_pipelined(self, count, budget):
        for _ in range(count):
            if len(self.in_flight) < 2:
                self.plan(budget)
            if len(self.in_flight) == 2:
                self.commit()

    @precondition(lambda self: self.scheduler.running)
    @rule(index=st.integers(0, 20))
    def preempt(self, index):
        self.scheduler._preempt(self.scheduler.running[index % len(self.scheduler.running)])

    @rule()
    def crash(self):
        for culprit in self.scheduler.blame(list(self.in_flight)):
            self.end(culprit)
        self.in_flight.clear()
        self.scheduler.reset()
        self.worker = ListWorker(self.worker.windows)

    @invariant()
    def blocks_add_up(self):
        scheduler, pool = self.scheduler, self.scheduler.cache.pool
        tables = [table for running in scheduler.running for table in running.tables]
        held = Counter(block for table in tables for block in table.blocks[table.num_freed :])
        assert held == pool._holders
        assert sorted([*held, *pool._blank, *pool._idle]) == list(range(pool._num_touched))
        assert pool._num_touched <= pool.num_blocks
        assert len(scheduler.running) <= scheduler.max_running
        waiting = [live for live in self.live if live not in scheduler.running]
        assert all(one in scheduler.waiting and not table.blocks for one in waiting for table in one.tables)
        assert scheduler.waiting.num_tokens == sum(len(one.token_ids) for one in waiting)
        assert scheduler.implicated <= set(self.live)
        assert scheduler.running == sorted(scheduler.running)
        for call_id in "ab":
            ranks = [one.order.rank for one in scheduler.running if one.call_id == call_id]
            assert ranks == list(range(len(ranks)))
        if not self.in_flight:  # so a draft's blocks can never be what another request lacks
            assert all(
                (len(t.blocks) - 1) * BLOCK < len(one.token_ids) for one in scheduler.running for t in one.tables
            )

    def teardown(self):
        if not hasattr(self, "scheduler"):
            return
        for _ in range(2000):
            while self.in_flight:
                self.commit()
            self.plan(7)
        assert self.endings == Counter(self.submitted)
        assert self.scheduler.cache.pool.num_used == 0
        assert not self.scheduler.waiting.has_calls


TestMachine = Machine.TestCase
TestMachine.settings = settings(
    max_examples=400, stateful_step_count=60, derandomize=True, deadline=None, database=None
)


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
            plans.append(plan := scheduler.plan(256, 8, max_work))
            list(scheduler.commit(plan, Sampled([0] * plan.num_samples)))
        return [len(plan.rows[-1].token_ids) for plan in plans], max(work_of(plan.rows) for plan in plans)

    assert set(chunks(300)[0]) == {256}
    sizes, most_work = chunks(300, sequence([1], 500))
    assert sizes[0] == 255 and sizes[-2] < 150 and most_work <= 300
    assert set(chunks(1, sequence([1], 500))[0]) == {LEAST_CHUNK}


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
