"""The feed-forward block. Ranks share out its channels."""

from dataclasses import dataclass
from typing import Self

from headrace.engine.checkpoints.blocks.base import Rank, ResidualSpec, Unsplittable
from headrace.engine.checkpoints.blocks.weights import LinearSpec, WeightSpec, cut_by_outputs
from headrace.engine.checkpoints.spec import Activation

CHANNEL_UNIT = 8  # int4 checkpoints pack eight outputs to a word, and GPUs like rows of 16 bytes


@dataclass(frozen=True, kw_only=True)
class MlpSpec(ResidualSpec):
    gate: str | None  # without one, the block applies GELU to `up`
    up: str
    up_bias: bool
    num_channels: int
    activation: Activation

    @property
    def own_channels(self) -> range:
        """With quantisation, they are dealt in whole groups where there are enough, and so perhaps unevenly."""
        rank, total = self.rank, self.num_channels
        unit = next(unit for unit in (rank.group_size, CHANNEL_UNIT, 1) if unit and 0 < unit <= total // rank.size)
        num_units = -(-total // unit)
        return range(*(min(unit * (num_units * edge // rank.size), total) for edge in (rank.index, rank.index + 1)))

    def shard(self, rank: Rank) -> Self:
        if rank.size > self.num_channels:
            raise Unsplittable(f"{self.num_channels} MLP channels")
        return super().shard(rank)

    def weights(self) -> dict[str, WeightSpec]:
        parts = [(name, self.num_channels, self.own_channels) for name in (self.gate, self.up) if name]
        projections = cut_by_outputs(parts, self.hidden_size, self.up_bias)
        up = LinearSpec(projections, self.is_transposed, self.activation if self.gate else None)
        return {"up": up, **self.outer_weights(self.num_channels, self.own_channels)}
