"""How many threads can run at once."""

import os
from collections.abc import Iterator
from contextlib import suppress

_MEMBERSHIP = "/proc/self/cgroup"
_MOUNT = "/sys/fs/cgroup"


def _read(path: str) -> str:
    with open(path, "rb") as file:  # noqa: PTH123 (pathlib is slow to import)
        return os.fsdecode(file.read())


def _limits() -> Iterator[list[str]]:
    """For each control group around the process, the files that give its quota and its period."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, name = line.split(":", 2)
        parts = name.rstrip("/").split("/")
        for depth in range(len(parts)):  # A container may have its own group at the root.
            group = "/".join(parts[: depth + 1])
            if not controllers:
                yield [f"{_MOUNT}{group}/cpu.max"]
            elif "cpu" in controllers.split(","):  # version 1
                yield [f"{_MOUNT}/cpu{group}/cpu.cfs_{each}_us" for each in ("quota", "period")]


def usable_cores() -> int:
    """Threads beyond a CPU quota use it up early, and then the loop's thread is stopped too."""
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):
        for paths in _limits():
            with suppress(OSError, ValueError):  # The group is hidden, or its quota is "max".
                quota, period = (int(word) for path in paths for word in _read(path).split())
                if quota > 0:
                    cores = min(cores, max(1, quota // period))
    return cores
