"""What the CPU that Numba compiles for can do, and the vector and tile shapes that follow from it."""

import platform

from llvmlite import binding
from numba.core import codegen, config

CPU_NAME: str = binding.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME
CPU_FEATURES: str = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_ENABLED = frozenset(feature[1:] for feature in CPU_FEATURES.split(",") if feature.startswith("+"))

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
HAS_FMA = not IS_X86 or bool(_ENABLED & {"fma", "avx512f"})
WIDENS_FLOAT16 = not IS_X86 or bool(_ENABLED & {"f16c", "avx512f"})

LANES = 16 if "avx512f" in _ENABLED else 8 if "avx2" in _ENABLED else 4
# x86 multiplies pairs of int16 and adds each pair in one instruction; at 16 lanes it needs AVX-512BW.
PAIR_PRODUCTS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[LANES]
HAS_PAIR_PRODUCTS = IS_X86 and (LANES < 16 or "avx512bw" in _ENABLED)
# It also looks up every byte of a vector in a table of 16.
BYTE_LOOKUP = {4: "ssse3.pshuf.b.128", 8: "avx2.pshuf.b", 16: "avx512.pshuf.b.512"}[LANES]
HAS_BYTE_LOOKUP = {4: "ssse3", 8: "avx2", 16: "avx512bw"}[LANES] in _ENABLED
# Dot products of bytes: four at once with VNNI or on Arm, or else on x86 by pairs whose sums have 16 bits.
BYTE_PAIR_PRODUCTS = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}[LANES]
_HAS_VNNI = {4: None, 8: "avxvnni", 16: "avx512vnni"}[LANES] in _ENABLED
BYTE_DOTS = "vnni" if _HAS_VNNI else "pairs" if HAS_BYTE_LOOKUP else "neon" if "dotprod" in _ENABLED else "plain"
# Products of bfloat16 pairs, in vectors and in AMX's matrix registers.
HAS_BFLOAT16_DOTS = LANES == 16 and "avx512bf16" in _ENABLED
HAS_AMX = LANES == 16 and {"amx-tile", "amx-bf16"} <= _ENABLED
PANEL = 2 * LANES  # columns in a register tile
# Two sums a row, and room for the operands: 16 registers before AVX-512, 32 with it and elsewhere.
TILE_ROWS = 6 if IS_X86 and LANES < 16 else 12
CACHE_LINE = 64
