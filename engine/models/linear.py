"""Read one rank's part of a linear layer."""

from functools import reduce

import torch

from headrace.engine.models.quantization import Quantization
from headrace.engine.models.weights import Checkpoint, transient_tensor
from headrace.kernels.interface import AnyWeight, Weight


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
        """`shape` is the whole layer's (outputs, inputs), and `name` has no ".weight"."""
        matrix = self._checkpoint.read(f"{name}.weight", *shape, rows=outputs, columns=inputs)
        return Weight(matrix, self._checkpoint.read(f"{name}.bias", shape[0], rows=outputs) if bias else None)


def stacked(weights: list[AnyWeight]) -> AnyWeight:
    """Layers that take the same input, as one."""
    dense = [weight for weight in weights if isinstance(weight, Weight)]
    matrices = [weight.matrix for weight in dense]
    dtype = reduce(torch.promote_types, (matrix.dtype for matrix in matrices))
    stack = transient_tensor((sum(map(len, matrices)), matrices[0].shape[1]), dtype)
    biases = [weight.bias for weight in weights if weight.bias is not None]
    return Weight(torch.cat(matrices, out=stack), torch.cat(biases) if biases else None)
