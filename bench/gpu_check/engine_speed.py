"""The whole engine's speed, as a caller sees it."""

import time

from gpu_check.checkpoint import write_checkpoint
from gpu_check.context import Context
from gpu_check.costs import decode_bytes, prefill_flops
from gpu_check.prompts import TIMED_SEED, WARM_UP_SEED, prompts_of
from gpu_check.serving import Answer, expect_healthy, serving, submit
from gpu_check.sizes import Model, Workload
from headrace.bridge.transport import Transport


def engine_speed(context: Context, name: str) -> None:
    sizes, model = context.sizes, context.model(name)
    folder = write_checkpoint(context.folder / name, model, sizes.dtype)
    started = time.perf_counter()
    with serving(folder, sizes) as transport:
        context.record(start_seconds=time.perf_counter() - started, kv_blocks=transport.status()[0].kv_blocks_total)

        _, (answer,) = _timed(transport, model, sizes.single)
        rate = (len(answer.times) - 1) / (answer.times[-1] - answer.times[0])
        mean_context = sizes.single.prompt_tokens + sizes.single.new_tokens / 2
        context.record(single_tokens_per_s=rate, single_bytes_per_s=rate * decode_bytes(model, mean_context))

        seconds, _ = _timed(transport, model, sizes.prefill)
        context.record(
            prefill_tokens_per_s=sizes.prefill.requests * sizes.prefill.prompt_tokens / seconds,
            prefill_flops_per_s=prefill_flops(model, sizes.prefill) / seconds,
        )

        seconds, _ = _timed(transport, model, sizes.crowd)
        context.record(crowd_tokens_per_s=sizes.crowd.requests * sizes.crowd.new_tokens / seconds)
        expect_healthy(transport)


def _timed(transport: Transport, model: Model, workload: Workload) -> tuple[float, list[Answer]]:
    """From the first request to the last token, after a run with short answers."""
    for answer in submit(transport, prompts_of(model, workload, WARM_UP_SEED), min(2, workload.new_tokens)):
        answer.wait()
    prompts = prompts_of(model, workload, TIMED_SEED)
    started = time.perf_counter()
    answers = submit(transport, prompts, workload.new_tokens)
    for answer in answers:
        answer.wait()
    return time.perf_counter() - started, answers
