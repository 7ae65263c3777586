"""The Numba and LLVM primitives that the ops are written in."""
