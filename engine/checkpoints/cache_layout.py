"""How a model's blocks share one pool of KV blocks. Free of torch.

Blocks with the same window form cache groups, and a sequence has a block table for each group. The groups take turns on
the same tensors, so any KV block can serve any group, and what a window frees goes to whichever needs it.
Recurrent blocks have a pool of their own, in which a slot holds one sequence's state for all of them. A sequence names
its slots in one more table, after those of the groups.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from headrace.engine.checkpoints.blocks.base import BlockSpec, KvSpec, StateSpec

MOST_GROUPS = 8  # each costs a table in every row of every step


class KvTensor(NamedTuple):
    """One of the pool's tensors. At most one block of each group uses it."""

    num_kv_heads: int
    head_dim: int
    number: int  # among those of that shape


@dataclass(frozen=True)
class CacheLayout:
    windows: tuple[int | None, ...]  # of each group; None keeps every token
    places: dict[int, tuple[int, KvTensor]]  # by a block's index: its group and its tensor
    states: dict[int, StateSpec] = field(default_factory=dict)  # by a block's index

    @classmethod
    def of(cls, blocks: Sequence[BlockSpec], max_model_len: int, *, keeps_all: bool = False) -> Self:
        declared = [block.cache() for block in blocks]
        caches = {index: cache for index, cache in enumerate(declared) if isinstance(cache, KvSpec)}
        owners = {index: declared.index(cache) if cache.name else index for index, cache in caches.items()}
        by_window = defaultdict(list)
        for index in dict.fromkeys(owners.values()):
            cache = caches[index]
            frees = not keeps_all and cache.window is not None and cache.window < max_model_len
            by_window[cache.window if frees else None].append(index)
        size = _group_size([(len(indices), window or max_model_len) for window, indices in by_window.items()])
        windows: list[int | None] = []
        places = {}
        for window, indices in by_window.items():
            for first in range(0, len(indices), size):
                taken: Counter[tuple[int, int]] = Counter()
                for index in indices[first : first + size]:
                    shape = caches[index].num_kv_heads, caches[index].head_dim
                    places[index] = len(windows), KvTensor(*shape, taken[shape])
                    taken[shape] += 1
                windows.append(window)
        places |= {index: places[owner] for index, owner in owners.items()}
        states = {index: cache for index, cache in enumerate(declared) if isinstance(cache, StateSpec)}
        return cls(tuple(windows), places, states)

    @property
    def num_tables(self) -> int:
        """Of each sequence."""
        return len(self.windows) + bool(self.states)

    @property
    def tensors(self) -> list[KvTensor]:
        return list(dict.fromkeys(tensor for _, tensor in self.places.values()))


def _group_size(kinds: list[tuple[int, int]]) -> int:
    """A group that is not full wastes part of each KV block. Choose the size at which the longest sequence takes least.

    Each of `kinds` is a number of layers, and the most tokens that they keep.
    """

    def num_groups(size: int) -> int:
        return sum(math.ceil(count / size) for count, _ in kinds)

    def cost(size: int) -> int:
        return size * sum(math.ceil(count / size) * tokens for count, tokens in kinds)

    sizes = range(max(count for count, _ in kinds), 0, -1)
    return min((size for size in sizes if num_groups(size) <= max(MOST_GROUPS, len(kinds))), key=cost)
