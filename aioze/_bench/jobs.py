"""Whole jobs, as a service meets them. Each is checked, and has a target."""

import time
from collections.abc import Awaitable, Callable
from functools import partial

import numpy as np

from . import launches, manners
from .arena import Arena, Entry, check, timed
from .contender import Contender, Requester, Words
from .copies import KIB, LARGE, MIB, pattern, size_name
from .scores import Goal, score

_REQUESTS = {4 * KIB: 200, 128 * KIB: 200, 600 * KIB: 100, 4 * MIB: 20, 32 * MIB: 3}
"""For each size, how many requests make a batch."""
_CROWD = 32
_NO_SLOWER = Goal("time", 1)
_NEARLY_AS_FAST = Goal("time", 1.1)


def _compute(seconds: float) -> None:
    """Keep the thread, as Python code that never awaits does."""
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


async def gather(arena: Arena) -> None:
    seconds = arena.pick(5e-3, 5e-4)
    rounds = await arena.rounds_for(seconds)

    async def prepare(contender: Contender) -> Entry:
        pairs = [(contender.channel(apart=True), await contender.zeros(8)) for _ in range(8)]

        async def job() -> None:
            for wait in [channel.work(buffer, rounds) for channel, buffer in pairs]:
                await wait

        async def verify(batches: int) -> None:
            for _, buffer in pairs:
                await arena.expect_count(contender, buffer, batches)

        return Entry(contender.name, contender.role, timed(job, 1), verify)

    title = f"gather of eight unrelated {seconds * 1e3:g} ms kernels"
    rows = await arena.compare("gather", title, arena.for_jobs, prepare, 9)
    score(arena, rows, _NEARLY_AS_FAST)


async def beside(arena: Arena) -> None:
    seconds, most = arena.pick((0.1, 200), (0.01, 3))
    rounds = await arena.rounds_for(seconds)

    async def prepare(contender: Contender, busy: bool = True) -> Entry:
        slow, quick = contender.channel(apart=True), contender.channel(apart=True)
        large, small, launched = await contender.zeros(8), await contender.zeros(8), 0

        async def sampler() -> list[float]:
            """Only launches that begin while the long kernel must still be running count."""
            nonlocal launched
            long = slow.work(large, rounds) if busy else None
            once, end = timed(partial(quick.work, small, 0), 1), time.perf_counter() + seconds / 2
            samples = await once()
            while len(samples) < most and time.perf_counter() < end:
                samples += await once()
            launched += len(samples)
            if long is not None:
                await long
            return samples

        async def verify(batches: int) -> None:
            await arena.expect_count(contender, large, batches * busy)
            await arena.expect_count(contender, small, launched)

        if busy:
            return Entry(contender.name, contender.role, sampler, verify)
        return Entry("aioze, on an idle device", "floor", sampler, verify)

    title = f"a tiny kernel beside a {seconds * 1e3:g} ms one"
    idle = await prepare(arena.ours, busy=False)
    rows = await arena.compare("beside", title, arena.for_jobs, prepare, 3, [idle])
    score(arena, rows, Goal("time", 2), against="floor")


async def _chain(
    contender: Contender, nbytes: int, rounds: int, own_work: float, count: int, pinned: bool = True
) -> Entry:
    """An upload, a kernel and a download, submitted together. Then the caller computes a while."""
    channel, buffer, data = contender.channel(True), await contender.zeros(nbytes), pattern(nbytes)
    source, target = data, np.zeros_like(data)
    if pinned:
        source, target = await contender.pinned(nbytes), await contender.pinned(nbytes)
        source[:] = data

    async def job() -> None:
        source[0] = source[-1] = mark = int(source[0]) + 2
        done = channel.chain(buffer, source, target, rounds)
        _compute(own_work)
        await done
        check((target[0], target[-1]) == (mark + 1, mark), "a chain ran out of order")

    async def verify(batches: int) -> None:
        check(np.array_equal(target[2:], source[2:]), "a chain's data")

    name = contender.name + ("" if pinned else ", from NumPy")
    return Entry(name, contender.role, timed(job, count), verify)


async def busy_loop(arena: Arena) -> None:
    turn, rounds, is_over = arena.pick(2e-3, 2e-4), await arena.rounds_for(1e-4), False

    async def prepare(contender: Contender) -> Entry:
        entry = await _chain(contender, MIB, rounds, 0, arena.pick(10, 2))
        entry.sampler = partial(among_others, entry.sampler)
        return entry

    async def others() -> None:
        while not is_over:
            _compute(turn)
            await arena.sleep(0)

    async def among_others(sampler: Callable[[], Awaitable[list[float]]]) -> list[float]:
        nonlocal is_over
        is_over, samples = False, []

        async def sample() -> None:
            nonlocal is_over
            try:
                samples.extend(await sampler())
            finally:
                is_over = True

        await arena.together([others(), sample()])
        return samples

    polling = [each for each in arena.for_jobs if each.polls]
    title = f"1 MiB pinned chain, while other tasks take {turn * 1e3:g} ms a turn"
    score(arena, await arena.compare("busy-loop", title, polling, prepare, 4), _NEARLY_AS_FAST)


async def busy_caller(arena: Arena) -> None:
    nbytes, kernel, own_work = arena.pick((128 * MIB, 0.01, 0.016), (MIB, 1e-3, 1e-3))
    rounds, count = await arena.rounds_for(kernel), arena.pick(3, 1)
    prepare = partial(_chain, nbytes=nbytes, rounds=rounds, own_work=own_work, count=count)
    awaiting = [each for each in arena.for_jobs if each.role != "blocking"]
    pageable = await prepare(arena.ours, pinned=False)
    title = f"{size_name(nbytes)} pinned chain, while the caller computes for {own_work * 1e3:g} ms"
    rows = await arena.compare("busy-caller", title, awaiting, prepare, 4, [pageable])
    score(arena, rows, _NEARLY_AS_FAST)
    title = "the same from NumPy, against the pinned one"
    score(arena, rows, Goal("time", 1.25), ours=pageable.name, title=title)


async def _requests(arena: Arena, nbytes: int, tasks: int, count: int, form: Requester) -> Entry:
    data = pattern(nbytes)
    expected, is_warm = data * 2, False

    async def client() -> list[float]:
        """The batch that warms up compares whole results. The timed ones compare their ends."""
        seconds = []
        for _ in range(count):
            start = time.perf_counter()
            result = await form.request(data)
            seconds.append(time.perf_counter() - start)
            is_right = result[-1] == expected[-1] if is_warm else np.array_equal(result, expected)
            check(is_right, "a request's result")
        return seconds

    async def sampler() -> list[float]:
        nonlocal is_warm
        if tasks == 1:
            seconds = await client()
        else:
            start = time.perf_counter()
            await arena.together(client() for _ in range(tasks))
            seconds = [(time.perf_counter() - start) / (tasks * count)]
        is_warm = True
        return seconds

    async def verify(batches: int) -> None:
        check(np.array_equal(await form.request(data), expected), "a request's result")

    return Entry(form.name, form.role, sampler, verify)


async def request(arena: Arena) -> None:
    for nbytes, count in arena.pick(_REQUESTS, {4 * KIB: 3, 600 * KIB: 1}).items():
        prepare = partial(_requests, arena, nbytes, 1, count)
        title = f"one request of {size_name(nbytes)}"
        rows = await arena.compare(f"request-{nbytes}", title, arena.requesters, prepare, 5)
        score(arena, rows, Goal("time", 1.25) if nbytes == 4 * KIB else _NO_SLOWER)


async def crowd(arena: Arena) -> None:
    for nbytes, count in arena.pick(_REQUESTS, {4 * KIB: 3}).items():
        prepare = partial(_requests, arena, nbytes, _CROWD, max(1, count // 10))
        title = f"requests of {size_name(nbytes)} from {_CROWD} tasks, time for each"
        rounds = 3 if nbytes < 32 * MIB else 2
        rows = await arena.compare(f"crowd-{nbytes}", title, arena.requesters, prepare, rounds)
        score(arena, rows, Goal("rate", 1.5))


async def _copying(data: Words, way: str, count: int, pinned: bool, contender: Contender) -> Entry:
    channel, buffer = contender.channel(), await contender.zeros(data.nbytes)
    array = await contender.pinned(data.nbytes) if pinned else np.empty_like(data)
    array[:] = data
    upload = partial(channel.upload, buffer, array, pinned)
    download = partial(channel.download, array, buffer, pinned)
    if way == "download":
        await upload()
        array[:] = 0

    async def verify(batches: int) -> None:
        if way == "upload":
            array[:] = 0
            await download()
        check(np.array_equal(array, data), f"the {way}'s data")

    sampler = timed(upload if way == "upload" else download, count)
    if pinned:
        return Entry(f"{contender.name}, pinned", "floor", sampler, verify)
    return Entry(contender.name, contender.role, sampler, verify)


async def copy(arena: Arena) -> None:
    for way in "upload", "download":
        prepare = partial(_copying, pattern(MIB), way, arena.pick(50, 1), False)
        rows = await arena.compare(f"copy-{way}", f"1 MiB NumPy {way}", arena.for_jobs, prepare, 5)
        score(arena, rows, _NO_SLOWER)


async def bulk(arena: Arena) -> None:
    """The speed of the bus is that of the fastest pinned copy, aioze's or the peer's."""
    data = pattern(arena.pick(LARGE, 4 * MIB))
    blocking = [each for each in arena.for_jobs if each.role in ("aioze", "blocking")]

    for way in "upload", "download":
        title = f"{size_name(data.nbytes)} NumPy {way}"
        pinned = [
            await arena.attempt(f"bulk-{way}", title, each, partial(_copying, data, way, 1, True))
            for each in blocking
        ]
        pageable = partial(_copying, data, way, 1, False)
        rows = await arena.compare(f"bulk-{way}", title, blocking, pageable, 7, pinned)
        score(arena, rows, Goal("rate", 0.7), against="floor")


async def pending(arena: Arena) -> None:
    backlog = await launches.Backlog.make(arena)
    few, many = backlog.sizes
    entries = [
        Entry("aioze", "aioze", partial(backlog.sample, many), backlog.verify),
        Entry(f"aioze, {few:,} pending", "floor", partial(backlog.sample, few, arena.pick(10, 1))),
    ]
    title = f"an operation with {many:,} pending"
    await arena.measure("pending", title, entries, 2)
    score(arena, arena.rows_of("pending"), Goal("time", 1.3), against="floor")


async def waiting(arena: Arena) -> None:
    seconds = arena.pick(0.2, 0.01)
    rounds = await arena.rounds_for(seconds)

    async def prepare(contender: Contender) -> Entry:
        buffer = await contender.zeros(8)
        job = partial(contender.channel().work, buffer, rounds)
        verify = partial(arena.expect_count, contender, buffer)
        return Entry(contender.name, contender.role, timed(job, 1), verify)

    sleeping = [each for each in arena.for_jobs if each.role in ("aioze", "peer")]
    title = f"share of a core while a {seconds * 1e3:g} ms kernel runs"
    score(arena, await arena.compare("waiting", title, sleeping, prepare, 3), Goal("cores", 0.01))
    if arena.device.info.type == "cpu":  # There the kernel itself takes a core.
        arena.scores[-1].update(goal=None, met=None)
    wakeups = [float(await manners.idle_wakeups(arena))]
    arena.record("waiting-idle", "wake-ups of an idle device", "aioze", "aioze", wakeups, "")
    score(arena, arena.rows_of("waiting-idle"), Goal("count", 0))
