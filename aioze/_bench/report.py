"""Formats the benchmark's results as a table."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any


def _amount(value: float | None, unit: str) -> str:
    if value is None:
        return "-"
    if unit == "%":
        return f"{value:.1%}"
    if unit != "s":
        return f"{value:,.0f} {unit}".strip()
    if value < 1e-3:
        return f"{value * 1e6:.2f} us"
    return f"{value * 1e3:.2f} ms" if value < 1 else f"{value:.2f} s"


def _job_lines(jobs: list[dict[str, Any]]) -> Iterator[str]:
    """Yield the table of whole jobs, with a line for each score."""
    width = max(len(job["title"]) for job in jobs)
    yield f"{'Whole jobs':{width + 2}}{'aioze':>11}{'best peer':>11}{'ratio':>8}  target"
    for job in jobs:
        figures = "".join(f"{_amount(job[key], job['unit']):>11}" for key in ("aioze", "peer"))
        ratio = "-" if job["ratio"] is None else f"{job['ratio']:.2f}"
        verdict = {True: "met", False: "MISSED", None: ""}[job["met"]]
        line = f"  {job['title']:{width}}{figures} {ratio:>7}  {job['goal'] or '':23}{verdict:7}"
        names = [job["peer_name"]] if job["peer_name"] else []
        if job["against_name"] not in (None, job["peer_name"]):
            names.insert(0, f"against {_amount(job['against'], 's')} of {job['against_name']}")
        yield (line + "; ".join(names)).rstrip()
        yield from (f"    FAILED: {error}" for error in job["errors"])
    yield ""
    yield "Medians. A request allocates, uploads, launches and downloads. A chain is an upload, a"
    yield "kernel and a download, submitted together. The targets were set for an H100."


def _row_lines(results: list[dict[str, Any]]) -> Iterator[str]:
    """Yield the table of the other workloads, with a line for each contender."""
    yield f"{'':42}{'median':>11}{'p99':>11}{'spread':>8}{'CPU':>8}"
    for title, rows in groupby(results, lambda row: row["title"]):
        yield title
        for row in rows:
            is_reference = row["role"] in ("spinning", "blocking")
            name = f"{row['contender']} *" if is_reference else row["contender"]
            if "error" in row:
                yield f"  {name:40} FAILED: {row['error']}"
                continue
            median, p99 = (_amount(row[key], row["unit"]) for key in ("median", "p99"))
            cpu = "" if row["cores"] is None else f"{row['cores']:.1%}"
            yield f"  {name:40}{median:>11}{p99:>11}{row['spread']:8.0%}{cpu:>8}"
    yield ""
    yield "Spread: the interquartile range over the median. CPU: the process's share of a core."
    yield "* A reference: it blocks the loop or burns a core, so it is no peer for latency."


def table(results: dict[str, Any]) -> str:
    lines = [
        f"{results['device']} ({results['id']}), {results['cores']} cores, "
        f"Python {results['python']}, {results['loop']}",
        *results["notes"],
    ]
    if results["jobs"]:
        lines += ["", *_job_lines(results["jobs"])]
    scored = {job["workload"] for job in results["jobs"]}
    if unscored := [row for row in results["results"] if row["workload"] not in scored]:
        lines += ["", *_row_lines(unscored)]
    if results["targets"]:
        lines += ["", "Targets. A lead is the best peer's time over aioze's."]
    for target in results["targets"]:
        verdict = "met" if target["met"] else "MISSED"
        lines.append(
            f"  {target['target']:50}{target['value']:8.2f}  {target['goal']:14} {verdict}"
        )
    return "\n".join(lines)
