"""A run's results as text."""

from itertools import groupby
from typing import Any


def _amount(value: float, unit: str) -> str:
    if unit != "s":
        return f"{value:,.0f} {unit}".strip()
    scale, name = (1e6, "us") if value < 1e-3 else (1e3, "ms") if value < 1 else (1, "s")
    return f"{value * scale:.2f} {name}"


def table(run: dict[str, Any]) -> str:
    lines = [
        f"{run['device']} ({run['id']}), {run['cores']} cores, "
        f"Python {run['python']}, {run['loop']}",
        *run["notes"],
        "",
        f"{'':42}{'median':>11}{'p99':>11}{'spread':>8}{'CPU':>8}",
    ]
    for title, rows in groupby(run["results"], lambda row: row["title"]):
        lines.append(title)
        for row in rows:
            name = row["contender"] + " *" * (row["role"] in ("spinning", "blocking"))
            median, p99 = (_amount(row[of], row["unit"]) for of in ("median", "p99"))
            cpu = "" if row["cores"] is None else f"{row['cores']:.1%}"
            lines.append(f"  {name:40}{median:>11}{p99:>11}{row['spread']:8.0%}{cpu:>8}")
    lines += [
        "",
        "Spread: the interquartile range over the median. CPU: the process's share of a core.",
        "* A reference: it blocks the loop or burns a core, so it is no peer for latency.",
    ]
    if run["targets"]:
        lines += ["", "Targets. A lead is the best peer's time over aioze's."]
    for each in run["targets"]:
        verdict = "met" if each["met"] else "MISSED"
        lines.append(f"  {each['target']:50}{each['value']:8.2f}  {each['goal']:14} {verdict}")
    return "\n".join(lines)
