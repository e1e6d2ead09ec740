"""Feed a PyTorch model from aioze's staged uploads, without ever blocking the event loop.

    python examples/torch_feed.py

PyTorch's own `tensor.cuda()` blocks its caller while it copies pageable memory, and `.cpu()` until
the model has finished. Here aioze moves the data both ways, and PyTorch only queues kernels. While
one batch is in the model, the next ones are uploaded. It runs on an NVIDIA GPU or on the CPU.
"""

import argparse
import asyncio
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import aioze
from aioze.serving import pipeline

FEATURES, HIDDEN, CLASSES = 1024, 2048, 10

Model = Callable[[Any], Any]


def build_model(where: str) -> Model:
    torch.manual_seed(0)
    layers = torch.nn.Linear(FEATURES, HIDDEN), torch.nn.ReLU(), torch.nn.Linear(HIDDEN, CLASSES)
    model: Model = torch.nn.Sequential(*layers).requires_grad_(False).to(where)
    return model


async def infer(device: aioze.Device, model: Model, batch: NDArray[Any]) -> NDArray[Any]:
    with await device.from_host(batch) as inputs:
        # `call` uses a thread. A model's Python takes time, and its first call loads libraries.
        scores = await device.call(lambda buffer: model(torch.from_dlpack(buffer)), inputs)
        # `from_dlpack` waits for PyTorch's kernels without blocking the loop.
        with await device.from_dlpack(scores) as outputs:
            return await device.to_host(outputs)


async def watch_loop(delays: list[float]) -> None:
    """Note how late the loop is for a task that wants to run every millisecond."""
    while True:
        began = time.perf_counter()
        await asyncio.sleep(0.001)
        delays.append(time.perf_counter() - began - 0.001)


async def main(count: int, rows: int) -> None:
    random = np.random.default_rng(0)
    batches = [random.random((rows, FEATURES), np.float32) for _ in range(count)]
    async with aioze.open_device("cuda" if torch.cuda.is_available() else "cpu") as device:
        where = device.info.id if torch.cuda.is_available() else "cpu"
        model = await device.call(build_model, where)
        await infer(device, model, batches[0])  # warms PyTorch up

        delays: list[float] = []
        watcher = asyncio.create_task(watch_loop(delays))
        began = time.perf_counter()
        async with pipeline(lambda batch: infer(device, model, batch), batches) as results:
            scores = [each async for each in results]
        seconds = time.perf_counter() - began
        watcher.cancel()

    for batch, found in zip(batches, scores, strict=True):
        expected = model(torch.from_numpy(batch).to(where)).cpu().numpy()
        np.testing.assert_allclose(found, expected, atol=1e-4)
    print(f"{count} batches of {batches[0].nbytes / 2**20:g} MiB on {device.info.name}")
    print(f"{seconds:.3f} s; the loop was at most {max(delays, default=0) * 1e3:.1f} ms late")
    print("The scores match PyTorch's own.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--batches", type=int, default=16)
    parser.add_argument("--rows", type=int, default=4096, help="in each batch")
    options = parser.parse_args()
    if min(options.batches, options.rows) < 1:
        parser.error("--batches and --rows are at least 1")
    asyncio.run(main(options.batches, options.rows))
