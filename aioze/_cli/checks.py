"""The checks of `aioze selftest`, each against NumPy. They run in the child process."""

import asyncio
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Literal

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
    """An open device, and what the checks share."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._module: Module | None = None
        self._random = np.random.default_rng(0)

    async def kernel(self, name: str) -> Kernel:
        if self._module is None:
            self._module = await self.device.compile(_SOURCE)
        return self._module[name]

    def data(self, *shape: int) -> NDArray[np.uint32]:
        """Never the same twice, so that stale memory cannot pass."""
        return self._random.integers(1, 2**32, shape, np.uint32)


Check = Callable[[Subject], Awaitable[None]]
CHECKS: dict[str, tuple[Check, str | None]] = {}
"""By name, each with the aspect that it needs."""


def _check(name: str, needs: str | None = None) -> Callable[[Check], Check]:
    def register(function: Check) -> Check:
        CHECKS[name] = function, needs
        return function

    return register


def _same(got: NDArray[Any], expected: NDArray[Any], what: str) -> None:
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
            _same(await s.device.to_host(x), data, f"{size} bytes")


@_check("copies: small")
async def _small(s: Subject) -> None:
    await _round_trips(s, 0, 1, 7, 4096, 65537, 256 << 10)


@_check("copies: staged in chunks")
async def _large(s: Subject) -> None:
    await _round_trips(s, (256 << 10) + 1, (36 << 20) + 3)  # more than the ring holds


async def _through(s: Subject, kind: Literal["host", "shared"]) -> None:
    data = s.data(300_001)
    start, end = [await s.device.empty(data.shape, data.dtype, kind=kind) for _ in range(2)]
    middle = await s.device.empty(data.shape, data.dtype)
    start.numpy()[:] = data
    await gather(s.device.memcpy(middle, start), s.device.memcpy(end, middle))
    _same(end.numpy(), data, f"{kind} memory")


@_check("copies: pinned memory", "host_memory")
async def _pinned(s: Subject) -> None:
    await _through(s, "host")


@_check("copies: shared memory", "shared_memory")
async def _shared(s: Subject) -> None:
    await _through(s, "shared")


async def _between(s: Subject, shape: tuple[int, ...], *pairs: tuple[Any, Any]) -> None:
    """Copy between views up, down and within the device. All outside them must stay as it was."""
    device = s.device
    for to, of in pairs:
        a, b = s.data(*shape), s.data(*shape)
        expected = a.copy()
        expected[to] = b[of]
        what = f"{expected[to].shape} of {shape}"
        up, within, source = [await device.from_host(each) for each in (a, a, b)]
        await device.memcpy(up[to], b[of])
        _same(await device.to_host(up), expected, f"upload of {what}")
        await device.memcpy(within[to], source[of])
        _same(await device.to_host(within), expected, f"device copy of {what}")
        await device.memcpy(a[to], source[of])
        _same(a, expected, f"download of {what}")


@_check("copies: at offsets")
async def _offsets(s: Subject) -> None:
    await _between(s, (200_000,), (np.s_[1:18], np.s_[3:20]), (np.s_[5:], np.s_[:-5]))


@_check("copies: 2-D regions")
async def _rows(s: Subject) -> None:
    small, large = (np.s_[2:9, 3:40], np.s_[5:12, 1:38]), (np.s_[1:, 7:], np.s_[:-1, :-7])
    await _between(s, (300, 500), small, large)


@_check("copies: 3-D regions")
async def _boxes(s: Subject) -> None:
    await _between(s, (12, 20, 33), (np.s_[1:9, 2:12, 3:30], np.s_[4:, ::2, :27]))


@_check("copies: strided, reversed")
async def _strided(s: Subject) -> None:
    await _between(s, (40, 60), (np.s_[:, ::3], np.s_[:, 1:41:2]), (np.s_[:], np.s_[::-1, ::-1]))
    data = s.data(400, 300).T
    _same(await s.device.to_host(await s.device.from_host(data)), data, "a transposed array")


@_check("copies: overlapping")
async def _overlapping(s: Subject) -> None:
    data = s.data(100_000)
    x = await s.device.from_host(data)
    await s.device.memcpy(x[10:], x[:-10])
    _same(await s.device.to_host(x), np.concatenate([data[:10], data[:-10]]), "a shift")


@_check("copies: file-backed")
async def _mapped(s: Subject) -> None:
    data = s.data(5000)
    with tempfile.TemporaryFile() as file:
        mapped = np.memmap(file, data.dtype, "w+", shape=data.shape)
        await s.device.memcpy(mapped, await s.device.from_host(data))
        _same(mapped, data, "a download")
        _same(await s.device.to_host(await s.device.from_host(mapped)), data, "an upload")


async def _fill(s: Subject, dtype: str, value: Any, shape: tuple[int, ...], index: Any) -> None:
    expected = (s.data(*shape) % 100).astype(dtype)
    x = await s.device.from_host(expected)
    await s.device.fill(x[index], value)
    expected[index] = value
    _same(await s.device.to_host(x), expected, f"{expected[index].shape} of {expected.dtype}")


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
    values = s.data(300)  # more than a list takes, and than it keeps patterns for
    x = await s.device.zeros((300, 16), np.uint32)
    await gather(*(s.device.fill(x[i], value) for i, value in enumerate(values)))
    _same(await s.device.to_host(x), values[:, None].repeat(16, 1), "a fill for each row")


@_check("kernels: grids")
async def _grids(s: Subject) -> None:
    for size in ((251, 1, 1), (64, 6, 1), (13, 7, 5)):
        x = await s.device.zeros(size[::-1], np.uint32)
        await s.device.launch(await s.kernel("place"), size, x)
        k, j, i = np.indices(x.shape)
        _same(await s.device.to_host(x), k << 16 | j << 8 | i, f"the grid {size}")


@_check("kernels: arguments")
async def _arguments(s: Subject) -> None:
    data = (s.data(1000) % 4096).astype(np.float32)  # Every step is exact for these.
    x, y = await s.device.from_host(data), await s.device.zeros(990, np.float32)
    vector = np.array([1, 2, 3, 40], np.int32)
    await s.device.launch(await s.kernel("mixed"), 990, y, x[10:], -5, 700 << 33, 0.5, vector)
    _same(await s.device.to_host(y), data[10:] * 0.5 + 735, "scalars, a vector and a view")


@_check("kernels: local memory, atomics")
async def _reduction(s: Subject) -> None:
    data = s.data(64 * 500)
    x, total = await s.device.from_host(data), await s.device.zeros(1, np.uint32)
    await s.device.launch(await s.kernel("total"), x.size, x, total, Local(64 * 4), group=64)
    _same(await s.device.to_host(total), data.sum(dtype=np.uint32, keepdims=True), "a sum")


@_check("kernels: shared memory", "shared_memory")
async def _on_shared(s: Subject) -> None:
    expected = s.data(50_000)
    x = await s.device.from_host(expected, kind="shared")
    for n in range(3):
        await s.device.launch(await s.kernel("advance"), x.size, x, n)
        x.numpy()[:] += 1
        expected = expected * 3 + n + 1
    _same(x.numpy(), expected, "turns of the host and the device")


@_check("kernels: double", "fp64")
async def _double(s: Subject) -> None:
    data = s.data(1000).astype(np.float64)
    x = await s.device.from_host(data * 3)
    await s.device.launch((await s.device.compile(_DOUBLE))["third"], x.size, x)
    _same(await s.device.to_host(x), data, "a division")


@_check("images: copies, samplers", "images")
async def _images(s: Subject) -> None:
    device, pixels = s.device, s.data(40, 64, 4).astype(np.uint8) & 0xFE
    src = await device.image(pixels.shape, np.uint8, normalized=True)
    dst = await device.image(pixels.shape, np.uint8, normalized=True)
    device.memcpy(src[:, :30], pixels[:, :30])
    device.memcpy(src[:, 30:], (await device.from_host(pixels))[:, 30:])
    _same(await device.to_host(src), pixels, "an image that was copied in two boxes")
    kernel = (await device.compile(_BLEND))["blend"]
    modes: Any = ("clamp_to_edge", "edge"), ("clamp", "constant"), ("repeat", "wrap")
    for address, mode in modes:
        device.launch(kernel, (64, 40), src, Sampler("linear", address, True), dst)
        wide = np.pad(pixels // 2, ((0, 0), (1, 0), (0, 0)), mode)
        error = await device.to_host(dst) - (wide[:, 1:] + wide[:, :-1].astype(int))
        _same(error * (abs(error) > 1), np.zeros_like(error), f"the error with {address}")


@_check("ordering: hazards")
async def _hazards(s: Subject) -> None:
    device, step, expected = s.device, await s.kernel("advance"), s.data(100_000)
    x, y = await device.from_host(expected), await device.empty(expected.shape, np.uint32)
    downloads = []
    for n in range(8):  # Nothing is awaited, and each command may be on another engine.
        piece = s.data(30_000)
        device.memcpy(x[:30_000], piece)
        device.launch(step, x.size, x, n)
        device.memcpy(y, x)
        device.fill(x[50_000:], n)
        expected = np.concatenate([piece, expected[30_000:]]) * 3 + n
        downloads.append((device.to_host(y), expected.copy()))
        expected[50_000:] = n
    for n, (download, snapshot) in enumerate(downloads):
        _same(await download, snapshot, f"round {n}")


@_check("ordering: a long queue")
async def _queue(s: Subject) -> None:
    step, expected, queue = await s.kernel("advance"), s.data(256), s.device.queue()
    x = await s.device.from_host(expected)
    for n in range(600):  # Every event of the list is used again.
        queue.launch(step, x.size, x, n)
        expected = expected * 3 + n
    await queue.drain()
    _same(await s.device.to_host(x), expected, "600 launches")


@_check("ordering: events, host tasks")
async def _host_tasks(s: Subject) -> None:
    device, data, gate = s.device, s.data(1000), s.device.event()
    x, host = await device.from_host(data), np.zeros_like(data)
    held = device.memcpy(host, x, after=[gate])
    device.call(np.invert, host, host)
    device.memcpy(x, host)
    await device.to_host(await device.zeros(4, np.uint32))  # Other work passes them meanwhile.
    _same(host, np.zeros_like(data), "before the event")
    gate.set()
    await gather(held, device.barrier())
    _same(await device.to_host(x), ~data, "after the event")


@_check("ordering: tasks, priorities")
async def _tasks(s: Subject) -> None:
    step = await s.kernel("advance")

    async def work(n: int) -> None:
        priority: Any = ("normal", "low", "high")[n % 3 * s.device.info.has("priority")]
        queue, data = s.device.queue(priority=priority), s.data(20_000 * (n + 1))
        x = await s.device.from_host(data)
        queue.launch(step, x.size, x, n)
        _same(await queue.to_host(x), data * 3 + n, f"task {n}")

    await asyncio.gather(*map(work, range(9)))


@_check("graphs: replays, updates")
async def _graphs(s: Subject) -> None:
    step, data, out = await s.kernel("advance"), s.data(2000), s.data(2000)
    x, y = [await s.device.empty(2000, np.uint32) for _ in range(2)]
    graph = s.device.graph()
    graph.memcpy(x, data)
    first = graph.launch(step, x.size, x, 1)
    graph.memcpy(y, x)
    graph.fill(y[:100], 77_777)
    graph.launch(step, y.size, y, 2)
    graph.memcpy(out, y)
    for replay in range(8):  # Only the later replays of a version use its recorded list.
        if replay == 4:
            first.update(step, x.size, x, 9)
        data[:] = s.data(2000)
        await graph.replay()
        expected = data * 3 + (1 if replay < 4 else 9)
        expected[:100] = 77_777
        _same(out, expected * 3 + 2, f"replay {replay}")


@_check("sharing: memory, semaphores", "sharing")
async def _sharing(s: Subject) -> None:
    data = s.data(300_001)
    _same(await sharing_checks.through_another_process(s.device, data), data, "another process")


@_check("sharing: an import", "sharing")
async def _importing(s: Subject) -> None:
    data = s.data(300_001)
    _same(await sharing_checks.through_a_descriptor(s.device, data), data, "imported memory")


@_check("ordering: a recorded queue")
async def _recorded(s: Subject) -> None:
    step, data, queue = await s.kernel("advance"), s.data(2000), s.device.queue()
    x = await s.device.from_host(data)
    with queue.record() as graph:
        for n in 1, 2:
            queue.launch(step, x.size, x, n)
    for replay in range(3):
        _same(await s.device.to_host(x), data, f"before replay {replay}")
        await graph.replay()
        data = data * 9 + 5


@_check("kernels: clusters", "clusters")
async def _clusters(s: Subject) -> None:
    _same(*await pipe_checks.in_clusters(s.device), "the groups' ranks")


@_check("pipes: from many work-items", "host_pipes")
async def _pipes(s: Subject) -> None:
    _same(*await pipe_checks.from_many_items(s.device, s.data(5120)), "the sorted items")


@_check("pipes: live, both ways", "live_pipes")
async def _live_pipes(s: Subject) -> None:
    _same(*await pipe_checks.through_a_running_kernel(s.device, s.data(64)), "the answers")


_subject: Subject | None = None


async def identify(selector: str | None) -> dict[str, Any]:
    info = select(selector)
    private = "uuid", "pci_address"
    return {name: value for name, value in facts_of(info).items() if name not in private} | {
        "lists": "immediate" if info._hardware.trusts_immediate_lists else "regular",
        "libraries": _libraries(),
    }


def _libraries() -> list[str]:
    """The drivers' files that are loaded. Their full names have their versions."""
    names = {Path(line).name for line in Path("/proc/self/maps").read_text().splitlines()}
    return sorted(name for name in names if name.startswith(("libze_", "libigd", "libcuda.")))


async def open_(selector: str, lists: Literal["immediate", "regular"]) -> None:
    global _subject
    _subject = Subject(await open_device(selector, lists=lists, serial=False))


async def run(name: str) -> None:
    assert _subject is not None
    await CHECKS[name][0](_subject)
    await _subject.device.drain()


async def close() -> None:
    assert _subject is not None
    await _subject.device.aclose()
