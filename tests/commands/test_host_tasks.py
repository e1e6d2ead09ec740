"""What a host task may be given, and what happens while it waits for a thread."""

import asyncio
import ctypes
import threading

import numpy as np
import pytest
from support import MIB, PATIENCE, Gate, turns, until, wait_until

import aioze
from aioze._commands import runtime

pytestmark = pytest.mark.asyncio


@pytest.fixture
def two_threads(monkeypatch):
    monkeypatch.setattr(runtime, "_HOST_TASK_THREADS", 2)


class Header(ctypes.Structure):
    _fields_ = (("tag", ctypes.c_uint8), ("bits", ctypes.c_int, 3), ("next", ctypes.c_void_p))


@pytest.mark.once
async def test_ctypes_objects_arrive_as_they_are(device):
    callback = ctypes.CFUNCTYPE(ctypes.c_int)(int)
    given = Header(), ctypes.c_char_p(b"a"), ctypes.pointer(Header()), callback, (Header * 0)()
    received = await device.call(lambda *args: args, *given)
    assert list(map(id, received)) == list(map(id, given))


@pytest.mark.once
async def test_a_ctypes_structure_orders_its_tasks_and_a_handle_does_not(device):
    header, handle = Header(), ctypes.c_void_p(64)
    gate = Gate(device, header, handle)
    behind = device.call(id, header)
    await asyncio.wait_for(device.call(id, handle), PATIENCE)
    assert not behind.done()
    gate.open()
    await behind


@pytest.mark.once
async def test_a_task_that_waits_for_a_thread_is_withdrawn(two_threads):
    release, ran = threading.Event(), []
    async with aioze.open_device(profile=True) as device:
        x = await device.zeros(1, np.int32, kind="host")
        running = [device.call(release.wait) for _ in range(2)]
        unwanted, wanted = device.call(ran.append, x), device.call(ran.append, "wanted")
        assert [each.withdraw() for each in (*running, unwanted)] == [False, False, True]
        await device.settled(x)
        release.set()
        await wanted
        with pytest.raises(aioze.WithdrawnError):
            await unwanted
        with pytest.raises(RuntimeError, match="never started"):
            unwanted.profile()
    assert ran == ["wanted"]


@pytest.mark.once
async def test_a_cancelled_close_starts_no_waiting_task(two_threads):
    release, ran = threading.Event(), []
    device = await aioze.open_device()
    running = [device.call(release.wait) for _ in range(2)]
    waiting = [device.call(ran.append, n) for n in range(500)]
    closing = asyncio.create_task(device.aclose())
    await turns()
    closing.cancel()
    await until(waiting[-1].done)
    release.set()
    await asyncio.wait([closing])
    await until(lambda: all(each.done() for each in running + waiting))
    assert not ran
    assert {type(each.exception()) for each in waiting} == {aioze.WithdrawnError}


@pytest.mark.once
async def test_blocked_tasks_leave_a_thread_for_one_that_is_queued_already(two_threads):
    start, seen = threading.Event(), []

    def read():
        start.wait()
        seen.append(device.to_host(x)[0])

    with aioze.blocking.open_device() as device:
        x, queue = device.zeros(1, np.int32, kind="host"), device.queue(False, discard=True)
        for _ in range(5):
            queue.call(read)
        queue.call(lambda buffer: buffer.numpy().fill(9), x)
        start.set()
        wait_until(lambda: queue.idle)
    assert seen == [9] * 5


@pytest.mark.parametrize("freed", ["while queued", "while running"])
async def test_a_task_keeps_a_buffer_that_is_freed_under_it(device, freed):
    x = await device.from_host(np.arange(6), kind="host")
    begun, go, held = threading.Event(), threading.Event(), device.event()

    def tail(buffer):
        begun.set()
        go.wait()
        return buffer[3:].numpy(), np.from_dlpack(buffer).sum()

    task = device.call(tail, x, after=[held])
    if freed == "while running":
        held.set()
        await until(begun.is_set)
    x.free()
    with pytest.raises(aioze.ClosedError):
        x.numpy()
    held.set()
    go.set()
    array, total = await task
    await device.fill(await device.empty(6, int, kind="host"), -1)
    assert (array.tolist(), total) == ([3, 4, 5], 15)
    del array, task
    await until(lambda: not device.stats().bytes_in_use)


async def test_a_freed_buffer_is_closed_once_its_task_has_ended(device):
    x, held, later = await device.zeros(1, int, kind="host"), device.event(), asyncio.Event()

    async def straggler():
        await later.wait()
        x.numpy()

    async def spawn(buffer):
        return asyncio.create_task(straggler())

    operation = device.call(spawn, x, after=[held])
    x.free()
    held.set()
    task = await operation
    later.set()
    with pytest.raises(aioze.ClosedError):
        await task


async def test_an_allocation_stops_waiting_if_the_task_keeps_an_array():
    async with aioze.open_device(memory_limit=MIB) as device:
        held = device.event()
        with await device.empty(MIB, np.uint8, kind="host") as x:
            task = device.call(aioze.Buffer.numpy, x, after=[held])
        allocating = asyncio.ensure_future(device.empty(1, np.uint8))
        await turns()
        assert not allocating.done()
        held.set()
        with pytest.raises(aioze.OutOfMemoryError):
            await asyncio.wait_for(allocating, PATIENCE)
        assert task.result().size == MIB
