"""The times of operations. They are compared only with each other, never with a duration."""

import time

import numpy as np
import pytest
from support import KERNELS, MIB, Gate, turns, until, wait_until

import aioze
from aioze._engine.timing import Clock, Timestamps

pytestmark = pytest.mark.asyncio


async def test_every_kind_of_operation_has_its_times():
    async with aioze.open_device(profile=True) as device:
        add, x = (await device.compile(KERNELS))["add"], await device.empty(MIB, np.int32)
        graph, queue, before = device.graph(), device.queue(), time.monotonic()
        graph.launch(add, 4, x, 1)
        graph.launch(add, 4, x, 1)
        await device.fill(x, 0)
        await (stepwise := graph.replay())
        assert list(stepwise.profile()) == sorted(stepwise.profile())
        operations = [
            queue.fill(x, 1),
            queue.launch(add, MIB, x, 1),
            queue.to_host(x[:4]),
            queue.to_host(x),
            queue.call(int),
            queue.barrier(),
        ]
        operations.append(graph.replay(after=operations))
        await aioze.gather(*operations)
        for operation in operations:
            submitted, started, ended = operation.profile()
            assert before <= submitted <= started <= ended <= time.monotonic()
        ends = [operation.profile().ended for operation in operations]
        assert ends == sorted(ends)
        assert operations[1].profile().started < ends[1]


@pytest.mark.cpu_driver
async def test_the_times_are_the_devices_even_across_a_wrap(driver):
    hardware = aioze.devices("cpu")[0]._hardware
    driver.set_clock(-hardware.ticks_per_second // 2)
    async with aioze.open_device(profile=True, lists="immediate") as device:
        spin = (await device.compile(KERNELS))["spin"]
        flags = await device.zeros(3, np.int32, kind="host")
        operation, seen = device.launch(spin, 1, flags, 1 << 40), flags.numpy()
        await until(lambda: seen[1])
        running = time.monotonic()
        while (await device.timestamps()).ticks >> hardware.timestamp_bits - 1:  # not yet wrapped
            await turns()
        released, seen[0] = time.monotonic(), 1
        wait_until(lambda: not driver.pending())
        over = time.monotonic()
        wait_until(lambda: time.monotonic() > over + 0.05)  # The loop hears of the end only now.
        await operation
    _, started, ended = operation.profile()
    assert started <= running + 1e-3
    assert released - 1e-3 <= ended <= over + 1e-3


@pytest.mark.parametrize("moment", [-300.0, 0.0, 0.5, 223.0, 224.0, 86400.0])
async def test_a_tick_is_placed_in_the_right_turn_of_the_counter(moment):
    clock, rate, origin = Clock.__new__(Clock), 19_200_000, 2**32 - 1000
    clock._pair, clock._period = Timestamps(1000.0, origin, rate), 2**32
    tick = (origin + round(moment * rate)) % 2**32
    for off in (-100, 0, 100):
        assert clock.host_time(tick, 1000 + moment + off) == pytest.approx(1000 + moment, abs=1e-6)


async def test_paired_timestamps(device):
    before = time.monotonic()
    first = await device.timestamps()
    await until(lambda: time.monotonic() > first.host + 0.02)
    second = await device.timestamps()
    assert before <= first.host < second.host <= time.monotonic()
    ticks = (second.ticks - first.ticks) % 2**device.info._hardware.timestamp_bits
    assert ticks / first.ticks_per_second == pytest.approx(second.host - first.host, rel=0.5)


async def test_operations_without_times(device):
    with pytest.raises(RuntimeError, match="without profile=True"):
        device.barrier().profile()
    async with aioze.open_device(profile=True) as timed:
        gate = Gate(timed)
        held = timed.barrier()
        with pytest.raises(RuntimeError, match="still pending"):
            held.profile()
        held.withdraw()
        gate.open()
        await timed.drain()
        with pytest.raises(RuntimeError, match="never started"):
            held.profile()
