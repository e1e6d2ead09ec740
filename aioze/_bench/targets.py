"""What aioze aims for, and whether a run's rows meet it."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from .._discovery.info import DeviceInfo
from .copies import KIB, LARGE, SIZES

Goal: TypeAlias = tuple[str, Callable[[], float], str, float]
"""What is compared, how to compute it, "at least" or "at most", and the bound."""


class _Rows:
    """Asking for what a run did not measure raises `LookupError`."""

    def __init__(self, rows: list[dict[str, Any]]) -> None:
        spoiled = {row["workload"] for row in rows if "error" in row and row["role"] == "aioze"}
        self._rows = [row for row in rows if "error" not in row and row["workload"] not in spoiled]

    def all(self, key: str, *roles: str, of: str = "median") -> list[float]:
        found = [row[of] for row in self._rows if row["workload"] == key and row["role"] in roles]
        if not found:
            raise LookupError(key)
        return found

    def ours(self, key: str, of: str = "median") -> float:
        return self.all(key, "aioze", of=of)[0]

    def floor(self, key: str) -> float:
        return self.all(key, "floor")[0]

    def lead(self, key: str, *also: str, of: str = "median") -> float:
        """How many times faster aioze is than the best peer."""
        return min(self.all(key, "peer", *also, of=of)) / self.ours(key, of)

    def growth(self, key: str) -> float:
        first, second = self.all(key, "aioze")
        return second / first


def _on_gpu(r: _Rows) -> Iterator[Goal]:
    least, most = "at least", "at most"
    yield "empty kernel, x the floor", lambda: r.ours(_TRIP) / r.floor(_TRIP), most, 2.5
    yield "empty kernel, lead at the median", lambda: r.lead(_TRIP), least, 2
    yield "empty kernel, lead at p99", lambda: r.lead(_TRIP, of="p99"), least, 2
    yield "1,024 tasks, lead with spinning polls", lambda: r.lead("tasks", "spinning"), least, 2
    yield (
        "100,000 launches, share of the floor",
        lambda: _share(r, "ordered", "ordered"),
        least,
        0.5,
    )
    yield "graph, lead over one by one", lambda: 1 / r.growth("graph"), least, 5
    yield "graph, x CuPy's at its best", lambda: _replay_over_peers(r), most, 1.2
    for way in ("upload", "download"):
        yield from _copies(r, way)
    yield "three stages, share of the floor", lambda: _share(r, "overlap", "overlap"), least, 0.9
    yield "loop lag, worst p99 in ms", lambda: 1e3 * max(r.all("lag", "aioze", of="p99")), most, 1
    yield "download beside a kernel, x idle", lambda: r.growth("bystander"), most, 2
    yield "200 ms kernel, % of a core", lambda: 100 * r.ours(_LONG, "cores"), most, 1
    yield "200 ms kernel, % late", lambda: 100 * (r.ours(_LONG) / r.floor(_LONG) - 1), most, 1


def _copies(r: _Rows, way: str) -> Iterator[Goal]:
    least, numpy, pinned = "at least", f"numpy-{way}-", f"pinned-{way}-{LARGE}"
    yield f"4 KiB {way}, lead", lambda: r.lead(f"{numpy}{4 * KIB}"), least, 2
    yield (
        f"256 MiB NumPy {way}, share of the pinned floor",
        lambda: _share(r, f"{numpy}{LARGE}", pinned),
        least,
        0.7,
    )
    yield (
        f"NumPy {way}, least lead at any size",
        lambda: min(r.lead(f"{numpy}{size}") for size in SIZES),
        least,
        1,
    )
    yield (
        f"256 MiB pinned {way}, share of the floor",
        lambda: _share(r, pinned, pinned),
        least,
        0.97,
    )


def _on_cpu(r: _Rows) -> Iterator[Goal]:
    yield "empty kernel, lead at the median", lambda: r.lead(_TRIP), "at least", 1
    yield (
        "1,024 tasks, lead with spinning polls",
        lambda: r.lead("tasks", "spinning"),
        "at least",
        1,
    )


def _everywhere(r: _Rows) -> Iterator[Goal]:
    least, most = "at least", "at most"
    yield "idle, wake-ups", lambda: r.ours("idle"), most, 0
    yield "100,000 pending, x the time of 1,000", lambda: r.growth("backlog"), most, 1.3
    yield "100,000 pending, KiB each", lambda: r.ours("backlog-memory") / KIB, most, 1.5
    yield "beside a busy thread, lead", lambda: r.lead("busy-thread"), least, 1
    yield "lag from a tight loop, lead at p99", lambda: r.lead("tight-loop", of="p99"), least, 1
    yield "import, ms over NumPy", lambda: 1e3 * (r.ours("import") - r.floor("import")), most, 50


_TRIP, _LONG = "round-trip", "long-kernel"


def _share(r: _Rows, ours: str, floor: str) -> float:
    return r.floor(floor) / r.ours(ours)


def _replay_over_peers(r: _Rows) -> float:
    return r.all("graph", "aioze")[1] / min(r.all("graph", "peer", "spinning", "blocking"))


def judge(rows: list[dict[str, Any]], info: DeviceInfo) -> list[dict[str, Any]]:
    found, verdicts = _Rows(rows), []
    specific = _on_cpu if info.id.startswith("cpu") else _on_gpu
    for name, compute, sense, bound in (*specific(found), *_everywhere(found)):
        try:
            value = compute()
        except LookupError:
            continue
        met = value >= bound if sense == "at least" else value <= bound
        verdicts.append({"target": name, "value": value, "goal": f"{sense} {bound}", "met": met})
    return verdicts
