"""A back end in which the reference stands in for some kernels."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from headrace.kernels.interface import Activation, AnyWeight, Count, Kernels
from headrace.kernels.reference import ReferenceKernels


@runtime_checkable
class OpenLayouts(Kernels[Any, Any], Protocol):
    """A back end on whose data the reference can work: its caches are laid out as `Slots`."""

    @property
    def row_thresholds(self) -> Sequence[int]:
        """The row counts past which a matmul takes another compiled variant."""

    def unpack(self, matrix: Any) -> AnyWeight:
        """For a gated matrix, the gate's rows and then the up projection's."""


class PatchedKernels:
    def __init__(self, tuned: OpenLayouts, replaced: Collection[str]) -> None:
        self.name, self.device, self.dtype = tuned.name, tuned.device, tuned.dtype
        self._tuned = tuned
        self._reference = reference = ReferenceKernels(tuned.device, tuned.dtype)
        self.pack, self.pack_gated, self.allocate_cache = tuned.pack, tuned.pack_gated, tuned.allocate_cache
        self.embed = self._embed if "embed" in replaced else tuned.embed
        self.add_rms_norm = reference.add_rms_norm if "add_rms_norm" in replaced else tuned.add_rms_norm
        self.add_layer_norm = reference.add_layer_norm if "add_layer_norm" in replaced else tuned.add_layer_norm
        self.gelu = reference.gelu if "gelu" in replaced else tuned.gelu
        self.soft_cap = reference.soft_cap if "soft_cap" in replaced else tuned.soft_cap
        self.linear = self._linear if "linear" in replaced else tuned.linear
        self.gated_linear = self._gated_linear if "gated_linear" in replaced else tuned.gated_linear
        self.rotary_store = reference.rotary_store if "rotary_store" in replaced else tuned.rotary_store
        self.attend = reference.attend if "attend" in replaced else tuned.attend
        self.gather = reference.gather if "gather" in replaced else tuned.gather
        self.sample = reference.sample if "sample" in replaced else tuned.sample
        self.score = reference.score if "score" in replaced else tuned.score

    def record(self, forward: Callable[[], None]) -> Callable[[], None]:
        return forward

    def progress(self) -> int:
        return self._tuned.progress() + self._reference.progress()

    def _embed(self, rows: Count, token_ids: Tensor, table: Any, scale: float, out: Tensor) -> None:
        self._reference.embed(rows, token_ids, self._unpacked(table), scale, out)

    def _linear(self, rows: Count, x: Tensor, matrix: Any, out: Tensor) -> None:
        self._reference.linear(rows, x, self._unpacked(matrix), out)

    def _gated_linear(self, rows: Count, x: Tensor, matrix: Any, activation: Activation, out: Tensor) -> None:
        self._reference.gated_linear(rows, x, self._unpacked(matrix), activation, out)

    def _unpacked(self, matrix: Any) -> Any:
        """Done at each call, because keeping the result could double the weights' memory."""
        return self._tuned.unpack(matrix)
