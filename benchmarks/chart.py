"""Draw the chart of docs/performance.md from the output of `aioze bench --peers --json`.

python benchmarks/chart.py results.json docs/performance.svg
"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot

BARS = {"aioze": (-0.2, "#0b6bcb"), "peer": (0.2, "#999999")}
"""For each figure of a job, the offset and the colour of its bar."""


def label(seconds: float) -> str:
    return f"{seconds * 1e6:,.0f} µs" if seconds < 1e-3 else f"{seconds * 1e3:,.2f} ms"


def main(results: str, output: str) -> None:
    run = json.loads(Path(results).read_text())
    jobs = [job for job in run.get("jobs", ()) if job["unit"] == "s" and all(map(job.get, BARS))]
    if not jobs:
        sys.exit(f"{results} has no whole job with a peer; run aioze bench --peers --json")
    library = jobs[0]["peer_name"].partition(",")[0]
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "aioze", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(9, 1 + 0.4 * len(jobs)), layout="constrained")
    for (key, (offset, colour)), name in zip(BARS.items(), ["aioze", library], strict=True):
        # The jobs take from microseconds to a tenth of a second, so each has its own scale.
        lengths = [job[key] / max(job["aioze"], job["peer"]) for job in jobs]
        positions = [row + offset for row in range(len(jobs))]
        bars = axes.barh(positions, lengths, height=0.38, color=colour, label=name)
        # A peer's name is its library's, followed by its way to wait, as in "CuPy, to_thread".
        ways = [job["peer_name"].removeprefix(library) if key == "peer" else "" for job in jobs]
        texts = [label(job[key]) + way for job, way in zip(jobs, ways, strict=True)]
        axes.bar_label(bars, texts, padding=3, fontsize=8)
    axes.set_yticks(range(len(jobs)), [job["title"] for job in jobs])
    axes.set(xlim=(0, 1.65), ylim=(len(jobs) - 0.5, -0.5), xticks=[])
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.supxlabel(
        f"Medians on the {run['device']}, beside the fastest form of {library}; shorter is better.",
        fontsize=9,
    )
    figure.savefig(output, metadata={"Date": None} if output.endswith(".svg") else None)


if __name__ == "__main__":
    main(*sys.argv[1:])
