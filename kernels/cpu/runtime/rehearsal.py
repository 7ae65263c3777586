"""Finding out which native code some calls need, without compiling or running any of it."""

from headrace.kernels.cpu.codegen.jit import Callee
from headrace.kernels.cpu.codegen.pointers import Op
from headrace.kernels.cpu.runtime.program import OP_KINDS, Program, callees_of


class Rehearsal:
    """Stands in for a `Pool`."""

    def __init__(self) -> None:
        self._ops: dict[Callee, type[Op]] = {}

    def run(self, program: Program) -> None:
        self._ops |= {callee: type(op) for op in program.ops for callee in callees_of(op)}

    def tasks_done(self) -> int:
        return 0

    def callees(self) -> list[Callee]:
        """In the order of their ops in `OP_KINDS`."""
        order: list[type[Op]] = [kind.op for kind in OP_KINDS]
        return sorted(self._ops, key=lambda callee: order.index(self._ops[callee]))
