"""Measure aioze beside CuPy on an NVIDIA GPU, interleaved in one run. Every result is checked."""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import cupy
import numpy as np

import aioze

LARGE = 256 << 20
SOURCE = r"""
extern "C" __global__ void empty() {}
extern "C" __global__ void spin(unsigned long long nanoseconds, int *count) {
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    while (now - start < nanoseconds);
    ++*count;
}
"""

Job = Callable[[], Awaitable[object]]


@dataclass
class Samples:
    seconds: list[float] = field(default_factory=list)
    lags: list[float] = field(default_factory=list)
    cpu: float = 0.0


async def heartbeat(lags: list[float]) -> None:
    """Record how long each turn of the loop takes. It spins, so it runs in passes of its own."""
    while True:
        start = time.perf_counter()
        await asyncio.sleep(0)
        lags.append(time.perf_counter() - start)


async def compare(title: str, jobs: dict[str, Job], rounds: int, each: int, lag: bool) -> None:
    samples = {name: Samples() for name in jobs}
    for job in jobs.values():
        await job()
    for _ in range(rounds):
        for name, job in jobs.items():
            mine = samples[name]
            cpu = time.process_time()
            for _ in range(each):
                start = time.perf_counter()
                await job()
                mine.seconds.append(time.perf_counter() - start)
            mine.cpu += time.process_time() - cpu
            if lag:
                beating = asyncio.create_task(heartbeat(mine.lags))
                await asyncio.sleep(0)
                await job()
                await asyncio.sleep(0)
                beating.cancel()
    print(f"\n{title} ({rounds * each} runs)")
    for name, mine in samples.items():
        median, p99 = statistics.median(mine.seconds), np.quantile(mine.seconds, 0.99)
        line = f"  {name:34} median {median * 1e6:10.1f} us   p99 {p99 * 1e6:10.1f} us"
        line += f"   CPU {mine.cpu / sum(mine.seconds):6.1%}"
        print(line + (f"   longest loop turn {max(mine.lags) * 1e3:6.2f} ms" if lag else ""))


async def kernels(device: aioze.Device) -> None:
    ours, theirs = await device.compile(SOURCE, language="cuda"), cupy.RawModule(code=SOURCE)
    empty, their_empty, stream = (
        ours["empty"],
        theirs.get_function("empty"),
        cupy.cuda.Stream(non_blocking=True),
    )

    async def empty_in_cupy() -> None:
        their_empty((1,), (1,), (), stream=stream)
        await asyncio.to_thread(stream.synchronize)

    jobs: dict[str, Job] = {
        "aioze": lambda: device.launch(empty, 1),
        "CuPy, to_thread(synchronize)": empty_in_cupy,
    }
    await compare("An empty kernel", jobs, 20, 500, lag=False)

    count, their_count = await device.zeros(1, np.int32), cupy.zeros(1, np.int32)
    their_spin, sleeping = (
        theirs.get_function("spin"),
        cupy.cuda.Event(block=True, disable_timing=True),
    )
    cupy.cuda.Device().synchronize()

    async def spin_in_cupy() -> None:
        their_spin((1,), (1,), (np.uint64(200_000_000), their_count), stream=stream)
        sleeping.record(stream)
        await asyncio.to_thread(sleeping.synchronize)

    jobs = {
        "aioze": lambda: device.launch(ours["spin"], 1, 200_000_000, count),
        "CuPy, to_thread(blocking event)": spin_in_cupy,
    }
    await compare("A 200 ms kernel", jobs, 10, 1, lag=False)
    assert (await device.to_host(count))[0] == their_count.get()[0] == 11


async def copies(device: aioze.Device, nbytes: int, rounds: int, each: int) -> None:
    data = np.random.default_rng(0).integers(0, 256, nbytes, np.uint8)
    ours, theirs = await device.empty(nbytes, np.uint8), cupy.empty(nbytes, np.uint8)
    our_result, their_result = np.zeros_like(data), np.zeros_like(data)
    stream = cupy.cuda.Stream(non_blocking=True)

    def upload() -> None:
        theirs.set(data, stream=stream)
        stream.synchronize()

    def download() -> None:
        theirs.get(stream=stream, out=their_result)

    def upload_through_pinned_pool() -> None:
        with stream:
            cupy.asarray(data, blocking=True)

    async def on_the_loop(copy: Callable[[], None]) -> None:
        copy()

    jobs: dict[str, Job] = {
        "aioze": lambda: device.memcpy(ours, data),
        "CuPy, set in to_thread": lambda: asyncio.to_thread(upload),
        "CuPy, asarray in to_thread": lambda: asyncio.to_thread(upload_through_pinned_pool),
        "CuPy, set blocking the loop": lambda: on_the_loop(upload),
    }
    await compare(f"Upload of {nbytes >> 10} KiB from NumPy", jobs, rounds, each, nbytes == LARGE)
    jobs = {
        "aioze": lambda: device.memcpy(our_result, ours),
        "CuPy, get in to_thread": lambda: asyncio.to_thread(download),
        "CuPy, get blocking the loop": lambda: on_the_loop(download),
    }
    await compare(f"Download of {nbytes >> 10} KiB to NumPy", jobs, rounds, each, nbytes == LARGE)
    assert np.array_equal(our_result, data)
    assert np.array_equal(their_result, data)


async def main() -> None:
    async with aioze.open_device("cuda:0") as device:
        print(f"{device.info.name}, CuPy {cupy.__version__}, asyncio")
        await kernels(device)
        await copies(device, 4 << 10, 20, 250)
        await copies(device, LARGE, 10, 2)


if __name__ == "__main__":
    asyncio.run(main())
