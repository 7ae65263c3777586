"""Kill the worker in the middle of sampled answers, which must come out as if nothing had happened."""

import os
import signal
import time

from gpu_check.checkpoint import write_checkpoint
from gpu_check.context import CheckFailed, Context
from gpu_check.prompts import TIMED_SEED, prompts_of
from gpu_check.serving import expect_healthy, serving, submit


def recovery(context: Context, name: str) -> None:
    sizes, model, workload = context.sizes, context.model(name), context.sizes.recovery
    prompts = prompts_of(model, workload, TIMED_SEED)
    folder = write_checkpoint(context.folder / f"recovery-{name}", model, sizes.dtype)
    # The other models' engines run beside this one, so it cannot take its usual share of the card.
    with serving(folder, sizes, kv_cache_bytes=sizes.recovery_pool_bytes) as transport:
        calm = [answer.wait() for answer in submit(transport, prompts, workload.new_tokens, temperature=1)]
        expect_healthy(transport)

        pid = transport.status()[0].workers[0].pid
        answers = submit(transport, prompts, workload.new_tokens, temperature=1)
        answers[0].has_begun.wait()
        os.kill(pid, signal.SIGKILL)
        killed_at, tokens_before = time.perf_counter(), len(answers[0].token_ids)
        resumed = [answer.wait() for answer in answers]
        context.record(tokens_before_kill=tokens_before, seconds_from_kill_to_end=time.perf_counter() - killed_at)

        if transport.status()[0].restarts == 0:
            raise CheckFailed("the answers were complete before the kill, so nothing was recovered")
        expect_healthy(transport, restarts=1)
    if num_changed := sum(before != after for before, after in zip(calm, resumed, strict=True)):
        raise CheckFailed(f"{num_changed} of {len(calm)} answers changed when the worker was killed")
