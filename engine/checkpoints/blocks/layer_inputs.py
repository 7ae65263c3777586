"""Gemma 4's per-layer embeddings: each token brings a small vector for every layer."""

from dataclasses import dataclass

from headrace.engine.checkpoints.blocks.base import BlockSpec
from headrace.engine.checkpoints.blocks.vocabulary import VocabularySpec
from headrace.engine.checkpoints.blocks.weights import NormSpec, VectorSpec, WeightSpec, whole_linear


@dataclass(frozen=True, kw_only=True)
class LayerInputsSpec(VocabularySpec):
    """Makes the vectors of all layers from the token and its embedding. Ranks share out the table alone."""

    num_layers: int
    projection: str
    norm: NormSpec  # as wide as one layer's vector

    @property
    def width(self) -> int:
        return self.num_layers * self.norm.width

    def weights(self) -> dict[str, WeightSpec]:
        return {
            "tokens": self.table(self.names, self.width),
            "projection": whole_linear(self.projection, self.width, self.hidden_size),
            "norm": self.norm,
        }


@dataclass(frozen=True, kw_only=True)
class LayerEndSpec(BlockSpec):
    """Adds the layer's vector, if there is one, and scales the stream. It is small, so every rank does all of it."""

    layer: str  # what begins its names
    columns: range  # of the vectors of all layers
    out_norm: NormSpec

    def weights(self) -> dict[str, WeightSpec]:
        weights: dict[str, WeightSpec] = {"scale": VectorSpec(self.layer + "layer_scalar", (1,))}
        if width := len(self.columns):
            weights["gate"] = whole_linear(self.layer + "per_layer_input_gate", width, self.hidden_size)
            weights["out"] = whole_linear(self.layer + "per_layer_projection", self.hidden_size, width)
            weights["out_norm"] = self.out_norm
        return weights
