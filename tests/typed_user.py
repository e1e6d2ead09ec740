"""What users write, for a strict type checker to read. It has no cast, and it is never run.

An ignore marks a mistake that both mypy and pyright must find: one that is not needed is an error.
"""

import asyncio
from pathlib import Path
from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import aioze
from aioze.serving import Batcher

Floats = NDArray[np.float32]


@aioze.fuse
def scaled(x: Floats, factor: float) -> Floats:
    return x * np.float32(factor)


def forward(images: Floats) -> Floats:
    return -images


async def launches(device: aioze.Device) -> None:
    module = assert_type(await device.compile(Path("add.cl"), options=["-DN=4"]), aioze.Module)
    x = assert_type(await device.from_host(np.arange(4, dtype=np.float32)), aioze.Buffer)
    with await device.zeros((4, 4), np.float32) as y, await device.empty_like(x) as z:
        size = aioze.grid(y.shape, group=(2, 2))
        launch = device.launch(module["add"], size, y, z, 1.5, aioze.Local(64), group=(2, 2))
        assert_type(launch, aioze.Operation[None])
        assert_type(await device.to_host(y.T[0, ::2], after=[launch]), NDArray[Any])
        assert_type([row.reshape(2, -1) for row in y], list[aioze.Buffer])
    assert_type(await device.call(lambda: 1), int)
    assert_type(await asyncio.create_task(device.to_host(x).wait()), NDArray[Any])
    await aioze.gather(device.fill(x, 0), device.queue(priority="high").to_host(x))
    await asyncio.gather(device.fill(x, 0), device.to_host(x))
    await device.empty(4, "i4", kind="pinned")  # type: ignore[arg-type]
    device.launch("add", 4, x)  # type: ignore[arg-type]


async def service(device: aioze.Device) -> None:
    example = np.zeros((1, 8), np.float32)
    model = await device.capture(forward, example, library="numpy", batch_sizes=(1, 8))
    assert_type(model, aioze.Model)

    async def infer(items: list[Floats]) -> list[int]:
        x = await device.empty((len(items), 8), np.float32)
        device.apply(scaled, np.stack(items), 2.0, out=x)
        scores: Floats = await device.apply(model, x)
        return [int(row.argmax()) for row in scores]

    async def rows(items: list[Floats]) -> Floats:
        scores: Floats = await device.apply(model, np.stack(items))
        return scores

    async with Batcher(infer, max_size=8, max_wait=0.001) as batcher:
        assert_type(await batcher(example[0]), int)
        await batcher("text")  # type: ignore[arg-type]
    async with Batcher(rows, max_size=8) as of_rows:
        print(await of_rows(example[0]))
    values, indices = aioze.top_k(scaled(example, 2.0), 5)
    print(values, indices)


async def graphs(device: aioze.Device, kernel: aioze.Kernel, x: aioze.Buffer) -> None:
    graph = device.graph()
    node = assert_type(graph.fill(x, 1), aioze.Node)
    graph.launch(kernel, len(x), x, after=[node])
    node.update(x, 2)
    queue = device.queue()
    with queue.record() as recorded:
        queue.launch(kernel, x.size, x)
    await recorded.replay(after=[graph.replay()])


async def main() -> None:
    async with aioze.open_device("gpu", guard=True, profile=True) as device:
        assert_type(device, aioze.Device)
        with aioze.tracing.Trace(device) as trace:
            await launches(device)
        trace.save_svg("trace.svg")
        await aioze.files.save("x.npy", await aioze.files.load(device, "x.npy"))
    device = assert_type(await aioze.open_device(aioze.devices()[0]), aioze.Device)
    assert_type(aioze.__version__ + device.info.name, str)
    await device.aclose()


def script() -> None:
    with aioze.blocking.open_device("cpu", memory_limit=1) as device, device.reserve(1):
        x = assert_type(device.zeros(4, "i4", kind="host"), aioze.Buffer)
        assert_type(device.zeros_like(x), aioze.Buffer)
        module = assert_type(device.compile(""), aioze.blocking.Module)
        assert_type(device.link(module).native_binary(), bytes)
        event, queue = device.event(), device.queue(fallback=device.queue())
        queue.launch(module["k"], 4, x, group=2, after=[event])
        assert_type(queue.to_host(x), NDArray[Any])
        assert_type(device.call(lambda: 1), int)
        assert_type(device.native(lambda handle: "text"), str)
        assert_type(device.enqueue(forward, x), Floats)
        device.apply(scaled, x, 2.0, out=x)
        assert_type(device.capture(forward, x, library="numpy"), aioze.Model)
        assert_type(device.stats(), aioze.Stats)
        assert_type(event.withdraw(), bool)
        graph = device.graph()
        assert_type(graph.fill(x, 1), aioze.blocking.Node)
        graph.replay(after=[event])
        device.zeros(4, "i4", kind="pinned")  # type: ignore[arg-type]
        device.memcpy(x)  # type: ignore[call-arg]
        aioze.blocking.open_device(limit=1)  # type: ignore[call-arg]
        print(aioze.blocked)  # type: ignore[attr-defined]
