"""Measure the thread pool and a step on this machine's cores, and model the step on 16 to 64.

Keep the machine otherwise idle. docs/many-cores.md explains the tables and the model.
"""

import argparse
from collections.abc import Iterator, Sequence

import torch
from compare import cpu_name
from results import table

from headrace.kernels.cpu.runtime import cores, placement
from many_cores import hand_over
from many_cores.model import Machine, Op
from many_cores.steps import MODELS, Bench

MODELLED = ((16, 1), (32, 1), (64, 1), (16, 2), (32, 2), (64, 2))  # cores in all, and nodes
COUNTED = 64  # the threads for which the table gives the tasks
LAYER_OPS = ("norm", "qkv", "rotary", "attention", "out", "norm", "gate and up", "down")

Steps = dict[str, list[Op]]


def thread_counts() -> list[int]:
    """Powers of two, the default, and one for every hyperthread."""
    most = len(cores.allowed_cpus())
    return sorted({2**power for power in range(1, most.bit_length())} | {cores.usable_cores(), most} - {1})


def hand_overs(machine: Machine, counts: Sequence[int]) -> Iterator[str]:
    first, *others = sorted(cores.allowed_cpus())
    for other in dict.fromkeys(others[:1] + others[-1:]):
        took = hand_over.line_move_seconds((first, other))
        yield f"Measured: a cache line moves between CPUs {first} and {other} in {took * 1e9:.0f} ns."
    for threads in (1, *counts):
        line = f"Measured: a nearly empty op takes {hand_over.op_seconds(threads) * 1e6:.2f} us on {threads} thread"
        yield line + (f"s (modelled: {machine.hand_over_seconds(threads, 1) * 1e6:.2f})." if threads > 1 else ".")


def task_table(steps: Steps) -> str:
    lines = [[f"Tasks for {COUNTED} threads", *LAYER_OPS, "ops in a step", "of several tasks"]]
    for name, ops in steps.items():
        first = next(index for index, op in enumerate(ops) if op.name == "add_norm")
        totals = sum(op.repeats for op in ops), sum(op.repeats for op in ops if op.tasks[COUNTED] > 1)
        layer = ops[first : first + len(LAYER_OPS)]
        lines.append([name, *(str(op.tasks[COUNTED]) for op in layer), *(f"{total:.0f}" for total in totals)])
    return table(lines)


def _cell(seconds: float, ops: list[Op], num_cores: int) -> str:
    """With the efficiency: the speed-up over one core, divided by the cores."""
    milliseconds = f"{seconds * 1e3:,.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.1f}"
    efficiency = sum(op.repeats * op.seconds for op in ops) / seconds / num_cores
    return f"{milliseconds} ({efficiency:.0%})" if num_cores > 1 else milliseconds


def measured_table(steps: Steps, measured: dict[int, dict[str, float]], machine: Machine, cores_a_node: float) -> str:
    heads = [head for threads in measured for head in (f"{threads} threads", "as modelled")]
    lines = [["Measured: ms (efficiency)", "1 thread", *heads]]
    for name, ops in steps.items():
        lines.append([name, _cell(machine.step_seconds(ops, 1, 1), ops, 1)])
        for threads, times in measured.items():
            modelled = machine.step_seconds(ops, threads, 1 if threads <= cores_a_node else 2)
            lines[-1] += [_cell(times[name], ops, threads), _cell(modelled, ops, threads)]
    return table(lines)


def modelled_table(steps: Steps, machine: Machine) -> str:
    heads = [f"{count} cores" + ", 2 nodes" * (nodes > 1) for count, nodes in MODELLED]
    lines = [
        [name, *(_cell(machine.step_seconds(ops, count, nodes), ops, count) for count, nodes in MODELLED)]
        for name, ops in steps.items()
    ]
    return table([["Modelled: ms (efficiency)", *heads], *lines])


def main() -> None:
    parser = argparse.ArgumentParser(prog="many_cores", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"{', '.join(MODELS)} (default: all)")
    for name, default in Machine()._asdict().items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=float, default=default, help=f"assumed: {default}")
    args = parser.parse_args()
    if unknown := [name for name in args.models if name not in MODELS]:
        parser.error(f"unknown model {unknown[0]!r}; choose from {', '.join(MODELS)}")
    machine = Machine(*(getattr(args, name) for name in Machine._fields))
    if min(machine) <= 0:
        parser.error("every assumed figure must be above 0")

    torch.set_num_threads(1)
    nodes, num_cores, counts = cores.usable_nodes(), cores.allowed_cores(), thread_counts()
    placement.settle(placement.place_worker(nodes, num_cores, worker=0, workers=1, threads=num_cores))
    print(f"{cpu_name()}; NUMA nodes: {len(nodes)}", *hand_overs(machine, counts), sep="\n", flush=True)

    steps: Steps = {}
    measured: dict[int, dict[str, float]] = {threads: {} for threads in counts}
    for model in args.models or MODELS:
        bench = Bench(MODELS[model])
        timed = bench.time_ops({1, *counts, *(count for count, _ in MODELLED)})
        steps |= {f"{model}, {name}": ops for name, ops in timed.items()}
        for threads, times in measured.items():
            times |= {f"{model}, {name}": took for name, took in bench.time_steps(threads).items()}
    measurements = measured_table(steps, measured, machine, num_cores / max(len(nodes), 1))
    print("", task_table(steps), measurements, modelled_table(steps, machine), f"Assumed: {machine}", sep="\n\n")
