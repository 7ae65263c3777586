"""The points of a forward pass at which the ranks of a split model meet."""

from typing import Protocol

import torch
from torch import Tensor

from headrace.engine.checkpoints.sharding import Shard
from headrace.kernels.interface import Count


class Ranks(Protocol):
    def sum(self, x: Tensor) -> None:
        """In place, over all ranks."""

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, stacked in rank order."""


class Collectives:
    def __init__(self, ranks: Ranks, shard: Shard) -> None:
        self._ranks = ranks
        self._shard = shard

    def localise(self, rows: Count, token_ids: Tensor, out: Tensor) -> None:
        """Token ids as rows of this rank's table, where the tokens of other ranks lead to a row of zeros."""
        own = self._shard.vocabulary
        offsets = token_ids[: rows.value] - own.start
        out[: rows.value] = torch.where((offsets >= 0) & (offsets < len(own)), offsets, self._shard.vocabulary_stride)

    def sum(self, rows: Count, x: Tensor) -> None:
        if rows.value:
            self._ranks.sum(x[: rows.value])

    def join_logits(self, rows: Count, own: Tensor, out: Tensor) -> None:
        """Every rank gets all the logits and samples alike, so each knows the token that the next step carries."""
        if rows.value:
            parts = self._ranks.gather(own[: rows.value])[:, :, : self._shard.vocabulary_stride]
            out[: rows.value] = parts.transpose(0, 1).flatten(1)[:, : out.shape[1]]
