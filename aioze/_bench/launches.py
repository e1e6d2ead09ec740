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
from .arena import Arena, Case, check, timed
from .contender import COUNTER_BYTES, Client, Contender
from .floor import FloorStep


async def _round_trips(arena: Arena, key: str, title: str, count: int, rounds: int) -> None:
    """Measure awaiting an empty kernel, with `count` samples in each round."""
    clients = [contender.client() for contender in arena.contenders]
    cases = [
        Case(contender.name, contender.role, timed(client.empty, count))
        for contender, client in zip(arena.contenders, clients, strict=True)
    ]
    await arena.measure(key, title, [*cases, arena.floor_case([FloorStep()], count)], rounds)
    # An empty kernel has no result to check, so a kernel that counts checks each way of waiting.
    for contender, client in zip(arena.contenders, clients, strict=True):
        try:
            buffer = await contender.zeros(COUNTER_BYTES)
            await client.work(buffer, 0)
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
    count, launches_each = arena.pick((1024, 10), (16, 2))

    async def launch_repeatedly(client: Client, buffer: Any) -> None:
        for _ in range(launches_each):
            await client.work(buffer, 0)

    async def run_all(pairs: list[tuple[Client, Any]]) -> list[float]:
        start = time.perf_counter()
        await arena.together(launch_repeatedly(*pair) for pair in pairs)
        return [(time.perf_counter() - start) / (count * launches_each)]

    cases, pairs_of_contenders = [], []
    for contender in arena.contenders:
        pairs = [(contender.client(), await contender.zeros(COUNTER_BYTES)) for _ in range(count)]
        pairs_of_contenders.append(pairs)
        cases.append(Case(contender.name, contender.role, partial(run_all, pairs)))
    title = f"{count:,} tasks, each awaiting launches on its own buffer: time for each launch"
    rounds_run = await arena.measure("tasks", title, cases, 3)
    for contender, pairs in zip(arena.contenders, pairs_of_contenders, strict=True):
        for _, buffer in pairs[:: count // 16]:
            await arena.check_count_afterwards(contender, buffer, rounds_run * launches_each)


async def ordered(arena: Arena) -> None:
    count = arena.pick(100_000, 500)

    async def per_launch(case: Case) -> list[float]:
        return [seconds / count for seconds in await case.take_samples()]

    # With only one wait, the way of waiting makes no difference. So only the first contender of
    # each library runs.
    libraries: dict[str, Contender] = {}
    for contender in arena.contenders:
        libraries.setdefault(contender.name.partition(",")[0], contender)
    cases, counters = [], []
    for contender in libraries.values():
        buffer = await contender.zeros(COUNTER_BYTES)
        counters.append((contender, buffer))
        action = partial(contender.client().work_many, buffer, count)
        cases.append(Case(contender.name, contender.role, timed(action, 1)))
    buffer = await arena.new_counter()
    counters.append((arena.ours, buffer))
    cases.append(arena.floor_case([FloorStep.work(buffer)], samples=1, repeats=count))
    title = f"{count:,} launches in order, with one await: time for each"
    scaled = [Case(case.name, case.role, partial(per_launch, case)) for case in cases]
    rounds_run = await arena.measure("ordered", title, scaled, 2)
    for contender, buffer in counters:
        await arena.check_count_afterwards(contender, buffer, rounds_run * count)


async def graph(arena: Arena) -> None:
    count, samples = 100, arena.pick(50, 2)
    title = f"replay a graph of {count} small kernels"

    async def prepare(contender: Contender, recorded: bool = True) -> Case | None:
        client, buffer = contender.client(), await contender.zeros(COUNTER_BYTES)
        if recorded:
            name, action = contender.name, client.graph(buffer, count)
        else:
            name, action = f"{contender.name}, one by one", partial(client.work_many, buffer, count)

        async def verify(rounds_run: int) -> None:
            await arena.expect_count(contender, buffer, rounds_run * samples * count)

        if action is None:  # The library has no graphs.
            return None
        return Case(name, contender.role, timed(action, samples), verify)

    cases = [await prepare(arena.ours, recorded=False)]
    cases += [await arena.try_prepare("graph", title, each, prepare) for each in arena.contenders]
    await arena.measure("graph", title, list(filter(None, cases)), 6)


async def long_kernel(arena: Arena) -> None:
    seconds = arena.pick(0.2, 0.01)
    iterations = await arena.iterations_for(seconds)
    cases, counters = [], []
    for contender in arena.contenders:
        if contender.takes_iterations:
            buffer = await contender.zeros(COUNTER_BYTES)
            counters.append((contender, buffer))
            action = partial(contender.client().work, buffer, iterations)
            cases.append(Case(contender.name, contender.role, timed(action, 1)))
    buffer = await arena.new_counter()
    counters.append((arena.ours, buffer))
    cases.append(arena.floor_case([FloorStep.work(buffer, iterations)], samples=1))
    title = f"await a {seconds * 1e3:.0f} ms kernel"
    rounds_run = await arena.measure("long-kernel", title, cases, 5)
    for contender, buffer in counters:
        await arena.check_count_afterwards(contender, buffer, rounds_run)


class Backlog:
    """Times many launches that are pending at once, for a small and for a large number of them.

    Each launch has its own row of a buffer, and all wait behind one host task on the whole buffer.
    """

    def __init__(self, arena: Arena, buffers: list[Buffer]) -> None:
        self._device = arena.device
        self._kernel = arena.ours.work_kernel
        self._buffers = {buffer.shape[0]: buffer for buffer in buffers}
        self._views = {n: [buffer[i] for i in range(n)] for n, buffer in self._buffers.items()}
        self._repetitions = Counter[int]()
        self.sizes = list(self._buffers)
        self.bytes_each = 0.0
        """The memory of a pending operation in the latest backlog, if `tracemalloc` was on."""

    @classmethod
    async def make(cls, arena: Arena) -> "Backlog":
        sizes = arena.pick((1000, 100_000), (100, 1000))
        return cls(arena, [await arena.device.zeros((size, 2), "u4") for size in sizes])

    async def sample(self, size: int, count: int = 1) -> list[float]:
        """Return the seconds for one launch, in each of `count` backlogs of this size."""
        take_samples = timed(partial(self._submit_and_await, size), count)
        return [seconds / size for seconds in await take_samples()]

    async def _submit_and_await(self, size: int) -> None:
        async def hold(buffer: object) -> None:
            await released.wait()

        device, kernel, released = self._device, self._kernel, anyio.Event()
        before = tracemalloc.get_traced_memory()[0]
        device.call(hold, self._buffers[size])
        try:
            operations = [device.launch(kernel, 1, view, 0) for view in self._views[size]]
            check(device.stats().pending > size, "the backlog was not pending")
            self.bytes_each = (tracemalloc.get_traced_memory()[0] - before) / size
        finally:
            released.set()
        await gather(*operations)
        self._repetitions[size] += 1

    async def verify(self, rounds_run: int) -> None:
        for size, buffer in self._buffers.items():
            counts = (await self._device.to_host(buffer))[:, 0]
            check((counts == self._repetitions[size]).all(), "the backlog's counts")


async def backlog(arena: Arena) -> None:
    timer = await Backlog.make(arena)
    cases = [
        Case(f"aioze, {size:,} pending", "aioze", partial(timer.sample, size), timer.verify)
        for size in timer.sizes
    ]
    await arena.measure("backlog", "time for each operation of a backlog", cases, 3)
    gc.collect()
    tracemalloc.start()
    try:
        await timer.sample(timer.sizes[1])
    finally:
        tracemalloc.stop()
    used = [timer.bytes_each]
    arena.record("backlog-memory", "memory for each of them", "aioze", "aioze", used, "B")
