"""Buffers that processes share."""

import asyncio
import copy
import gc
import os
import pickle
import socket
import subprocess
import threading
from multiprocessing import resource_tracker

import numpy as np
import pytest
from other_process import OtherProcess, leftovers, open_files
from support import MIB, BoomError, Gate, run_script, turns, until

import aioze
from aioze._memory import vouchers
from aioze._ze import external

pytestmark = pytest.mark.asyncio

DATA = np.arange(6000, dtype=np.int32).reshape(20, 300)


async def open_files_when_warm(device):
    """The process's open files, once the driver and multiprocessing have opened their own."""
    resource_tracker.ensure_running()
    with await device.from_host(DATA, shareable=True) as x:
        await device.to_host(x)
    await device.trim()
    gc.collect()
    return open_files()


@pytest.mark.parametrize("kind", ["device", "host"])
async def test_another_context_has_the_same_memory(device, kind):
    assert device.info.has("sharing")
    x = await device.from_host(DATA, kind=kind, shareable=True)
    async with aioze.open_device() as other:
        y = await other.attach(x.share())
        assert (y.shape, y.dtype, y.kind) == (DATA.shape, DATA.dtype, kind)
        assert other.stats().bytes_in_use == 0 and other.buffer_at(y.address + 40) is y
        await other.fill(y[3], -1)
        await device.fill(x[4], -2)
        expected = DATA.copy()
        expected[3], expected[4] = -1, -2
        np.testing.assert_array_equal(await device.to_host(x), expected)
        x.free()
        await device.trim()
        await device.zeros(DATA.shape, DATA.dtype, kind=kind)  # It must not get that block.
        np.testing.assert_array_equal(await other.to_host(y), expected)
        if kind == "host":
            np.testing.assert_array_equal(y.numpy(), expected)


async def test_views_empty_buffers_and_alignments(device):
    x = await device.from_host(DATA, shareable=True, alignment=1 << 24)
    assert x.address % (1 << 24) == 0
    async with aioze.open_device() as other:
        view = await other.attach(x[::-2, 7:].readonly().share())
        np.testing.assert_array_equal(await other.to_host(view), DATA[::-2, 7:])
        with pytest.raises(ValueError, match="read-only"):
            other.fill(view, 0)
        again = await device.attach(view[1].share())  # An attached buffer can be passed on.
        assert again.address == x[17, 7:].address
        nothing = await other.attach((await device.zeros((0, 3), "f2", shareable=True)).share())
        assert (await other.to_host(nothing)).shape == (0, 3)


async def test_hazards_order_all_that_one_device_has_attached(device):
    async with aioze.open_device() as other:
        handle = (await other.zeros(9, np.int32, shareable=True)).share()
    first, second = await asyncio.gather(device.attach(handle), device.attach(handle))
    gate = Gate(device, first)
    device.fill(first, 5)
    download = device.to_host(second)
    first.free()
    await turns()
    assert not download.done()
    gate.open()
    assert (await download).tolist() == [5] * 9
    # Commands are still pending when the last buffer is freed and the memory is attached anew.
    event = device.event()
    device.fill(second, 6, after=[event])
    second.free()
    attaching = asyncio.create_task(device.attach(handle))
    await turns()
    event.set()
    assert (await device.to_host(await attaching)).tolist() == [6] * 9


@pytest.mark.once
async def test_the_limit_counts_what_was_allocated_and_not_what_was_attached(device):
    big = await device.empty(4 * MIB, np.uint8, shareable=True)
    async with aioze.open_device(memory_limit=MIB) as small:
        attached = await small.attach(big.share())
        for _ in range(3):
            with await small.empty(MIB, np.uint8, shareable=True):
                assert small.stats().bytes_in_use == MIB
                with pytest.raises(aioze.OutOfMemoryError):
                    await small.empty(1, np.uint8, shareable=True)
        attached.free()
        assert small.stats() == aioze.Stats(pending=0, bytes_in_use=0, bytes_cached=0, lost=False)


@pytest.mark.once
async def test_what_cannot_be_shared_or_attached(device, monkeypatch):
    with pytest.raises(ValueError, match="shareable=True"):
        (await device.empty(4, "i4")).share()
    with pytest.raises(aioze.UnsupportedError, match="kind 'shared'"):
        await device.empty(4, "i4", kind="shared", shareable=True)
    x = await device.empty(4, "i4", shareable=True)
    with pytest.raises(TypeError, match="share"):
        await device.attach(x)
    closed, robbed, foreign, sound = (x.share() for _ in range(4))
    closed.close()
    os.close(robbed.fileno())
    for handle, cause in (closed, "it was closed"), (robbed, "other code has closed"):
        with pytest.raises(aioze.ClosedError, match=cause):
            await device.attach(handle)
        with pytest.raises(aioze.ClosedError, match=cause):
            pickle.dumps(handle)
    memory = foreign._view.memory._replace(device_uuid=b"?" * 16)
    foreign._view = foreign._view._replace(memory=memory)
    with pytest.raises(ValueError, match="another device"):
        await device.attach(foreign)
    x.free()
    with pytest.raises(aioze.ClosedError):
        x.share()
    assert (await device.attach(copy.deepcopy(sound))).shape == (4,)
    monkeypatch.setattr(external, "_descriptor_type", lambda types: 0)  # as under WSL2
    assert not device.info.has("sharing") and not device.info.has("external_memory")
    for call in (
        device.empty(4, "i4", shareable=True),
        device.attach(sound),
        device.import_memory(sound, 16),
    ):
        with pytest.raises(aioze.UnsupportedError, match="lacks"):
            await call


@pytest.mark.once
@pytest.mark.cpu_driver
async def test_a_handle_of_another_card_is_refused():
    script = """
        with aioze.blocking.open_device("cpu:0") as a, aioze.blocking.open_device("cpu:1") as b:
            try:
                b.attach(a.empty(4, "i4", shareable=True).share())
            except ValueError as error:
                print(error)
    """
    assert "of another device" in run_script(script, AIOZE_CPU_SHAPE="tiles")


@pytest.mark.once
async def test_memory_outlives_the_process_that_made_it(device, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    before = await open_files_when_warm(device)
    with OtherProcess() as other:
        made = "x = device.from_host(data, shareable=True); answer = x.share()"
        handle = await other.run(made, data=DATA)
        x = await device.attach(handle)
        await device.fill(x[0], 7)
        assert await other.run("answer = device.to_host(x[:2, 1]).tolist()") == [7, 301]
        unread = await other.run("import pickle; answer = pickle.dumps(x.share())")
    np.testing.assert_array_equal((await device.to_host(x))[1:], DATA[1:])
    x.free()
    await device.trim()
    with await device.attach(handle) as x:  # By now the handle alone has kept it.
        assert (await device.to_host(x[0])).tolist() == [7] * 300
    with pytest.raises(aioze.ClosedError, match="stale: its sender had ended"):
        await device.attach(pickle.loads(unread))
    handle.close()
    await until(lambda: not leftovers(before))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.once
async def test_a_receiver_that_is_killed_leaves_nothing_with_the_sender(device):
    before = await open_files_when_warm(device)
    x, y = [await device.from_host(DATA, shareable=True) for _ in range(2)]
    with OtherProcess(first=x.share()) as other:
        await other.run("x, y = device.attach(first), device.attach(second)", second=y.share())
        await other.run("device.fill(x[0], 1); device.fill(y[0], 2)")
        assert not await other.run("answer = os.get_inheritable(first.fileno())")
        other.begin("while True: device.fill(x[1], 3)")
        other.begin("", never_read=x.share())
        while (await device.to_host(x[1, 0])) != 3:
            pass
    await device.fill(x[1], 4)
    assert (await device.to_host(x[:3, 0])).tolist() == [1, 4, 600]
    assert (await device.to_host(y[:2, 0])).tolist() == [2, 300]
    x.free()
    y.free()
    await until(lambda: not leftovers(before))


@pytest.mark.once
async def test_only_the_bytes_of_a_handle_get_its_descriptor(device):
    before = await open_files_when_warm(device)
    x, y = [await device.empty(4, "i4", shareable=True) for _ in range(2)]
    issued = [each.share().__reduce__()[1][1] for each in (x, y)]

    def ask(secret):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.connect(issued[0].address)
            connection.send(secret)
            numbers = socket.recv_fds(connection, 1, 1)[1]
        for number in numbers:
            os.close(number)
        return len(numbers)

    assert [ask(secret) for secret in (issued[0].secret, bytes(32), b"?")] == [1, 0, 0]
    x.free()
    await device.trim()
    assert [ask(each.secret) for each in issued] == [0, 1]
    with pytest.raises(aioze.ClosedError, match="had let go"):
        vouchers.redeem(issued[0])
    y.free()
    await until(lambda: not leftovers(before))


@pytest.mark.once
async def test_a_program_that_the_process_starts_inherits_nothing(device):
    def inherited():
        return subprocess.check_output(["ls", "/proc/self/fd"], close_fds=False).split()

    await open_files_when_warm(device)
    before = inherited()
    shared = await device.empty(4, "i4", shareable=True), await device.semaphore()
    handles = [pickle.loads(pickle.dumps(each.share())) for each in shared]
    assert all(each.fileno() for each in handles) and inherited() == before


@pytest.mark.once
async def test_a_descriptor_goes_by_another_route(device):
    x = await device.from_host(DATA, shareable=True)
    left, right = socket.socketpair()
    with left, right, x.share() as handle:
        socket.send_fds(left, [b"+"], [handle.fileno()])
        (number,) = socket.recv_fds(right, 1, 1)[1]
    async with aioze.open_device() as other:
        y = await other.import_memory(number, DATA.nbytes)
        os.close(number)
        np.testing.assert_array_equal(await other.to_host(y.view(np.int32)), DATA.ravel())


@pytest.mark.once
async def test_closing_the_device_closes_its_descriptors(device):
    before = await open_files_when_warm(device)
    async with aioze.open_device() as other:
        x, semaphore = await other.empty(4, "i4", shareable=True), await other.semaphore()
        y = await other.attach((await device.empty(4, "i4", shareable=True)).share())
    await until(lambda: not leftovers(before))
    for each in x, y, semaphore:
        with pytest.raises(aioze.ClosedError, match="device is closed"):
            each.share()


@pytest.mark.cpu_driver
@pytest.mark.parametrize("call", ["allocate_for_export", "export", "open_memory"])
@pytest.mark.once
async def test_cancelling_leaves_nothing(device, driver, monkeypatch, call):
    before, counts = await open_files_when_warm(device), driver.counts()[:3]
    async with aioze.open_device() as other:
        handle = (await other.empty(4, "i4", shareable=True)).share()
    entered, go = threading.Event(), threading.Event()
    original = getattr(external, call)

    def slowly(*args):
        entered.set()
        go.wait()
        return original(*args)

    monkeypatch.setattr(external, call, slowly)
    monkeypatch.setattr(aioze._memory.pool, "allocate_for_export", external.allocate_for_export)
    work = device.attach(handle) if call == "open_memory" else device.empty(4, "i4", shareable=True)
    task = asyncio.create_task(work)
    await until(entered.is_set)
    task.cancel()
    await asyncio.wait([task])
    go.set()
    handle.close()
    del task, work
    await device.trim()
    gc.collect()
    await until(lambda: not leftovers(before) and driver.counts()[:3] <= counts)
    assert device.stats().bytes_in_use == 0


@pytest.mark.cpu_driver
@pytest.mark.once
async def test_a_refusal_of_the_driver_leaves_nothing(device, driver):
    before = await open_files_when_warm(device)
    driver.fail("zeMemGetAllocProperties")
    with pytest.raises(aioze.DriverError, match="zeMemGetAllocProperties"):
        await device.empty(4, "i4", shareable=True)
    await until(lambda: not leftovers(before))
    assert device.stats().bytes_in_use == 0


@pytest.mark.once
async def test_a_failure_spoils_an_attached_buffer_as_any_other(device):
    async with aioze.open_device() as other:
        x = await device.attach((await other.zeros(4, "i4", shareable=True)).share())
    gate = Gate(device, x, fails=True)
    download = device.to_host(x)
    gate.open()
    with pytest.raises(aioze.DependencyError) as caught:
        await download
    assert isinstance(caught.value.__cause__, BoomError)


async def test_kernels_run_on_attached_memory(device):
    source = "kernel void twice(global int *x) { x[get_global_id(0)] *= 2; }"
    async with aioze.open_device() as other:
        made = await other.from_host(DATA, shareable=True)
        x = await device.attach(made[5:].share())
        await device.launch((await device.compile(source))["twice"], x.size, x)
        np.testing.assert_array_equal(await other.to_host(made), [*DATA[:5], *DATA[5:] * 2])
