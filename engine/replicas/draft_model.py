"""Finding the model that drafts for another, and checking that they speak of the same tokens."""

import asyncio

from tokenizers import Tokenizer

from headrace.bridge.errors import ModelError
from headrace.engine.checkpoints.describe import describe_model
from headrace.engine.checkpoints.spec import ModelSpec, Report
from headrace.engine.protocol import DraftModel


async def find_draft_model(name: str, served: ModelSpec, report: Report) -> DraftModel:
    try:
        draft = await describe_model(name, report)
    except ModelError as error:
        raise ModelError(f"draft_model: {error.message}") from error
    if served.decoder.recurrence or draft.decoder.recurrence:
        which = "the served model" if served.decoder.recurrence else name
        raise ModelError(
            f"draft_model: {which} has a recurrent state, which cannot take back a wrong guess. "
            "Leave draft_model unset."
        )
    if not await asyncio.to_thread(_share_tokens, draft, served):
        raise ModelError(
            f"draft_model: {name} has another tokenizer than the served model. Choose a smaller model of its family."
        )
    return DraftModel(name, draft.folder, draft.decoder)


def _share_tokens(*models: ModelSpec) -> bool:
    first, second = (model.tokenizer.definition for model in models)
    return first == second or Tokenizer.from_str(first).get_vocab() == Tokenizer.from_str(second).get_vocab()
