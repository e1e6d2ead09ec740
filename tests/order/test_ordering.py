import asyncio

import numpy as np
import pytest
from support import MIB, Gate, turns, until

import aioze

pytestmark = pytest.mark.asyncio


async def is_held(device, *operations):
    """Whether they are still pending after unrelated work has been through the device."""
    await device.to_host(await device.zeros(4, np.int32))
    await turns()
    return not any(operation.done() for operation in operations)


def copy_engines(device):
    return sum(g.engines for g in device.info._hardware.groups if not g.computes)


@pytest.mark.cpu_driver
async def test_gathered_commands_are_in_flight_together(device, kernels, driver):
    a, b, c = [await device.zeros(MIB, np.int32) for _ in range(3)]
    up, down = [await device.zeros(MIB, np.int32, kind="host") for _ in range(2)]
    with driver.holding():
        gathered = asyncio.gather(
            device.memcpy(a, up), device.launch(kernels["add"], MIB, b, 1), device.memcpy(down, c)
        )
        await until(lambda: len(driver.pending()) == 3)
        pending = driver.pending()
        assert sorted(command.kind for command in pending) == ["copy", "copy", "launch"]
        assert len({command.engine for command in pending}) == 1 + min(2, copy_engines(device))
        assert not gathered.done()
    await gathered


@pytest.mark.cpu_driver
async def test_a_chain_submits_one_command_at_a_time(device, kernels, driver):
    a, b = [await device.zeros(MIB, np.int32) for _ in range(2)]

    async def chain():
        await device.fill(a, 0)
        await device.launch(kernels["add"], MIB, b, 1)

    with driver.holding():
        task = asyncio.create_task(chain())
        for kind in ("fill", "launch"):
            await until(lambda: any(command.held for command in driver.pending()))
            (only,) = driver.pending()
            assert only.kind == kind
            driver.release(only)
    await task


@pytest.mark.cpu_driver
async def test_copies_pass_a_running_kernel_and_its_download(device, kernels, driver):
    busy, other = await device.zeros(MIB, np.int32), await device.zeros(MIB, np.int32)
    with driver.holding("launch"):
        device.launch(kernels["add"], MIB, busy, 1)
        behind = [device.to_host(busy), device.to_host(busy[:8])]
        passing = [device.memcpy(other, np.ones(MIB, np.int32)), device.to_host(other[:8])]
        if copy_engines(device):
            await aioze.gather(*passing)
        else:  # The compute engine stands in, so copies wait their turn on it.
            await until(driver.pending)
            assert {command.engine for command in driver.pending()} == {(0, 0)}
        assert not any(operation.done() for operation in behind)
    assert all((result == 1).all() for result in await aioze.gather(*behind, passing[1]))


@pytest.mark.cpu_driver
@pytest.mark.parametrize("seed", [1, 2, 3])
async def test_an_ordered_queue_never_reorders(device, kernels, driver, seed):
    """The commands share no memory, and the driver is eager to finish them in any order."""
    buffers = [await device.zeros(MIB // 4, np.int32) for _ in range(12)]
    pinned = [await device.zeros(MIB // 4, np.int32, kind="host") for _ in range(12)]
    queue = device.queue(ordered=True)
    commands = [
        lambda x, host: queue.memcpy(x, host),
        lambda x, host: queue.launch(kernels["add"], x.size, x, 1),
        lambda x, host: queue.memcpy(host, x),
        lambda x, host: queue.fill(x, 0),
        lambda x, host: queue.memcpy(host[:4], x[:4]),
    ]
    choices = np.random.default_rng(seed).integers(0, len(commands), len(buffers))
    driver.shuffle(seed)
    with driver.holding():
        operations = [commands[i](*pair) for i, *pair in zip(choices, buffers, pinned, strict=True)]
        for count, operation in enumerate(operations):
            await until(driver.pending)
            assert sum(each.done() for each in operations) == count
            first, *later = driver.pending()
            assert all(command.engine == first.engine for command in later)
            driver.release(first)
            await operation


@pytest.mark.cpu_driver
async def test_an_unordered_queue_does_reorder(device, kernels, driver):
    a, b = await device.zeros(MIB, np.int32), await device.zeros(4, np.int32, kind="host")
    queue = device.queue(ordered=False)
    with driver.holding("launch"):
        first = queue.launch(kernels["add"], MIB, a, 1)
        await queue.fill(b, 1)
        assert not first.done()


async def test_an_ordered_queue_orders_commands_that_share_nothing(device):
    x, queue = await device.zeros(4, np.int32), device.queue(ordered=True)
    gate = Gate(queue)
    later = queue.fill(x, 1)
    assert await is_held(device, later)
    gate.open()
    await later


async def test_a_small_copy_does_not_overtake_a_large_one(device):
    x = await device.empty(16 * MIB, np.uint8)
    large = await device.zeros(16 * MIB, np.uint8, kind="host")
    small = await device.from_host(np.ones(4096, np.uint8), kind="host")
    device.memcpy(x, large)
    device.memcpy(x[-4096:], small)
    assert (await device.to_host(x[-4096:]) == 1).all()


async def test_hazards_order_commands_across_queues(device, kernels):
    x = await device.zeros(4, np.int64)
    places = [device, device.queue(ordered=True), device.queue(ordered=False)]
    gate, snapshots = Gate(device, x), []
    for digit in range(1, 10):
        places[digit % 3].launch(kernels["push"], 4, x, digit)
        snapshots.append(places[digit % 2].to_host(x))
    gate.open()
    found = [int(each[0]) for each in await aioze.gather(*snapshots)]
    assert found == [int("123456789"[:n]) for n in range(1, 10)]


async def test_readers_run_together_and_a_writer_waits_for_them(device, kernels):
    x, y = await device.zeros(8, np.float32), await device.zeros(8, np.float32)
    gate = Gate(device, x.readonly())
    await device.to_host(x)
    await device.launch(kernels["scale"], 8, x, y, 2.0)  # x is const there
    writer = device.launch(kernels["scale"], 8, y, x, 2.0)
    assert await is_held(device, writer)
    gate.open()
    await writer


async def test_disjoint_slices_do_not_conflict(device):
    x, host = await device.zeros(100, np.int32), np.zeros(100, np.int32)
    gate = Gate(device, x[40:60], host[40:60])
    await aioze.gather(device.fill(x[:40], 1), device.memcpy(host[60:], x[60:]))
    touching = [device.fill(x[59:61], 2), device.fill(host[:41], 2)]
    assert await is_held(device, *touching)
    gate.open()
    await aioze.gather(*touching)


@pytest.mark.parametrize("size", [8, MIB])
async def test_host_arrays_are_ordered_by_address(device, size):
    a, b = await device.from_host(np.full(size, 7, np.int32)), await device.zeros(size, np.int32)
    host = np.zeros(size, np.int32)
    device.memcpy(host, a)
    device.memcpy(b, memoryview(host))
    device.fill(host[::-1], 9)
    assert (await device.to_host(b) == 7).all()
    await device.settled(host)
    assert (host == 9).all()


@pytest.mark.parametrize("kind", ["host", "shared"])
async def test_an_array_of_a_buffer_is_the_same_memory(device, kind):
    x = await device.zeros(8, np.int32, kind=kind)
    gate = Gate(device, x)
    through_array = device.memcpy(
        np.empty(4, np.int32), np.frombuffer(x.numpy().data, np.int32)[4:]
    )
    assert await is_held(device, through_array)
    gate.open()
    await through_array


async def test_a_host_touch_of_shared_memory_that_migrates_excludes_all_of_it(device):
    x = await device.zeros(100, np.int32, kind="shared")
    gate = Gate(device, x[:10].readonly())
    elsewhere = device.fill(x[50:], 1)
    if device.info._hardware.concurrent_shared:
        await elsewhere
    else:
        assert await is_held(device, elsewhere)
    gate.open()
    await elsewhere


async def test_hazards_and_after_reach_across_devices(device):
    async with aioze.open_device(aioze.devices()[-1]) as other:
        a, b = await device.from_host(np.arange(8)), await other.zeros(8, int)
        pinned = await device.zeros(8, int, kind="host")
        host, gate = np.zeros(8, int), Gate(device, a)
        device.memcpy(host, a)
        other.memcpy(pinned, host)
        other.memcpy(b, pinned)
        marker = other.barrier([gate.operation])
        assert not marker.done()
        gate.open()
        assert (await other.to_host(b)).tolist() == list(range(8))


async def test_after(device):
    x, gates = await device.zeros(4, np.int32), [Gate(device), Gate(device)]
    later = device.fill(x, 1, after=(gate.operation for gate in gates))
    gates[0].open()
    assert await is_held(device, later)
    gates[1].open()
    await later
    await device.fill(x, 2, after=[later])
    for wrong in (later, [None], [asyncio.Event()], 5):
        with pytest.raises(TypeError):
            device.fill(x, 3, after=wrong)
    assert (await device.to_host(x) == 2).all()


async def test_a_queue_barrier_covers_that_queue_alone(device):
    x, queue = await device.zeros(4, np.int32), device.queue(ordered=False)
    elsewhere, here = Gate(device), Gate(queue)
    barrier, later = queue.barrier(), queue.fill(x, 1)
    assert await is_held(device, barrier, later)
    here.open()
    await later
    assert not elsewhere.operation.done()
    elsewhere.open()


async def test_a_device_barrier_covers_its_queues(device):
    x = await device.zeros(4, np.int32, kind="host")
    gate = Gate(device.queue(ordered=False))
    held = [device.barrier(), device.barrier(), device.queue(ordered=True).fill(x, 1)]
    await turns()
    assert not any(operation.done() for operation in held)
    gate.open()
    await aioze.gather(*held)


async def test_a_barrier_with_a_list_waits_for_that_alone(device):
    queue = device.queue(ordered=False)
    named, other = Gate(queue), Gate(queue)
    await queue.barrier([])
    barrier, everything = queue.barrier([named.operation]), queue.barrier()
    named.open()
    await barrier
    assert await is_held(device, everything)
    other.open()
    await everything


async def test_drain_and_settled_wait_for_what_was_pending_when_they_began(device):
    x, queue = await device.zeros(4, np.int32), device.queue(ordered=False)
    early = Gate(queue, x.readonly())
    waits = [asyncio.create_task(w) for w in (queue.drain(), device.drain(), device.settled(x))]
    await turns()
    late = Gate(queue, x)
    assert not any(wait.done() for wait in waits)
    early.open()
    await asyncio.gather(*waits)
    assert not late.operation.done()
    late.open()


async def test_a_backlog_far_longer_than_a_list(device, kernels):
    x, queue = await device.zeros(1, np.int32), device.queue(ordered=True)
    for _ in range(5000):
        queue.launch(kernels["add"], 1, x, 1)
    assert (await queue.to_host(x))[0] == 5000


@pytest.mark.cpu_driver
async def test_a_list_takes_a_bounded_number_of_commands(device, kernels, driver):
    with driver.holding():
        queue = device.queue()
        operations = [queue.launch(kernels["empty"], 1) for _ in range(1000)]
        await until(lambda: len(driver.pending()) >= 256)  # A thread may append the later ones.
        assert len(driver.pending()) == 256
        assert operations[-1].withdraw()
        assert not operations[0].withdraw()
    await aioze.gather(*operations[:-1])


@pytest.mark.parametrize("seed", range(1, 5))
async def test_random_programs_equal_a_sequential_model(device, kernels, driver, seed):
    rng, size = np.random.default_rng(seed), 150_000
    kinds = ["device", "device", "host", "shared"]
    real = [await device.zeros(size, np.int32, kind=kind) for kind in kinds]
    real += [np.zeros(size, np.int32), np.zeros(size, np.int32)]
    models = [np.zeros(size, np.int32) for _ in real]
    places = [device, device.queue(ordered=True), device.queue(ordered=False)]
    driver.shuffle(seed)
    checks = []
    for step in range(500):
        n = int(rng.choice([1, 64, 4096, 100_000]))
        (to, origin), (at, start) = rng.integers(0, len(real), 2), rng.integers(0, size - n, 2)
        dst, model = real[to][at : at + n], models[to][at : at + n]
        place, action = places[rng.integers(3)], rng.integers(5)
        if action == 0:
            place.fill(dst, step)
            model[:] = step
        elif action == 1 and to < len(kinds):
            place.launch(kernels["add"], n, dst, step)
            model += step
        elif action == 2 and to < len(kinds):
            checks.append((place.to_host(dst), model.copy()))
        elif action == 2:
            place.call(np.negative, dst, dst)
            np.negative(model, model)
        else:
            place.memcpy(dst, real[origin][start : start + n])
            model[:] = models[origin][start : start + n]
        if rng.random() < 0.1:
            await asyncio.sleep(0)
    checks += [(device.to_host(x), model) for x, model in zip(real[:4], models, strict=False)]
    await device.drain()
    assert all(np.array_equal(operation.result(), model) for operation, model in checks)
    assert np.array_equal(real[4:], models[4:])
