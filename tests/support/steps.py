"""Drive a ModelRunner with hand-made steps, and ask transformers for the right answers."""

from array import array
from pathlib import Path

import torch
from msgspec.structs import replace
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from headrace.bridge.settings import EngineSettings
from headrace.engine.checkpoints.families import decoder_spec
from headrace.engine.protocol import Load, Row, SamplingParams, Step
from headrace.engine.worker.model_runner import ModelRunner
from headrace.kernels.interface import BLOCK_SIZE
from support.checkpoints import write_tiny_model

BACK_ENDS = ["reference", "auto"]
GREEDY = SamplingParams(seed=0)


def make_load(folder, *, num_blocks=64, max_model_len=256, device="cpu", **settings):
    settings.setdefault("weight_cache_bytes", 0)  # or each passing checkpoint would leave an entry
    settings = EngineSettings(model=str(folder), device=device, **settings)
    load = Load(settings, str(folder), decoder_spec(Path(folder)), max_model_len, num_blocks)
    return replace(load, num_blocks=num_blocks * len(load.cache_layouts()[0].windows)) if num_blocks else load


def open_runner(folder, **options):
    return ModelRunner(make_load(folder, **options), lambda line: None)


def int32_bytes(values):
    return array("i", values).tobytes()


def make_row(token_ids, start=0, blocks=range(16), params=GREEDY, num_samples=1, history=(), mask=b"", targets=()):
    return Row(
        list(token_ids), start, [int32_bytes(blocks)], params, num_samples, int32_bytes(history), mask, list(targets)
    )


def run(runner, *rows):
    """Each block of a row's one table stands for a block in every cache group, and for a hybrid's slot of state."""
    count = len(runner.ready.cache_windows)

    def for_each_group(row):
        blocks = array("i", row.block_tables[0])
        tables = [int32_bytes(count * b + group for b in blocks) for group in range(count)]
        return replace(row, block_tables=tables + row.block_tables * bool(runner.ready.num_states))

    return runner.run(Step([for_each_group(row) for row in rows])).token_ids


def run_for_logits(runner, *rows):
    """The samples and their logits. Sampling spoils the logits, but keeps a copy of those that are to be scored."""
    scored = [replace(row, params=replace(row.params, top_logprobs=row.params.top_logprobs or 0)) for row in rows]
    samples = run(runner, *scored)
    return samples, runner.decoder.scored_logits[: len(samples)].clone()


def generate(runner, prompts, num_tokens, params=GREEDY):
    """Prefill each prompt in chunks, then decode all together. Returns the answers and their logits."""
    chunk = runner.ready.max_batch_tokens
    num_blocks = runner.ready.num_blocks // len(runner.ready.cache_windows)
    num_blocks = min(num_blocks, runner.ready.num_states or num_blocks)
    free_blocks = iter(torch.randperm(num_blocks, generator=torch.Generator().manual_seed(0)).tolist())
    tables = [[next(free_blocks) for _ in range(0, len(prompt) + num_tokens, BLOCK_SIZE)] for prompt in prompts]
    sequences = [list(prompt) for prompt in prompts]

    def row(index, start, end):
        sequence = sequences[index]
        return make_row(sequence[start:end], start, tables[index], params, int(end == len(sequence)), sequence[:start])

    first_logits = []
    for index, prompt in enumerate(prompts):
        *starts, last_start = range(0, len(prompt), chunk)
        for start in starts:
            run(runner, row(index, start, start + chunk))
        samples, logits = run_for_logits(runner, row(index, last_start, len(prompt)))
        sequences[index] += samples
        first_logits.append(logits)
    all_logits = [torch.cat(first_logits)]
    for _ in range(num_tokens - 1):
        rows = [row(index, len(sequence) - 1, len(sequence)) for index, sequence in enumerate(sequences)]
        samples, logits = run_for_logits(runner, *rows)
        for sequence, sample in zip(sequences, samples, strict=True):
            sequence.append(sample)
        all_logits.append(logits)
    return [sequence[-num_tokens:] for sequence in sequences], torch.stack(all_logits, dim=1)


def load_oracle(folder):
    is_wrapped = AutoConfig.from_pretrained(folder).model_type == "mistral3"  # which has no class for text alone
    loader = AutoModelForImageTextToText if is_wrapped else AutoModelForCausalLM
    return loader.from_pretrained(folder, dtype=torch.float32)


def write_with_oracle(tmp_path, family, **options):
    """transformers has no `chatglm`, and no MXFP4 in float32, so twins with the same weights answer for them."""
    folder = twin = write_tiny_model(tmp_path / "model", family, **options)
    if family == "chatglm":
        twin = write_tiny_model(tmp_path / "twin", "glm", **options)
    if family == "gpt_oss":
        twin = write_tiny_model(tmp_path / "twin", family, **options | {"quantization_config": None})
    return folder, load_oracle(twin)


def oracle_logits(oracle, prompt, answer):
    """The logits from which each token of `answer` would be chosen, in one teacher-forced pass."""
    with torch.inference_mode():
        return oracle(torch.tensor([[*prompt, *answer[:-1]]]), logits_to_keep=len(answer), use_cache=False).logits[0]


def random_prompt(length, seed=0):
    return torch.randint(3, 300, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


class ThreadRank:
    """One of several ranks that are threads of this process."""

    def __init__(self, rank, parts, barrier):
        self._rank, self._parts, self._barrier = rank, parts, barrier

    def gather(self, x):
        self._parts[self._rank] = x
        self._barrier.wait()
        gathered = torch.stack(self._parts)
        self._barrier.wait()
        return gathered

    def sum(self, x):
        x.copy_(self.gather(x).sum(0))
