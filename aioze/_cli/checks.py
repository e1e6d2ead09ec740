"""The checks of `aioze selftest`, each of which compares a device's results with NumPy's.

They run in the child process. The command calls the public functions at the end of the file.
"""

import asyncio
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._device.device import Device
from .._device.opening import open_device
from .._discovery.selectors import select
from .._memory.image import Sampler
from .._order.operation import gather
from .._programs.arguments import Local
from .._programs.module import Kernel, Module
from . import pipe_checks, sharing_checks
from .info import facts_of

_SOURCE = """
kernel void advance(global uint *x, uint n) { x[get_global_id(0)] = x[get_global_id(0)] * 3 + n; }
kernel void place(global uint *x) {
    size_t at = (get_global_id(2) * get_global_size(1) + get_global_id(1)) * get_global_size(0);
    x[at + get_global_id(0)] = get_global_id(2) << 16 | get_global_id(1) << 8 | get_global_id(0);
}
kernel void mixed(global float *y, global const float *x, char a, long b, float c, int4 d) {
    y[get_global_id(0)] = x[get_global_id(0)] * c + a + (b >> 33) + d.w;
}
kernel void total(global const uint *x, global uint *sum, local uint *tile) {
    size_t i = get_local_id(0);
    tile[i] = x[get_global_id(0)];
    for (size_t width = get_local_size(0) / 2; width; width /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (i < width) tile[i] += tile[i + width];
    }
    if (!i) atomic_add(sum, tile[0]);
}
"""
_BLEND = """
kernel void blend(read_only image2d_t src, sampler_t sampler, write_only image2d_t dst) {
    int2 at = (int2)(get_global_id(0), get_global_id(1));
    float2 between = (float2)(at.x, at.y + 0.5f) / convert_float2(get_image_dim(src));
    write_imagef(dst, at, read_imagef(src, sampler, between));
}
"""
_DOUBLE = "kernel void third(global double *x) { x[get_global_id(0)] /= 3; }"


class Subject:
    """The open device under test, with the kernels and the random data that the checks share."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._module: Module | None = None
        self._random = np.random.default_rng(0)

    async def kernel(self, name: str) -> Kernel:
        if self._module is None:
            self._module = await self.device.compile(_SOURCE)
        return self._module[name]

    def data(self, *shape: int) -> NDArray[np.uint32]:
        """Return random words. They differ each time, so that stale memory cannot pass a check."""
        return self._random.integers(1, 2**32, shape, np.uint32)


CheckFunction: TypeAlias = Callable[[Subject], Awaitable[None]]


class DeviceCheck(NamedTuple):
    """One line of the report. It is skipped on a device that lacks the aspect that it `needs`."""

    function: CheckFunction
    needs: str | None


CHECKS: dict[str, DeviceCheck] = {}
"""The checks by name, in the order in which they run. A name begins with its group and a colon."""


def _check(name: str, needs: str | None = None) -> Callable[[CheckFunction], CheckFunction]:
    def register(function: CheckFunction) -> CheckFunction:
        CHECKS[name] = DeviceCheck(function, needs)
        return function

    return register


def _expect(got: NDArray[Any], expected: NDArray[Any], what: str) -> None:
    if got.shape != expected.shape:
        raise AssertionError(f"{what}: the shape is {got.shape}, not {expected.shape}")
    if (wrong := np.flatnonzero(got != expected)).size:
        raise AssertionError(
            f"{what}: {wrong.size} of {got.size} elements differ; "
            f"element {wrong[0]} is {got.flat[wrong[0]]}, not {expected.flat[wrong[0]]}"
        )


async def _round_trips(s: Subject, *sizes: int) -> None:
    for size in sizes:
        data = s.data(size // 4 + 1).view(np.uint8)[:size]
        with await s.device.from_host(data) as x:
            _expect(await s.device.to_host(x), data, f"{size} bytes")


@_check("copies: small")
async def _small(s: Subject) -> None:
    await _round_trips(s, 0, 1, 7, 4096, 65537, 256 << 10)


@_check("copies: staged in chunks")
async def _large(s: Subject) -> None:
    await _round_trips(s, (256 << 10) + 1, (36 << 20) + 3)  # The second outgrows the staging.


async def _copy_through(s: Subject, kind: Literal["host", "shared"]) -> None:
    """Copy from one buffer of this kind through device memory into another."""
    data = s.data(300_001)
    start, end = [await s.device.empty(data.shape, data.dtype, kind=kind) for _ in range(2)]
    middle = await s.device.empty(data.shape, data.dtype)
    start.numpy()[:] = data
    await gather(s.device.memcpy(middle, start), s.device.memcpy(end, middle))
    _expect(end.numpy(), data, f"{kind} memory")


@_check("copies: pinned memory", "host_memory")
async def _pinned(s: Subject) -> None:
    await _copy_through(s, "host")


@_check("copies: shared memory", "shared_memory")
async def _shared(s: Subject) -> None:
    await _copy_through(s, "shared")


async def _copy_views(s: Subject, shape: tuple[int, ...], *pairs: tuple[Any, Any]) -> None:
    """For each pair of indices, copy between those views: up, within the device, and down.

    Everything outside the destination's view must stay as it was.
    """
    device = s.device
    for dst_index, src_index in pairs:
        a, b = s.data(*shape), s.data(*shape)
        expected = a.copy()
        expected[dst_index] = b[src_index]
        what = f"{expected[dst_index].shape} of {shape}"
        up, within, source = [await device.from_host(each) for each in (a, a, b)]
        await device.memcpy(up[dst_index], b[src_index])
        _expect(await device.to_host(up), expected, f"upload of {what}")
        await device.memcpy(within[dst_index], source[src_index])
        _expect(await device.to_host(within), expected, f"device copy of {what}")
        await device.memcpy(a[dst_index], source[src_index])
        _expect(a, expected, f"download of {what}")


@_check("copies: at offsets")
async def _offsets(s: Subject) -> None:
    await _copy_views(s, (200_000,), (np.s_[1:18], np.s_[3:20]), (np.s_[5:], np.s_[:-5]))


@_check("copies: 2-D regions")
async def _rows(s: Subject) -> None:
    small, large = (np.s_[2:9, 3:40], np.s_[5:12, 1:38]), (np.s_[1:, 7:], np.s_[:-1, :-7])
    await _copy_views(s, (300, 500), small, large)


@_check("copies: 3-D regions")
async def _boxes(s: Subject) -> None:
    await _copy_views(s, (12, 20, 33), (np.s_[1:9, 2:12, 3:30], np.s_[4:, ::2, :27]))


@_check("copies: strided, reversed")
async def _strided(s: Subject) -> None:
    await _copy_views(s, (40, 60), (np.s_[:, ::3], np.s_[:, 1:41:2]), (np.s_[:], np.s_[::-1, ::-1]))
    data = s.data(400, 300).T
    _expect(await s.device.to_host(await s.device.from_host(data)), data, "a transposed array")


@_check("copies: overlapping")
async def _overlapping(s: Subject) -> None:
    data = s.data(100_000)
    x = await s.device.from_host(data)
    await s.device.memcpy(x[10:], x[:-10])
    _expect(await s.device.to_host(x), np.concatenate([data[:10], data[:-10]]), "a shift")


@_check("copies: file-backed")
async def _mapped(s: Subject) -> None:
    data = s.data(5000)
    with tempfile.TemporaryFile() as file:
        mapped = np.memmap(file, data.dtype, "w+", shape=data.shape)
        await s.device.memcpy(mapped, await s.device.from_host(data))
        _expect(mapped, data, "a download")
        _expect(await s.device.to_host(await s.device.from_host(mapped)), data, "an upload")


async def _fill(s: Subject, dtype: str, value: Any, shape: tuple[int, ...], index: Any) -> None:
    """Fill one view of a buffer. Everything outside the view must stay as it was."""
    expected = (s.data(*shape) % 100).astype(dtype)
    x = await s.device.from_host(expected)
    await s.device.fill(x[index], value)
    expected[index] = value
    _expect(await s.device.to_host(x), expected, f"{expected[index].shape} of {expected.dtype}")


@_check("fills: 1 to 16 bytes")
async def _patterns(s: Subject) -> None:
    for dtype, value in {"u1": 201, "i2": -300, "f4": 1.1, "i8": -(3**30), "c16": 0.1j}.items():
        for size in (9, 100_003):
            await _fill(s, dtype, value, (size,), np.s_[1:-1])


@_check("fills: zeros, strided")
async def _odd_fills(s: Subject) -> None:
    await _fill(s, "u4", 0, (500_000,), np.s_[:])
    await _fill(s, "u4", 123_456, (50, 70), np.s_[3:40:2, 5:60])


@_check("fills: a long run")
async def _many_fills(s: Subject) -> None:
    values = s.data(300)  # more fills than a lane holds at once, or keeps patterns for
    x = await s.device.zeros((300, 16), np.uint32)
    await gather(*(s.device.fill(x[i], value) for i, value in enumerate(values)))
    _expect(await s.device.to_host(x), values[:, None].repeat(16, 1), "a fill for each row")


@_check("kernels: grids")
async def _grids(s: Subject) -> None:
    for size in ((251, 1, 1), (64, 6, 1), (13, 7, 5)):
        x = await s.device.zeros(size[::-1], np.uint32)
        await s.device.launch(await s.kernel("place"), size, x)
        k, j, i = np.indices(x.shape)
        _expect(await s.device.to_host(x), k << 16 | j << 8 | i, f"the grid {size}")


@_check("kernels: arguments")
async def _arguments(s: Subject) -> None:
    data = (s.data(1000) % 4096).astype(np.float32)  # No float is rounded for these.
    x, y = await s.device.from_host(data), await s.device.zeros(990, np.float32)
    vector = np.array([1, 2, 3, 40], np.int32)
    await s.device.launch(await s.kernel("mixed"), 990, y, x[10:], -5, 700 << 33, 0.5, vector)
    _expect(await s.device.to_host(y), data[10:] * 0.5 + 735, "scalars, a vector and a view")


@_check("kernels: local memory, atomics")
async def _reduction(s: Subject) -> None:
    data = s.data(64 * 500)
    x, total = await s.device.from_host(data), await s.device.zeros(1, np.uint32)
    await s.device.launch(await s.kernel("total"), x.size, x, total, Local(64 * 4), group=64)
    _expect(await s.device.to_host(total), data.sum(dtype=np.uint32, keepdims=True), "a sum")


@_check("kernels: shared memory", "shared_memory")
async def _on_shared(s: Subject) -> None:
    expected = s.data(50_000)
    x = await s.device.from_host(expected, kind="shared")
    for n in range(3):
        await s.device.launch(await s.kernel("advance"), x.size, x, n)
        x.numpy()[:] += 1
        expected = expected * 3 + n + 1
    _expect(x.numpy(), expected, "turns of the host and the device")


@_check("kernels: double", "fp64")
async def _double(s: Subject) -> None:
    data = s.data(1000).astype(np.float64)
    x = await s.device.from_host(data * 3)
    await s.device.launch((await s.device.compile(_DOUBLE))["third"], x.size, x)
    _expect(await s.device.to_host(x), data, "a division")


@_check("images: copies, samplers", "images")
async def _images(s: Subject) -> None:
    device = s.device
    pixels = s.data(40, 64, 4).astype(np.uint8) & 0xFE  # even, so that their halves are exact
    src = await device.image(pixels.shape, np.uint8, normalized=True)
    dst = await device.image(pixels.shape, np.uint8, normalized=True)
    device.memcpy(src[:, :30], pixels[:, :30])
    device.memcpy(src[:, 30:], (await device.from_host(pixels))[:, 30:])
    _expect(await device.to_host(src), pixels, "an image that was copied in two boxes")
    kernel = (await device.compile(_BLEND))["blend"]
    # The kernel samples halfway between each pixel and its left neighbour. It may be off by one.
    pad_modes: Any = {"clamp_to_edge": "edge", "clamp": "constant", "repeat": "wrap"}
    for address, pad_mode in pad_modes.items():
        device.launch(kernel, (64, 40), src, Sampler("linear", address, True), dst)
        halves = np.pad(pixels // 2, ((0, 0), (1, 0), (0, 0)), pad_mode)
        error = await device.to_host(dst) - (halves[:, 1:] + halves[:, :-1].astype(int))
        _expect(error * (abs(error) > 1), np.zeros_like(error), f"the error with {address}")


@_check("ordering: hazards")
async def _hazards(s: Subject) -> None:
    device = s.device
    advance = await s.kernel("advance")
    expected = s.data(100_000)
    x, y = await device.from_host(expected), await device.empty(expected.shape, np.uint32)
    downloads = []
    for n in range(8):  # Nothing is awaited, and each command may be on another engine.
        part = s.data(30_000)
        device.memcpy(x[:30_000], part)
        device.launch(advance, x.size, x, n)
        device.memcpy(y, x)
        device.fill(x[50_000:], n)
        expected = np.concatenate([part, expected[30_000:]]) * 3 + n
        downloads.append((device.to_host(y), expected.copy()))
        expected[50_000:] = n
    for n, (download, expected_then) in enumerate(downloads):
        _expect(await download, expected_then, f"round {n}")


@_check("ordering: a long queue")
async def _queue(s: Subject) -> None:
    advance = await s.kernel("advance")
    expected = s.data(256)
    queue = s.device.queue()
    x = await s.device.from_host(expected)
    for n in range(600):  # That is enough to use every event of the lane's ring again.
        queue.launch(advance, x.size, x, n)
        expected = expected * 3 + n
    await queue.drain()
    _expect(await s.device.to_host(x), expected, "600 launches")


@_check("ordering: events, host tasks")
async def _host_tasks(s: Subject) -> None:
    device = s.device
    data = s.data(1000)
    gate = device.event()
    x, host = await device.from_host(data), np.zeros_like(data)
    held = device.memcpy(host, x, after=[gate])
    device.call(np.invert, host, host)
    device.memcpy(x, host)
    await device.to_host(await device.zeros(4, np.uint32))  # Other work passes them meanwhile.
    _expect(host, np.zeros_like(data), "before the event")
    gate.set()
    await gather(held, device.barrier())
    _expect(await device.to_host(x), ~data, "after the event")


@_check("ordering: tasks, priorities")
async def _tasks(s: Subject) -> None:
    advance = await s.kernel("advance")
    priorities: Any = ["normal", "low", "high"] if s.device.info.has("priority") else ["normal"]

    async def work(n: int) -> None:
        queue = s.device.queue(priority=priorities[n % len(priorities)])
        data = s.data(20_000 * (n + 1))
        x = await s.device.from_host(data)
        queue.launch(advance, x.size, x, n)
        _expect(await queue.to_host(x), data * 3 + n, f"task {n}")

    await asyncio.gather(*map(work, range(9)))


@_check("graphs: replays, updates")
async def _graphs(s: Subject) -> None:
    advance = await s.kernel("advance")
    data, out = s.data(2000), s.data(2000)
    x, y = [await s.device.empty(2000, np.uint32) for _ in range(2)]
    graph = s.device.graph()
    graph.memcpy(x, data)
    first = graph.launch(advance, x.size, x, 1)
    graph.memcpy(y, x)
    graph.fill(y[:100], 77_777)
    graph.launch(advance, y.size, y, 2)
    graph.memcpy(out, y)
    # A graph uses an encoded list only after some replays, and again only some after an update.
    for replay in range(8):
        if replay == 4:
            first.update(advance, x.size, x, 9)
        data[:] = s.data(2000)
        await graph.replay()
        expected = data * 3 + (1 if replay < 4 else 9)
        expected[:100] = 77_777
        _expect(out, expected * 3 + 2, f"replay {replay}")


@_check("sharing: memory, semaphores", "sharing")
async def _sharing(s: Subject) -> None:
    data = s.data(300_001)
    _expect(await sharing_checks.through_another_process(s.device, data), data, "another process")


@_check("sharing: an import", "sharing")
async def _importing(s: Subject) -> None:
    data = s.data(300_001)
    _expect(await sharing_checks.through_a_descriptor(s.device, data), data, "imported memory")


@_check("ordering: a recorded queue")
async def _recorded(s: Subject) -> None:
    advance = await s.kernel("advance")
    data = s.data(2000)
    queue = s.device.queue()
    x = await s.device.from_host(data)
    with queue.record() as graph:
        for n in 1, 2:
            queue.launch(advance, x.size, x, n)
    for replay in range(3):
        _expect(await s.device.to_host(x), data, f"before replay {replay}")
        await graph.replay()
        data = data * 9 + 5


@_check("kernels: clusters", "clusters")
async def _clusters(s: Subject) -> None:
    _expect(*await pipe_checks.in_clusters(s.device), "the groups' ranks")


@_check("pipes: from many work-items", "host_pipes")
async def _pipes(s: Subject) -> None:
    _expect(*await pipe_checks.from_many_items(s.device, s.data(5120)), "the sorted items")


@_check("pipes: live, both ways", "live_pipes")
async def _live_pipes(s: Subject) -> None:
    _expect(*await pipe_checks.through_a_running_kernel(s.device, s.data(64)), "the answers")


_subject: Subject | None = None


async def identify(selector: str | None) -> dict[str, Any]:
    """Return the facts of the selected device, without those that would identify the machine."""
    info = select(selector)
    private = "uuid", "pci_address"
    return {name: value for name, value in facts_of(info).items() if name not in private} | {
        "lists": "immediate" if info._hardware.trusts_immediate_lists else "regular",
        "libraries": _loaded_drivers(),
    }


def _loaded_drivers() -> list[str]:
    """Return the file names of the drivers' loaded libraries, which end with their versions."""
    names = {Path(line).name for line in Path("/proc/self/maps").read_text().splitlines()}
    return sorted(name for name in names if name.startswith(("libze_", "libigd", "libcuda.")))


async def open_(selector: str, lists: Literal["immediate", "regular"]) -> None:
    global _subject
    _subject = Subject(await open_device(selector, lists=lists, serial=False))


async def run(name: str) -> None:
    assert _subject is not None
    await CHECKS[name].function(_subject)
    await _subject.device.drain()


async def close() -> None:
    assert _subject is not None
    await _subject.device.aclose()
