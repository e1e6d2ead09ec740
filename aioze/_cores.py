"""Counts the cores that the process can use, within its affinity and its CPU quota."""

import os
from collections.abc import Iterator
from contextlib import suppress

_MEMBERSHIP = "/proc/self/cgroup"
_MOUNT = "/sys/fs/cgroup"


def _read(path: str) -> str:
    with open(path, "rb") as file:  # noqa: PTH123 (pathlib is slow to import)
        return os.fsdecode(file.read())


def _quota_files() -> Iterator[list[str]]:
    """For each control group that holds the process, yield the files that give its quota and its
    period. They need not exist."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, name = line.split(":", 2)
        parts = name.rstrip("/").split("/")
        # Every ancestor counts, and a container may see its own group as the root.
        for depth in range(len(parts)):
            group = "/".join(parts[: depth + 1])
            if not controllers:  # cgroup v2
                yield [f"{_MOUNT}{group}/cpu.max"]
            elif "cpu" in controllers.split(","):  # cgroup v1
                prefix = f"{_MOUNT}/cpu{group}/cpu.cfs"
                yield [f"{prefix}_quota_us", f"{prefix}_period_us"]


def usable_cores() -> int:
    """Return how many threads can run at once.

    A CPU quota counts, because threads beyond it use it up early, and the kernel then stops the
    loop's thread too.
    """
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):
        for paths in _quota_files():
            with suppress(OSError, ValueError):  # The group is hidden, or its quota is "max".
                quota, period = (int(word) for path in paths for word in _read(path).split())
                if quota > 0:
                    cores = min(cores, max(1, quota // period))
    return cores
