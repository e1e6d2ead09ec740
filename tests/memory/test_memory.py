"""The cache of blocks, the memory limit, and reservations."""

import asyncio
import threading

import numpy as np
import pytest
import pytest_asyncio
from support import MIB, PATIENCE, Gate, turns, until

import aioze
from aioze._memory import budget
from aioze._ze.context import Context

pytestmark = pytest.mark.asyncio


@pytest_asyncio.fixture
async def small():
    async with aioze.open_device(memory_limit=4 * MIB) as device:
        yield device


def allocate_mib(device, mebibytes, kind="device"):
    return device.empty(int(mebibytes * MIB), np.uint8, kind=kind)


@pytest.mark.parametrize("kind", ["device", "host", "shared"])
async def test_a_freed_block_is_cached_and_used_again(device, kind):
    (await device.empty(MIB - 5, np.uint8, kind=kind)).free()
    assert (device.stats().bytes_in_use, device.stats().bytes_cached) == (0, MIB)
    with await allocate_mib(device, 1, kind):
        assert (device.stats().bytes_in_use, device.stats().bytes_cached) == (MIB, 0)


async def test_zeros_clears_a_reused_block(device):
    with await device.empty(1000, np.int32) as x:
        await device.fill(x, -1)
    assert not (await device.to_host(await device.zeros(1000, np.int32))).any()


async def test_the_limit_counts_every_kind_and_never_waits_for_live_buffers(small):
    held = [await allocate_mib(small, 1.25, kind) for kind in ("device", "host", "shared")]
    held.append(await allocate_mib(small, 0.25))
    with pytest.raises(MemoryError, match=f"live buffers use {4 * MIB}"):
        await small.empty(1, np.uint8)
    del held[0]
    await allocate_mib(small, 1)


async def test_staging_does_not_count(small):
    data = np.arange(MIB, dtype=np.int32)
    assert np.array_equal(await small.to_host(await small.from_host(data)), data)


async def test_cached_blocks_give_way(small):
    for mebibytes in (1, 2, 3, 4, 0.5, 3.5):
        with await allocate_mib(small, mebibytes):
            stats = small.stats()
            assert stats.bytes_in_use + stats.bytes_cached <= 4 * MIB


async def test_an_allocation_waits_for_a_freed_buffer_that_an_operation_holds(small):
    x = await allocate_mib(small, 3)
    gate = Gate(small, x)
    x.free()
    assert small.stats().bytes_in_use == 3 * MIB
    waiting = asyncio.create_task(allocate_mib(small, 2))
    await turns()
    assert not waiting.done()
    gate.open()
    assert (await waiting).nbytes == 2 * MIB


async def test_reservations_are_first_come_first_served(small):
    order, leave = [], asyncio.Event()

    async def reserve(name, mebibytes):
        async with small.reserve(mebibytes * MIB):
            order.append(name)
            await leave.wait()

    async with asyncio.TaskGroup() as tasks:
        for name, mebibytes in [("first", 3), ("large", 4), ("would fit", 1)]:
            tasks.create_task(reserve(name, mebibytes))
            await turns()
        assert order == ["first"]
        leave.set()
    assert order == ["first", "large", "would fit"]


async def test_allocations_draw_on_their_reservation_and_others_cannot(small):
    entered = asyncio.Event()

    async def outsider():
        await entered.wait()
        await allocate_mib(small, 2)

    refused = asyncio.create_task(outsider())
    async with small.reserve(3 * MIB):
        for _ in range(3):  # What is freed goes back to the reservation.
            (await allocate_mib(small, 3)).free()
        entered.set()
        with pytest.raises(aioze.OutOfMemoryError, match=f"{3 * MIB} are reserved"):
            await refused
        async with small.reserve(3 * MIB):
            kept = await allocate_mib(small, 3.5)
    assert small.stats().bytes_in_use == kept.nbytes
    kept.free()
    await allocate_mib(small, 4)


async def test_a_cancelled_reservation_lets_the_next_one_in(small):
    async def reserve(mebibytes):
        async with small.reserve(mebibytes * MIB):
            return mebibytes

    with await allocate_mib(small, 2):
        blocked, behind = asyncio.create_task(reserve(4)), asyncio.create_task(reserve(1))
        await turns()
        assert not behind.done()
        blocked.cancel()
        assert await behind == 1
    assert await reserve(4) == 4
    with pytest.raises(aioze.OutOfMemoryError, match="cannot reserve"):
        await reserve(5)


async def test_a_reservation_can_be_left_from_another_task(small):
    reservation = small.reserve(4 * MIB)
    await asyncio.create_task(reservation.__aenter__())
    await asyncio.create_task(reservation.__aexit__(None, None, None))
    assert (await allocate_mib(small, 4)).nbytes == 4 * MIB


async def test_reserving_bounds_many_tasks(small):
    peak = 0

    async def request(value):
        nonlocal peak
        async with small.reserve(MIB + 1000):
            with await allocate_mib(small, 1) as x, await small.empty(1000, np.uint8) as y:
                peak = max(peak, small.stats().bytes_in_use)
                small.fill(x, value)
                small.memcpy(y, x[:1000])
                return (await small.to_host(y))[-1]

    assert await asyncio.gather(*map(request, range(50))) == list(range(50))
    assert peak <= 4 * MIB


async def test_a_cancelled_allocation_loses_nothing(small):
    allocating = asyncio.create_task(allocate_mib(small, 4))
    while not small.stats().bytes_in_use:
        await asyncio.sleep(0)
    allocating.cancel()
    await until(lambda: small.stats().bytes_cached == 4 * MIB)
    assert small.stats().bytes_in_use == 0


@pytest.mark.cpu_driver
async def test_when_the_driver_is_full_the_cache_is_released_and_it_is_asked_again(device, driver):
    driver.limit_memory(driver.counts().nbytes + 40 * MIB)
    (await allocate_mib(device, 30)).free()
    x = await allocate_mib(device, 20)
    assert device.stats().bytes_cached == 0
    with pytest.raises(aioze.OutOfMemoryError, match="zeMemAllocDevice"):
        await allocate_mib(device, 21)
    x.free()
    await device.from_host(np.ones(MIB, np.uint8))  # Staging, too, needs that room.


@pytest.mark.cpu_driver
async def test_a_block_is_not_reused_while_the_device_has_it(device, driver):
    x = await device.empty(MIB, np.uint8)
    with driver.holding("fill"):
        operation = device.fill(x, 1)
        del x
        before = driver.counts().allocations
        y = await device.empty(MIB, np.uint8)
        assert driver.counts().allocations == before + 1
        assert device.stats().bytes_in_use == 2 * MIB
    await operation
    assert device.stats().bytes_in_use == y.nbytes


async def test_child_tasks_take_turns_within_their_parents_reservation(small):
    order, peak = [], 0

    async def child(number):
        nonlocal peak
        async with small.reserve(2 * MIB):
            order.append(number)
            with await allocate_mib(small, 2) as x:
                peak = max(peak, small.stats().bytes_in_use)
                await small.fill(x, number)

    async def outsider():
        await entered.wait()
        async with small.reserve(4 * MIB):
            order.append("outsider")

    entered = asyncio.Event()
    waiting = asyncio.create_task(outsider())
    async with small.reserve(4 * MIB):
        entered.set()
        await turns()
        await asyncio.wait_for(asyncio.gather(*map(child, range(7))), PATIENCE)
    await waiting
    assert (order, peak) == ([*range(7), "outsider"], 4 * MIB)


async def test_a_child_may_outlast_or_exceed_its_parents_reservation(small):
    leave, granted = asyncio.Event(), []

    async def child(mebibytes):
        async with small.reserve(mebibytes * MIB):
            granted.append(mebibytes)
            await leave.wait()
            await allocate_mib(small, mebibytes)

    async with small.reserve(3 * MIB):
        children = [asyncio.create_task(child(mebibytes)) for mebibytes in (4, 3, 2)]
        await until(lambda: granted)
        await turns()
        assert granted == [3]
    leave.set()
    await asyncio.wait_for(asyncio.gather(*children), PATIENCE)
    assert granted == [3, 2, 4]
    await allocate_mib(small, 4)


@pytest.mark.once
async def test_a_reservation_warns_once_if_only_a_live_buffer_can_make_room(
    small, monkeypatch, caplog
):
    async def reserve(mebibytes, leave):
        async with small.reserve(mebibytes * MIB):
            await leave.wait()

    async def some_checks():
        for _ in range(3):
            await asyncio.sleep(2 * budget.STALL_SECONDS)

    monkeypatch.setattr(budget, "STALL_SECONDS", 0.002)
    x, leave = await allocate_mib(small, 1), asyncio.Event()
    tasks = [asyncio.create_task(reserve(mebibytes, leave)) for mebibytes in (1, 4)]
    await some_checks()
    assert not caplog.records  # The first one's task may be about to free the buffer.
    leave.set()
    await until(lambda: caplog.records)
    await some_checks()
    (record,) = caplog.records
    assert f"reserve({4 * MIB}) is waiting" in record.message
    assert f"live buffers use {MIB}" in record.message
    x.free()
    await asyncio.gather(*tasks)


@pytest.mark.once
async def test_the_cache_follows_a_growing_buffer_and_learns_a_mix_of_sizes(device):
    for mebibytes in range(1, 33):
        (await allocate_mib(device, mebibytes)).free()
    assert device.stats().bytes_cached <= 3 * 32 * MIB
    mix = range(20, 30)
    for _ in range(4):
        for mebibytes in mix:
            (await allocate_mib(device, mebibytes)).free()
    for mebibytes in mix:
        cached = device.stats().bytes_cached
        with await allocate_mib(device, mebibytes):
            assert device.stats().bytes_cached == cached - mebibytes * MIB
    assert cached >= sum(mix) * MIB


@pytest.fixture
def slow_frees(monkeypatch):
    """An event. Until it is set, the pool's frees block; those of closing do not."""
    allowed, free = threading.Event(), Context.free

    def wait_and_free(context, address):
        allowed.wait(PATIENCE)
        free(context, address)

    monkeypatch.setattr(Context, "free", wait_and_free)
    return allowed


@pytest.mark.once
async def test_an_allocation_waits_for_a_free_only_if_it_needs_the_room(small, slow_frees):
    (await allocate_mib(small, 2)).free()
    trimming = asyncio.create_task(small.trim())
    await until(lambda: not small.stats().bytes_cached)
    with await allocate_mib(small, 1):
        assert not trimming.done()
        large = asyncio.ensure_future(allocate_mib(small, 3))
        await small.timestamps()
        await turns()
        assert not large.done()
        slow_frees.set()
        assert ((await large).nbytes, await trimming) == (3 * MIB, 2 * MIB)


@pytest.mark.once
@pytest.mark.cpu_driver
@pytest.mark.parametrize("how", ["trim", "make room"])
async def test_many_blocks_go_back_in_few_calls_of_the_thread(small, driver, monkeypatch, how):
    before = driver.counts().allocations
    for buffer in [await small.empty(4096, np.uint8) for _ in range(1024)]:
        buffer.free()
    threads, calls = small._runtime.allocator.threads, []
    submit = threads.submit_after_frees
    monkeypatch.setattr(threads, "submit_after_frees", lambda *a: calls.append(submit(*a)))
    kept = await (small.trim() if how == "trim" else allocate_mib(small, 3.5))
    assert len(calls) <= 3
    assert driver.counts().allocations == before + isinstance(kept, aioze.Buffer)
