"""Read one rank's part of a linear layer."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor

from headrace.bridge.errors import ModelError
from headrace.engine.checkpoints.quantization import Quantization
from headrace.engine.worker.weights.checkpoint import Checkpoint, transient_tensor
from headrace.engine.worker.weights.int4 import StoredInt4
from headrace.kernels.interface import AnyWeight, Int4Weight, Weight

_FUSED = "Projections of one input (q, k and v, or gate and up) are computed together"


class LinearReader:
    def __init__(self, checkpoint: Checkpoint, quantization: Quantization | None = None) -> None:
        self._checkpoint = checkpoint
        self._quantization = quantization

    def read(
        self,
        name: str,
        shape: tuple[int, int],
        *,
        outputs: range | None = None,
        inputs: range | None = None,
        bias: bool = False,
    ) -> AnyWeight:
        """`shape` is the whole layer's (outputs, inputs), and `name` has no ".weight".

        A stored bias that is not asked for is left unread: old GPTQ files give every layer one, of zeros.
        """
        checkpoint = self._checkpoint
        outputs = range(shape[0]) if outputs is None else outputs
        inputs = range(shape[1]) if inputs is None else inputs
        added = checkpoint.read(f"{name}.bias", shape[0], rows=outputs) if bias else None
        if f"{name}.qweight" not in checkpoint:
            return Weight(checkpoint.read(f"{name}.weight", *shape, rows=outputs, columns=inputs), added)
        if self._quantization is None:
            raise ModelError(
                f"{name} is quantised, but config.json has no quantization_config. Add one with the quant_method "
                "(awq or gptq), bits and group_size; older releases keep those in quantize_config.json."
            )
        return StoredInt4(checkpoint, self._quantization, name, *shape).read(outputs, inputs, added)


def stacked(weights: Sequence[AnyWeight]) -> AnyWeight:
    """Layers that take the same input, as one."""
    check_fusable(weights)
    biases = [weight.bias for weight in weights if weight.bias is not None]
    bias = torch.cat(biases) if biases else None
    if quantised := [weight for weight in weights if isinstance(weight, Int4Weight)]:
        return replace(
            quantised[0],
            codes=_joined([weight.codes for weight in quantised]),
            zeros=_joined([weight.zeros for weight in quantised]),
            scales=_joined([weight.scales for weight in quantised]),
            bias=bias,
        )
    return Weight(_joined([weight.matrix for weight in weights if isinstance(weight, Weight)]), bias)


def check_fusable(weights: Sequence[AnyWeight]) -> None:
    """Raises ModelError unless one kernel call can compute these layers, stacked or as a gate and its up."""
    quantised = [weight for weight in weights if isinstance(weight, Int4Weight)]
    if 0 < len(quantised) < len(weights):
        raise ModelError(f"{_FUSED}, but only some of them are quantised. Use a release that quantises all or none.")
    if not all(_same_columns(quantised[0], weight) for weight in quantised[1:]):
        raise ModelError(f"{_FUSED}, but their g_idx differ. Use a release without desc_act, or an AWQ one.")


def _same_columns(left: Int4Weight, right: Int4Weight) -> bool:
    if left.group_size != right.group_size:
        return False
    if left.order is None or right.order is None:
        return left.order is right.order
    return torch.equal(left.order, right.order)


def _joined(matrices: list[Tensor]) -> Tensor:
    dtype = reduce(torch.promote_types, (matrix.dtype for matrix in matrices))
    return torch.cat(matrices, out=transient_tensor((sum(map(len, matrices)), matrices[0].shape[1]), dtype))
