"""One Ray actor against two, each on a node of its own on this machine, on the CPU driver."""

import argparse
import asyncio
import os
import statistics
import sys
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from time import perf_counter, process_time
from typing import Any, NamedTuple

import numpy as np
import ray_cluster

import aioze
from aioze.serving import pipeline

SPIN = """
kernel void spin(global uint *x, int steps) {
    uint value = x[0];
    for (int i = 0; i < steps; i++) value = (value ^ (value >> 7)) * 2654435761u + 1;
    x[0] = value;
}
"""
WAIT_SECONDS = 0.02
DEPTH = 4  # the items in flight for each actor
# For each workload: its kind, the bytes of an item and of a result, and how many items a run has.
WORKLOADS = {
    "20 ms of waiting": ("wait", 4096, 100),
    "a kernel on one core": ("spin", 4096, 100),
    "no device time": ("copy", 4096, 1000),
    "no device time, 1 MiB": ("copy", 1 << 20, 200),
}


async def setup(device: aioze.Device) -> Callable[[Any], Awaitable[Any]]:
    spin = (await device.compile(SPIN))["spin"]
    queue = device.queue(ordered=True)

    async def function(item: tuple[str, np.ndarray]) -> np.ndarray:
        kind, array = item
        with await device.from_host(array) as x:
            if kind == "wait":  # Like a GPU, the queue serves one item at a time and uses no core.
                await queue.call(asyncio.sleep, WAIT_SECONDS)
            elif kind == "spin":
                await queue.launch(spin, 1, x, 10_000_000)
            return await device.to_host(x)

    return function


class Throughput(NamedTuple):
    """The items a second, and the CPU seconds that the calling process spent on each."""

    rate: float
    cpu_seconds: float


async def measure(actors: Any, actor_count: int, kind: str, size: int, items: int) -> Throughput:
    item = kind, np.ones(size // 4, np.uint32)
    start, cpu_start = perf_counter(), process_time()
    async with pipeline(
        actors, [item] * items, depth=DEPTH * actor_count, ordered=False
    ) as results:
        assert sum([result.nbytes async for result in results]) == items * size
    return Throughput(items / (perf_counter() - start), (process_time() - cpu_start) / items)


async def compare(rounds: int) -> None:
    from aioze.serving.ray import Actors

    async with AsyncExitStack() as stack:
        # Each node has one GPU for Ray to give, which keeps the pair apart.
        pair = await stack.enter_async_context(Actors(setup, 2))
        single = await stack.enter_async_context(Actors(setup, 1, num_gpus=0))
        print(f"{'items a second':24}{'1 actor':>9}{'2 actors':>10}{'ratio':>19}  caller's CPU")
        for name, workload in WORKLOADS.items():
            # The two take turns, so that both meet the same load. The first round warms up.
            runs = [
                (await measure(single, 1, *workload), await measure(pair, 2, *workload))
                for _ in range(rounds + 1)
            ][1:]
            ones = [one.rate for one, _ in runs]
            twos = [two.rate for _, two in runs]
            ratios = [two / one for one, two in zip(ones, twos, strict=True)]
            cost = statistics.median(two.cpu_seconds for _, two in runs)
            print(
                f"{name:24}{statistics.median(ones):9.0f}{statistics.median(twos):10.0f}"
                f"{statistics.median(ratios):7.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
                f"  {cost * 1e3:.2f} ms an item",
                flush=True,
            )
    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="runs of each, for the median")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be positive")
    if not ray_cluster.is_isolated():
        os.execvp("unshare", [*ray_cluster.UNSHARE, sys.executable, *sys.argv])
    os.environ["AIOZE_DEVICE"] = "cpu"
    with ray_cluster.running(num_cpus=2, num_gpus=1) as cluster:
        ray_cluster.add_node(cluster, num_cpus=2, num_gpus=1)
        asyncio.run(compare(args.rounds))


if __name__ == "__main__":
    main()
