"""The targets for the workloads that time single commands, and whether the rows meet them."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .._discovery.info import DeviceInfo
from .arena import Row
from .copies import KIB, LARGE, SIZES

_ROUND_TRIP, _LONG_KERNEL = "round-trip", "long-kernel"


class _Target(NamedTuple):
    """A bound on a value, which is computed late since its workload may not have run."""

    name: str
    value: Callable[[], float]
    sense: str
    bound: float


def _at_least(bound: float, name: str, value: Callable[[], float]) -> _Target:
    return _Target(name, value, "at least", bound)


def _at_most(bound: float, name: str, value: Callable[[], float]) -> _Target:
    return _Target(name, value, "at most", bound)


class _Figures:
    """Looks figures up by the key of their rows. One that was not measured raises `LookupError`.

    A workload in which aioze failed counts as not measured.
    """

    def __init__(self, rows: list[Row]) -> None:
        failed = {row["workload"] for row in rows if "error" in row and row["role"] == "aioze"}
        self._rows = [row for row in rows if "error" not in row and row["workload"] not in failed]

    def all(self, key: str, *roles: str, of: str = "median") -> list[float]:
        found = [row[of] for row in self._rows if row["workload"] == key and row["role"] in roles]
        if not found:
            raise LookupError(key)
        return found

    def ours(self, key: str, of: str = "median") -> float:
        return self.all(key, "aioze", of=of)[0]

    def floor(self, key: str) -> float:
        return self.all(key, "floor")[0]

    def lead(self, key: str, *other_roles: str, of: str = "median") -> float:
        """Return how many times faster aioze is than the best peer."""
        return min(self.all(key, "peer", *other_roles, of=of)) / self.ours(key, of)

    def share_of_floor(self, key: str, floor_key: str | None = None) -> float:
        """Return aioze's rate over the floor's, which may come from another workload."""
        return self.floor(floor_key or key) / self.ours(key)

    def growth(self, key: str) -> float:
        """Return the time of aioze's second row over that of its first."""
        first, second = self.all(key, "aioze")
        return second / first


def _on_gpu(f: _Figures) -> Iterator[_Target]:
    def replay_over_best_peer() -> float:
        _one_by_one, replay = f.all("graph", "aioze")
        return replay / min(f.all("graph", "peer", "spinning", "blocking"))

    def percent_late() -> float:
        return 100 * (f.ours(_LONG_KERNEL) / f.floor(_LONG_KERNEL) - 1)

    yield _at_most(
        2.5, "empty kernel, x the floor", lambda: f.ours(_ROUND_TRIP) / f.floor(_ROUND_TRIP)
    )
    yield _at_least(2, "empty kernel, lead at the median", lambda: f.lead(_ROUND_TRIP))
    yield _at_least(2, "empty kernel, lead at p99", lambda: f.lead(_ROUND_TRIP, of="p99"))
    yield _at_least(2, "1,024 tasks, lead with spinning polls", lambda: f.lead("tasks", "spinning"))
    yield _at_least(
        0.5, "100,000 launches, share of the floor", lambda: f.share_of_floor("ordered")
    )
    yield _at_least(5, "graph, lead over one by one", lambda: 1 / f.growth("graph"))
    yield _at_most(1.2, "graph, x CuPy's at its best", replay_over_best_peer)
    for direction in ("upload", "download"):
        yield from _of_copies(f, direction)
    yield _at_least(0.9, "three stages, share of the floor", lambda: f.share_of_floor("overlap"))
    yield _at_most(
        1, "loop lag, worst p99 in ms", lambda: 1e3 * max(f.all("lag", "aioze", of="p99"))
    )
    yield _at_most(2, "download beside a kernel, x idle", lambda: f.growth("bystander"))
    yield _at_most(1, "200 ms kernel, % of a core", lambda: 100 * f.ours(_LONG_KERNEL, "cores"))
    yield _at_most(1, "200 ms kernel, % late", percent_late)


def _of_copies(f: _Figures, direction: str) -> Iterator[_Target]:
    pageable = {nbytes: f"numpy-{direction}-{nbytes}" for nbytes in SIZES}
    pinned = f"pinned-{direction}-{LARGE}"
    yield _at_least(2, f"4 KiB {direction}, lead", lambda: f.lead(pageable[4 * KIB]))
    yield _at_least(
        0.7,
        f"256 MiB NumPy {direction}, share of the pinned floor",
        lambda: f.share_of_floor(pageable[LARGE], pinned),
    )
    yield _at_least(
        1, f"NumPy {direction}, least lead at any size", lambda: min(map(f.lead, pageable.values()))
    )
    yield _at_least(
        0.97, f"256 MiB pinned {direction}, share of the floor", lambda: f.share_of_floor(pinned)
    )


def _on_cpu(f: _Figures) -> Iterator[_Target]:
    yield _at_least(1, "empty kernel, lead at the median", lambda: f.lead(_ROUND_TRIP))
    yield _at_least(1, "1,024 tasks, lead with spinning polls", lambda: f.lead("tasks", "spinning"))


def _everywhere(f: _Figures) -> Iterator[_Target]:
    yield _at_most(0, "idle, wake-ups", lambda: f.ours("idle"))
    yield _at_most(1.3, "100,000 pending, x the time of 1,000", lambda: f.growth("backlog"))
    yield _at_most(1.5, "100,000 pending, KiB each", lambda: f.ours("backlog-memory") / KIB)
    yield _at_least(1, "beside a busy thread, lead", lambda: f.lead("busy-thread"))
    yield _at_least(1, "lag from a tight loop, lead at p99", lambda: f.lead("tight-loop", of="p99"))
    yield _at_most(
        50, "import, ms over NumPy", lambda: 1e3 * (f.ours("import") - f.floor("import"))
    )


def judge(rows: list[Row], info: DeviceInfo) -> list[dict[str, Any]]:
    """Return a verdict for each of the device's targets whose figures were measured."""
    figures = _Figures(rows)
    of_device = _on_cpu if info.id.startswith("cpu") else _on_gpu
    verdicts = []
    for name, compute, sense, bound in (*of_device(figures), *_everywhere(figures)):
        try:
            value = compute()
        except LookupError:
            continue
        met = value >= bound if sense == "at least" else value <= bound
        verdicts.append({"target": name, "value": value, "goal": f"{sense} {bound}", "met": met})
    return verdicts
