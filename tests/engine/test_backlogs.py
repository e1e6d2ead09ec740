"""No cost grows with the backlog, and no turn of the loop does all of a large job.

The work is counted, in calls and in commands, so that no clock is involved.
"""

import asyncio
import sys
import tracemalloc

import numpy as np
import pytest
from support import BoomError, turns, until

import aioze
from aioze._graphs.replay import SEGMENT_SIZE

pytestmark = [pytest.mark.asyncio, pytest.mark.once]


def calls_of(function):
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        function()
    finally:
        sys.setprofile(None)
    return calls


async def test_overlapping_reads_take_the_same_memory_each(device):
    async def memory_of_each(count):
        data, gate = np.arange(4 * count).reshape(4, count), device.event()
        x = await device.from_host(data)
        tracemalloc.start()
        reads = [device.to_host(x[:, n], after=[gate]) for n in range(count)]
        used = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        overwrite = device.fill(x[1:3], -1)
        gate.set()
        assert np.array_equal(np.transpose(await aioze.gather(*reads)), data)
        await overwrite
        return used / count

    assert await memory_of_each(1500) < 1.5 * await memory_of_each(150)


async def test_a_write_waits_for_every_read_that_it_overlaps_and_for_no_other(device):
    x, rng = await device.zeros(4000, np.int32), np.random.default_rng(0)
    spans = [sorted(rng.choice(4001, 2, replace=False).tolist()) for _ in range(60)]
    gates = [device.event() for _ in spans]
    reads = [
        device.to_host(x[a:b], after=[gate]) for (a, b), gate in zip(spans, gates, strict=True)
    ]
    for at in range(0, 4000, 450):
        write = device.fill(x[at : at + 40], 1)
        named = {each.sequence for each in write._command.earlier}
        overlapped = [r for r, (a, b) in zip(reads, spans, strict=True) if a < at + 40 and at < b]
        assert named == {each._command.sequence for each in overlapped}
    for gate in gates:
        gate.set()
    assert not any(each.any() for each in await aioze.gather(*reads))


async def test_a_command_from_a_host_task_does_not_walk_the_backlog(device):
    x = await device.empty(4, np.int32)

    async def task():
        gate, costs = device.event(), []
        for value in range(1000):
            costs.append(calls_of(lambda: device.fill(x, value, after=[gate])))  # noqa: B023
        gate.set()
        assert (await device.to_host(x) == 999).all()
        return costs

    costs = await device.call(task)
    assert costs[-1] <= costs[10]


async def test_a_full_queue_refuses_without_counting(device):
    async def cost(limit):
        queue, gate = device.queue(max_pending=limit), device.event()
        for _ in range(limit):
            queue.barrier([gate])

        def refused():
            with pytest.raises(aioze.OverloadedError):
                queue.barrier()

        calls = calls_of(refused)
        gate.set()
        await queue.drain()
        return calls

    assert await cost(2000) <= await cost(2) + 20


@pytest.mark.cpu_driver
@pytest.mark.parametrize("held_by", ["the driver", "an event"])
async def test_a_lost_devices_backlog_fails_over_many_turns(device, driver, held_by):
    x, gate = await device.empty(4, np.int32), device.event()
    with driver.holding("fill"):
        device.fill(x, 0)
        after = [gate] if held_by == "an event" else None
        fills = [device.fill(x, 1, after=after) for _ in range(5000)]
        driver.fail("zeEventQueryStatus", "DEVICE_LOST", times=1 << 30)
        most = 0
        while pending := device.stats().pending:
            await asyncio.sleep(0)
            most = max(most, pending - device.stats().pending)
    assert most < 1000
    assert {type(each.exception()) for each in fills} == {aioze.DeviceLostError}
    with pytest.raises(ExceptionGroup):
        await device.drain()


async def test_a_large_graph_is_replayed_as_a_few_commands_from_the_start(device, kernels):
    x, graph, count = await device.zeros(1, np.int32), device.graph(), 4 * SEGMENT_SIZE + 10
    nodes = [graph.launch(kernels["add"], 1, x, 1) for _ in range(count)]
    first, second = graph.replay(), graph.replay()
    assert device.stats().pending <= 12
    await aioze.gather(first, second)
    nodes[SEGMENT_SIZE].update(kernels["add"], 1, x, 101)
    for _ in range(3):
        await graph.replay()
    assert await device.to_host(x) == 5 * count + 300


async def test_failures_can_be_read_in_another_thread_during_a_drain(device):
    queue, cause, gate = device.queue(ordered=False), device.event(), device.event()
    cause.fail(BoomError())
    failed = [queue.barrier([cause]) for _ in range(3000)]
    queue.barrier([gate])
    reader = asyncio.create_task(asyncio.to_thread(lambda: [each.exception() for each in failed]))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        while not reader.done():
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(queue.drain(), 0.001)
    finally:
        sys.setswitchinterval(interval)
        gate.set()
    assert {type(each) for each in await reader} == {aioze.DependencyError}
    await queue.drain()


@pytest.mark.cpu_driver
async def test_closing_ends_although_every_query_fails(driver):
    device = await aioze.open_device()
    x = await device.empty(4, np.int32)
    driver.fail("zeEventQueryStatus", times=2**32 - 1)
    with driver.holding():
        with pytest.raises(aioze.DeviceLostError):
            await device.fill(x, 1)
        closing = asyncio.create_task(device.aclose())
        await until(lambda: device._lifetime.state.name == "RELEASING")
        await turns()
        assert not closing.done()  # The fill is still running, so its memory stays.
    await closing
