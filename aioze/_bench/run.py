"""Runs the workloads."""

import gc
import platform
from collections.abc import Awaitable, Callable
from typing import Any

from .._cores import usable_cores
from .._device.opening import open_device
from . import copies, launches, manners, peers, targets
from .arena import Arena
from .contender import OPENCL, Aioze
from .floor import Floor

WORKLOADS: dict[str, Callable[[Arena], Awaitable[None]]] = {
    "round-trip": launches.round_trip,
    "tasks": launches.tasks,
    "ordered": launches.ordered,
    "graph": launches.graph,
    "numpy": copies.pageable,
    "pinned": copies.pinned,
    "overlap": copies.overlap,
    "lag": manners.lag,
    "bystander": copies.bystander,
    "long-kernel": launches.long_kernel,
    "idle": manners.idle,
    "backlog": launches.backlog,
    "busy-thread": launches.busy_thread,
    "tight-loop": manners.tight_loop,
    "import": manners.importing,
}


async def run(
    selector: str | None,
    names: list[str],
    loop: str,
    with_peers: bool,
    quick: bool,
    progress: Callable[[int, int, str], None],
) -> dict[str, Any]:
    """Return the results, ready for JSON."""
    notes: list[str] = []
    progress(0, len(names), "setting up")
    async with open_device(selector) as device:
        module = await device.compile(OPENCL)
        floor = Floor(device, module)
        try:
            arena = Arena(Aioze(device, module), floor, loop, quick)
            if with_peers:
                arena.contenders += await peers.installed(device.info, notes)
            for done, name in enumerate(names):
                progress(done, len(names), name)
                await WORKLOADS[name](arena)
                gc.collect()
        finally:
            floor.close()
    progress(len(names), len(names), "")
    return {
        "device": device.info.name,
        "id": device.info.id,
        "cores": usable_cores(),
        "python": platform.python_version(),
        "loop": loop,
        "notes": notes,
        "results": arena.rows,
        "targets": [] if quick else targets.judge(arena.rows, device.info),
    }
