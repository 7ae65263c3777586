"""What the engine does for each `Task`. A new one is a function and an entry in `HANDLERS`."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import NamedTuple

from headrace.bridge.messages import Accepted, Output, Request, Task
from headrace.engine.requests.calls import OpenCall, SharedWork
from headrace.engine.requests.input_processor import InputProcessor
from headrace.engine.requests.lanes import Lane
from headrace.engine.requests.output_processor import RequestState
from headrace.engine.text.grammar import OutputConstraint

Answer = tuple[Accepted, Output]  # all of one that needs no model


class TaskContext(NamedTuple):
    """Handlers run on the loop, so they leave slow work to these lanes."""

    inputs: InputProcessor
    pool_tokens: int
    prompt_lane: Lane
    grammar_lane: Lane
    call: OpenCall
    shared: SharedWork


class TaskHandler(NamedTuple):
    prepare: Callable[[Request, TaskContext], Awaitable[RequestState | Answer]]  # a state is scheduled
    is_counted: bool  # in the metrics and the log


async def _generate(request: Request, context: TaskContext) -> RequestState:
    inputs, call, lane = context.inputs, context.call, context.prompt_lane
    if OutputConstraint.of(request.sampling).is_guided:
        await lane.run(call, partial(context.shared.prompt, inputs.encoder, request))
        lane = context.grammar_lane
    return await lane.run(call, partial(inputs.prepare, request, context.pool_tokens, context.shared))


async def _tokenize(request: Request, context: TaskContext) -> Answer:
    encoder = context.inputs.encoder
    token_ids, text, _ = await context.prompt_lane.run(context.call, partial(encoder.read, request, is_lookup=True))
    return Accepted(request.id, len(token_ids), encoder.context), Output(request.id, token_ids, text, "stop")


async def _detokenize(request: Request, context: TaskContext) -> Answer:
    accepted, checked = await _tokenize(request, context)
    text = await context.prompt_lane.run(context.call, partial(context.inputs.encoder.decode_lookup, checked.token_ids))
    return accepted, Output(request.id, checked.token_ids, text, "stop")


HANDLERS: Mapping[Task, TaskHandler] = {
    "generate": TaskHandler(_generate, is_counted=True),
    "tokenize": TaskHandler(_tokenize, is_counted=False),
    "detokenize": TaskHandler(_detokenize, is_counted=False),
}
