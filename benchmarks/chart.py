"""Draw the chart of docs/performance.md from the output of `aioze bench --peers --json`.

python benchmarks/chart.py results.json docs/performance.svg
"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot, ticker

PANELS = {
    "round-trip": ("Await an empty kernel", "µs", 1e6),
    "numpy-upload-268435456": ("Upload 256 MiB from NumPy", "ms", 1e3),
    "tasks": ("1,024 tasks: time for each launch", "µs", 1e6),
}
COLOURS = {"aioze": "#0b6bcb", "peer": "#777777"}
REFERENCE = "#cccccc"


def main(results: str, output: str) -> None:
    run = json.loads(Path(results).read_text())
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "aioze", "font.size": 9})
    panels = [[row for row in run["results"] if row["workload"] == key] for key in PANELS]
    figure, all_axes = pyplot.subplots(
        len(panels), figsize=(7, 7), height_ratios=list(map(len, panels)), layout="constrained"
    )
    for axes, rows, (title, unit, scale) in zip(all_axes, panels, PANELS.values(), strict=True):
        rows.sort(key=lambda row: -row["median"])
        values = [row["median"] * scale for row in rows]
        colours = [COLOURS.get(row["role"], REFERENCE) for row in rows]
        bars = axes.barh([row["contender"] for row in rows], values, color=colours)
        axes.bar_label(bars, [f"{value:,.1f} {unit}" for value in values], padding=3)
        # One very slow bar is cut off rather than allowed to flatten the rest.
        axes.set_xlim(0, 1.2 * min(values[0], 2 * values[1]))
        for bar, value in zip(bars, values, strict=True):
            if value > axes.get_xlim()[1]:
                middle = bar.get_y() + bar.get_height() / 2
                text = f"{value:,.0f} {unit} → "
                axes.text(axes.get_xlim()[1], middle, text, ha="right", va="center", color="white")
        axes.xaxis.set_major_locator(ticker.NullLocator())
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.set_title(title, loc="left", fontweight="bold")
    figure.supxlabel(
        f"Medians on the {run['device']}; shorter is better.\n"
        "Pale bars are references that block the loop or burn a core.",
        fontsize=9,
    )
    figure.savefig(output, metadata={"Date": None} if output.endswith(".svg") else None)


if __name__ == "__main__":
    main(*sys.argv[1:])
