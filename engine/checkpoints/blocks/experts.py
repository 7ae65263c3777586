"""A mixture of experts. Ranks share out whole experts, and every rank routes."""

from dataclasses import dataclass, replace
from typing import Self

from headrace.engine.checkpoints.blocks.base import BlockSpec, Rank, Unsplittable
from headrace.engine.checkpoints.blocks.mlp import MlpSpec
from headrace.engine.checkpoints.blocks.weights import NormSpec, StackSpec, VectorSpec, WeightSpec, whole_linear
from headrace.engine.checkpoints.spec import Activation, Experts


@dataclass(frozen=True, kw_only=True)
class ExpertNames:
    """Within a layer. Stacks and vectors are named in full, and linear layers without ".weight"."""

    router: str = "mlp.gate"
    experts: str = "mlp.experts"
    apart: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")  # under each expert's number
    stacks: tuple[str, str] = ("gate_up_proj", "down_proj")
    is_interleaved: bool = False  # see `StackSpec`
    has_biases: bool = False  # the router and the experts
    choice_bias: str | None = None  # added to the scores for the choice alone
    gains: str | None = None  # of each expert's share
    shared: str | None = None  # an MLP that every token takes
    shared_gate: str | None = None


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec(BlockSpec):
    layer: str  # what begins each of the names
    names: ExpertNames
    sizes: Experts
    norm: NormSpec
    activation: Activation
    shared: MlpSpec | None
    out_scale: float = 1.0

    @property
    def own_experts(self) -> range:
        return range(*(self.sizes.count * edge // self.rank.size for edge in (self.rank.index, self.rank.index + 1)))

    def shard(self, rank: Rank) -> Self:
        if rank.size > self.sizes.count:
            raise Unsplittable(f"{self.sizes.count} experts")
        return replace(self, rank=rank, shared=self.shared and self.shared.shard(rank))

    def weights(self) -> dict[str, WeightSpec]:
        layer, names, count, hidden = self.layer, self.names, self.sizes.count, self.hidden_size
        weights: dict[str, WeightSpec] = {
            "norm": self.norm,
            "router": whole_linear(layer + names.router, count, hidden, bias=names.has_biases, is_precise=True),
            "experts_up": self.up_stack,
            "experts_down": self.down_stack,
        }
        for role, name in (("choice_bias", names.choice_bias), ("gains", names.gains)):
            if name:
                weights[role] = VectorSpec(layer + name, (count,))
        if self.shared:
            weights |= self.shared.weights()
        if names.shared_gate:
            weights["shared_gate"] = whole_linear(layer + names.shared_gate, 1, hidden, is_precise=True)
        return weights

    @property
    def up_stack(self) -> StackSpec:
        shape = self.sizes.width, self.hidden_size
        return replace(self._stack(self.names.apart[:2], self.names.stacks[0], shape), activation=self.activation)

    @property
    def down_stack(self) -> StackSpec:
        return self._stack(self.names.apart[2:], self.names.stacks[1], (self.hidden_size, self.sizes.width))

    def _stack(self, apart: tuple[str, ...], stack: str, shape: tuple[int, int]) -> StackSpec:
        return StackSpec(
            prefix=self.layer + self.names.experts,
            apart=apart,
            stack=stack,
            shape=shape,
            num_experts=self.sizes.count,
            experts=self.own_experts,
            bias=self.names.has_biases,
            is_interleaved=self.names.is_interleaved,
            is_mxfp4=self.sizes.is_mxfp4,
        )


@dataclass(frozen=True, kw_only=True)
class SideExpertsSpec(ExpertsSpec):
    """Gemma 4's experts, which run beside the layer's MLP with norms of their own. That MLP is `shared`."""

    shared: MlpSpec
    router_scale: str
    experts_norm: NormSpec
    branch_norms: tuple[NormSpec, NormSpec]  # of the MLP's output and the experts', before they are added

    def weights(self) -> dict[str, WeightSpec]:
        return super().weights() | {
            "router_scale": VectorSpec(self.router_scale, (self.hidden_size,)),
            "experts_norm": self.experts_norm,
            "mlp_out_norm": self.branch_norms[0],
            "experts_out_norm": self.branch_norms[1],
        }
