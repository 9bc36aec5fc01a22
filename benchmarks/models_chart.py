"""Draws what `models.py --save` wrote: python benchmarks/models_chart.py RESULTS.json CHART.svg"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

COLORS = {
    "default": "#94a3b8",
    "reduce-overhead": "#1d4ed8",
    "max-autotune": "#0f766e",
    "thunderlite": "#c2410c",
}


def draw(results: dict[str, Any], path: Path) -> None:
    rows = results["models"]
    contenders = [c for c in COLORS if any(c in row for row in rows.values())]
    figure = Figure(figsize=(11, 0.8 * len(rows) + 1.2), layout="constrained")
    steps, first_calls = figure.subplots(1, 2, sharey=True)
    height = 0.84 / len(contenders)
    for i, contender in enumerate(contenders):
        present = {at: row for at, row in enumerate(rows.values()) if contender in row}
        places = [at + (i - (len(contenders) - 1) / 2) * height for at in present]
        leads = [row["eager"]["step"] / row[contender]["step"] for row in present.values()]
        waits = [row[contender]["first_call"] for row in present.values()]
        for panel, values, text in ((steps, leads, "%.2f"), (first_calls, waits, "%.0f")):
            bars = panel.barh(places, values, height, color=COLORS[contender], label=contender)
            panel.bar_label(bars, fmt=text, padding=2, fontsize=8)
    steps.set_yticks(range(len(rows)), list(rows))
    steps.invert_yaxis()
    steps.set_xscale("log")
    steps.set_xticks([1, 2, 5, 10, 20], ["1", "2", "5", "10", "20"])
    steps.set_xlabel("Speed of a step, as a multiple of eager's (more is better)")
    first_calls.set_xlabel("First call with empty caches, in s (less is better)")
    for panel in (steps, first_calls):
        panel.margins(x=0.08)
        panel.spines[["top", "right"]].set_visible(False)
    steps.set_xlim(left=min(1, steps.get_xlim()[0] * 1.25))
    handles = steps.get_legend_handles_labels()
    figure.legend(*handles, loc="outside upper center", ncols=4, title=results["card"])
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    results, chart = map(Path, sys.argv[1:])
    if results.exists():
        draw(json.loads(results.read_text()), chart)
    else:
        print(f"There is no {results} to draw. models.py writes it only on a CUDA GPU.")
