"""The runner on random weights: graphs against eager steps, a batch against its rows alone, and the reference.

Every choice is greedy and has no penalty or mask, so sampling leaves the logits as they were.
"""

import itertools
import math
import random
from array import array
from pathlib import Path
from unittest import mock

import torch
from msgspec.structs import replace
from torch import Tensor

from gpu_check.checkpoint import write_checkpoint
from gpu_check.context import CheckFailed, Context
from gpu_check.prompts import random_prompt
from gpu_check.sizes import Model, Sizes
from gpu_check.spec import spec_of
from headrace.bridge.settings import Settings
from headrace.engine.protocol import Load, Row, SamplingParams, Step
from headrace.engine.worker.memory import PoolSizes
from headrace.engine.worker.model_runner import ModelRunner
from headrace.kernels.interface import BLOCK_SIZE

# In units of the type's precision, relative to the logits' deviation. Both sides round after every kernel.
LOGITS_TOLERANCE = 8
NEAR_TIE = 24
MOST_REROUTED = 0.25  # the share of tokens that may take another expert than in the reference


class Driver:
    """Runs hand-made steps. Every new block table is shuffled, and apart from all earlier ones."""

    def __init__(self, folder: Path, model: Model, sizes: Sizes, kernels: str) -> None:
        lengths = [length + sizes.parity_tokens for length in sizes.parity_prompts]
        num_blocks = 3 * sum(math.ceil(length / BLOCK_SIZE) for length in lengths)
        options = {"device": "cuda", "dtype": sizes.dtype, "kernels": kernels} | sizes.settings
        if kernels == "reference":
            options["max_running"] = sizes.parity_tokens  # its warm-up takes each row in turn
        load = Load(Settings.load(options).for_engine(), str(folder), spec_of(model), model.positions, num_blocks)
        # A pool has as many bytes of recurrent state as of KV blocks, and each prompt needs one state.
        pool = PoolSizes.of(load, getattr(torch, sizes.dtype).itemsize)
        blocks_for_states = math.ceil(len(lengths) * pool.state_bytes / pool.block_bytes)
        self.runner = ModelRunner(replace(load, num_blocks=max(num_blocks, blocks_for_states)), print)
        if self.runner.ready.warnings:
            raise CheckFailed(" ".join(self.runner.ready.warnings))
        self._free = random.Random(0).sample(range(num_blocks), num_blocks)
        self._state_slots = itertools.cycle(range(self.runner.ready.num_states))

    def new_tables(self, length: int) -> list[bytes]:
        """A hybrid's sequence also gets a slot of state, which may hold what an earlier sequence left."""
        tables = [[self._free.pop() for _ in range(0, length, BLOCK_SIZE)]]
        if self.runner.ready.num_states:
            tables.append([next(self._state_slots)] * len(tables[0]))
        return [array("i", table).tobytes() for table in tables]

    def run(self, rows: list[Row]) -> tuple[list[int], Tensor]:
        self.runner.decoder.logits.fill_(math.nan)
        samples = self.runner.run(Step(rows)).token_ids
        return samples, self.runner.decoder.logits[: len(samples)].clone()

    def decode(self, rows: list[Row]) -> tuple[list[int], Tensor]:
        """Replays a graph, and then runs the same step eagerly, from the same recurrent states."""
        decoder = self.runner.decoder
        saved = [(states, states.clone()) for block in decoder._states.values() for states in block]
        with mock.patch.object(decoder, "forward", wraps=decoder.forward) as forward:
            samples, logits = self.run(rows)
        if forward.called:
            raise CheckFailed(f"a decode step of {len(rows)} rows did not replay a graph")
        for states, before in saved:
            states.copy_(before)
        decoder.logits.fill_(math.nan)
        decoder.forward()
        if not torch.equal(decoder.logits[: len(rows)], logits) or decoder.sampled[: len(rows)].tolist() != samples:
            raise CheckFailed(f"a decode step of {len(rows)} rows gives other results from its graph than eagerly")
        return samples, logits

    def generate(self, prompts: list[list[int]], num_tokens: int) -> tuple[list[list[int]], Tensor]:
        """Prefills in one step and decodes together. The answers, and their logits: [prompts, tokens, vocabulary]."""
        tables = [self.new_tables(len(prompt) + num_tokens) for prompt in prompts]
        steps = [self.run([_row(prompt, 0, own, 1) for prompt, own in zip(prompts, tables, strict=True)])]
        for index in range(num_tokens - 1):
            latest = zip(steps[-1][0], prompts, tables, strict=True)
            steps.append(self.decode([_row([token], len(prompt) + index, own, 1) for token, prompt, own in latest]))
        answers = [[samples[row] for samples, _ in steps] for row in range(len(prompts))]
        return answers, torch.stack([logits for _, logits in steps], dim=1)

    def score(self, prompt: list[int], answer: list[int], chunk: int) -> Tensor:
        """The logits behind each token of a known answer, by prefill alone."""
        tables, head = self.new_tables(len(prompt) + len(answer)), prompt[:-1]
        for start in range(0, len(head), chunk):
            self.run([_row(head[start : start + chunk], start, tables, 0)])
        return self.run([_row([prompt[-1], *answer[:-1]], len(head), tables, len(answer))])[1]


def engine_parity(context: Context, name: str) -> None:
    sizes, model = context.sizes, context.model(name)
    folder = write_checkpoint(context.folder / f"parity-{name}", model, sizes.dtype)
    prompts = [random_prompt(model, length, row) for row, length in enumerate(sizes.parity_prompts)]
    tuned = Driver(folder, model, sizes, "auto")
    answers, logits = tuned.generate(prompts, sizes.parity_tokens)
    context.record(graphs_match_eager=True)

    def scores(driver: Driver, chunk: int) -> Tensor:
        return torch.stack([driver.score(*pair, chunk) for pair in zip(prompts, answers, strict=True)])

    invariance = {
        "decoded_alone": torch.equal(tuned.generate(prompts[:1], sizes.parity_tokens)[1], logits[:1]),
        "prefilled_in_chunks": torch.equal(scores(tuned, sizes.chunk_tokens), logits),
    }
    context.record(same_bits=invariance)

    reference = Driver(folder, model, sizes, "reference")
    theirs = scores(reference, reference.runner.ready.max_batch_tokens)
    unit = theirs.std(-1) * torch.finfo(getattr(torch, sizes.dtype)).eps
    errors = (logits - theirs).square().mean(-1).sqrt() / unit / LOGITS_TOLERANCE
    # Where two experts nearly tie, rounding may choose either. So some tokens of such a model rightly differ.
    error = float(errors.cpu().quantile(1 - MOST_REROUTED) if model.mixture else errors.max())
    chosen = theirs.gather(-1, torch.tensor(answers, device=theirs.device)[..., None])[..., 0]
    shortfalls = (theirs.amax(-1) - chosen) / unit
    context.record(logits_error_over_tolerance=error, share_of_same_tokens=float((shortfalls == 0).float().mean()))
    if not error <= 1:
        raise CheckFailed(f"the logits are off the reference's by {error:.3g} times the tolerance")
    if num_wrong := int(((shortfalls > NEAR_TIE) & (errors <= 1)).sum()):
        raise CheckFailed(f"{num_wrong} tokens are not the reference's, and no near tie explains it")
    if not all(invariance.values()):
        raise CheckFailed(f"an answer's logits depend on its batch: {invariance}")


def _row(token_ids: list[int], start: int, tables: list[bytes], num_samples: int) -> Row:
    return Row(token_ids, start, tables, SamplingParams(seed=0), num_samples)
