"""Causal self-attention. Ranks share out its heads."""

from dataclasses import dataclass
from typing import Any, Self

from headrace.engine.checkpoints.blocks.base import KvSpec, Rank, ResidualSpec, Unsplittable
from headrace.engine.checkpoints.blocks.weights import LinearSpec, NormSpec, WeightSpec, cut_by_outputs


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(ResidualSpec):
    qkv: tuple[str, ...]
    qkv_bias: bool
    head_norms: tuple[NormSpec, ...]  # of queries and of keys, or none
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float | None  # None: head_dim ** -0.5
    soft_cap: float | None
    window: int | None
    rope: dict[str, Any]
    rotary_dims: int
    is_interleaved: bool

    @property
    def own_heads(self) -> range:
        count = self.num_heads // self.rank.size
        return range(self.rank.index * count, (self.rank.index + 1) * count)

    @property
    def own_kv_heads(self) -> range:
        """With fewer KV heads than ranks, neighbours share one."""
        first = self.rank.index * self.num_kv_heads // self.rank.size
        return range(first, first + max(1, self.num_kv_heads // self.rank.size))

    def shard(self, rank: Rank) -> Self:
        if self.num_heads % rank.size or (self.num_kv_heads % rank.size and rank.size % self.num_kv_heads):
            raise Unsplittable(f"{self.num_heads} heads and {self.num_kv_heads} KV heads evenly")
        return super().shard(rank)

    def weights(self) -> dict[str, WeightSpec]:
        (q, k, v), dim = self.qkv, self.head_dim
        query_size, kv_size = self.num_heads * dim, self.num_kv_heads * dim
        queries, keys = (range(heads.start * dim, heads.stop * dim) for heads in (self.own_heads, self.own_kv_heads))
        parts = [(q, query_size, queries), (k, kv_size, keys), (v, kv_size, keys)]
        return {
            "qkv": LinearSpec(cut_by_outputs(parts, self.hidden_size, self.qkv_bias), self.is_transposed),
            **dict(zip(("q_norm", "k_norm"), self.head_norms, strict=False)),
            **self.outer_weights(query_size, queries),
        }

    def cache(self) -> KvSpec:
        return KvSpec(len(self.own_kv_heads), self.head_dim, self.window)
