"""The workloads that move data."""

import time
from functools import partial

import numpy as np

from .._memory.buffer import Buffer
from .arena import Arena, Case, check, timed
from .contender import Contender, Words
from .floor import FloorStep

KIB, MIB = 1 << 10, 1 << 20
LARGE = 256 * MIB
SIZES = [4 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB, LARGE, 1024 * MIB]


def size_name(nbytes: int) -> str:
    return f"{nbytes // MIB} MiB" if nbytes >= MIB else f"{nbytes // KIB} KiB"


def pattern(nbytes: int) -> Words:
    """Return words that all differ, so that a misplaced part of a copy shows."""
    words = np.arange(nbytes // 4, dtype=np.uint32)
    words *= 2654435761  # Any odd factor keeps them distinct.
    return words


async def _both_ways(arena: Arena, contenders: list[Contender], nbytes: int, pinned: bool) -> None:
    """Measure uploads and downloads of one size, and then check the data of each contender."""
    data = pattern(nbytes)
    count = arena.pick(max(1, min(200, 16 * MIB // nbytes)), 1)
    uploads, downloads, checks = [], [], []
    shared = np.zeros_like(data)  # One pageable array serves all contenders, to save memory.
    for contender in contenders:
        source, target = data, shared
        if pinned:
            source, target = await contender.pinned(nbytes), await contender.pinned(nbytes)
            source[:] = data
        client, buffer = contender.client(), await contender.zeros(nbytes)
        upload = partial(client.upload, buffer, source, pinned)
        download = partial(client.download, target, buffer, pinned)
        uploads.append(Case(contender.name, contender.role, timed(upload, count)))
        downloads.append(Case(contender.name, contender.role, timed(download, count)))
        checks.append((contender.name, download, target))
    if pinned:
        host = await arena.device.from_host(data, kind="host")
        on_device = await arena.ours.zeros(nbytes)
        uploads.append(arena.floor_case([FloorStep.copy(on_device, host)], count))
        downloads.append(arena.floor_case([FloorStep.copy(host, on_device)], count))
    rounds = 8 if nbytes <= LARGE else 2
    kind = "pinned" if pinned else "NumPy"
    for direction, cases in (("upload", uploads), ("download", downloads)):
        title = f"{size_name(nbytes)} {kind} {direction}"
        await arena.measure(f"{kind.lower()}-{direction}-{nbytes}", title, cases, rounds)
    for name, download, target in checks:
        target[:] = 0
        await download()
        check(np.array_equal(target, data), f"{name} copied {size_name(nbytes)} wrongly")
    if pinned:
        check(np.array_equal(await arena.device.to_host(on_device), data), "the floor's copy")


async def pageable(arena: Arena) -> None:
    for nbytes in arena.pick(SIZES, [4 * KIB, MIB]):
        if 16 * nbytes <= arena.device.info.total_memory:
            capable = [each for each in arena.contenders if nbytes <= each.max_pageable]
            await _both_ways(arena, capable, nbytes, pinned=False)


async def pinned(arena: Arena) -> None:
    await _both_ways(arena, arena.contenders, arena.pick(LARGE, MIB), pinned=True)


async def overlap(arena: Arena) -> None:
    """Time many items that are uploaded, computed on and downloaded, in stages of equal length."""
    device, kernel = arena.device, arena.ours.work_kernel
    nbytes, items = arena.pick((32 * MIB, 48), (MIB, 4))
    data = pattern(nbytes)
    sources = [await device.from_host(data, kind="host") for _ in range(items)]
    targets = [await device.zeros(data.shape, data.dtype, kind="host") for _ in range(items)]
    buffers = [await arena.ours.zeros(nbytes) for _ in range(items)]
    copies = [FloorStep.copy(buffers[0], sources[0]), FloorStep.copy(targets[0], buffers[1])]
    iterations = await arena.iterations_for(min(arena.floor.time(copies, 3, 8)) / 8)

    async def item(x: Buffer, source: Buffer, target: Buffer) -> None:
        await device.memcpy(x, source)
        await device.launch(kernel, 1, x, iterations)
        await device.memcpy(target, x)

    async def ours() -> list[float]:
        start = time.perf_counter()
        await arena.together(map(item, buffers, sources, targets))
        return [(time.perf_counter() - start) / items]

    async def floor() -> list[float]:
        """Run the three stages at once on unrelated memory, so that the slowest sets the pace."""
        steps = [*copies, FloorStep.work(buffers[2], iterations)]
        return [seconds / items for seconds in arena.floor.time(steps, 1, items)]

    cases = [Case("C floor", "floor", floor), Case("aioze", "aioze", ours)]
    title = f"upload, compute and download {items} items of {size_name(nbytes)}: time for each"
    await arena.measure("overlap", title, cases, 6)
    for target in targets:
        words = target.numpy()
        check(words[0] == data[0] + 1 and np.array_equal(words[2:], data[2:]), "an item's data")


async def bystander(arena: Arena) -> None:
    """Time a small download, alone and beside a long kernel that another download waits for."""
    device, data = arena.device, pattern(4 * KIB)
    small, busy = await device.from_host(data), await arena.ours.zeros(4 * KIB)
    iterations = await arena.iterations_for(arena.pick(0.2, 0.02))
    out = np.zeros_like(data)
    download = timed(partial(device.memcpy, out, small), arena.pick(200, 5))

    async def beside() -> list[float]:
        arena.ours.work(busy, iterations)
        waiting_download = device.to_host(busy)
        seconds = await download()
        await waiting_download
        return seconds

    cases = [Case("aioze, idle", "aioze", download), Case("aioze, beside it", "aioze", beside)]
    title = "a 4 KiB download beside a long kernel and its download"
    rounds_run = await arena.measure("bystander", title, cases, 5)
    check(np.array_equal(out, data), "the small download")
    check((await device.to_host(busy))[0] == rounds_run, "the long kernel's count")
