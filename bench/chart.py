"""Plot fastnn's speedup over the fastest other framework, from the JSON file that compare.py saves.

python bench/chart.py workloads.json docs/speed.svg
"""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

FRAMEWORK_LABELS = {"pytorch": "PyTorch", "jax": "JAX", "keras": "Keras"}
FASTER_COLOR, SLOWER_COLOR, TEXT_COLOR, CAPTION_COLOR = "#2a6fbb", "#c8553d", "#222222", "#666666"
STYLE = {"font.size": 10, "text.color": TEXT_COLOR, "svg.hashsalt": "fastnn"}


def draw_chart(report: dict[str, Any]) -> Figure:
    summaries = report["networks"]
    speedups = [summary["speedup"] for summary in summaries]
    figure = Figure(figsize=(7.5, 1.2 + 0.3 * len(summaries)), layout="constrained")
    axes = figure.subplots()
    colors = [FASTER_COLOR if speedup >= 1 else SLOWER_COLOR for speedup in speedups]
    bars = axes.barh([summary["name"] for summary in summaries], speedups, height=0.68, color=colors)
    labels = [
        f"{summary['speedup']:.2f}x {FRAMEWORK_LABELS[summary['fastest_peer']]}" for summary in summaries
    ]
    label_background = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    axes.bar_label(bars, labels, padding=4, fontsize=9, bbox=label_background)
    axes.axvline(1, color=TEXT_COLOR, linewidth=0.8, linestyle="--")
    axes.set_xlim(0, 1.25 * max(*speedups, 1))
    axes.set_ylim(len(summaries) - 0.4, -0.6)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    mean = f"{report['geometric_mean']:.2f}x (geometric mean)"
    axes.set_title(f"Training speedup over the fastest baseline: {mean}", loc="left", fontsize=11)
    peers = ", ".join(title for name, title in FRAMEWORK_LABELS.items() if name in report["versions"])
    isa_note = f", restricted to {report['isa']}" if report["isa"] else ""
    machine = f"{report['cpu']}, {report['threads']} threads{isa_note}"
    axes.set_xlabel(f"Baselines: {peers}. {machine}.", color=CAPTION_COLOR, fontsize=9)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description="Draw a bar chart of a comparison.")
    parser.add_argument("json", type=Path, help="a file saved by compare.py --json")
    parser.add_argument("image", type=Path, help="an .svg or .png file to write")
    options = parser.parse_args()
    report = json.loads(options.json.read_text())
    if "geometric_mean" not in report:
        parser.error(f"'json' file {options.json} has no speedups, expected a run with fastnn and a peer")
    with matplotlib.rc_context(STYLE):
        draw_chart(report).savefig(options.image, dpi=160, metadata={"Date": None})


if __name__ == "__main__":
    main()
