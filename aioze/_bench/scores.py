"""Turns the rows of a whole job into a score: aioze's figure, the best peer's, and the verdict."""

from typing import Any, Literal, NamedTuple

from .arena import Arena, Row

_PEER_ROLES = "peer", "spinning", "blocking"
_FIELDS = "unit", "aioze", "peer", "peer_name", "against", "against_name", "ratio", "goal", "met"


class Goal(NamedTuple):
    """The target of a whole job.

    A time must be at most `bound` times the other's, and a rate at least that. A share of a core,
    or a count, must be at most `bound` itself.
    """

    kind: Literal["time", "rate", "cores", "count"]
    bound: float

    def __str__(self) -> str:
        return {
            "time": f"at most {self.bound:g}x the time",
            "rate": f"at least {self.bound:g}x the rate",
            "cores": f"at most {self.bound:.0%}",
            "count": f"at most {self.bound:g}",
        }[self.kind]


def _blank_score(workload: str, title: str, errors: list[str]) -> dict[str, Any]:
    """Return a score whose `_FIELDS` are all None. Those that were not measured stay so."""
    return {"workload": workload, "title": title, **dict.fromkeys(_FIELDS), "errors": errors}


def score(
    arena: Arena,
    rows: list[Row],
    goal: Goal,
    against: Literal["peer", "floor"] = "peer",
    ours: str = "aioze",
    title: str | None = None,
) -> None:
    """Add a score, which compares the row named `ours` with the best peer or the best floor."""
    errors = [f"{row['contender']}: {row['error']}" for row in rows if "error" in row]
    result = _blank_score(rows[0]["workload"], title or rows[0]["title"], errors)
    figure = "cores" if goal.kind == "cores" else "median"
    ranking = sorted((row for row in rows if "error" not in row), key=lambda row: row[figure])
    result["goal"] = str(goal)
    result["unit"] = {"cores": "%", "count": ""}.get(goal.kind, "s")
    result["aioze"] = next((row[figure] for row in ranking if row["contender"] == ours), None)
    baseline_roles = _PEER_ROLES if against == "peer" else ["floor"]
    for field, roles in ("peer", _PEER_ROLES), ("against", baseline_roles):
        if best := next((row for row in ranking if row["role"] in roles), None):
            result[field], result[f"{field}_name"] = best[figure], best["contender"]
    value = result["aioze"]  # what the goal bounds: this figure itself, or else a ratio
    if goal.kind in ("cores", "count"):
        result["against"] = result["against_name"] = None
    elif value is not None and result["against"] is not None:
        time_ratio = value / result["against"]
        result["ratio"] = value = time_ratio if goal.kind == "time" else 1 / time_ratio
    else:
        value = None
    if value is not None and not arena.quick:
        result["met"] = value >= goal.bound if goal.kind == "rate" else value <= goal.bound
    arena.scores.append(result)


def score_failure(arena: Arena, workload: str, error: str) -> None:
    """Add a score that has only an error, for a job that ended before it had any rows."""
    arena.scores.append(_blank_score(workload, workload, [error]))
