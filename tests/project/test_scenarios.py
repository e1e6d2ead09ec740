"""Faults that users of other runtimes have hit. `AIOZE_TEST_FULL=1` runs them at full size."""

import asyncio
import ctypes
import gc
import mmap
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from support import MIB, BoomError, boom, has_handed_over, require, run_script, turns, until

import aioze
from aioze._engine.timing import Clock, Timestamps
from aioze._native._binding import ffi
from aioze._ze.library import Api

FULL = bool(os.environ.get("AIOZE_TEST_FULL"))
pytestmark = [pytest.mark.asyncio, *[pytest.mark.timeout(0)] * FULL]
once, cpu_driver = pytest.mark.once, pytest.mark.cpu_driver
SOURCE = "kernel void add(global int *x, int amount) { *x += amount; }"


def scaled(small, full):
    return full if FULL else small


def thread_count():
    return len(list(Path("/proc/self/task").iterdir()))


@once
async def test_no_slow_driver_call_is_made_on_the_loop(monkeypatch):
    # https://github.com/NVIDIA/cudf/issues/4529, https://github.com/inducer/pyopencl/issues/824
    on_loop, off_loop, call = set(), set(), Api.call

    def recording_call(api, name, *args):
        (on_loop if threading.current_thread() is threading.main_thread() else off_loop).add(name)
        return call(api, name, *args)

    monkeypatch.setattr(Api, "call", recording_call)
    async with aioze.open_device() as device:
        kernel = (await device.compile(SOURCE))["add"]
        x = await device.zeros(1, np.int32)
        (await device.empty(scaled(16 * MIB, 1024 * MIB), np.uint8)).free()
        operations = [device.launch(kernel, 1, x, 1) for _ in range(300)]
        await aioze.gather(*operations)
        del operations, kernel
        gc.collect()
        await device.trim()
    assert {"zeMemAllocDevice", "zeMemFree", "zeModuleDestroy", "zeEventDestroy"} <= off_loop
    assert on_loop == set()


@once
@cpu_driver
async def test_a_large_pageable_copy_is_made_between_the_turns_of_other_tasks(driver):
    # https://github.com/inducer/pyopencl/issues/811
    data = np.ones(scaled(48 * MIB, 1024 * MIB), np.uint8)
    async with aioze.open_device(staging_chunk=MIB, staging_chunks=2) as device:
        x, out = await device.empty(data.size, np.uint8), np.zeros_like(data)
        with driver.holding():
            device.memcpy(x, data)
            data[-1] = 2  # This forbidden write arrives only if `memcpy` itself copied nothing.
        for waiting in device.settled(data), device.memcpy(out, x).wait():
            task, beats = asyncio.create_task(waiting), 0
            while not task.done():
                beats += 1
                await asyncio.sleep(0)
            assert beats > 1
    assert out.all() and out[-1] == 2


@once
async def test_a_thousand_waiters_need_no_thread_and_timeouts_spare_the_others(device):
    # https://github.com/NVIDIA/cuda-python/issues/1458
    x, gate = await device.zeros(1000, np.int32), device.event()
    threads = thread_count()
    fills = [device.fill(x[n : n + 1], n, after=[gate]) for n in range(1000)]
    patient = [asyncio.create_task(each.wait()) for each in fills[::2]]
    hasty = [asyncio.wait_for(each, 0.001) for each in fills[1::2]]
    assert set(map(type, await asyncio.gather(*hasty, return_exceptions=True))) == {TimeoutError}
    assert thread_count() <= threads
    gate.set()
    assert await asyncio.gather(*patient) == [None] * 500
    assert (await device.to_host(x)).tolist() == list(range(1000))


@once
async def test_eight_queues_beside_a_thread_that_allocates_frees_and_collects(device, kernels):
    # https://github.com/NVIDIA/numba-cuda/issues/317
    litter, stop, rounds = [], threading.Event(), scaled(15, 2000)

    def collect():
        with aioze.blocking.open_device() as own:
            while not stop.is_set():
                own.empty(1000, int).free()
                own.trim()
                while litter:
                    litter.pop()
                gc.collect(0)

    async def work():
        queue, total = device.queue(), await device.zeros(1, np.int32)
        for _ in range(rounds):
            x = await device.zeros(1, np.int32, kind="host")
            cycle = [x, x.numpy(), device.event(), queue.launch(kernels["add"], 1, x, 1)]
            cycle.append(cycle)
            litter.append(cycle)
            del cycle, x
            await queue.launch(kernels["add"], 1, total, 1)
        return (await queue.to_host(total))[0]

    gc.disable()  # Now only the collecting thread runs the finalizers.
    collector = asyncio.create_task(asyncio.to_thread(collect))
    try:
        assert await asyncio.gather(*[work() for _ in range(8)]) == [rounds] * 8
    finally:
        stop.set()
        await collector
        gc.enable()
    litter.clear()
    await asyncio.to_thread(gc.collect)
    await until(lambda: device.stats().bytes_in_use == device.stats().pending == 0)


@once
@cpu_driver
async def test_work_ends_while_a_driver_call_keeps_the_gil(device, kernels, driver):
    # https://github.com/IntelPython/dpnp/pull/2850
    x = await device.empty(1, np.int32, kind="host")
    events = list(device._runtime.context.lists._handles["Event"])  # The compute lane's come first.
    x.numpy()[0] = 0
    gil_keeping_driver = ctypes.PyDLL(device.native_handles.library)
    gil_keeping_driver.zeEventHostSynchronize.argtypes = ctypes.c_void_p, ctypes.c_uint64
    with driver.holding():
        for _ in range(50):
            device.launch(kernels["add"], 1, x, 1)
        await until(lambda: len(driver.pending()) == 50)
        last = int(ffi.cast("uintptr_t", events[49]))
        driver.hold()
        ctypes.PyDLL(driver._library.path).aiozeCpuRelease(ctypes.c_uint64(0))
        assert gil_keeping_driver.zeEventHostSynchronize(last, 2**64 - 1) == 0
    assert (await device.to_host(x))[0] == 50


async def test_a_launch_and_a_small_upload_behind_a_gate_of_the_same_loop(device, kernels):
    # https://github.com/intel/compute-runtime/issues/658
    x, y = await device.zeros(1, np.int32), await device.zeros(4096, np.uint8)
    gate = device.event()
    launch = device.launch(kernels["add"], 1, x, 3, after=[gate])
    upload = device.memcpy(y, np.ones(4096, np.uint8), after=[gate])
    await turns()
    assert not launch.done() and not upload.done()
    gate.set()
    assert (await device.to_host(x))[0] == 3 and (await device.to_host(y)).all()


@once
@cpu_driver
async def test_a_long_wait_has_no_timeout_and_polls_seldom(device, driver):
    # https://github.com/intel/compute-runtime/issues/449, https://github.com/pygfx/wgpu-py/pull/651
    x, checks = await device.empty(MIB, np.uint8), scaled(1, 60)
    with driver.holding():
        fill = device.fill(x, 0)
        await until(lambda: has_handed_over(device))
        # The watchdog asks twice a second. Whichever count runs out first ends the wait.
        driver.fail("zeDeviceGetStatus", "DEVICE_LOST", skip=checks - 1, times=1000)
        driver.fail("zeEventQueryStatus", "DEVICE_LOST", skip=5000 + 500 * checks, times=1000)
        with pytest.raises(aioze.DeviceLostError, match="zeDeviceGetStatus"):
            await fill


@once
async def test_eight_loops_in_eight_threads(device, caplog):
    # https://github.com/grpc/grpc/issues/42357
    together, binary = threading.Barrier(8), await (await device.compile(SOURCE)).native_binary()

    async def main(value):
        async with aioze.open_device() as device:
            module = await (device.compile(SOURCE) if FULL else device.load(binary))
            x = await device.zeros(MIB // 8, np.int32)
            together.wait()
            for _ in range(scaled(10, 2000)):
                await device.launch(module["add"], 1, x, value)
                await device.memcpy(x, await device.to_host(x))
            return (await device.to_host(x))[0] // scaled(10, 2000)

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda n: asyncio.run(main(n)), range(8))) == list(range(8))
    assert not caplog.records


@once
@cpu_driver
async def test_cancelling_midway_through_a_staged_copy_stops_no_queue(driver):
    # https://github.com/ray-project/ray/issues/50046
    async with aioze.open_device(staging_chunks=1, max_pending=2) as device:
        data, queue = np.arange(MIB // 4), device.queue()
        x = await device.empty(data.shape, int)
        for _ in range(3):
            with driver.holding():
                task = asyncio.create_task(queue.memcpy(x, data).wait())
                await until(driver.pending)
                task.cancel()
                await asyncio.wait([task])
            assert np.array_equal(await queue.to_host(x), data)
            data += 1


@once
async def test_a_bad_launch_and_a_raising_task_fail_alone(device, kernels):
    # https://github.com/vllm-project/vllm/issues/5822
    x, good = await device.zeros(1, np.int32), []
    for n in range(100):
        good.append(device.launch(kernels["add"], 1, x, 1))
        if n == 30:
            with pytest.raises(TypeError):
                device.launch(kernels["add"], 1, x, "one")
        if n == 60:
            bad = device.call(boom, after=good[-1:])
    await aioze.gather(*good)
    with pytest.raises(BoomError):
        await bad
    assert (await device.to_host(x))[0] == 100


@cpu_driver
async def test_a_freed_buffer_waits_for_the_last_of_two_queues(device, kernels, driver):
    # https://github.com/JuliaGPU/oneAPI.jl/issues/113, https://github.com/cupy/cupy/issues/8068
    x, y = await device.from_host(np.ones(8, np.float32)), await device.zeros(8, np.float32)
    address = x.address
    await device.queue().fill(x, 2)
    with driver.holding("launch"):
        launch = device.queue().launch(kernels["scale"], 8, x, y, 3)
        x.free()
        with pytest.raises(aioze.ClosedError):
            device.fill(x, 0)
        await device.trim()
        assert (await device.empty(8, np.float32)).address != address
        assert driver.memory(address) is not None
    await launch
    await device.trim()
    assert driver.memory(address) is None
    assert (await device.to_host(y) == 6).all()


@cpu_driver
async def test_on_an_ordered_queue_a_small_pinned_copy_wins_over_a_large_one(device, driver):
    # https://github.com/intel/compute-runtime/issues/636
    x, queue = await device.empty(MIB, np.uint8), device.queue(ordered=True)
    large = await device.zeros(MIB, np.uint8, kind="host")
    small = await device.from_host(np.ones(4096, np.uint8), kind="host")
    for seed in range(scaled(4, 1000)):
        driver.shuffle(seed)
        with driver.holding():
            queue.memcpy(x, large)
            queue.memcpy(x[:4096], small)
            await turns()
        assert (await queue.to_host(x[:4096])).all()


@cpu_driver
async def test_operations_that_ended_many_events_ago_can_be_waited_for(device):
    # https://github.com/CHIP-SPV/chipStar/issues/1258, https://github.com/llvm/llvm-project/pull/186379
    x, y, other = [await device.empty(4, np.uint8) for _ in range(3)]
    gate, queue = device.event(), device.queue()
    first, old = device.fill(x, 1), queue.fill(other, 0)
    second = device.memcpy(y, x, after=[first, gate])
    await first
    del first
    for _ in range(600):  # A ring has 260 events.
        queue.fill(other, 0)
    await queue.drain()
    await queue.drain()
    assert not second.done()
    gate.set()
    assert (await queue.to_host(y, after=[old, second]) == 1).all()


async def test_a_graph_gives_a_fresh_result_at_every_replay(device, kernels):
    # https://github.com/oneapi-src/unified-runtime/pull/965
    x, y = [await device.empty(4, np.float32) for _ in range(2)]
    source, out = [await device.empty(4, np.float32, kind="host") for _ in range(2)]
    graph = device.graph()
    graph.memcpy(x, source)
    graph.launch(kernels["scale"], 4, x, y, 2)
    graph.memcpy(out, y)
    for value in range(100):
        source.numpy()[:] = value
        await graph.replay()
        assert out.numpy().tolist() == [2 * value] * 4


@once
@cpu_driver
async def test_very_many_operations_take_no_more_events_or_memory(device, kernels, driver):
    # https://github.com/CHIP-SPV/chipStar/pull/72
    x, at_once, in_turn = await device.zeros(1, np.int32), scaled(2000, 10**5), scaled(500, 10**6)
    await device.launch(kernels["add"], 1, x, 0)
    before = driver.counts()[:3]
    with driver.holding():
        for _ in range(at_once):
            device.launch(kernels["add"], 1, x, 1)
        assert driver.counts()[:3] == before
    await device.drain()
    objects = len(gc.get_objects())
    for _ in range(in_turn):
        await device.launch(kernels["add"], 1, x, 1)
    assert len(gc.get_objects()) < objects + 250
    assert driver.counts()[:3] == before
    assert (await device.to_host(x))[0] == at_once + in_turn


async def test_host_memory_that_a_kernel_wrote_is_never_stale(device, kernels):
    # https://github.com/intel/compute-runtime/issues/765
    x = await device.zeros(1, np.int32, kind="host")
    seen = x.numpy()
    for count in range(1, scaled(100, 10_000)):
        await device.launch(kernels["add"], 1, x, 1)
        assert seen[0] == count


@once
@cpu_driver
async def test_a_driver_that_would_grant_anything_is_not_asked_for_too_much(device, driver):
    # https://github.com/pytorch/pytorch/issues/177714
    held, total, staging = [], device.info.total_memory, driver.counts().nbytes
    with pytest.raises(MemoryError, match=f"limit of {total}"):
        for _ in range(1 + (total >> 30)):
            held.append(await device.empty(1 << 30, np.uint8))
    assert len(held) == total >> 30 and driver.counts().nbytes - staging <= total
    held.clear()
    assert not (await device.to_host(await device.zeros(4, int))).any()


@once
@pytest.mark.parametrize("bits", [32, 36, 64])
async def test_a_duration_across_the_wrap_is_exact(bits):
    # https://github.com/CHIP-SPV/chipStar/issues/128
    clock = Clock.__new__(Clock)
    clock._pair, clock._period = Timestamps(0.0, 2**bits - 1024, 1024), 2**bits
    assert [clock.host_time(tick, 1.0) for tick in (2**bits - 256, 256)] == [0.75, 1.25]


@once
async def test_both_sides_of_the_fourth_gibibyte(device):
    # https://github.com/intel/compute-runtime/issues/627
    edge = 4 << 30
    require(device.info.total_memory > 2 * edge, "over 8 GiB of memory")
    source = "kernel void k(global uchar *x, ulong first) { x[first + get_global_id(0)] += 1; }"
    x, first = await device.empty(edge + 4096, np.uint8), scaled(edge - 4096, 0)
    device.fill(x[first:], 1)
    device.memcpy(x[edge - 2 : edge + 2], np.array([2, 3, 4, 5], np.uint8))
    device.launch((await device.compile(source))["k"], x.size - first, x, first)
    assert (await device.to_host(x[edge - 3 : edge + 3])).tolist() == [2, 3, 4, 5, 6, 2]


async def test_awkward_patterns_on_each_kind_of_queue(device):
    # https://github.com/intel/llvm/pull/3706
    x = await device.empty(768, np.uint8)
    for commands in device, device.queue(ordered=True), device.queue(ordered=False):
        for size in 3, 12, 256:
            pattern = bytes(range(size))[::-1]
            commands.fill(x.view(f"V{size}"), np.void(pattern))
            assert (await commands.to_host(x)).tobytes() == pattern * (768 // size)
        for size in 0, 5:
            with pytest.raises(ValueError):
                commands.fill(x.view(f"V{size}"), np.void(bytes(size)))


@once
async def test_read_only_memory_is_a_source_and_no_destination(device, tmp_path):
    # https://github.com/ggml-org/llama.cpp/pull/6622
    data = bytes(range(256)) * 2048
    (tmp_path / "file").write_bytes(data)
    with (tmp_path / "file").open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    for source in mapped, data:
        x = await device.zeros(len(data), np.uint8)
        device.memcpy(x, source)
        assert (await device.to_host(x)).tobytes() == data
        with pytest.raises((TypeError, ValueError), match="read-only"):
            device.memcpy(source, x)


@once
async def test_a_missing_loader_driver_or_device_is_named():
    # https://github.com/intel/intel-xpu-backend-for-triton/pull/6767
    script = """
        from aioze._discovery import drivers

        async def show(selector):
            drivers._sources.clear()
            try:
                await aioze.open_device(selector)
            except aioze.DeviceNotFoundError as error:
                print(next(line for line in str(error).splitlines() if f" {selector}: " in line))

        asyncio.run(show("intel"))
        asyncio.run(show("cpu"))
        drivers.LOADER = "libze_absent.so.1"
        asyncio.run(show("intel"))
    """
    loader = None
    with suppress(OSError):
        loader = ctypes.CDLL("libze_loader.so.1")
    require(loader and not Path("/dev/dri").exists(), "the Level Zero loader, and no GPU for it")
    hidden = {"AIOZE_CPU_SHAPE": "discrete", "ZE_AFFINITY_MASK": "7", "ZE_ENABLE_ALT_DRIVERS": None}
    no_driver, no_device, no_loader = run_script(script, **hidden).splitlines()
    assert "the Level Zero loader found no driver" in no_driver
    assert "lists no device; ZE_AFFINITY_MASK is '7'" in no_device
    assert "libze_absent.so.1: cannot open" in no_loader
