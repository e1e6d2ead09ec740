"""Turns the rows of a whole job into one line: aioze, the best of the others, and the target."""

from typing import Any, Literal, NamedTuple

from .arena import Arena, Row

_PEERS = "peer", "spinning", "blocking"


class Goal(NamedTuple):
    kind: Literal["time", "rate", "cores", "count"]
    """A time is at most `bound` times the other's, and a rate at least. The rest are absolute."""
    bound: float

    def __str__(self) -> str:
        return {
            "time": f"at most {self.bound:g}x the time",
            "rate": f"at least {self.bound:g}x the rate",
            "cores": f"at most {self.bound:.0%}",
            "count": f"at most {self.bound:g}",
        }[self.kind]


def _line(workload: str, title: str, errors: list[str]) -> dict[str, Any]:
    """What a run did not measure stays None."""
    unknown = (
        "unit",
        "aioze",
        "peer",
        "peer_name",
        "against",
        "against_name",
        "ratio",
        "goal",
        "met",
    )
    return {"workload": workload, "title": title, **dict.fromkeys(unknown), "errors": errors}


def score(
    arena: Arena,
    rows: list[Row],
    goal: Goal,
    against: Literal["peer", "floor"] = "peer",
    ours: str = "aioze",
    title: str | None = None,
) -> None:
    """Compare the row named `ours` with the best peer, or with the best row that is a floor."""
    errors = [f"{row['contender']}: {row['error']}" for row in rows if "error" in row]
    line = _line(rows[0]["workload"], title or rows[0]["title"], errors)
    figure = "cores" if goal.kind == "cores" else "median"
    sound = sorted((row for row in rows if "error" not in row), key=lambda row: row[figure])
    line["goal"] = str(goal)
    line["unit"] = {"cores": "%", "count": ""}.get(goal.kind, "s")
    line["aioze"] = next((row[figure] for row in sound if row["contender"] == ours), None)
    for field, roles in ("peer", _PEERS), ("against", _PEERS if against == "peer" else ["floor"]):
        if best := next((row for row in sound if row["role"] in roles), None):
            line[field], line[f"{field}_name"] = best[figure], best["contender"]
    value = line["aioze"]
    if goal.kind in ("cores", "count"):
        line["against"] = line["against_name"] = None
    elif value is not None and line["against"] is not None:
        times = value / line["against"]
        line["ratio"] = value = times if goal.kind == "time" else 1 / times
    else:
        value = None
    if value is not None and not arena.quick:
        line["met"] = value >= goal.bound if goal.kind == "rate" else value <= goal.bound
    arena.scores.append(line)


def score_failure(arena: Arena, workload: str, error: str) -> None:
    arena.scores.append(_line(workload, workload, [error]))
