"""The workloads that launch kernels."""

import gc
import threading
import time
import tracemalloc
from functools import partial
from typing import Any

import anyio

from .._commands.operation import gather
from .arena import Arena, Entry, check, timed
from .contender import Channel
from .floor import Step


async def _round_trips(arena: Arena, key: str, title: str, count: int, rounds: int) -> None:
    channels = [contender.channel() for contender in arena.contenders]
    entries = [
        Entry(contender.name, contender.role, timed(channel.empty, count))
        for contender, channel in zip(arena.contenders, channels, strict=True)
    ]
    await arena.measure(key, title, [*entries, arena.on_floor([Step()], count)], rounds)
    # An empty kernel leaves no trace, so one that counts follows it through the same wait.
    for contender, channel in zip(arena.contenders, channels, strict=True):
        buffer = await contender.zeros(8)
        await channel.work(buffer, 0)
        await arena.check_count(contender, buffer, 1)


async def round_trip(arena: Arena) -> None:
    await _round_trips(arena, "round-trip", "await an empty kernel", arena.pick(250, 20), 12)


async def busy_thread(arena: Arena) -> None:
    stop = threading.Event()

    def burn() -> None:
        while not stop.is_set():
            sum(range(100))

    thread = threading.Thread(target=burn)
    thread.start()
    try:
        title = "await an empty kernel beside a busy Python thread"
        await _round_trips(arena, "busy-thread", title, arena.pick(10, 2), 2)
    finally:
        stop.set()
        thread.join()


async def tasks(arena: Arena) -> None:
    count, each = arena.pick((1024, 10), (16, 2))

    async def task(channel: Channel, buffer: Any) -> None:
        for _ in range(each):
            await channel.work(buffer, 0)

    async def run_all(pairs: list[tuple[Channel, Any]]) -> list[float]:
        start = time.perf_counter()
        await arena.together(task(*pair) for pair in pairs)
        return [(time.perf_counter() - start) / (count * each)]

    entries, owned = [], []
    for contender in arena.contenders:
        owned.append([(contender.channel(), await contender.zeros(8)) for _ in range(count)])
        entries.append(Entry(contender.name, contender.role, partial(run_all, owned[-1])))
    title = f"{count:,} tasks, each awaiting launches on its own buffer: time for each launch"
    batches = await arena.measure("tasks", title, entries, 3)
    for contender, pairs in zip(arena.contenders, owned, strict=True):
        for _, buffer in pairs[:: count // 16]:
            await arena.check_count(contender, buffer, batches * each)


async def ordered(arena: Arena) -> None:
    count = arena.pick(100_000, 500)

    async def per_launch(entry: Entry) -> list[float]:
        return [seconds / count for seconds in await entry.sampler()]

    # With one wait, the ways of waiting differ by nothing that shows. Each library runs once.
    libraries = {each.name.partition(",")[0]: each for each in reversed(arena.contenders)}
    entries, counters = [], []
    for contender in reversed(libraries.values()):
        counters.append((contender, await contender.zeros(8)))
        job = partial(contender.channel().work_often, counters[-1][1], count)
        entries.append(Entry(contender.name, contender.role, timed(job, 1)))
    counters.append((arena.ours, await arena.counter()))
    entries.append(arena.on_floor([Step.work(counters[-1][1])], 1, count))
    title = f"{count:,} launches in order, with one await: time for each"
    scaled = [Entry(each.name, each.role, partial(per_launch, each)) for each in entries]
    batches = await arena.measure("ordered", title, scaled, 2)
    for contender, buffer in counters:
        await arena.check_count(contender, buffer, batches * count)


async def graph(arena: Arena) -> None:
    count, samples = 100, arena.pick(50, 2)
    counters = [(arena.contenders[0], await arena.counter())]
    one_by_one = partial(arena.ours.work_often, counters[0][1], count)
    entries = [Entry("aioze, one by one", "aioze", timed(one_by_one, samples))]
    for contender in arena.contenders:
        buffer = await contender.zeros(8)
        if (replay := contender.channel().graph(buffer, count)) is not None:
            counters.append((contender, buffer))
            entries.append(Entry(contender.name, contender.role, timed(replay, samples)))
    batches = await arena.measure("graph", f"replay a graph of {count} small kernels", entries, 6)
    for contender, buffer in counters:
        await arena.check_count(contender, buffer, batches * samples * count)


async def long_kernel(arena: Arena) -> None:
    seconds = arena.pick(0.2, 0.01)
    rounds, entries, counters = await arena.rounds_for(seconds), [], []
    for contender in arena.contenders:
        if contender.runs_long:
            counters.append((contender, await contender.zeros(8)))
            job = partial(contender.channel().work, counters[-1][1], rounds)
            entries.append(Entry(contender.name, contender.role, timed(job, 1)))
    counters.append((arena.ours, await arena.counter()))
    entries.append(arena.on_floor([Step.work(counters[-1][1], rounds)], 1))
    title = f"await a {seconds * 1e3:.0f} ms kernel"
    batches = await arena.measure("long-kernel", title, entries, 5)
    for contender, buffer in counters:
        await arena.check_count(contender, buffer, batches)


async def backlog(arena: Arena) -> None:
    """Each launch is on a slice of its own, and all wait behind one host task."""
    device, kernel = arena.device, arena.ours.work_kernel
    sizes = arena.pick((1000, 100_000), (100, 1000))
    buffers = [await device.zeros((size, 2), "u4") for size in sizes]
    views = [[buffer[i] for i in range(buffer.shape[0])] for buffer in buffers]
    used = []

    async def hold(opened: anyio.Event, buffer: object) -> None:
        await opened.wait()

    async def run_all(which: int, weigh: bool = False) -> list[float]:
        opened = anyio.Event()
        start, before = time.perf_counter(), tracemalloc.get_traced_memory()[0]
        device.call(hold, opened, buffers[which])
        operations = [device.launch(kernel, 1, view, 0) for view in views[which]]
        if weigh:
            check(device.stats().pending > sizes[which], "the backlog was not pending")
            used.append((tracemalloc.get_traced_memory()[0] - before) / sizes[which])
        opened.set()
        await gather(*operations)
        return [(time.perf_counter() - start) / sizes[which]]

    entries = [
        Entry(f"aioze, {size:,} pending", "aioze", partial(run_all, which))
        for which, size in enumerate(sizes)
    ]
    batches = await arena.measure("backlog", "time for each operation of a backlog", entries, 3)
    for buffer in buffers:
        check(((await device.to_host(buffer))[:, 0] == batches).all(), "the backlog's counts")
    gc.collect()
    tracemalloc.start()
    try:
        await run_all(1, weigh=True)
    finally:
        tracemalloc.stop()
    arena.record("backlog-memory", "memory for each of them", "aioze", "aioze", used, "B")
