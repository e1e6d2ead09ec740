"""The contenders of a benchmark, and the timing that all of its workloads go through."""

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
from .contender import COUNTER_BYTES, Aioze, Contender, Named, Requester, Role
from .floor import Floor, FloorStep

T = TypeVar("T")
N = TypeVar("N", bound=Named)
Row: TypeAlias = dict[str, Any]
"""One contender's figures for one workload, or else its "error"."""
Action: TypeAlias = Callable[[], Awaitable[object]]
SampleTaker: TypeAlias = Callable[[], Awaitable[list[float]]]
"""Takes the samples of one round. They are seconds, unless the workload says otherwise."""

_MAX_ITERATIONS = 1 << 32  # This bounds the kernel `work` even if its timing has gone wrong.
_CALIBRATION_SECONDS = 0.02


@dataclass
class Case:
    """What is timed for one row: one contender's part in one workload."""

    name: str
    role: Role
    take_samples: SampleTaker
    verify: Callable[[int], Awaitable[None]] | None = None
    """Checks the results, given how often `take_samples` was called."""


def check(condition: object, what: str) -> None:
    if not condition:
        raise Error(f"the benchmark got a wrong result: {what}")


def one_line(error: BaseException) -> str:
    """Return an error's type and message in one line. A group stands for its first member."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return " ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":")


def timed(action: Action, count: int) -> SampleTaker:
    """Return a function that awaits `action` that many times, and returns the seconds of each."""

    async def take_samples() -> list[float]:
        clock = time.perf_counter
        seconds = []
        for _ in range(count):
            start = clock()
            await action()
            seconds.append(clock() - start)
        return seconds

    return take_samples


class Arena:
    """Holds the contenders, times their cases in turns, and collects the rows and the scores.

    The `key` of a row identifies what was measured, and its `title` says that in words.
    """

    def __init__(self, ours: Aioze, loop: str, quick: bool) -> None:
        self.ours = ours
        self.device = ours.device
        self.contenders: list[Contender] = [ours]
        self.job_contenders: list[Contender] = [ours]
        """The contenders that also take part in the whole jobs."""
        self.requesters: list[Requester] = [ours]
        self.quick = quick
        self.rows: list[Row] = []
        self.scores: list[dict[str, Any]] = []
        self._floor: Floor | None = None
        self._on_trio = loop == "trio"
        self._iteration_seconds = 0.0
        self.sleep: Callable[[float], Awaitable[None]] = asyncio.sleep
        if self._on_trio:
            import trio

            self.sleep = trio.sleep

    @property
    def floor(self) -> Floor:
        """The timer of work in plain C. It is set up on first use, since no whole job needs it."""
        if self._floor is None:
            self._floor = Floor(self.device, self.ours.module)
        return self._floor

    def close(self) -> None:
        if self._floor is not None:
            self._floor.close()

    def pick(self, full: T, quick: T) -> T:
        """Choose between the value for a full benchmark and that for `--quick`."""
        return quick if self.quick else full

    async def together(self, coroutines: Iterable[Coroutine[Any, Any, Any]]) -> None:
        """Run the coroutines as concurrent tasks, under asyncio or trio."""
        if not self._on_trio:
            await asyncio.gather(*coroutines)
            return
        import trio

        async with trio.open_nursery() as nursery:
            for coroutine in coroutines:
                nursery.start_soon(lambda each: each, coroutine)

    def floor_case(self, steps: list[FloorStep], samples: int, repeats: int = 1) -> Case:
        async def take_samples() -> list[float]:
            return self.floor.time(steps, samples, repeats)

        return Case("C floor", "floor", take_samples)

    async def new_counter(self) -> Buffer:
        """Return a buffer in which aioze's kernel `work` can count its launches."""
        return await self.ours.zeros(COUNTER_BYTES)

    async def expect_count(self, contender: Contender, buffer: Any, launches: int) -> None:
        """Raise unless the kernel `work` has run that many times on the contender's buffer."""
        words = np.zeros(2, np.uint32)
        await contender.client().download(words, buffer, False)
        check(words[0] == launches, f"{contender.name} ran {words[0]} of {launches} launches")

    async def check_count_afterwards(
        self, contender: Contender, buffer: Any, launches: int
    ) -> None:
        """Check a count for the workload just measured, and record a wrong one as a failure.

        A peer's wrong count only costs it its row, while aioze's also ends the workload.
        """
        last = self.rows[-1]
        try:
            await self.expect_count(contender, buffer, launches)
        except Exception as error:
            self.record_failure(
                last["workload"], last["title"], contender.name, contender.role, error
            )
            if contender is self.ours:
                raise

    async def iterations_for(self, seconds: float) -> int:
        """Return how many iterations make the kernel `work` take that long."""
        if not self._iteration_seconds:
            buffer = await self.new_counter()
            iterations = 1 << 16
            while True:
                taken = min(await timed(partial(self.ours.work, buffer, iterations), 3)())
                if taken >= _CALIBRATION_SECONDS or iterations >= _MAX_ITERATIONS:
                    break
                iterations *= 4
            self._iteration_seconds = taken / iterations
        return min(int(seconds / self._iteration_seconds), _MAX_ITERATIONS)

    async def try_prepare(
        self, key: str, title: str, contender: N, prepare: Callable[[N], Awaitable[Case | None]]
    ) -> Case | None:
        """Return the contender's case. If preparing it fails, record that and return None."""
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
        prepare: Callable[[N], Awaitable[Case]],
        rounds: int,
        extra_cases: Sequence[Case | None] = (),
    ) -> list[Row]:
        """Measure a case for each contender, and the extra cases. Return their rows."""
        cases = [await self.try_prepare(key, title, contender, prepare) for contender in contenders]
        await self.measure(key, title, list(filter(None, [*cases, *extra_cases])), rounds)
        return self.rows_of(key)

    async def measure(self, key: str, title: str, cases: list[Case], rounds: int) -> int:
        """Let the cases take turns, in one round that warms up and then in `rounds` timed ones.

        Return the number of all those rounds. A case that raises takes no further part, and its row
        has the error in place of figures.
        """
        rounds = self.pick(rounds, 1)
        samples: list[list[float]] = [[] for _ in cases]
        cpu, wall = [0.0] * len(cases), [0.0] * len(cases)
        running = dict(enumerate(cases))

        def retire(i: int, error: Exception) -> None:
            self.record_failure(key, title, cases[i].name, running.pop(i).role, error)

        for round_number in range(rounds + 1):
            for i, case in list(running.items()):
                cpu_start, wall_start = time.process_time(), time.perf_counter()
                try:
                    taken = await case.take_samples()
                except Exception as error:
                    retire(i, error)
                    continue
                if round_number > 0:
                    cpu[i] += time.process_time() - cpu_start
                    wall[i] += time.perf_counter() - wall_start
                    samples[i] += taken
            if round_number == 0:
                gc.collect()
        for i, case in list(running.items()):
            try:
                if case.verify is not None:
                    await case.verify(rounds + 1)
            except Exception as error:
                retire(i, error)
            else:
                self.record(key, title, case.name, case.role, samples[i], cores=cpu[i] / wall[i])
        return rounds + 1

    def rows_of(self, key: str) -> list[Row]:
        return [row for row in self.rows if row["workload"] == key]

    def record_failure(self, key: str, title: str, name: str, role: Role, error: Exception) -> None:
        """Put an error in place of a contender's figures, unless its row has one already."""
        failure = {"workload": key, "title": title, "contender": name, "role": role}
        row = next((each for each in self.rows_of(key) if each["contender"] == name), None)
        if row is None:
            self.rows.append(failure | {"error": one_line(error)})
        elif "error" not in row:
            row.clear()
            row.update(failure, error=one_line(error))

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
        """Add a row with the statistics of these samples, which kept `cores` cores busy."""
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
