"""Producers that never await, and pools under random sizes."""

import asyncio
import gc
import random

import numpy as np
import pytest
from support import MIB, Gate, boom, turns

import aioze

pytestmark = [pytest.mark.asyncio, pytest.mark.once]

LIMIT = 30
SLACK = 1200
"""How many more objects may be alive by chance. Each command that leaked would add four or more."""
DATA = np.arange(4096, dtype=np.int32)


def fills(device, queue, x, at):
    queue.fill(x[at % 4000 : at % 4000 + 7], at)


def uploads(device, queue, x, at):
    device.memcpy(x, DATA.copy())


def downloads(device, queue, x, at):
    device.to_host(x)


def failures(device, queue, x, at):
    device.call(boom, x)


def skips(device, queue, x, at):
    queue.call(boom)


def replays(device, queue, x, at):
    graph = device.graph()
    graph.call(boom, x)
    graph.memcpy(x[1:2], x[:1])
    graph.replay()


def withdrawals(device, queue, x, at):
    device.fill(x, at).withdraw()


def events(device, queue, x, at):
    device.fill(x, at, after=[device.event()])


BEHIND_A_GATE = uploads, downloads, withdrawals, events
UNHINDERED = fills, downloads, failures, skips, replays, withdrawals


async def growth(produce):
    """The objects that 600 submissions leave behind, after 300 have filled every bounded store."""
    sizes = []
    for count in (300, 600):
        await produce(count)
        await turns()
        gc.collect()
        sizes.append(len(gc.get_objects()))
    return sizes[1] - sizes[0]


@pytest.mark.parametrize(
    ("producer", "stuck"),
    [*((each, True) for each in BEHIND_A_GATE), *((each, False) for each in UNHINDERED)],
)
async def test_a_producer_that_never_awaits_takes_bounded_memory(producer, stuck):
    async def produce(count):
        for at in range(count):
            try:
                producer(device, queue, x, at)
            except aioze.OverloadedError as error:
                assert f"max_pending is {LIMIT}" in str(error)
            assert device.stats().pending <= LIMIT
            if not at % 7:
                await (asyncio.sleep(0) if stuck else device.drain())
        if not stuck:
            await device.drain()

    async with aioze.open_device(max_pending=LIMIT, on_error=lambda error: None) as device:
        x, queue = await device.zeros(DATA.size, np.int32), device.queue()
        gate = Gate(queue, x)
        if not stuck:
            gate.open()
        grown = await growth(produce)
        gate.open()
    assert grown < SLACK


@pytest.mark.cpu_driver
async def test_withdrawing_from_the_line_of_a_stuck_engine_takes_bounded_memory(device, driver):
    async def produce(count):
        for _ in range(count):
            assert device.fill(x[1:], 1).withdraw()

    x = await device.zeros(8, np.int32)
    with driver.holding():
        for _ in range(300):
            device.fill(x[:1], 1)
        await turns(300)
        assert await growth(produce) < SLACK


@pytest.mark.parametrize("limit", [MIB // 8, 8 * MIB])
async def test_a_pool_under_random_sizes_keeps_to_its_limit(driver, limit):
    chance, live, refused = random.Random(limit), [], 0
    async with aioze.open_device(memory_limit=limit) as device:
        staging = driver.counts().nbytes
        for _ in range(600):
            size, kind = int((limit / 2) ** chance.random()), chance.choice(("device", "host"))
            fits = size + sum(each.nbytes for each in live) <= limit
            try:
                live.append(await device.empty(size, np.uint8, kind=kind))
            except aioze.OutOfMemoryError as error:
                assert not fits and f"of the limit of {limit}" in str(error)
                refused += 1
            else:
                assert fits
                device.fill(live[-1][:64], 1)
            while live and chance.random() < 0.48:
                live.pop(chance.randrange(len(live))).free()
            stats = device.stats()
            assert stats.bytes_in_use + stats.bytes_cached <= limit
            # A block that is in use may be a sixteenth, or 511 bytes, larger than its buffer.
            assert driver.counts().nbytes - staging <= limit * 17 // 16 + 512 * len(live)
    assert refused
