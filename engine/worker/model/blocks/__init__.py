"""The kernel calls of each kind of block, one module a kind."""
