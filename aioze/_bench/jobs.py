"""The workloads that are whole jobs, as a service meets them. Each is checked, and has a goal."""

import time
from functools import partial

import numpy as np

from . import launches, overheads
from .arena import Arena, Case, SampleTaker, check, timed
from .contender import COUNTER_BYTES, Contender, Requester, Words
from .copies import KIB, LARGE, MIB, pattern, size_name
from .scores import Goal, score

_REQUESTS = {4 * KIB: 200, 128 * KIB: 200, 600 * KIB: 100, 4 * MIB: 20, 32 * MIB: 3}
"""For each size, how many requests are timed in one round."""
_CROWD_TASKS = 32
_NO_SLOWER = Goal("time", 1)
_NEARLY_AS_FAST = Goal("time", 1.1)


def _hog_thread(seconds: float) -> None:
    """Keep the thread busy, as Python code that never awaits does."""
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


async def gather(arena: Arena) -> None:
    seconds = arena.pick(5e-3, 5e-4)
    iterations = await arena.iterations_for(seconds)

    async def prepare(contender: Contender) -> Case:
        pairs = [
            (contender.client(own_queue=True), await contender.zeros(COUNTER_BYTES))
            for _ in range(8)
        ]

        async def action() -> None:
            for wait in [client.work(buffer, iterations) for client, buffer in pairs]:
                await wait

        async def verify(rounds_run: int) -> None:
            for _, buffer in pairs:
                await arena.expect_count(contender, buffer, rounds_run)

        return Case(contender.name, contender.role, timed(action, 1), verify)

    title = f"gather of eight unrelated {seconds * 1e3:g} ms kernels"
    rows = await arena.compare("gather", title, arena.job_contenders, prepare, 9)
    score(arena, rows, _NEARLY_AS_FAST)


async def beside(arena: Arena) -> None:
    seconds, max_samples = arena.pick((0.1, 200), (0.01, 3))
    iterations = await arena.iterations_for(seconds)

    async def prepare(contender: Contender, busy: bool = True) -> Case:
        long_client = contender.client(own_queue=True)
        tiny_client = contender.client(own_queue=True)
        long_counter = await contender.zeros(COUNTER_BYTES)
        tiny_counter = await contender.zeros(COUNTER_BYTES)
        launched = 0

        async def take_samples() -> list[float]:
            """Time tiny launches for half of the long kernel's time, in which it surely runs."""
            nonlocal launched
            long_launch = long_client.work(long_counter, iterations) if busy else None
            once = timed(partial(tiny_client.work, tiny_counter, 0), 1)
            end = time.perf_counter() + seconds / 2
            samples = await once()
            while len(samples) < max_samples and time.perf_counter() < end:
                samples += await once()
            launched += len(samples)
            if long_launch is not None:
                await long_launch
            return samples

        async def verify(rounds_run: int) -> None:
            await arena.expect_count(contender, long_counter, rounds_run if busy else 0)
            await arena.expect_count(contender, tiny_counter, launched)

        if busy:
            return Case(contender.name, contender.role, take_samples, verify)
        return Case("aioze, on an idle device", "floor", take_samples, verify)

    title = f"a tiny kernel beside a {seconds * 1e3:g} ms one"
    idle = await prepare(arena.ours, busy=False)
    rows = await arena.compare("beside", title, arena.job_contenders, prepare, 3, [idle])
    score(arena, rows, Goal("time", 2), against="floor")


async def _chain_case(
    contender: Contender,
    nbytes: int,
    iterations: int,
    caller_seconds: float,
    count: int,
    pinned: bool = True,
) -> Case:
    """Return a case that submits an upload, a kernel and a download together, and then computes for
    `caller_seconds` before it awaits them."""
    client = contender.client(own_queue=True)
    buffer = await contender.zeros(nbytes)
    data = pattern(nbytes)
    source, target = data, np.zeros_like(data)
    if pinned:
        source, target = await contender.pinned(nbytes), await contender.pinned(nbytes)
        source[:] = data

    async def action() -> None:
        # A new stamp shows stale data. The kernel adds one to the first word.
        source[0] = source[-1] = stamp = int(source[0]) + 2
        done = client.chain(buffer, source, target, iterations)
        _hog_thread(caller_seconds)
        await done
        check((target[0], target[-1]) == (stamp + 1, stamp), "a chain ran out of order")

    async def verify(rounds_run: int) -> None:
        check(np.array_equal(target[2:], source[2:]), "a chain's data")

    name = contender.name + ("" if pinned else ", from NumPy")
    return Case(name, contender.role, timed(action, count), verify)


async def busy_loop(arena: Arena) -> None:
    turn = arena.pick(2e-3, 2e-4)
    iterations = await arena.iterations_for(1e-4)
    is_over = False

    async def prepare(contender: Contender) -> Case:
        case = await _chain_case(contender, MIB, iterations, 0, arena.pick(10, 2))
        case.take_samples = partial(sample_on_busy_loop, case.take_samples)
        return case

    async def hog_the_loop() -> None:
        while not is_over:
            _hog_thread(turn)
            await arena.sleep(0)

    async def sample_on_busy_loop(take_samples: SampleTaker) -> list[float]:
        nonlocal is_over
        is_over = False
        samples: list[float] = []

        async def sample() -> None:
            nonlocal is_over
            try:
                samples.extend(await take_samples())
            finally:
                is_over = True

        await arena.together([hog_the_loop(), sample()])
        return samples

    polling = [contender for contender in arena.job_contenders if contender.polls]
    title = f"1 MiB pinned chain, while other tasks take {turn * 1e3:g} ms a turn"
    score(arena, await arena.compare("busy-loop", title, polling, prepare, 4), _NEARLY_AS_FAST)


async def busy_caller(arena: Arena) -> None:
    nbytes, kernel_seconds, caller_seconds = arena.pick((128 * MIB, 0.01, 0.016), (MIB, 1e-3, 1e-3))
    iterations = await arena.iterations_for(kernel_seconds)
    count = arena.pick(3, 1)
    prepare = partial(
        _chain_case,
        nbytes=nbytes,
        iterations=iterations,
        caller_seconds=caller_seconds,
        count=count,
    )
    awaiting = [contender for contender in arena.job_contenders if contender.role != "blocking"]
    pageable = await prepare(arena.ours, pinned=False)
    caller_ms = caller_seconds * 1e3
    title = f"{size_name(nbytes)} pinned chain, while the caller computes for {caller_ms:g} ms"
    rows = await arena.compare("busy-caller", title, awaiting, prepare, 4, [pageable])
    score(arena, rows, _NEARLY_AS_FAST)
    title = "the same from NumPy, against the pinned one"
    score(arena, rows, Goal("time", 1.25), ours=pageable.name, title=title)


async def _requests_case(
    arena: Arena, nbytes: int, tasks: int, count: int, requester: Requester
) -> Case:
    """Return a case in which each of `tasks` tasks makes `count` requests in a round.

    With one task, each request is a sample. With more, the round's time for each request is.
    """
    data = pattern(nbytes)
    expected = data * 2
    is_warm = False

    async def request_repeatedly() -> list[float]:
        """Check whole results while warming up, and after that only their last words."""
        seconds = []
        for _ in range(count):
            start = time.perf_counter()
            result = await requester.request(data)
            seconds.append(time.perf_counter() - start)
            is_right = result[-1] == expected[-1] if is_warm else np.array_equal(result, expected)
            check(is_right, "a request's result")
        return seconds

    async def take_samples() -> list[float]:
        nonlocal is_warm
        if tasks == 1:
            seconds = await request_repeatedly()
        else:
            start = time.perf_counter()
            await arena.together(request_repeatedly() for _ in range(tasks))
            seconds = [(time.perf_counter() - start) / (tasks * count)]
        is_warm = True
        return seconds

    async def verify(rounds_run: int) -> None:
        check(np.array_equal(await requester.request(data), expected), "a request's result")

    return Case(requester.name, requester.role, take_samples, verify)


async def request(arena: Arena) -> None:
    for nbytes, count in arena.pick(_REQUESTS, {4 * KIB: 3, 600 * KIB: 1}).items():
        prepare = partial(_requests_case, arena, nbytes, 1, count)
        title = f"one request of {size_name(nbytes)}"
        rows = await arena.compare(f"request-{nbytes}", title, arena.requesters, prepare, 5)
        score(arena, rows, Goal("time", 1.25) if nbytes == 4 * KIB else _NO_SLOWER)


async def crowd(arena: Arena) -> None:
    for nbytes, count in arena.pick(_REQUESTS, {4 * KIB: 3}).items():
        prepare = partial(_requests_case, arena, nbytes, _CROWD_TASKS, max(1, count // 10))
        title = f"requests of {size_name(nbytes)} from {_CROWD_TASKS} tasks, time for each"
        rounds = 3 if nbytes < 32 * MIB else 2
        rows = await arena.compare(f"crowd-{nbytes}", title, arena.requesters, prepare, rounds)
        score(arena, rows, Goal("rate", 1.5))


async def _copy_case(
    data: Words, direction: str, contender: Contender, *, count: int, pinned: bool
) -> Case:
    """Return a case that times an "upload" or a "download". A pinned one serves as the floor."""
    client, buffer = contender.client(), await contender.zeros(data.nbytes)
    array = await contender.pinned(data.nbytes) if pinned else np.empty_like(data)
    array[:] = data
    upload = partial(client.upload, buffer, array, pinned)
    download = partial(client.download, array, buffer, pinned)
    if direction == "download":
        await upload()
        array[:] = 0

    async def verify(rounds_run: int) -> None:
        if direction == "upload":
            array[:] = 0
            await download()
        check(np.array_equal(array, data), f"the {direction}'s data")

    take_samples = timed(upload if direction == "upload" else download, count)
    if pinned:
        return Case(f"{contender.name}, pinned", "floor", take_samples, verify)
    return Case(contender.name, contender.role, take_samples, verify)


async def copy(arena: Arena) -> None:
    for direction in "upload", "download":
        title = f"1 MiB NumPy {direction}"
        prepare = partial(
            _copy_case, pattern(MIB), direction, count=arena.pick(50, 1), pinned=False
        )
        rows = await arena.compare(f"copy-{direction}", title, arena.job_contenders, prepare, 5)
        score(arena, rows, _NO_SLOWER)


async def bulk(arena: Arena) -> None:
    """Time large NumPy copies against the speed of the bus, which is that of the fastest pinned
    copy, aioze's or a peer's."""
    data = pattern(arena.pick(LARGE, 4 * MIB))
    blocking = [each for each in arena.job_contenders if each.role in ("aioze", "blocking")]
    for direction in "upload", "download":
        key = f"bulk-{direction}"
        title = f"{size_name(data.nbytes)} NumPy {direction}"
        pinned = partial(_copy_case, data, direction, count=1, pinned=True)
        pageable = partial(_copy_case, data, direction, count=1, pinned=False)
        floors = [await arena.try_prepare(key, title, contender, pinned) for contender in blocking]
        rows = await arena.compare(key, title, blocking, pageable, 7, floors)
        score(arena, rows, Goal("rate", 0.7), against="floor")


async def pending(arena: Arena) -> None:
    backlog = await launches.Backlog.make(arena)
    few, many = backlog.sizes
    cases = [
        Case("aioze", "aioze", partial(backlog.sample, many), backlog.verify),
        Case(f"aioze, {few:,} pending", "floor", partial(backlog.sample, few, arena.pick(10, 1))),
    ]
    title = f"an operation with {many:,} pending"
    await arena.measure("pending", title, cases, 2)
    score(arena, arena.rows_of("pending"), Goal("time", 1.3), against="floor")


async def waiting(arena: Arena) -> None:
    """Measure the CPU time that waiting for a long kernel takes, and an idle device's wake-ups."""
    seconds = arena.pick(0.2, 0.01)
    iterations = await arena.iterations_for(seconds)

    async def prepare(contender: Contender) -> Case:
        buffer = await contender.zeros(COUNTER_BYTES)
        action = partial(contender.client().work, buffer, iterations)
        verify = partial(arena.expect_count, contender, buffer)
        return Case(contender.name, contender.role, timed(action, 1), verify)

    sleeping = [each for each in arena.job_contenders if each.role in ("aioze", "peer")]
    title = f"share of a core while a {seconds * 1e3:g} ms kernel runs"
    score(arena, await arena.compare("waiting", title, sleeping, prepare, 3), Goal("cores", 0.01))
    if arena.device.info.type == "cpu":  # There the kernel itself takes a core.
        arena.scores[-1].update(goal=None, met=None)
    wakeups = [float(await overheads.idle_wakeups(arena))]
    arena.record("waiting-idle", "wake-ups of an idle device", "aioze", "aioze", wakeups, "")
    score(arena, arena.rows_of("waiting-idle"), Goal("count", 0))
