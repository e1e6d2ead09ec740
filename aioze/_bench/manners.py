"""The workloads that measure what the rest of an application feels."""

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

from .arena import Arena, Entry, Job, check
from .contender import OPENCL, Channel
from .copies import LARGE, MIB, pattern, size_name

_TICK = 100e-6


async def _lag_during(arena: Arena, job: Job, companion: Job | None = None) -> list[float]:
    """How long a task that became ready would wait for its turn, at evenly spaced moments.

    Sampling by time, and not by turn, gives one long stall the weight that an application feels.
    """
    turns, finished = [time.perf_counter()], False

    async def main() -> None:
        nonlocal finished
        try:
            await arena.sleep(0)
            await job()
        finally:
            finished = True

    async def heartbeat() -> None:
        while not finished:
            await arena.sleep(0)
            turns.append(time.perf_counter())

    async def keep_going() -> None:
        while companion is not None and not finished:
            await companion()

    await arena.together([heartbeat(), keep_going(), main()])
    moments = np.arange(turns[0], turns[-1], _TICK)
    lags: list[float] = (np.take(turns, np.searchsorted(turns, moments)) - moments).tolist()
    return lags


async def lag(arena: Arena) -> None:
    device, nbytes = arena.device, arena.pick(LARGE, 4 * MIB)
    data, buffer = pattern(nbytes), await arena.ours.zeros(nbytes)
    out, pinned = np.zeros_like(data), await device.from_host(data, kind="host")
    huge, held = arena.pick(1024 * MIB, 4 * MIB), []

    async def allocate() -> None:  # It is kept, or the next would come from the pool.
        held.append(await device.empty(huge, np.uint8, kind="host"))

    async def build() -> None:
        module = await device.compile(f"{OPENCL}\nkernel void unseen_{uuid.uuid4().hex}() {{}}")
        held.append(module)  # type: ignore[arg-type]

    jobs: dict[str, tuple[Job, int]] = {
        f"a {size_name(nbytes)} NumPy upload": (partial(device.memcpy, buffer, data), 20),
        f"a {size_name(nbytes)} NumPy download": (partial(device.memcpy, out, buffer), 20),
        f"a {size_name(nbytes)} pinned upload": (partial(device.memcpy, buffer, pinned), 20),
        f"a {size_name(nbytes)} pinned download": (partial(device.memcpy, pinned, buffer), 20),
        "a build": (build, 2),
        f"a {size_name(huge)} pinned allocation": (allocate, 2),
    }
    for what, (job, rounds) in jobs.items():
        entry = Entry(f"aioze, {what}", "aioze", partial(_lag_during, arena, job, arena.ours.empty))
        await arena.measure("lag", "loop lag while another task keeps launching", [entry], rounds)
    check(np.array_equal(out, data) and np.array_equal(pinned.numpy(), data), "the large copies")


async def tight_loop(arena: Arena) -> None:
    """Every contender loops for the same time, so that a cold start weighs the same in each."""
    seconds, launched = arena.pick(0.05, 0.002), Counter[int]()

    async def launch_often(which: int, channel: Channel, buffer: object) -> None:
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            await channel.work(buffer, 0)
            launched[which] += 1

    entries, counters = [], []
    for which, contender in enumerate(arena.contenders):
        counters.append(await contender.zeros(8))
        job = partial(launch_often, which, contender.channel(), counters[-1])
        entries.append(Entry(contender.name, contender.role, partial(_lag_during, arena, job)))
    title = "loop lag that a tight loop of awaited launches causes"
    await arena.measure("tight-loop", title, entries, 6)
    for which, contender in enumerate(arena.contenders):
        await arena.check_count(contender, counters[which], launched[which])


def _wakeups() -> int:
    """How often the loop's thread and aioze's own threads have slept and woken."""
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
    async def sampler(module: str) -> list[float]:
        code = (
            f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
        )
        return [float(subprocess.check_output([sys.executable, "-c", code], env=environment))]

    entries = [
        Entry("aioze", "aioze", partial(sampler, "aioze")),
        Entry("NumPy alone", "floor", partial(sampler, "numpy")),
    ]
    with tempfile.TemporaryDirectory() as folder:  # with cached bytecode, as after an installation
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}
        await arena.measure("import", "import in a fresh process", entries, 9)
