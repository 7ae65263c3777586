"""A worker made of lists, for the real scheduler to drive."""

import zlib
from array import array
from collections import Counter

import msgspec

from headrace.engine.histories import HistoryCache
from headrace.engine.protocol import Sampled, SamplingParams, Score, Step
from headrace.engine.scheduler.sequence import Sequence

BLOCK = 4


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
        self.states = {}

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
        if len(rows[0].block_tables) > len(self.windows):
            self.advance_states(rows, [prefix_at(row, row.start + len(row.token_ids) - 1) for row in rows])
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

    def advance_states(self, rows, tokens_of_rows):
        """A state is the tokens that went into it. Rows run at once, so none may touch a slot that another writes."""
        reads, writes = [], []
        for row, tokens in zip(rows, tokens_of_rows, strict=True):
            table = array("i", row.block_tables[-1])
            reads.append({table[(row.start - 1) // BLOCK]} if row.start else set())
            assert all(self.states[slot] == tokens[: row.start] for slot in reads[-1])
            blocks = range(row.start // BLOCK, -(-len(tokens) // BLOCK))
            writes.append({table[block]: tokens[: (block + 1) * BLOCK] for block in blocks if table[block] >= 0})
        for writer, written in enumerate(writes):
            others = [reads[row] | writes[row].keys() for row in range(len(rows)) if row != writer]
            assert all(slots.isdisjoint(written) for slots in others)
            self.states |= written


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
