"""The same three jobs, awaited in a chain, on an ordered queue, and gathered."""

import asyncio
import time
from collections.abc import Awaitable, Callable

import numpy as np

import aioze

SIZE = 1 << 23
SOURCE = """
kernel void churn(global float *x) {
    size_t i = get_global_id(0);
    for (int round = 0; round < 8; round++) x[i] = sin(x[i] + 1.0f);
}
"""


async def main() -> None:
    async with aioze.open_device() as device:
        churn = (await device.compile(SOURCE))["churn"]
        a, b, c = [await device.zeros(SIZE, np.float32) for _ in range(3)]
        incoming = await device.zeros(SIZE, np.float32, kind="host")
        outgoing = await device.empty(SIZE, np.float32, kind="host")

        async def chain() -> None:
            """Each command is submitted when the one before it has ended."""
            await device.memcpy(a, incoming)
            await device.launch(churn, SIZE, b)
            await device.memcpy(outgoing, c)

        async def queue() -> None:
            """The same order, with one await."""
            ordered = device.queue(ordered=True)
            ordered.memcpy(a, incoming)
            ordered.launch(churn, SIZE, b)
            await ordered.memcpy(outgoing, c)

        async def gather() -> None:
            """The three touch different memory, so each can have an engine of its own."""
            await asyncio.gather(
                device.memcpy(a, incoming),
                device.launch(churn, SIZE, b),
                device.memcpy(outgoing, c),
            )

        print(f"{device.info.name}, best of five:")
        for job in (chain, queue, gather):
            best = min([await seconds(job) for _ in range(5)])
            print(f"  {job.__name__:7}{best * 1e3:8.2f} ms")


async def seconds(job: Callable[[], Awaitable[None]]) -> float:
    start = time.perf_counter()
    await job()
    return time.perf_counter() - start


if __name__ == "__main__":
    asyncio.run(main())
