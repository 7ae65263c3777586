"""What the engine does for each `Task`. A new one is a function and an entry in `HANDLERS`."""

from asyncio import wrap_future
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Executor
from typing import NamedTuple

from headrace.bridge.messages import Accepted, Output, Request, Task
from headrace.engine.requests.input_processor import InputProcessor
from headrace.engine.requests.output_processor import RequestState
from headrace.engine.text.grammar import OutputConstraint

Answer = tuple[Accepted, Output]  # all of one that needs no model


class TaskContext(NamedTuple):
    """Handlers run on the loop, so they leave slow work to these lanes."""

    inputs: InputProcessor
    pool_tokens: int
    prompt_lane: Executor
    grammar_lane: Executor


class TaskHandler(NamedTuple):
    prepare: Callable[[Request, TaskContext], Awaitable[RequestState | Answer]]  # a state is scheduled
    is_counted: bool  # in the metrics and the log


async def _generate(request: Request, context: TaskContext) -> RequestState:
    prompt, lane = None, context.prompt_lane
    if OutputConstraint.of(request.sampling).is_guided:
        prompt = await wrap_future(lane.submit(context.inputs.encoder.read, request))
        lane = context.grammar_lane
    return await wrap_future(lane.submit(context.inputs.prepare, request, context.pool_tokens, prompt))


async def _tokenize(request: Request, context: TaskContext) -> Answer:
    encoder = context.inputs.encoder
    token_ids, text, _ = await wrap_future(context.prompt_lane.submit(encoder.read, request, is_lookup=True))
    return Accepted(request.id, len(token_ids), encoder.context), Output(request.id, token_ids, text, "stop")


async def _detokenize(request: Request, context: TaskContext) -> Answer:
    accepted, checked = await _tokenize(request, context)
    text = await wrap_future(context.prompt_lane.submit(context.inputs.encoder.decode, checked.token_ids))
    return accepted, Output(request.id, checked.token_ids, text, "stop")


HANDLERS: Mapping[Task, TaskHandler] = {
    "generate": TaskHandler(_generate, is_counted=True),
    "tokenize": TaskHandler(_tokenize, is_counted=False),
    "detokenize": TaskHandler(_detokenize, is_counted=False),
}
