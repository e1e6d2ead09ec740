"""The workloads that launch kernels."""

import gc
import threading
import time
import tracemalloc
from collections import Counter
from functools import partial
from typing import Any

import anyio

from .. import Buffer, gather
from .arena import Arena, Entry, check, timed
from .contender import Channel, Contender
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
        try:
            buffer = await contender.zeros(8)
            await channel.work(buffer, 0)
            await arena.expect_count(contender, buffer, 1)
        except Exception as error:
            arena.record_failure(key, title, contender.name, contender.role, error)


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
    title = f"replay a graph of {count} small kernels"

    async def prepare(contender: Contender, recorded: bool = True) -> Entry | None:
        channel, buffer = contender.channel(), await contender.zeros(8)
        job = (
            channel.graph(buffer, count) if recorded else partial(channel.work_often, buffer, count)
        )

        async def verify(batches: int) -> None:
            await arena.expect_count(contender, buffer, batches * samples * count)

        name = contender.name + ("" if recorded else ", one by one")
        return None if job is None else Entry(name, contender.role, timed(job, samples), verify)

    entries = [await prepare(arena.ours, recorded=False)]
    entries += [await arena.attempt("graph", title, each, prepare) for each in arena.contenders]
    await arena.measure("graph", title, list(filter(None, entries)), 6)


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


class Backlog:
    """Launches that are each on a slice of their own, and all wait behind one host task."""

    def __init__(self, arena: Arena, buffers: list[Buffer]) -> None:
        self._device, self._kernel = arena.device, arena.ours.work_kernel
        self._buffers = {each.shape[0]: each for each in buffers}
        self._views = {n: [each[i] for i in range(n)] for n, each in self._buffers.items()}
        self._runs = Counter[int]()
        self.sizes = list(self._buffers)
        self.bytes_each = 0.0
        """The memory of a pending operation in the latest run, if `tracemalloc` was on."""

    @classmethod
    async def make(cls, arena: Arena) -> "Backlog":
        sizes = arena.pick((1000, 100_000), (100, 1000))
        return cls(arena, [await arena.device.zeros((size, 2), "u4") for size in sizes])

    async def sample(self, size: int, count: int = 1) -> list[float]:
        return [seconds / size for seconds in await timed(partial(self._run, size), count)()]

    async def _run(self, size: int) -> None:
        async def hold(buffer: object) -> None:
            await opened.wait()

        device, kernel, opened = self._device, self._kernel, anyio.Event()
        before = tracemalloc.get_traced_memory()[0]
        device.call(hold, self._buffers[size])
        try:
            operations = [device.launch(kernel, 1, view, 0) for view in self._views[size]]
            check(device.stats().pending > size, "the backlog was not pending")
            self.bytes_each = (tracemalloc.get_traced_memory()[0] - before) / size
        finally:
            opened.set()
        await gather(*operations)
        self._runs[size] += 1

    async def verify(self, batches: int) -> None:
        for size, buffer in self._buffers.items():
            counts = (await self._device.to_host(buffer))[:, 0]
            check((counts == self._runs[size]).all(), "the backlog's counts")


async def backlog(arena: Arena) -> None:
    pending = await Backlog.make(arena)
    entries = [
        Entry(f"aioze, {size:,} pending", "aioze", partial(pending.sample, size), pending.verify)
        for size in pending.sizes
    ]
    await arena.measure("backlog", "time for each operation of a backlog", entries, 3)
    gc.collect()
    tracemalloc.start()
    try:
        await pending.sample(pending.sizes[1])
    finally:
        tracemalloc.stop()
    used = [pending.bytes_each]
    arena.record("backlog-memory", "memory for each of them", "aioze", "aioze", used, "B")
