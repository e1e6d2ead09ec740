"""The workloads that move data."""

import time
from functools import partial

import numpy as np

from .._memory.buffer import Buffer
from .arena import Arena, Entry, check, timed
from .contender import Contender, Words
from .floor import Step

KIB, MIB = 1 << 10, 1 << 20
LARGE = 256 * MIB
SIZES = [4 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB, LARGE, 1024 * MIB]


def size_name(nbytes: int) -> str:
    return f"{nbytes // MIB} MiB" if nbytes >= MIB else f"{nbytes // KIB} KiB"


def pattern(nbytes: int) -> Words:
    words = np.arange(nbytes // 4, dtype=np.uint32)
    words *= 2654435761
    return words


async def _both_ways(arena: Arena, contenders: list[Contender], nbytes: int, pinned: bool) -> None:
    data, count = pattern(nbytes), arena.pick(max(1, min(200, 16 * MIB // nbytes)), 1)
    ups, downs, checks = [], [], []
    shared = np.zeros_like(data)  # Pageable arrays serve every library, and a gibibyte is dear.
    for contender in contenders:
        source, target = data, shared
        if pinned:
            source, target = await contender.pinned(nbytes), await contender.pinned(nbytes)
            source[:] = data
        channel, buffer = contender.channel(), await contender.zeros(nbytes)
        upload = partial(channel.upload, buffer, source, pinned)
        download = partial(channel.download, target, buffer, pinned)
        ups.append(Entry(contender.name, contender.role, timed(upload, count)))
        downs.append(Entry(contender.name, contender.role, timed(download, count)))
        checks.append((contender.name, download, target))
    if pinned:
        host = await arena.device.from_host(data, kind="host")
        there = await arena.ours.zeros(nbytes)
        ups.append(arena.on_floor([Step.copy(there, host)], count))
        downs.append(arena.on_floor([Step.copy(host, there)], count))
    rounds, kind = 8 if nbytes <= LARGE else 2, "pinned" if pinned else "NumPy"
    for direction, entries in (("upload", ups), ("download", downs)):
        title = f"{size_name(nbytes)} {kind} {direction}"
        await arena.measure(f"{kind.lower()}-{direction}-{nbytes}", title, entries, rounds)
    for name, download, target in checks:
        target[:] = 0
        await download()
        check(np.array_equal(target, data), f"{name} copied {size_name(nbytes)} wrongly")
    if pinned:
        check(np.array_equal(await arena.device.to_host(there), data), "the floor's copy")


async def pageable(arena: Arena) -> None:
    for nbytes in arena.pick(SIZES, [4 * KIB, MIB]):
        if 16 * nbytes <= arena.device.info.total_memory:
            able = [each for each in arena.contenders if nbytes <= each.max_pageable]
            await _both_ways(arena, able, nbytes, pinned=False)


async def pinned(arena: Arena) -> None:
    await _both_ways(arena, arena.contenders, arena.pick(LARGE, MIB), pinned=True)


async def overlap(arena: Arena) -> None:
    """Upload, compute and download, each stage about as long as the others."""
    device, kernel = arena.device, arena.ours.work_kernel
    nbytes, items = arena.pick((32 * MIB, 48), (MIB, 4))
    data = pattern(nbytes)
    sources = [await device.from_host(data, kind="host") for _ in range(items)]
    targets = [await device.zeros(data.shape, data.dtype, kind="host") for _ in range(items)]
    buffers = [await arena.ours.zeros(nbytes) for _ in range(items)]
    copies = [Step.copy(buffers[0], sources[0]), Step.copy(targets[0], buffers[1])]
    rounds = await arena.rounds_for(min(arena.floor.time(copies, 3, 8)) / 8)

    async def item(x: Buffer, source: Buffer, target: Buffer) -> None:
        await device.memcpy(x, source)
        await device.launch(kernel, 1, x, rounds)
        await device.memcpy(target, x)

    async def ours() -> list[float]:
        start = time.perf_counter()
        await arena.together(map(item, buffers, sources, targets))
        return [(time.perf_counter() - start) / items]

    async def floor() -> list[float]:
        """The three stages at once on unrelated memory, which the slowest of them paces."""
        steps = [*copies, Step.work(buffers[2], rounds)]
        return [seconds / items for seconds in arena.floor.time(steps, 1, items)]

    entries = [Entry("C floor", "floor", floor), Entry("aioze", "aioze", ours)]
    title = f"upload, compute and download {items} items of {size_name(nbytes)}: time for each"
    await arena.measure("overlap", title, entries, 6)
    for target in targets:
        words = target.numpy()
        check(words[0] == data[0] + 1 and np.array_equal(words[2:], data[2:]), "an item's data")


async def bystander(arena: Arena) -> None:
    """A small download, on an idle device and beside a long kernel and its pending download."""
    device, data = arena.device, pattern(4 * KIB)
    small, busy = await device.from_host(data), await arena.ours.zeros(4 * KIB)
    rounds, out = await arena.rounds_for(arena.pick(0.2, 0.02)), np.zeros_like(data)
    download = timed(partial(device.memcpy, out, small), arena.pick(200, 5))

    async def beside() -> list[float]:
        arena.ours.work(busy, rounds)
        its_own = device.to_host(busy)
        seconds = await download()
        await its_own
        return seconds

    entries = [Entry("aioze, idle", "aioze", download), Entry("aioze, beside it", "aioze", beside)]
    title = "a 4 KiB download beside a long kernel and its download"
    batches = await arena.measure("bystander", title, entries, 5)
    check(np.array_equal(out, data), "the small download")
    check((await device.to_host(busy))[0] == batches, "the long kernel's count")
