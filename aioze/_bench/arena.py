"""One run's contenders, and the timing that they all go through."""

import asyncio
import gc
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from .._errors import Error
from .._memory.buffer import Buffer
from .contender import Aioze, Contender, Role
from .floor import Floor, Step

T = TypeVar("T")
Job: TypeAlias = Callable[[], Awaitable[object]]
Sampler: TypeAlias = Callable[[], Awaitable[list[float]]]
"""Takes one batch of samples."""


@dataclass
class Entry:
    name: str
    role: Role
    sampler: Sampler


def check(condition: object, what: str) -> None:
    if not condition:
        raise Error(f"the benchmark got a wrong result: {what}")


def timed(job: Job, count: int) -> Sampler:
    async def sampler() -> list[float]:
        clock, seconds = time.perf_counter, []
        for _ in range(count):
            start = clock()
            await job()
            seconds.append(clock() - start)
        return seconds

    return sampler


class Arena:
    def __init__(self, ours: Aioze, floor: Floor, loop: str, quick: bool) -> None:
        self.ours = ours
        self.device = ours.device
        self.floor = floor
        self.contenders: list[Contender] = [ours]
        self.quick = quick
        self.rows: list[dict[str, Any]] = []
        self._on_trio = loop == "trio"
        self._round_seconds = 0.0
        self.sleep: Callable[[float], Awaitable[None]] = asyncio.sleep
        if self._on_trio:
            import trio

            self.sleep = trio.sleep

    def pick(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    async def together(self, coroutines: Iterable[Coroutine[Any, Any, Any]]) -> None:
        if not self._on_trio:
            await asyncio.gather(*coroutines)
            return
        import trio

        async with trio.open_nursery() as nursery:
            for coroutine in coroutines:
                nursery.start_soon(lambda each: each, coroutine)

    def on_floor(self, steps: list[Step], samples: int, repeats: int = 1) -> Entry:
        async def sampler() -> list[float]:
            return self.floor.time(steps, samples, repeats)

        return Entry("C floor", "floor", sampler)

    async def counter(self) -> Buffer:
        return await self.ours.zeros(8)

    async def check_count(self, contender: Contender, buffer: Any, launches: int) -> None:
        words = np.zeros(2, np.uint32)
        await contender.channel().download(words, buffer, False)
        check(words[0] == launches, f"{contender.name} ran {words[0]} of {launches} launches")

    async def rounds_for(self, seconds: float) -> int:
        """How many rounds make `work` take that long."""
        if not self._round_seconds:
            buffer, rounds = await self.counter(), 1 << 16
            while (taken := min(self.floor.time([Step.work(buffer, rounds)], 3))) < 0.02:
                rounds *= 4
            self._round_seconds = taken / rounds
        return int(seconds / self._round_seconds)

    async def measure(self, key: str, title: str, entries: list[Entry], rounds: int) -> int:
        """Give each entry a batch to warm up, then one in each round. Return the batches taken."""
        rounds = self.pick(rounds, 1)
        samples: list[list[float]] = [[] for _ in entries]
        cpu, wall = [0.0] * len(entries), [0.0] * len(entries)
        for entry in entries:
            await entry.sampler()
        gc.collect()
        for _ in range(rounds):
            for i, entry in enumerate(entries):
                started = time.process_time(), time.perf_counter()
                samples[i] += await entry.sampler()
                cpu[i] += time.process_time() - started[0]
                wall[i] += time.perf_counter() - started[1]
        for i, entry in enumerate(entries):
            self.record(key, title, entry.name, entry.role, samples[i], cores=cpu[i] / wall[i])
        return rounds + 1

    def record(
        self,
        key: str,
        title: str,
        name: str,
        role: Role,
        samples: list[float],
        unit: str = "s",
        cores: float | None = None,
    ) -> None:
        low, median, high, p99 = map(float, np.quantile(samples, [0.25, 0.5, 0.75, 0.99]))
        self.rows.append(
            {
                "workload": key,
                "title": title,
                "contender": name,
                "role": role,
                "unit": unit,
                "samples": len(samples),
                "median": median,
                "p99": p99,
                "max": max(samples),
                "spread": (high - low) / median if median else 0.0,
                "cores": cores,
            }
        )
