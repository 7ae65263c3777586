#!/usr/bin/env python3
"""Draw compare.py's results: a panel for each workload, with a bar for each server and a line at the ceiling."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import load
import matplotlib
import results
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Its own background, so that it reads the same on a light page and on a dark one.
PAPER, INK, FAINT, OURS, THEIRS = "#ffffff", "#1f2328", "#59636e", "#0969da", "#afb8c1"
LOSS = "#cf222e"
# Each group is compared within itself; its first is ours.
GROUPS = (
    {"headrace": "headrace", "llama.cpp": "llama.cpp f16", "vllm": "vLLM float32", "openvino": "OpenVINO float32"}
    | {"flask-lock": "Flask with a lock"},
    {"headrace-16": "headrace 16-bit", "llama.cpp-bf16": "llama.cpp bf16", "vllm-bf16": "vLLM bf16"}
    | {"openvino-default": "OpenVINO defaults"},
    {"headrace-int8": "headrace int8", "llama.cpp-q8_0": "llama.cpp q8_0"},
)
GROUP_GAP = 0.5


def draw(comparison: results.Comparison) -> Figure:
    workloads = list(dict.fromkeys(row.workload for row in comparison.rows))
    measured = {row.contender for row in comparison.rows}
    names = [(name, label, index) for index, group in enumerate(GROUPS) for name, label in group.items()]
    shown = [(name, label, index) for name, label, index in names if name in measured]
    places = {name: line + GROUP_GAP * index for line, (name, _, index) in enumerate(shown)}

    figure = Figure(figsize=(11, 1.7 + 0.3 * len(places)), layout="constrained", facecolor=PAPER)
    panels = figure.subplots(1, len(workloads), sharey=True, squeeze=False)[0]
    for panel, workload in zip(panels, workloads, strict=True):
        _draw_panel(
            panel, workload, {row.contender: row for row in comparison.rows if row.workload == workload}, places
        )
    panels[0].set_yticks(list(places.values()), [label for _, label, _ in shown])
    panels[0].set_ylim(max(places.values()) + 0.6, -0.7)
    title = f"Tokens per second: {comparison.model.rpartition('/')[2]} on {comparison.cpu}"
    figure.suptitle(title, x=0.005, ha="left", fontweight="bold")
    note = (
        "Medians, without speculation; each panel has its own scale. In brackets: the speed of the group's headrace "
        "over that peer's, red where it is the slower.\nA + B: tokens in a prompt and in its answer. "
        "Dashed: the machine's ceiling for 16-bit weights and float32 arithmetic."
    )
    figure.supxlabel(note, x=0.005, ha="left", fontsize=9.5, color=FAINT)
    return figure


def _draw_panel(panel: Axes, workload: str, rows: dict[str, results.Row], places: dict[str, float]) -> None:
    widest = max(row.tokens_per_s for row in rows.values())
    if (plain := rows.get("headrace")) and plain.ceiling_share:
        widest = max(widest, ceiling := plain.tokens_per_s / plain.ceiling_share)
        panel.vlines(ceiling, places["headrace"] - 0.55, places["headrace"] + 0.55, FAINT, "dashed", linewidth=1.2)
        panel.text(ceiling + 0.03 * widest, places["headrace"], "ceiling", va="center", fontsize=9, color=FAINT)
    for group in GROUPS:
        ours = rows.get(next(iter(group)))
        for name in (name for name in group if name in places):
            _draw_bar(panel, places[name], rows.get(name), ours, widest)
    panel.set_title(f"{workload}\n{_describe(load.WORKLOADS[workload])}", loc="left", fontsize=10)
    panel.set_xlim(0, 1.4 * widest)
    panel.set_xticks([])
    panel.tick_params(length=0)
    panel.spines[["top", "right", "bottom"]].set_visible(False)


def _draw_bar(panel: Axes, place: float, row: results.Row | None, ours: results.Row | None, widest: float) -> None:
    margin = 0.03 * widest
    if row is None:
        panel.text(margin, place, "not run", va="center", fontsize=9, color=FAINT)
        return
    text, color = results.speed_text(row.tokens_per_s), OURS if row is ours else THEIRS
    if ours and row is not ours:
        text += f" ({ours.tokens_per_s / row.tokens_per_s:.2f}×)"
        color = LOSS if row.tokens_per_s > ours.tokens_per_s else color
    panel.barh(place, row.tokens_per_s, 0.75, color=color)
    if row.tokens_per_s > widest * (0.3 if row is ours else 0.72):
        ink = INK if color == THEIRS else PAPER
        panel.text(row.tokens_per_s - margin, place, text, ha="right", va="center", color=ink)
    else:
        panel.text(row.tokens_per_s + margin, place, text, va="center", color=LOSS if color == LOSS else INK)


def _describe(shape: load.Workload) -> str:
    clients = f"{shape.clients} client{'s' * (shape.clients > 1)}"
    return f"{clients}, {shape.shared_words + shape.own_words:,} + {shape.new_tokens}"


def save(records: Sequence[results.Record], out: Path) -> None:
    comparisons = results.summarize(records)
    if len(comparisons) != 1:
        raise SystemExit(f"a chart needs one processor's results for the model, and there are {len(comparisons)}")
    # Text stays text, and nothing varies between runs, so the file is small and its diffs are too.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "headrace", "text.color": INK}):
        draw(comparisons[0]).savefig(out, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--model", default=load.MODEL)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs" / "performance.svg")
    args = parser.parse_args()
    save([record for record in results.read(args.files) if record.model == args.model], args.out)


if __name__ == "__main__":
    main()
