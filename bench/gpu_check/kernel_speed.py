"""Time each kernel against torch's best and against the roofline."""

import json
import warnings
from typing import Any

import torch

from gpu_check.context import CheckFailed, Context
from gpu_check.races import Race, Races
from gpu_check.timing import DEVICE, Call, seconds_a_call
from headrace.kernels.cuda import TritonKernels


def kernel_speed(context: Context) -> None:
    sizes, ceilings = context.sizes, json.loads((context.folder / "machine.json").read_text())
    rows: list[dict[str, Any]] = []
    for race in Races(TritonKernels(DEVICE, getattr(torch, sizes.dtype)), sizes.models[-1], sizes):
        ours = seconds_a_call(race.ours, sizes)
        rival, theirs = _fastest_rival(race, context)
        floor = max(race.num_bytes / ceilings["bytes_per_s"], race.flops / ceilings["flops_per_s"])
        rows.append(
            {
                "kernel": race.name,
                "microseconds": 1e6 * ours,
                "share_of_roofline": floor / ours,
                "rival": rival,
                "rival_microseconds": 1e6 * theirs,
                "times_rival_speed": theirs / ours,
            }
        )
        context.record(model=sizes.models[-1].name, timings=rows)


def _fastest_rival(race: Race, context: Context) -> tuple[str, float]:
    refusals = {name: _refusal(calls[0]) for name, calls in race.rivals.items()}
    times = {name: seconds_a_call(calls, context.sizes) for name, calls in race.rivals.items() if not refusals[name]}
    if not times:
        raise CheckFailed(f"torch cannot run {race.name}: {refusals}")
    return min(times.items(), key=lambda item: item[1])


def _refusal(call: Call) -> str:
    """Not every SDPA back end takes every shape."""
    try:
        with warnings.catch_warnings(action="ignore"):
            call()
    except RuntimeError as error:
        return repr(error)
    return ""
