"""One run's contenders, and the timing that they all go through."""

import asyncio
import gc
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np

from .._errors import Error
from .._memory.buffer import Buffer
from .contender import Aioze, Contender, Named, Requester, Role
from .floor import Floor, Step

T = TypeVar("T")
N = TypeVar("N", bound=Named)
Row: TypeAlias = dict[str, Any]
"""One contender's figures for one workload, or else its "error"."""
Job: TypeAlias = Callable[[], Awaitable[object]]
Sampler: TypeAlias = Callable[[], Awaitable[list[float]]]
"""Takes one batch of samples."""

_MOST_ROUNDS = 1 << 32  # of the kernel `work`, whatever the clock has said


@dataclass
class Entry:
    name: str
    role: Role
    sampler: Sampler
    verify: Callable[[int], Awaitable[None]] | None = None
    """Checks the results, given how many batches were taken."""


def check(condition: object, what: str) -> None:
    if not condition:
        raise Error(f"the benchmark got a wrong result: {what}")


def describe(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return " ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":")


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
    def __init__(self, ours: Aioze, loop: str, quick: bool) -> None:
        self.ours = ours
        self.device = ours.device
        self.contenders: list[Contender] = [ours]
        self.for_jobs: list[Contender] = [ours]
        """Those of the contenders that run the whole jobs."""
        self.requesters: list[Requester] = [ours]
        self.quick = quick
        self.rows: list[Row] = []
        self.scores: list[dict[str, Any]] = []
        self._floor: Floor | None = None
        self._on_trio = loop == "trio"
        self._round_seconds = 0.0
        self.sleep: Callable[[float], Awaitable[None]] = asyncio.sleep
        if self._on_trio:
            import trio

            self.sleep = trio.sleep

    @property
    def floor(self) -> Floor:
        """It is made on first use, since the whole jobs do without."""
        if self._floor is None:
            self._floor = Floor(self.device, self.ours.module)
        return self._floor

    def close(self) -> None:
        if self._floor is not None:
            self._floor.close()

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

    async def expect_count(self, contender: Contender, buffer: Any, launches: int) -> None:
        words = np.zeros(2, np.uint32)
        await contender.channel().download(words, buffer, False)
        check(words[0] == launches, f"{contender.name} ran {words[0]} of {launches} launches")

    async def check_count(self, contender: Contender, buffer: Any, launches: int) -> None:
        """After `measure`: a peer's wrong count costs it its row, and aioze's ends the workload."""
        last = self.rows[-1]
        try:
            await self.expect_count(contender, buffer, launches)
        except Exception as error:
            name, role = contender.name, contender.role
            self.record_failure(last["workload"], last["title"], name, role, error)
            if contender is self.ours:
                raise

    async def rounds_for(self, seconds: float) -> int:
        """How many rounds make `work` take that long."""
        if not self._round_seconds:
            buffer, rounds = await self.counter(), 1 << 16
            while True:
                taken = min(await timed(partial(self.ours.work, buffer, rounds), 3)())
                if taken >= 0.02 or rounds >= _MOST_ROUNDS:
                    break
                rounds *= 4
            self._round_seconds = taken / rounds
        return min(int(seconds / self._round_seconds), _MOST_ROUNDS)

    async def attempt(
        self, key: str, title: str, contender: N, prepare: Callable[[N], Awaitable[Entry | None]]
    ) -> Entry | None:
        """The contender's entry, or None once its row says why it has none."""
        try:
            return await prepare(contender)
        except Exception as error:
            self.record_failure(key, title, contender.name, contender.role, error)
            return None

    async def compare(
        self,
        key: str,
        title: str,
        contenders: Sequence[N],
        prepare: Callable[[N], Awaitable[Entry]],
        rounds: int,
        further: Sequence[Entry | None] = (),
    ) -> list[Row]:
        """Measure an entry for each contender, and the further ones. Return their rows."""
        entries = [await self.attempt(key, title, each, prepare) for each in contenders]
        await self.measure(key, title, list(filter(None, [*entries, *further])), rounds)
        return self.rows_of(key)

    async def measure(self, key: str, title: str, entries: list[Entry], rounds: int) -> int:
        """Give each entry a batch to warm up, then one in each round. Return the batches taken.

        An entry that raises takes no further part, and its row has the error in place of figures.
        """
        rounds = self.pick(rounds, 1)
        samples: list[list[float]] = [[] for _ in entries]
        cpu, wall = [0.0] * len(entries), [0.0] * len(entries)
        running = dict(enumerate(entries))

        def retire(i: int, error: Exception) -> None:
            self.record_failure(key, title, entries[i].name, running.pop(i).role, error)

        for batch in range(rounds + 1):
            for i, entry in list(running.items()):
                started = time.process_time(), time.perf_counter()
                try:
                    taken = await entry.sampler()
                except Exception as error:
                    retire(i, error)
                    continue
                if batch:
                    cpu[i] += time.process_time() - started[0]
                    wall[i] += time.perf_counter() - started[1]
                    samples[i] += taken
            if not batch:
                gc.collect()
        for i, entry in list(running.items()):
            try:
                if entry.verify is not None:
                    await entry.verify(rounds + 1)
            except Exception as error:
                retire(i, error)
            else:
                self.record(key, title, entry.name, entry.role, samples[i], cores=cpu[i] / wall[i])
        return rounds + 1

    def rows_of(self, key: str) -> list[Row]:
        return [row for row in self.rows if row["workload"] == key]

    def record_failure(self, key: str, title: str, name: str, role: Role, error: Exception) -> None:
        """It takes the place of the contender's figures. Its first error stands."""
        failure = {"workload": key, "title": title, "contender": name, "role": role}
        row = next((each for each in self.rows_of(key) if each["contender"] == name), None)
        if row is None:
            self.rows.append(failure | {"error": describe(error)})
        elif "error" not in row:
            row.clear()
            row.update(failure, error=describe(error))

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
