"""A captured model's replays, on any device: a list with a kernel stands in for the CUDA graph."""

import asyncio
import random
import threading
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import pytest_asyncio
from commands.test_events import foreign_event
from support import BoomError, Gate, require, spin_bound, turns, until, wait_until

import aioze
from aioze._commands.launch import plan_launch
from aioze._commands.model import IN_FLIGHT, Model
from aioze._commands.slots import Slot, SlotList, Slots
from aioze._engine.engines import _appends_lists
from aioze._interop.signature import Form, ModelSignature
from aioze._native._binding import ffi, lib

pytestmark = [pytest.mark.asyncio, pytest.mark.once]

SIZES, WIDTH = (1, 4, 64), 2048
FORM = Form((1, WIDTH), np.dtype(np.float32))


class Brake:
    """Kernels that run until they are released."""

    def __init__(self, device, kernel, flags):
        self.call = kernel, 1, flags, np.int64(spin_bound(device))
        self._flags = flags.numpy()

    def release(self):
        self._flags[0] = 1


@pytest_asyncio.fixture
async def brake(device, kernels):
    brake = Brake(device, kernels["spin"], await device.zeros(3, np.int32, kind="host"))
    yield brake
    brake.release()
    await device.drain()
    vars(brake).clear()  # pytest keeps a fixture's value until after the check for leaks.


async def doubler(device, kernels, brake=None):
    """Return a model that doubles its input. With a brake, each replay waits for its release."""
    runtime, slots = device._runtime, []
    require(_appends_lists(runtime.context.hardware), "immediate lists that run regular ones")

    def slot_list(x, y, rows):
        calls = [(kernels["scale"], rows * WIDTH, x, y, 2.0), *([brake.call] if brake else [])]

        def close(native):
            runtime.context.lists.barrier(native)
            for kernel, size, *arguments in calls:
                launch = plan_launch(runtime, kernel, size, None, tuple(arguments))
                assert not lib.aioze_encode(native.ring, launch.program)
            runtime.context.lists.end_encoding(native)

        return SlotList(runtime, close)

    for _ in range(IN_FLIGHT):
        x, y = [await device.empty(*FORM.with_rows(SIZES[-1])) for _ in range(2)]
        lists = {rows: slot_list(x, y, rows) for rows in SIZES}
        slots.append(Slot(runtime, [x], [y], lists, kernels))
    signature = ModelSignature((FORM,), (FORM,), False, SIZES)
    return Model(runtime, "doubler", signature, Slots(slots, lambda: None, lambda: False))


def batch(rows, seed=0):
    return np.random.default_rng(seed).random((rows, WIDTH), np.float32)


async def test_every_size_of_batch_and_of_copy(device, kernels):
    model, sizes = await doubler(device, kernels), [0, 1, 2, 4, 5, 32, 33, 64] * 3
    batches = [batch(rows, seed) for seed, rows in enumerate(sizes)]
    results = await aioze.gather(*(device.apply(model, each) for each in batches))
    for result, each in zip(results, batches, strict=True):
        np.testing.assert_array_equal(result, each * 2, strict=True)


async def test_the_padding_shows_no_earlier_request(device, kernels):
    model = await doubler(device, kernels)
    for rows in 4, 2:
        await device.apply(model, batch(rows))
    assert not (await device.to_host(model._run.slots[0].inputs[0][2:4])).any()


@pytest.mark.parametrize("kind", ["array", "device", "host", "shared"])
async def test_any_layout_in_and_out(device, kernels, kind):
    model, data = await doubler(device, kernels), batch(128)

    async def place(values):
        return values.copy() if kind == "array" else await device.from_host(values, kind=kind)

    for index in np.s_[:3], np.s_[:64], np.s_[::2], np.s_[5::-1], np.s_[:40, ::-1]:
        x, y, got = await place(data), await place(data * 0), np.empty_like(data)
        device.apply(model, x[index], out=y[index])
        device.apply(model, y[index], out=y[index])
        await device.memcpy(got, y)
        expected = data * 0
        expected[index] = data[index] * 4
        np.testing.assert_array_equal(got, expected)


async def test_a_chain_and_a_backlog_advance_while_the_loop_is_blocked(device, kernels):
    model, data = await doubler(device, kernels), batch(4)
    x, outs = await device.from_host(data), [np.zeros_like(data) for _ in range(12)]
    device.memcpy(x, data)
    device.apply(model, x, out=x)
    device.memcpy(outs[0], x)
    for out in outs[1:]:
        device.apply(model, data, out=out)
    wait_until(lambda: all((out == data * 2).all() for out in outs))


async def test_replays_that_wait_hold_up_no_other(device, kernels, brake):
    model, data = await doubler(device, kernels), batch(1)
    held = device.launch(*brake.call)
    waiting = [device.apply(model, data * n, after=[held]) for n in range(2 * IN_FLIGHT)]
    if device.info.id.startswith("cuda"):  # Elsewhere the brake may have the only engine.
        assert (await device.apply(model, data) == data * 2).all()
    assert not model._run.slots[0].replays and not any(each.done() for each in waiting)
    brake.release()
    for n, result in enumerate(await aioze.gather(*waiting)):
        assert (result == data * n * 2).all()


async def test_one_behind_a_withdrawn_replay_still_runs(device, kernels, brake):
    model, data = await doubler(device, kernels, brake), batch(40)
    backwards = (await device.from_host(data))[:, ::-1]  # Its copy needs temporary memory.
    operations = [device.apply(model, data * n) for n in range(3 * IN_FLIGHT)]
    last = device.apply(model, backwards)
    await until(lambda: last._command.number >= 0)
    withdrawn = operations[IN_FLIGHT : 2 * IN_FLIGHT]
    assert all(each.withdraw() for each in withdrawn)
    await turns()
    brake.release()
    for n, operation in enumerate(operations):
        assert operation in withdrawn or (await operation == data * n * 2).all()
    assert (await last == data[:, ::-1] * 2).all()
    assert not any(slot.replays for slot in model._run.slots)


async def test_the_loop_does_not_ask_a_stalled_driver_about_the_weights(device, kernels):
    model, data, askers = await doubler(device, kernels), batch(40), []
    model._run = model._run._replace(
        mark_weights=lambda: askers.append(threading.current_thread()), is_stalled=lambda: True
    )
    x = await device.from_host(data)
    device.apply(model, x, out=x)
    inputs = [x, x[:, ::-1], *(data * n for n in range(2 * IN_FLIGHT))]
    values = [data * 2, data[:, ::-1] * 2, *inputs[2:]]
    results = await aioze.gather(*(device.apply(model, each) for each in inputs))
    np.testing.assert_array_equal(results, np.multiply(values, 2))
    assert len(askers) == len(inputs) + 1 and threading.current_thread() not in askers


async def test_a_replay_waits_for_the_mark_of_its_weights(device, kernels):
    model, data = await doubler(device, kernels), batch(1)
    with foreign_event(device) as (handle, signal):
        marks = [SimpleNamespace(event=ffi.cast("ze_event_handle_t", handle)), None]
        model._run = model._run._replace(mark_weights=partial(marks.pop, 0))
        waiting = device.apply(model, data)
        try:
            assert (await device.apply(model, data) == data * 2).all()
            assert not waiting.done()
        finally:
            signal()
        assert (await waiting == data * 2).all()


async def test_a_failed_dependency_skips_it(device, kernels):
    model, x = await doubler(device, kernels), await device.from_host(batch(1))
    gate = Gate(device, x, fails=True)
    skipped = device.apply(model, x)
    gate.open()
    with pytest.raises(BoomError):
        await gate.operation
    with pytest.raises(aioze.DependencyError):
        await skipped
    assert (await device.apply(model, batch(1)) == batch(1) * 2).all()


@pytest.mark.cpu_driver
async def test_a_refused_replay_fails_alone(device, kernels, driver):
    model = await doubler(device, kernels)
    driver.fail("zeCommandListImmediateAppendCommandListsExp", "OUT_OF_HOST_MEMORY")
    first, *others = [device.apply(model, batch(1, n)) for n in range(3 * IN_FLIGHT)]
    with pytest.raises(aioze.OutOfMemoryError):
        await first
    for n, result in enumerate(await aioze.gather(*others), 1):
        assert (result == batch(1, n) * 2).all()


async def test_withdrawn_requests_corrupt_no_other(device, kernels):
    model, chance, numbers = await doubler(device, kernels), random.Random(0), iter(range(1500))

    async def client():
        for number in numbers:
            operation = device.apply(model, np.full((chance.randint(1, 5), WIDTH), number, "f4"))
            await turns(chance.randrange(3))
            if not (chance.random() < 1 / 3 and operation.withdraw()):
                assert (await operation == 2 * number).all()

    await asyncio.gather(*(client() for _ in range(16)))


async def test_a_dropped_model_gives_back_its_memory_and_lanes(device, kernels):
    before = device.stats().bytes_in_use
    pending = device.apply(await doubler(device, kernels), batch(1))
    assert (await pending == batch(1) * 2).all()
    await until(lambda: device.stats().bytes_in_use == before)
    spare = device._runtime.engines.spare_routes
    assert len(spare) == IN_FLIGHT
    routes = set(spare)
    assert {slot.route for slot in (await doubler(device, kernels))._run.slots} == routes


@pytest.mark.cpu_driver
@pytest.mark.parametrize("ending", ["loss", "cancelled close"])
async def test_a_backlog_ends_with_its_device(device, kernels, driver, ending):
    model, x = await doubler(device, kernels), await device.from_host(batch(1))
    driver.hold("fill", "launch")
    filling = device.fill(x, 1)
    operations = [device.apply(model, each) for each in [batch(1), x] * 2 * IN_FLIGHT]
    if ending == "loss":
        driver.fail("zeEventQueryStatus", "DEVICE_LOST")
    else:
        closing = asyncio.create_task(device.aclose())
        await turns()
        closing.cancel()
    await until(operations[-1].done)
    driver.reset()
    waits = [each.wait() for each in (filling, *operations)]
    outcomes = {type(each) for each in await asyncio.gather(*waits, return_exceptions=True)}
    if ending == "loss":
        assert outcomes == {aioze.DeviceLostError}
    else:
        assert outcomes == {type(None), np.ndarray, aioze.WithdrawnError}
        await asyncio.wait([closing])
