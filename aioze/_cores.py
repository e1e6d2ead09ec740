"""How many threads can run at once."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")


def _limits() -> Iterator[list[Path]]:
    """For each control group around the process, the files that give its quota and its period."""
    for line in os.fsdecode(_MEMBERSHIP.read_bytes()).splitlines():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for each in group, *group.parents:  # A container may have its own group at the root.
            if not controllers:
                yield [_MOUNT / each / "cpu.max"]
            elif "cpu" in controllers.split(","):  # version 1
                yield [_MOUNT / "cpu" / each / f"cpu.cfs_{part}_us" for part in ("quota", "period")]


def usable_cores() -> int:
    """Threads beyond a CPU quota use it up early, and then the loop's thread is stopped too."""
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):
        for paths in _limits():
            with suppress(OSError, ValueError):  # The group is hidden, or its quota is "max".
                quota, period = (int(word) for path in paths for word in path.read_bytes().split())
                if quota > 0:
                    cores = min(cores, max(1, quota // period))
    return cores
