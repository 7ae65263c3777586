"""Describe a model without importing torch or transformers: from the cache, or else through a child process."""

import asyncio
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from headrace.bridge.children import EXIT_TIMEOUT_S, detached, module_command
from headrace.bridge.errors import ErrorRecord, ModelError
from headrace.bridge.settings import absolute_model
from headrace.engine.checkpoints import spec_cache
from headrace.engine.checkpoints.folder import NO_OVERRIDES
from headrace.engine.checkpoints.spec import DecoderSpec, ModelSpec, Report

# The longest silent stretch of a healthy child is importing transformers from a slow disk.
STALL_TIMEOUT_S = 120.0
MAX_LINE_BYTES = 1 << 30  # the spec arrives as one line, tokenizer included
NUM_LOG_LINES_KEPT = 30

# Hears that a description will take a while, first with None, and then with the config if weights are to be downloaded.
Preview = Callable[[DecoderSpec | None], None]


class ChildMessage(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One JSON line from the child: progress any number of times, perhaps a preview, then a spec or an error."""

    progress: str = ""
    preview: DecoderSpec | None = None
    spec: ModelSpec | None = None
    error: ErrorRecord | None = None


async def describe_model(
    model: str,
    report: Report,
    overrides: Mapping[str, Any] = NO_OVERRIDES,
    *,
    revision: str | None = None,
    stall_timeout_s: float = STALL_TIMEOUT_S,
    preview: Preview | None = None,
) -> ModelSpec:
    """Find or download `model`, a path or a hub name, and read it. Every failure is a `ModelError`."""
    model = absolute_model(model)
    if spec := await asyncio.to_thread(spec_cache.load, model, overrides, revision):
        return spec
    preview = preview or (lambda decoder: None)
    preview(None)
    child = await _start_child(model, overrides, revision)
    try:
        return await _follow_child(child, model, report, preview, stall_timeout_s)
    finally:
        if child.returncode is None:
            with suppress(ProcessLookupError):
                child.kill()
        with suppress(TimeoutError):  # a fork of this process may hold its output open
            await asyncio.wait_for(child.communicate(b""), EXIT_TIMEOUT_S)  # closes both pipes and reaps it


async def _start_child(model: str, overrides: Mapping[str, Any], revision: str | None) -> asyncio.subprocess.Process:
    try:
        encoded = msgspec.json.encode(dict(overrides)).decode()
        return await asyncio.create_subprocess_exec(
            *detached(module_command("headrace.engine.checkpoints.describe_child", model, encoded, revision or "")),
            stdin=asyncio.subprocess.PIPE,  # never written: the child exits when it closes
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            limit=MAX_LINE_BYTES,
            close_fds=False,
        )
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot start a process to read the model {model!r}: {error}") from error


async def _follow_child(
    child: asyncio.subprocess.Process, model: str, report: Report, preview: Preview, stall_timeout_s: float
) -> ModelSpec:
    assert child.stdout is not None
    log: deque[str] = deque(maxlen=NUM_LOG_LINES_KEPT)
    last_step = "starting"
    while True:
        try:
            async with asyncio.timeout(stall_timeout_s):
                message = await _next_message(child.stdout, log)
                if message is None:
                    cause = f"the process ended with status {await child.wait()}"
                    break
        except TimeoutError:
            cause = f"no progress for {stall_timeout_s:g} s"
            break
        if message.spec is not None:
            return message.spec
        if message.error is not None:
            raise message.error.to_error()
        if message.preview is not None:
            preview(message.preview)
        else:
            last_step = message.progress
            report(last_step)
    error = ModelError(
        f"cannot read the model {model}: {cause} (last step: {last_step}); "
        "check the network, the disk and free memory, then start again"
    )
    if log:
        error.add_note("\n".join(log))
    raise error


async def _next_message(output: asyncio.StreamReader, log: deque[str]) -> ChildMessage | None:
    """What libraries print goes to `log` and is no sign of progress: they also print while retrying in vain."""
    async for line in output:
        try:
            return msgspec.json.decode(line, type=ChildMessage)
        except (msgspec.DecodeError, UnicodeDecodeError):
            if text := line.decode(errors="replace").rstrip():
                log.append(text[:1000])
    return None
