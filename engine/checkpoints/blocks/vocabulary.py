"""The two ends of a model: from tokens to vectors, and from vectors to logits. Ranks share out the tokens."""

from dataclasses import dataclass

from headrace.engine.checkpoints.blocks.base import BlockSpec
from headrace.engine.checkpoints.blocks.weights import NormSpec, OutputSpec, TableSpec, WeightSpec


@dataclass(frozen=True, kw_only=True)
class VocabularySpec(BlockSpec):
    names: tuple[str, ...]  # of its table: the first that is stored
    vocab_size: int

    @property
    def stride(self) -> int:
        """Tokens for each rank, though the last may hold fewer."""
        return -(-self.vocab_size // self.rank.size)

    @property
    def own_tokens(self) -> range:
        return range(self.vocab_size)[self.rank.index * self.stride : (self.rank.index + 1) * self.stride]

    @property
    def table_rows(self) -> int:
        """Among several ranks, row `stride` is zeros, and stands for all the tokens that the others hold."""
        return self.stride if self.rank.size == 1 else (self.stride // 16 + 1) * 16

    def table(self, names: tuple[str, ...], width: int | None = None) -> TableSpec:
        return TableSpec(names, (self.vocab_size, width or self.hidden_size), self.own_tokens, self.table_rows)


@dataclass(frozen=True, kw_only=True)
class EmbeddingSpec(VocabularySpec):
    scale: float
    positions: str | None  # a learned table, whole on every rank
    max_positions: int

    def weights(self) -> dict[str, WeightSpec]:
        weights: dict[str, WeightSpec] = {"tokens": self.table(self.names)}
        if self.positions:
            count = self.max_positions
            weights["positions"] = TableSpec((self.positions,), (count, self.hidden_size), range(count), count)
        return weights


@dataclass(frozen=True, kw_only=True)
class HeadSpec(VocabularySpec):
    norm: NormSpec
    tied_to: tuple[str, ...]  # the embedding's names, or none
    logit_cap: float | None

    def weights(self) -> dict[str, WeightSpec]:
        # A cap could make two logits equal, and a rank sees only its own.
        may_screen = self.rank.size == 1 and not self.logit_cap
        tied_to = self.table(self.tied_to) if self.tied_to else None
        return {"norm": self.norm, "output": OutputSpec(self.table(self.names), tied_to, may_screen)}
