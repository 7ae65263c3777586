"""What becomes of each of GGUF's tensor types in memory."""

import math
import re
from collections import Counter
from types import MappingProxyType
from typing import TYPE_CHECKING

from headrace.engine.checkpoints.spec import GgufSizes, StoredDtype
from headrace.kernels.conversions import float_matmul_bits
from headrace.kernels.integer_weights import EIGHT_BITS, FOUR_BIT_FLOATS, FOUR_BITS, IntegerFormat

if TYPE_CHECKING:  # every worker imports this module, and few need the gguf package
    from headrace.engine.checkpoints.gguf.container import Header

FLOAT_BYTES = MappingProxyType({"F32": 4, "F16": 2, "BF16": 2})
# These stay packed. Any other is widened to float16.
INTEGER_FORMATS = MappingProxyType(
    {
        "Q8_0": EIGHT_BITS,
        "Q4_0": FOUR_BITS,
        "Q4_1": IntegerFormat(4, has_floors=True),
        "Q5_0": IntegerFormat(5, zero=16),
        "Q5_1": IntegerFormat(5, has_floors=True),
        "Q2_K": IntegerFormat(2, block=256, step=16, has_floors=True),
        "Q3_K": IntegerFormat(3, zero=4, block=256, step=16),
        "Q4_K": IntegerFormat(4, block=256, step=32, has_floors=True),
        "Q5_K": IntegerFormat(5, block=256, step=32, has_floors=True),
        "Q6_K": IntegerFormat(6, zero=32, block=256, step=16),
        "IQ4_NL": IntegerFormat(4, table="iq4"),
        "IQ4_XS": IntegerFormat(4, table="iq4", block=256, step=32),
        "MXFP4": FOUR_BIT_FLOATS,
    }
)


def gguf_sizes(header: "Header") -> GgufSizes:
    weights: Counter[str] = Counter()
    for name, tensor in header.tensors.items():
        # One matmul computes a gate and its up, so two of different types are widened.
        partner = header.tensors.get(
            re.sub(r"(?<=ffn_)(gate|up)", lambda half: "up" if half[0] == "gate" else "gate", name)
        )
        is_unlike = partner and partner.kind != tensor.kind and tensor.kind in INTEGER_FORMATS
        weights[f"{tensor.kind} (in a gate and up of two types)" if is_unlike else tensor.kind] += math.prod(
            tensor.shape
        )
    tables = (tensor for name, tensor in header.tensors.items() if name.endswith("token_embd.weight"))
    return GgufSizes(
        weights=dict(weights.most_common()),
        table_weights=sum(math.prod(table.shape) for table in tables if table.kind in INTEGER_FORMATS),
        file_bytes=sum(tensor.num_bytes for tensor in header.tensors.values()),
    )


def gguf_dtype(sizes: GgufSizes) -> StoredDtype:
    """A quantised file does not say what its model was trained in, and bfloat16 has the range for any."""
    commonest = next(iter(sizes.weights))
    return "float32" if commonest == "F32" else "float16" if commonest == "F16" else "bfloat16"


def gguf_memory_bytes(sizes: GgufSizes, item_bytes: int, *, has_integers: bool) -> int:
    """Without integer matmuls, tables and dense layers take `item_bytes` a weight."""

    def bits(kind: str) -> float:
        format = INTEGER_FORMATS.get(kind)
        if has_integers:
            return 8 * format.block_bytes / format.block if format else 8 * FLOAT_BYTES.get(kind, 2)
        return float_matmul_bits(format) if format else 8 * item_bytes

    tables = 0 if has_integers else sizes.table_weights * item_bytes
    return tables + round(sum(count * bits(kind) for kind, count in sizes.weights.items()) / 8)


def widening_warning(sizes: GgufSizes, *, has_integers: bool) -> str | None:
    def stays_packed(kind: str) -> bool:
        return kind in INTEGER_FORMATS and (has_integers or not INTEGER_FORMATS[kind].has_floors)

    if not (kinds := [kind for kind in sizes.weights if kind not in FLOAT_BYTES and not stays_packed(kind)]):
        return None
    held_bytes = gguf_memory_bytes(sizes, 2, has_integers=has_integers)
    return (
        f"The tensors of the type {', '.join(kinds)} have no kernels here and are widened to 16 bits, so the weights "
        f"of this {sizes.file_bytes / 1e6:,.0f} MB file take about {held_bytes / 1e6:,.0f} MB of memory. "
        f"A {'Q4_K_M, ' if has_integers else ''}Q4_0 or Q8_0 file stays packed."
    )
