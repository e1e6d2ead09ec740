"""A run's results as text."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any


def amount(value: float | None, unit: str) -> str:
    if value is None:
        return "-"
    if unit == "%":
        return f"{value:.1%}"
    if unit != "s":
        return f"{value:,.0f} {unit}".strip()
    scale, name = (1e6, "us") if value < 1e-3 else (1e3, "ms") if value < 1 else (1, "s")
    return f"{value * scale:.2f} {name}"


def _jobs(jobs: list[dict[str, Any]]) -> Iterator[str]:
    width = max(len(job["title"]) for job in jobs)
    yield f"{'Whole jobs':{width + 2}}{'aioze':>11}{'best peer':>11}{'ratio':>8}  target"
    for job in jobs:
        figures = "".join(f"{amount(job[of], job['unit']):>11}" for of in ("aioze", "peer"))
        ratio = "-" if job["ratio"] is None else f"{job['ratio']:.2f}"
        verdict = {True: "met", False: "MISSED", None: ""}[job["met"]]
        line = f"  {job['title']:{width}}{figures} {ratio:>7}  {job['goal'] or '':23}{verdict:7}"
        names = [job["peer_name"]] if job["peer_name"] else []
        if job["against_name"] not in (None, job["peer_name"]):
            names.insert(0, f"against {amount(job['against'], 's')} of {job['against_name']}")
        yield (line + "; ".join(names)).rstrip()
        yield from (f"    FAILED: {error}" for error in job["errors"])
    yield ""
    yield "Medians. A request allocates, uploads, launches and downloads. A chain is an upload, a"
    yield "kernel and a download, submitted together. The targets were set for an H100."


def _commands(results: list[dict[str, Any]]) -> Iterator[str]:
    yield f"{'':42}{'median':>11}{'p99':>11}{'spread':>8}{'CPU':>8}"
    for title, rows in groupby(results, lambda row: row["title"]):
        yield title
        for row in rows:
            name = row["contender"] + " *" * (row["role"] in ("spinning", "blocking"))
            if "error" in row:
                yield f"  {name:40} FAILED: {row['error']}"
                continue
            median, p99 = (amount(row[of], row["unit"]) for of in ("median", "p99"))
            cpu = "" if row["cores"] is None else f"{row['cores']:.1%}"
            yield f"  {name:40}{median:>11}{p99:>11}{row['spread']:8.0%}{cpu:>8}"
    yield ""
    yield "Spread: the interquartile range over the median. CPU: the process's share of a core."
    yield "* A reference: it blocks the loop or burns a core, so it is no peer for latency."


def table(run: dict[str, Any]) -> str:
    lines = [
        f"{run['device']} ({run['id']}), {run['cores']} cores, "
        f"Python {run['python']}, {run['loop']}",
        *run["notes"],
    ]
    if run["jobs"]:
        lines += ["", *_jobs(run["jobs"])]
    scored = {job["workload"] for job in run["jobs"]}
    if others := [row for row in run["results"] if row["workload"] not in scored]:
        lines += ["", *_commands(others)]
    if run["targets"]:
        lines += ["", "Targets. A lead is the best peer's time over aioze's."]
    for each in run["targets"]:
        verdict = "met" if each["met"] else "MISSED"
        lines.append(f"  {each['target']:50}{each['value']:8.2f}  {each['goal']:14} {verdict}")
    return "\n".join(lines)
