"""Draws the sweep of `memory_bound.py`: python benchmarks/sweep_chart.py RESULTS.json CHART.svg"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from memory_functions import FEW_ROWS

STYLES = {
    "thunderlite": {"color": "#c2410c", "marker": "o", "linewidth": 2},
    "tuned": {"color": "#1d4ed8", "marker": "s", "label": "Inductor, tuned"},
    "inductor": {"color": "#64748b", "marker": "^", "label": "Inductor"},
}


def draw(results: dict[str, Any], path: Path) -> None:
    names = list(dict.fromkeys(row["name"] for row in results["sweep"]))
    figure = Figure(figsize=(12, 2.6 * -(-len(names) // 2)), layout="constrained")
    panels = iter(figure.subplots(-(-len(names) // 2), 4, sharex=True).flat)
    for name in names:
        for few in (False, True):
            panel = next(panels)
            rows = [r for r in results["sweep"] if r["name"] == name]
            rows = [r for r in rows if (r["rows"] == FEW_ROWS) == few]
            for compiler, style in STYLES.items():
                values = [
                    r[compiler] * 1e6 if few else 100 * r["bytes"] / results["rate"] / r[compiler]
                    for r in rows
                ]
                style = {"label": compiler, "markersize": 4, **style}
                panel.plot([r["width"] for r in rows], values, **style)
            panel.set_title(f"{name}, {FEW_ROWS if few else 'many'} rows", fontsize=10)
            panel.set_ylabel("us (less is better)" if few else "% of the floor")
            panel.set_xscale("log")
            panel.set_ylim(0, None if few else 110)
            panel.grid(alpha=0.3)
    figure.supxlabel("Width")
    handles = figure.axes[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside upper center", ncols=3, title=results["card"])
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
