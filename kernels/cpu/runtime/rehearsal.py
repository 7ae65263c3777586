"""Finding out which native code some calls need, without compiling or running any of it."""

from headrace.kernels.cpu.codegen.jit import Callee
from headrace.kernels.cpu.codegen.pointers import Op, count_words
from headrace.kernels.cpu.runtime.program import Program, callees_of


class Rehearsal:
    """Stands in for a `Pool`."""

    def __init__(self) -> None:
        self._ops: dict[Callee, type[Op]] = {}

    def run(self, program: Program) -> None:
        self._ops |= {callee: type(op) for op in program.ops for callee in callees_of(op)}

    def tasks_done(self) -> int:
        return 0

    def callees(self) -> list[Callee]:
        """Roughly the slowest to compile first, since an op with more fields has more code."""
        return sorted(self._ops, key=lambda callee: -count_words(self._ops[callee]))
