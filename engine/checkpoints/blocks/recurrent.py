"""Blocks that keep a state of fixed size for each sequence, in place of keys and values for each token."""

from dataclasses import dataclass
from typing import Self

from headrace.engine.checkpoints.blocks.base import Rank, ResidualSpec, StateSpec, Unsplittable
from headrace.engine.checkpoints.blocks.weights import LinearSpec, NormSpec, VectorSpec, WeightSpec, cut_by_outputs
from headrace.engine.checkpoints.spec import DeltaHeads


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec(ResidualSpec):
    """Qwen3.5's gated delta net. Ranks share out its heads."""

    prefix: str
    heads: DeltaHeads
    taps: int
    head_norm: NormSpec

    @property
    def own_heads(self) -> DeltaHeads:
        heads, size = self.heads, self.rank.size
        return DeltaHeads(heads.num_key_heads // size, heads.num_value_heads // size, heads.key_dim, heads.value_dim)

    def shard(self, rank: Rank) -> Self:
        if self.heads.num_key_heads % rank.size:
            raise Unsplittable(f"{self.heads.num_key_heads} key heads of a delta net evenly")
        return super().shard(rank)

    def weights(self) -> dict[str, WeightSpec]:
        heads, prefix, share = self.heads, self.prefix, self.rank.even_share

        def linear(*parts: tuple[str, int], is_precise: bool = False) -> LinearSpec:
            own = [(prefix + name, size, share(size)) for name, size in parts]
            return LinearSpec(cut_by_outputs(own, self.hidden_size, bias=False), is_precise=is_precise)

        qkv = linear(*(("in_proj_qkv", size) for size in (heads.key_size, heads.key_size, heads.value_size)))
        channels, count = tuple(part.outputs for part in qkv.parts), heads.num_value_heads
        return {
            "qkv": qkv,
            "z": linear(("in_proj_z", heads.value_size)),
            "gates": linear(("in_proj_a", count), ("in_proj_b", count), is_precise=True),
            "taps": VectorSpec(prefix + "conv1d.weight", (heads.num_channels, 1, self.taps), channels),
            "log_rates": VectorSpec(prefix + "A_log", (count,), (share(count),)),
            "rate_biases": VectorSpec(prefix + "dt_bias", (count,), (share(count),)),
            "head_norm": self.head_norm,
            **self.outer_weights(heads.value_size, share(heads.value_size)),
        }

    def cache(self) -> StateSpec:
        own = self.own_heads
        return StateSpec(((self.taps - 1) * own.num_channels, own.key_dim * own.value_size))


@dataclass(frozen=True, kw_only=True)
class ShortConvolutionSpec(ResidualSpec):
    """LFM2's convolution, with a gate before it and one after. Ranks share out its channels."""

    prefix: str
    taps: int

    @property
    def own_channels(self) -> range:
        return self.rank.even_share(self.hidden_size)

    def shard(self, rank: Rank) -> Self:
        if self.hidden_size % rank.size:
            raise Unsplittable(f"{self.hidden_size} channels of a convolution evenly")
        return super().shard(rank)

    def weights(self) -> dict[str, WeightSpec]:
        hidden, own, has_bias = self.hidden_size, self.own_channels, self.out_bias
        weights: dict[str, WeightSpec] = {
            "in": LinearSpec(cut_by_outputs([(self.prefix + "in_proj", hidden, own)] * 3, hidden, has_bias)),
            "taps": VectorSpec(self.prefix + "conv.weight", (hidden, 1, self.taps), (own,)),
        }
        if has_bias:
            weights["bias"] = VectorSpec(self.prefix + "conv.bias", (hidden,), (own,))
        return weights | self.outer_weights(hidden, own)

    def cache(self) -> StateSpec:
        return StateSpec(((self.taps - 1) * len(self.own_channels),))
