"""ResNet-50 and `enqueue` on an NVIDIA GPU, beside PyTorch written by hand."""

import argparse
import asyncio
import statistics
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import perf_counter
from typing import Any, TypeAlias

import numpy as np
import torch
import torchvision
from numpy.typing import NDArray

import aioze

Job: TypeAlias = Callable[[], Awaitable[Any]]
Forward: TypeAlias = Callable[[torch.Tensor], torch.Tensor]

IN_FLIGHT = 4
BATCH_SIZES = 1, 32


class CapturedGraph:
    """A CUDA graph of upload, model and download, with its own stream and pinned memory."""

    def __init__(self, forward: Forward, example: NDArray[Any]) -> None:
        self._stream, self._graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        images = torch.from_numpy(example).pin_memory()
        self._on_gpu = images.cuda()
        scores = forward(self._on_gpu).cpu().pin_memory()
        with torch.cuda.graph(self._graph, stream=self._stream):
            self._on_gpu.copy_(images, non_blocking=True)
            scores.copy_(forward(self._on_gpu), non_blocking=True)
        self._images, self._scores = images.numpy(), scores.numpy()

    def run(self, batch: NDArray[Any]) -> Any:
        self._images[...] = batch
        with torch.cuda.stream(self._stream):
            self._graph.replay()
        self._stream.synchronize()
        return self._scores.copy()


def graphs_in_threads(forward: Forward, batch: NDArray[Any]) -> Job:
    """Return the job as written by hand: each call takes an idle graph, and runs it in a thread."""
    idle: asyncio.Queue[CapturedGraph] = asyncio.Queue()
    for _ in range(IN_FLIGHT):
        idle.put_nowait(CapturedGraph(forward, batch))

    async def job() -> Any:
        graph = await idle.get()
        try:
            return await asyncio.to_thread(graph.run, batch)
        finally:
            idle.put_nowait(graph)

    return job


def eager(forward: Forward, batch: NDArray[Any]) -> Any:
    return forward(torch.from_numpy(batch).cuda()).cpu().numpy()


async def time_each(job: Job, tasks: int, seconds: float) -> float:
    """Repeat a job in that many tasks, and return the seconds for one.

    With one task that is the median latency. With more, it is the whole time over the count.
    """
    times: list[float] = []

    async def client() -> None:
        while (began := perf_counter()) < start + seconds:
            await job()
            times.append(perf_counter() - began)

    start = perf_counter()
    await asyncio.gather(*(client() for _ in range(tasks)))
    return statistics.median(times) if tasks == 1 else (perf_counter() - start) / len(times)


async def compare(title: str, jobs: dict[str, Job], tasks: int, seconds: float) -> None:
    """Time the jobs and print their medians. They take turns, so that no drift favours one."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(5):
        for name, job in jobs.items():
            times[name].append(await time_each(job, tasks, seconds / 5))
    medians = {name: statistics.median(each) for name, each in times.items()}
    print(title, flush=True)
    for name, median in medians.items():
        print(f"  {name:32}{median * 1e3:9.3f} ms {median / medians['aioze']:6.2f}x", flush=True)


async def resnet(device: aioze.Device, seconds: float) -> None:
    net = torchvision.models.resnet50().eval().requires_grad_(False)
    net = net.to("cuda", torch.float16, memory_format=torch.channels_last)

    def forward(images: torch.Tensor) -> torch.Tensor:
        return net(images.permute(0, 3, 1, 2).half() / 255).float()

    example = np.zeros((1, 224, 224, 3), np.uint8)
    began = perf_counter()
    model = await device.capture(forward, example, batch_sizes=BATCH_SIZES)
    print(f"{model} after {perf_counter() - began:.1f} s")
    for size in BATCH_SIZES:
        batch = np.random.default_rng(size).integers(0, 256, (size, 224, 224, 3), np.uint8)
        jobs: dict[str, Job] = {
            "aioze": partial(device.apply, model, batch),
            "graphs, streams and threads": graphs_in_threads(forward, batch),
            "to_thread and eager PyTorch": partial(asyncio.to_thread, eager, forward, batch),
        }
        expected = eager(forward, batch)
        for name, job in jobs.items():
            for scores in await asyncio.gather(*(job() for _ in range(2 * IN_FLIGHT))):
                error = np.linalg.norm(scores - expected) / np.linalg.norm(expected)
                assert error < 1e-3, f"{name} is wrong by {error}"
        await compare(f"ResNet-50, batch of {size}, alone", jobs, 1, seconds)
        await compare(
            f"ResNet-50, batch of {size}, {IN_FLIGHT} in flight", jobs, IN_FLIGHT, seconds
        )


async def enqueue(device: aioze.Device, seconds: float) -> None:
    stream = torch.cuda.Stream()
    empty: dict[str, Job] = {
        "aioze": partial(device.enqueue, int),  # `int()` is the cheapest function to call.
        "to_thread and synchronize": partial(asyncio.to_thread, stream.synchronize),
    }
    await compare("an empty function, alone", empty, 1, seconds)
    await compare(f"an empty function, {IN_FLIGHT} in flight", empty, IN_FLIGHT, seconds)

    data = np.random.default_rng(0).random(16384, np.float32)
    x, y = await device.from_host(data), await device.from_host(data)

    def sort(x: aioze.Buffer, y: aioze.Buffer) -> None:
        torch.from_dlpack(y).copy_(torch.from_dlpack(x).sort().values)

    def chain() -> Awaitable[Any]:
        device.memcpy(x, data)
        device.enqueue(sort, x.readonly(), y)
        return device.to_host(y)

    def by_hand() -> Any:
        with torch.cuda.stream(stream):
            return torch.from_numpy(data).cuda().sort().values.cpu().numpy()

    jobs: dict[str, Job] = {"aioze": chain, "to_thread": partial(asyncio.to_thread, by_hand)}
    for job in jobs.values():
        assert (await job() == np.sort(data)).all()
    await compare("64 KiB up, PyTorch's sort, and down", jobs, 1, seconds)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1, help="for each figure")
    args = parser.parse_args()
    # cuDNN plans anew in each thread. With so few threads, the check of the results warms them all.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(IN_FLIGHT))
    async with aioze.open_device("cuda:0") as device:
        print(f"{device.info.name}, PyTorch {torch.__version__}")
        await resnet(device, args.seconds)
        await enqueue(device, args.seconds)


if __name__ == "__main__":
    asyncio.run(main())
