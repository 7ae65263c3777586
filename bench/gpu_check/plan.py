"""The parts of the check, their order and their shares of its eight minutes."""

from dataclasses import dataclass

from gpu_check.sizes import Sizes

OPTION_SETS = ("int4", "attention", "quantised_experts")
DTYPES = ("bfloat16", "float16")


@dataclass(frozen=True)
class Part:
    """A call of a function in a process of its own."""

    module: str
    function: str
    arguments: tuple[str, ...] = ()
    takes_stand_in: bool = True  # or else it is rehearsed on the plain CPU

    @property
    def name(self) -> str:
        return ":".join([self.function, *self.arguments])


@dataclass(frozen=True)
class Stage:
    """Parts that run side by side. Time that a stage leaves goes to the next."""

    seconds: float
    parts: tuple[Part, ...]


def stages(sizes: Sizes, is_rehearsal: bool) -> list[Stage]:
    """The seconds add up to 475."""
    # Compiling takes most of these parts' time, and fills Triton's cache for all the later ones.
    dtypes = (sizes.dtype,) if is_rehearsal else DTYPES
    suites = [(model.name, sizes.dtype) for model in sizes.models]
    suites += [(model.name, sizes.dtype) for model in sizes.parity_models if model.mixture or model.delta_net]
    suites += [(options, dtype) for options in OPTION_SETS for dtype in dtypes]
    suites += [(sizes.models[-1].name, dtype) for dtype in dtypes if dtype != sizes.dtype]
    kinds = [(model.name,) for model in sizes.parity_models]
    plan = [
        Stage(50, (Part("gpu_check.machine", "machine"),)),
        Stage(100, tuple(Part("gpu_check.kernel_parity", "kernel_parity", suite) for suite in suites)),
        Stage(40, tuple(Part("gpu_check.engine_parity", "engine_parity", kind) for kind in kinds)),
        Stage(50, tuple(Part("gpu_check.recovery", "recovery", kind) for kind in kinds)),
        Stage(35, (Part("gpu_check.kernel_speed", "kernel_speed"),)),
    ]
    # The model with the targets comes first, so that an overrun costs the other's figures.
    for model, (ours, theirs) in zip(reversed(sizes.models), ((85, 50), (35, 30)), strict=False):
        plan.append(Stage(ours, (Part("gpu_check.engine_speed", "engine_speed", (model.name,)),)))
        plan.append(Stage(theirs, (Part("gpu_check.peer_speed", "peer_speed", (model.name,), takes_stand_in=False),)))
    return plan
