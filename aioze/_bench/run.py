"""Runs the workloads. One that fails gets a row that says so, and the run goes on."""

import gc
import math
import platform
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import anyio

from .._cores import usable_cores
from .._device.opening import open_device
from . import copies, jobs, launches, overheads, peer_setup, targets
from .arena import Arena, one_line
from .contender import OPENCL, Aioze
from .scores import score_failure

Workload: TypeAlias = Callable[[Arena], Awaitable[None]]

JOBS: dict[str, Workload] = {
    "gather": jobs.gather,
    "beside": jobs.beside,
    "busy-loop": jobs.busy_loop,
    "busy-caller": jobs.busy_caller,
    "request": jobs.request,
    "crowd": jobs.crowd,
    "copy": jobs.copy,
    "bulk": jobs.bulk,
    "pending": jobs.pending,
    "waiting": jobs.waiting,
}
WORKLOADS: dict[str, Workload] = {
    **JOBS,
    "round-trip": launches.round_trip,
    "tasks": launches.tasks,
    "ordered": launches.ordered,
    "graph": launches.graph,
    "numpy": copies.pageable,
    "pinned": copies.pinned,
    "overlap": copies.overlap,
    "lag": overheads.lag,
    "bystander": copies.bystander,
    "long-kernel": launches.long_kernel,
    "idle": overheads.idle,
    "backlog": launches.backlog,
    "busy-thread": launches.busy_thread,
    "tight-loop": overheads.tight_loop,
    "import": overheads.importing,
}
DEFAULT = [*JOBS, "round-trip", "graph"]

_JOB_SECONDS = 30  # the limit on a discrete GPU, where the longest job takes a third of that
_CLOSING_SECONDS = 10


async def _run_one(arena: Arena, name: str) -> None:
    info = arena.device.info
    has_time_limit = name in JOBS and info.type == "gpu" and info.discrete
    try:
        with anyio.fail_after(_JOB_SECONDS if has_time_limit else math.inf):
            await WORKLOADS[name](arena)
    except Exception as error:
        arena.record_failure(name, name, "the workload", "aioze", error)
        if name in JOBS:
            score_failure(arena, name, one_line(error))


async def run(
    selector: str | None,
    names: list[str],
    loop: str,
    with_peers: bool,
    quick: bool,
    progress: Callable[[int, int, str], None],
) -> dict[str, Any]:
    """Run the named workloads on a device, and return the results, ready for JSON.

    `progress` is given the number of workloads done, their total, and what comes next.
    """
    notes: list[str] = []
    progress(0, len(names), "setting up")
    device = await open_device(selector)
    try:
        arena = Arena(Aioze(device, await device.compile(OPENCL)), loop, quick)
    except BaseException:
        await device.aclose()
        raise
    try:
        # Peers outside JOB_PACKAGES are slow to start and take part in no whole job. They join only
        # if the user has asked for some other workload.
        wants_all = names != DEFAULT and not JOBS.keys() >= set(names)
        for package in peer_setup.packages(device.info) if with_peers else ():
            if wants_all or package in peer_setup.JOB_PACKAGES:
                await peer_setup.add_peers(arena, package, notes)
        for done, name in enumerate(names):
            progress(done, len(names), name)
            await _run_one(arena, name)
            gc.collect()
    finally:
        try:
            arena.close()
            with anyio.fail_after(_CLOSING_SECONDS):
                await device.aclose()
        except Exception as error:
            arena.record_failure("closing", "closing the device", "aioze", "aioze", error)
    progress(len(names), len(names), "")
    return {
        "device": device.info.name,
        "id": device.info.id,
        "cores": usable_cores(),
        "python": platform.python_version(),
        "loop": loop,
        "notes": notes,
        "jobs": arena.scores,
        "results": arena.rows,
        "targets": [] if quick else targets.judge(arena.rows, device.info),
    }
