"""What every kind of block declares."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

from headrace.engine.checkpoints.blocks.weights import LinearSpec, NormSpec, Projection, WeightSpec


class Unsplittable(Exception):
    """Its message reads on from "that many ranks cannot share"."""


@dataclass(frozen=True)
class Rank:
    """One of the workers that share a model under tensor parallelism."""

    index: int = 0
    size: int = 1
    group_size: int | None = None  # of the checkpoint's quantisation, which a cut should respect


@dataclass(frozen=True)
class KvSpec:
    """The keys and values that a block keeps for each token, on one rank."""

    num_kv_heads: int
    head_dim: int
    window: int | None  # it never again reads a token that is further back


@dataclass(frozen=True, kw_only=True)
class BlockSpec(ABC):
    hidden_size: int
    rank: Rank = Rank()

    def shard(self, rank: Rank) -> Self:
        """That rank's slice of the block. Raises Unsplittable."""
        return replace(self, rank=rank)

    @abstractmethod
    def weights(self) -> dict[str, WeightSpec]:
        """By the role in which its kernel calls look them up."""

    def cache(self) -> KvSpec | None:
        """None for a block that takes each token by itself."""
        return None


@dataclass(frozen=True, kw_only=True)
class ResidualSpec(BlockSpec):
    """A block that norms the residual stream, works on it, and adds a last projection of the result to it."""

    norm: NormSpec
    out: str
    out_bias: bool
    out_norm: NormSpec | None  # of that projection, before it joins the stream
    is_transposed: bool

    def outer_weights(self, num_inputs: int, own_inputs: range) -> dict[str, WeightSpec]:
        """The last projection is cut by inputs. The ranks add up their results, so only one has the bias."""
        bias = self.out_bias and self.rank.index == 0
        out = Projection(self.out, (self.hidden_size, num_inputs), range(self.hidden_size), own_inputs, bias)
        weights: dict[str, WeightSpec] = {"norm": self.norm, "out": LinearSpec((out,), self.is_transposed)}
        return weights | ({"out_norm": self.out_norm} if self.out_norm else {})
