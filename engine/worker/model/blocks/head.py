"""From the residual stream to logits."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from torch import Tensor

from headrace.engine.checkpoints.blocks.vocabulary import HeadSpec
from headrace.engine.worker.model.context import BlockWeights, Call, PassContext, Ranks, TorchCall
from headrace.kernels.interface import Count, Screening
from headrace.kernels.selftest import Shapes


def add_shapes(spec: HeadSpec, shapes: Shapes) -> Shapes:
    return replace(shapes, norm_eps=spec.norm.eps, layer_norms=spec.norm.kind == "layer", logit_cap=spec.logit_cap)


def calls(spec: HeadSpec, weights: BlockWeights, context: PassContext) -> Iterator[Call]:
    kernels, rows, output = context.kernels, context.rows, weights["output"]
    logits = context.logits(spec.vocab_size)
    own = context.logits(spec.table_rows, "own logits") if context.ranks else logits
    x = yield from context.begin_block(weights["norm"])
    if output.screen is not None and isinstance(kernels, Screening):
        sampling = context.inputs.sampling
        yield partial(kernels.screened_logits, sampling, x, output.matrix, output.screen, own)
    else:
        yield partial(kernels.linear, rows, x, output.matrix, own)
    if context.ranks:
        yield TorchCall(partial(_join, context.ranks, spec.stride, rows, own, logits))
    if spec.logit_cap:
        yield partial(kernels.soft_cap, rows, logits, spec.logit_cap)


def _join(ranks: Ranks, stride: int, rows: Count, own: Tensor, out: Tensor) -> None:
    """Every rank gets all the logits and samples alike, so each knows the token that the next step carries."""
    if rows.value:
        parts = ranks.gather(own[: rows.value])[:, :, :stride]
        out[: rows.value] = parts.transpose(0, 1).flatten(1)[:, : out.shape[1]]
