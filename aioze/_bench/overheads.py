"""The workloads that measure what aioze costs the rest of an application."""

import os
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

from .arena import Action, Arena, Case, check
from .contender import COUNTER_BYTES, OPENCL, Client
from .copies import LARGE, MIB, pattern, size_name

_SAMPLING_SECONDS = 100e-6


async def _lag_during(arena: Arena, action: Action, companion: Action | None = None) -> list[float]:
    """Return how long a task that became ready would have waited for its turn, at evenly spaced
    moments during `action`. Another task repeats `companion` meanwhile.

    Sampling by time, and not by turn, gives one long stall the weight that an application feels.
    """
    turns = [time.perf_counter()]
    finished = False

    async def run_action() -> None:
        nonlocal finished
        try:
            await arena.sleep(0)
            await action()
        finally:
            finished = True

    async def heartbeat() -> None:
        while not finished:
            await arena.sleep(0)
            turns.append(time.perf_counter())

    async def repeat_companion() -> None:
        while companion is not None and not finished:
            await companion()

    await arena.together([heartbeat(), repeat_companion(), run_action()])
    moments = np.arange(turns[0], turns[-1], _SAMPLING_SECONDS)
    lags: list[float] = (np.take(turns, np.searchsorted(turns, moments)) - moments).tolist()
    return lags


async def lag(arena: Arena) -> None:
    """Measure the loop's lag during each of aioze's slowest calls."""
    device, nbytes = arena.device, arena.pick(LARGE, 4 * MIB)
    data, buffer = pattern(nbytes), await arena.ours.zeros(nbytes)
    out, pinned = np.zeros_like(data), await device.from_host(data, kind="host")
    huge = arena.pick(1024 * MIB, 4 * MIB)
    keep_alive: list[object] = []  # A buffer that was dropped would come back from the pool.

    async def allocate() -> None:
        keep_alive.append(await device.empty(huge, np.uint8, kind="host"))

    async def build() -> None:
        """Compile a source that no cache has seen."""
        module = await device.compile(f"{OPENCL}\nkernel void unseen_{uuid.uuid4().hex}() {{}}")
        keep_alive.append(module)

    actions: dict[str, tuple[Action, int]] = {
        f"a {size_name(nbytes)} NumPy upload": (partial(device.memcpy, buffer, data), 20),
        f"a {size_name(nbytes)} NumPy download": (partial(device.memcpy, out, buffer), 20),
        f"a {size_name(nbytes)} pinned upload": (partial(device.memcpy, buffer, pinned), 20),
        f"a {size_name(nbytes)} pinned download": (partial(device.memcpy, pinned, buffer), 20),
        "a build": (build, 2),
        f"a {size_name(huge)} pinned allocation": (allocate, 2),
    }
    for what, (action, rounds) in actions.items():
        case = Case(
            f"aioze, {what}", "aioze", partial(_lag_during, arena, action, arena.ours.empty)
        )
        await arena.measure("lag", "loop lag while another task keeps launching", [case], rounds)
    check(np.array_equal(out, data) and np.array_equal(pinned.numpy(), data), "the large copies")


async def tight_loop(arena: Arena) -> None:
    """Measure the loop's lag while one task awaits launch after launch.

    Every contender loops for the same time, so that a cold start weighs the same in each.
    """
    seconds = arena.pick(0.05, 0.002)
    launched = Counter[int]()

    async def launch_repeatedly(index: int, client: Client, buffer: object) -> None:
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            await client.work(buffer, 0)
            launched[index] += 1

    cases, counters = [], []
    for index, contender in enumerate(arena.contenders):
        counters.append(await contender.zeros(COUNTER_BYTES))
        action = partial(launch_repeatedly, index, contender.client(), counters[-1])
        cases.append(Case(contender.name, contender.role, partial(_lag_during, arena, action)))
    title = "loop lag that a tight loop of awaited launches causes"
    await arena.measure("tight-loop", title, cases, 6)
    for index, contender in enumerate(arena.contenders):
        await arena.check_count_afterwards(contender, counters[index], launched[index])


def _wakeups() -> int:
    """Return how often the loop's thread and aioze's own threads have gone to sleep so far."""
    ours = {each.native_id for each in threading.enumerate() if each.name.startswith("aioze")}
    ours.add(threading.get_native_id())
    total = 0
    for task in Path("/proc/self/task").iterdir():
        try:
            status = dict(
                line.split(":\t", 1) for line in (task / "status").read_text().splitlines()
            )
        except OSError:  # The thread has ended.
            continue
        if int(task.name) in ours or status["Name"].startswith("aioze"):
            total += int(status["voluntary_ctxt_switches"])
    return total


async def idle_wakeups(arena: Arena) -> int:
    """Return how often threads wake while a device that has been used lies idle."""
    device, data = arena.device, pattern(4 * MIB)
    buffer = await device.from_host(data)
    check(np.array_equal(await device.to_host(buffer), data), "the copy before idling")
    await arena.sleep(0.05)
    before = _wakeups()
    await arena.sleep(arena.pick(1.0, 0.05))
    return _wakeups() - before - 1  # This task's own sleep is one.


async def idle(arena: Arena) -> None:
    count = await idle_wakeups(arena)
    arena.record("idle", "wake-ups of an idle device", "aioze", "aioze", [count], "")


async def importing(arena: Arena) -> None:
    async def take_samples(module: str) -> list[float]:
        code = (
            f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
        )
        return [float(subprocess.check_output([sys.executable, "-c", code], env=environment))]

    cases = [
        Case("aioze", "aioze", partial(take_samples, "aioze")),
        Case("NumPy alone", "floor", partial(take_samples, "numpy")),
    ]
    # The round that warms up caches the bytecode in this folder, as an installation would have.
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}
        await arena.measure("import", "import in a fresh process", cases, 9)
