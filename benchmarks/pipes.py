"""How many 4-byte items a second pass through a pipe, and how long one question and answer take.

    python benchmarks/pipes.py [--language cuda]

The peers are an `asyncio.Queue` between two tasks, which is Python's own way to stream, and a
launch for each question, which is the way without a pipe. Every figure is the median of three runs
whose items were checked. Every wait in the kernels is bounded.
"""

import argparse
import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable
from functools import partial

import numpy as np

import aioze

SOURCE = """
#include <aioze/pipe.h>
#ifdef __CUDACC__
#define KERNEL extern "C" __global__
#define GLOBAL
#define get_global_id(axis) (blockIdx.x * blockDim.x + threadIdx.x)
#define atomic_add atomicAdd
#else
#define KERNEL kernel
#define GLOBAL global
#endif
#define PATIENCE 2000000

KERNEL void produce(aioze_pipe out, unsigned each) {
    for (unsigned i = 0; i < each; i++) {
        unsigned item = get_global_id(0) * each + i;
        if (!aioze_pipe_write_for(out, &item, PATIENCE)) return;
    }
}
KERNEL void consume(aioze_pipe in, GLOBAL unsigned *total) {
    unsigned item, sum = 0;
    while (aioze_pipe_read_for(in, &item, PATIENCE)) sum += item;
    atomic_add(total, sum);
}
KERNEL void answer(aioze_pipe in, aioze_pipe out) {
    unsigned item;
    while (aioze_pipe_read_for(in, &item, PATIENCE))
        if (!aioze_pipe_write_for(out, &item, PATIENCE)) return;
}
KERNEL void answer_once(unsigned item, GLOBAL unsigned *out) { *out = item; }
"""
CAPACITY = 1 << 16


class Bench:
    """The ways to stream. Each method moves `count` items, and returns the seconds that it took."""

    def __init__(self, device: aioze.Device, module: aioze.Module) -> None:
        self.device = device
        self.module = module

    async def to_host(self, work_items: int, one_by_one: bool, count: int) -> float:
        pipe = await self.device.pipe(np.uint32, CAPACITY)
        parts = []
        start = time.perf_counter()
        launch = self.device.launch(self.module["produce"], work_items, pipe, count // work_items)
        self.device.call(pipe.aclose, after=[launch])
        if one_by_one:
            items = [item async for item in pipe]
        else:
            left = count
            while left:
                parts.append(await pipe.receive_many())
                left -= len(parts[-1])
        seconds = time.perf_counter() - start
        got = np.array(items) if one_by_one else np.concatenate(parts)
        assert np.array_equal(np.sort(got), np.arange(count))
        return seconds

    async def to_device(self, work_items: int, count: int) -> float:
        pipe = await self.device.pipe(np.uint32, CAPACITY, to="device")
        total, items = await self.device.zeros(1, np.uint32), np.arange(count, dtype=np.uint32)
        start = time.perf_counter()
        launch = self.device.launch(self.module["consume"], work_items, pipe, total)
        async with pipe:
            await pipe.send_many(items)
        await launch
        seconds = time.perf_counter() - start
        assert await self.device.to_host(total) == items.sum(dtype=np.uint32)
        return seconds

    async def between_tasks(self, count: int) -> float:
        queue: asyncio.Queue[int] = asyncio.Queue(CAPACITY)

        async def produce() -> None:
            for item in range(count):
                await queue.put(item)

        start = time.perf_counter()
        producer = asyncio.create_task(produce())
        items = [await queue.get() for _ in range(count)]
        seconds = time.perf_counter() - start
        await producer
        assert items == list(range(count))
        return seconds

    async def ask_a_running_kernel(self, count: int) -> float:
        answers = await self.device.pipe(np.uint32, 1)
        async with await self.device.pipe(np.uint32, 1, to="device") as questions:
            self.device.launch(self.module["answer"], 1, questions, answers)
            start = time.perf_counter()
            for item in range(count):
                await questions.send(item)
                assert await answers.receive() == item
            return time.perf_counter() - start

    async def ask_by_launching(self, count: int) -> float:
        out = await self.device.zeros(1, np.uint32, kind="host")
        answer = out.numpy()
        kernel = self.module["answer_once"]
        start = time.perf_counter()
        for item in range(count):
            await self.device.launch(kernel, 1, item, out)
            assert answer[0] == item
        return time.perf_counter() - start


async def median(run: Callable[[int], Awaitable[float]], count: int) -> float:
    """Return the seconds for one item, as the median of three runs."""
    return statistics.median([await run(count) for _ in range(3)]) / count


async def main(options: argparse.Namespace) -> None:
    async with aioze.open_device() as device:
        if not device.info.has("live_pipes"):
            raise SystemExit(f"{device.info.name} has no live pipes")
        bench = Bench(device, await device.compile(SOURCE, language=options.language))
        many = 4096 if device.info.type == "gpu" else 64
        short_count = 1 << options.scale
        long_count = short_count * 16
        question_count = short_count // 128
        print(f"{device.info.name}, {options.language}")
        for title, run, count in (
            (f"receive_many, {many} work-items", partial(bench.to_host, many, False), long_count),
            ("receive_many, 1 work-item", partial(bench.to_host, 1, False), short_count),
            (f"async for, {many} work-items", partial(bench.to_host, many, True), short_count),
            ("asyncio.Queue between two tasks", bench.between_tasks, short_count),
            (f"send_many, {many} work-items", partial(bench.to_device, many), long_count),
            ("send_many, 1 work-item", partial(bench.to_device, 1), short_count),
        ):
            print(f"{title:36}{1e-6 / await median(run, count):8.2f} million items/s", flush=True)
        for title, ask in (
            ("a question to a running kernel", bench.ask_a_running_kernel),
            ("a launch for each question", bench.ask_by_launching),
        ):
            print(f"{title:36}{1e6 * await median(ask, question_count):8.1f} µs", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--language", choices=("opencl", "cuda"), default="opencl")
    parser.add_argument("--scale", type=int, default=17, help="a short run has 2**SCALE items")
    asyncio.run(main(parser.parse_args()))
