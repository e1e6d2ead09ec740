"""The options of a queue, and the settings that change how commands reach the device."""

import asyncio
import copy

import numpy as np
import pytest
from support import KERNELS, MIB, BoomError, Gate, boom, run_script, turns, until

import aioze

pytestmark = pytest.mark.asyncio


async def test_idle_and_last(device):
    queue = device.queue(ordered=False)
    assert (queue.idle, queue.last) == (True, None)
    first, second = Gate(queue), Gate(queue)
    assert (queue.idle, queue.last) == (False, second.operation)
    second.open()
    await queue.last
    assert queue.last == first.operation != second.operation
    first.open()
    await queue.drain()
    assert (queue.idle, queue.last) == (True, None)


async def test_last_can_see_the_failure_of_a_dropped_operation():
    reported = []
    async with aioze.open_device(on_error=reported.append) as device:
        queue = device.queue()
        queue.call(boom)
        last, other = queue.last, queue.last
        await until(last.done)
        del other
        await turns()
        with pytest.raises(BoomError):
            await last
    assert not reported


@pytest.mark.parametrize("ordered", [True, False])
async def test_a_barrier_makes_a_queue_wait_for_an_outside_operation(device, ordered):
    gate, queue = Gate(device), device.queue(ordered)
    queue.barrier([gate.operation])
    later = queue.call(gate.operation.done)
    await turns()
    gate.open()
    assert await later


async def test_a_queue_has_its_own_error_handler():
    of_device, of_queue = [], []
    async with aioze.open_device(on_error=of_device.append) as device:
        device.queue(on_error=of_queue.append).call(boom)
        device.queue().call(int, "x")
        await until(lambda: of_device and of_queue)
    assert [*map(type, of_queue + of_device)] == [BoomError, ValueError]


async def test_a_discarding_queue_runs_its_commands_and_reports_failures(device, kernels):
    reported, x = [], await device.zeros(4, np.int32)
    queue = device.queue(discard=True, on_error=reported.append)
    for _ in range(1000):
        nothing = queue.launch(kernels["add"], 4, x, 1)
    with pytest.raises(RuntimeError, match="discards its operations"):
        await nothing
    with pytest.raises(TypeError, match="Discarded"):
        device.barrier([nothing])
    with pytest.raises(TypeError, match="would discard the array"):
        queue.to_host(x)
    assert (await device.to_host(x) == 1000).all()
    queue.call(boom)
    await until(lambda: reported)
    assert f"submitted at {__file__}" in reported[0].__notes__[0]
    with pytest.raises(ExceptionGroup) as caught:
        await queue.drain()
    assert list(caught.value.exceptions) == reported


async def test_a_fallback_takes_what_a_full_queue_refuses(device):
    spare = device.queue(max_pending=1)
    queue = device.queue(max_pending=1, fallback=spare)
    gate, event = Gate(queue), device.event()
    taken = queue.call(int, "5", after=iter([event]))
    assert spare.last == taken
    with pytest.raises(aioze.OverloadedError, match="the queue's max_pending"):
        queue.call(int)
    await turns()
    assert not taken.done()
    event.set()
    assert await taken == 5
    gate.open()
    await gate.operation


async def test_a_fallback_on_another_device_outlives_the_first(device):
    out = np.zeros(4)
    async with aioze.open_device() as first:
        queue = first.queue(fallback=device.queue())
        with pytest.raises(ValueError, match="does not broadcast"):
            queue.memcpy(out, np.ones(3))
    await queue.memcpy(out, np.ones(4))
    assert out.sum() == 4


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"priority": "urgent"}, ValueError, "'low', 'normal' or 'high'"),
        ({"priority": []}, ValueError, "'low', 'normal' or 'high'"),
        ({"on_error": asyncio.sleep}, TypeError, "plain function"),
        ({"max_pending": 0}, ValueError, "at least 1"),
        ({"fallback": "cpu"}, TypeError, "fallback is a Queue"),
    ],
)
async def test_bad_options(device, options, error, message):
    with pytest.raises(error, match=message):
        device.queue(**options)


@pytest.mark.parametrize("kind", ["device", "shared"])
async def test_hazards_hold_across_priorities(device, kernels, kind):
    x = await device.zeros(4, np.int64, kind=kind)
    queues = [device.queue(priority=each) for each in ("low", "high", "normal")]
    others = [await device.zeros(4, np.int64, kind=kind) for _ in queues]
    for digit in range(1, 10):
        queues[digit % 3].launch(kernels["push"], 4, x, digit)
        queues[digit % 3].launch(kernels["push"], 4, others[digit % 3], digit)
    found = [(await device.to_host(each))[0] for each in (x, *others)]
    assert found == [123456789, 369, 147, 258]


@pytest.mark.cpu_driver
async def test_the_driver_is_told_the_priority(device, kernels, driver):
    with driver.holding():
        for priority in ("high", "low", "normal"):
            device.queue(priority=priority).launch(kernels["empty"], 1)
        await until(lambda: len(driver.pending()) == 3)
        assert {each.priority for each in driver.pending()} == {"high", "low", "normal"}


@pytest.mark.cpu_driver
async def test_a_priority_whose_list_cannot_be_made_is_tried_again(device, kernels, driver):
    queue = device.queue(ordered=False, priority="high")
    driver.fail("zeEventPoolCreate")
    for operation in [queue.launch(kernels["empty"], 1) for _ in range(2)]:
        with pytest.raises(aioze.DriverError, match="zeEventPoolCreate"):
            await operation
    await queue.launch(kernels["empty"], 1)


@pytest.mark.cpu_driver
@pytest.mark.parametrize("lists", ["immediate", "regular"])
async def test_regular_lists_take_the_commands_of_a_turn_in_batches(driver, lists):
    async def batches_for_two_turns():
        before = driver.counts().executed
        with driver.holding():
            for turn in (1, 2):
                for _ in range(10):
                    device.launch(add, 4, x, 1)
                await until(lambda: len(driver.pending()) == 10 * turn)  # noqa: B023
            batches = driver.counts().executed - before
        await device.drain()
        return batches

    async with aioze.open_device(lists=lists) as device:
        add, x = (await device.compile(KERNELS))["add"], await device.zeros(4, np.int32)
        # The dispatcher's thread sends a batch early if the loop is held up in its turn, so the
        # least of several counts is the one that tells.
        batches = min([await batches_for_two_turns() for _ in range(20)])
        assert batches in (range(2, 10) if lists == "regular" else [0])
        with driver.holding():
            for _ in range(100):  # more batches than there are lists for
                device.launch(add, 4, x, 1)
                await turns(2)
        assert (await device.to_host(x) == 500).all()


@pytest.mark.cpu_driver
@pytest.mark.parametrize("call", ["zeCommandListClose", "zeCommandQueueExecuteCommandLists"])
async def test_a_refused_batch_loses_the_device(driver, call):
    async with aioze.open_device(lists="regular") as device:
        x = await device.empty(MIB, np.uint8)
        driver.fail(call)
        for operation in [device.fill(x, 1), device.fill(x, 2)]:
            with pytest.raises(aioze.DeviceLostError, match=call):
                await operation


@pytest.mark.once
@pytest.mark.cpu_driver
@pytest.mark.parametrize(
    ("shape", "lists", "batches"),
    [("legacy", "", "True"), ("legacy", "immediate", "False"), ("discrete", "", "False")],
)
async def test_the_kind_of_list_comes_from_the_device(shape, lists, batches):
    script = """
        from aioze._cpu_controls import CpuControls

        async def main():
            async with aioze.open_device() as device:
                await device.zeros(1 << 20, np.uint8)
            print(CpuControls().counts().executed > 0)
        asyncio.run(main())
    """
    assert run_script(script, AIOZE_CPU_SHAPE=shape, AIOZE_LISTS=lists) == batches


async def test_an_unknown_kind_of_list(monkeypatch):
    with pytest.raises(ValueError, match="lists is 'auto'"):
        aioze.open_device(lists="fast")
    monkeypatch.setenv("AIOZE_LISTS", "fast")
    with pytest.raises(ValueError, match="AIOZE_LISTS is 'auto'"):
        aioze.open_device()


@pytest.mark.cpu_driver
async def test_in_serial_mode_each_command_ends_before_the_next_starts(driver, monkeypatch):
    monkeypatch.setenv("AIOZE_SERIAL", "1")
    async with aioze.open_device() as device:
        empty, x = (await device.compile(KERNELS))["empty"], await device.empty(MIB, np.uint8)

        async def nested():
            await device.fill(x, 1)

        await device.call(nested)
        with driver.holding():
            operations = [device.launch(empty, 1), device.queue().launch(empty, 1)]
            device.barrier([]).withdraw()
            operations += [device.fill(x, 2), device.call(int)]
            for ended in range(3):
                await until(driver.pending)
                await turns()
                assert [each.done() for each in operations] == [True] * ended + [False] * (
                    4 - ended
                )
                (running,) = driver.pending()
                driver.release(running)
                await operations[ended]


@pytest.mark.once
@pytest.mark.cpu_driver
async def test_a_compute_slice_uses_its_own_engine():
    script = """
        from aioze._cpu_controls import CpuControls

        async def main():
            async with aioze.open_device("cpu:0.1.3") as device:
                kernel, driver = (await device.compile("kernel void k() {}"))["k"], CpuControls()
                with driver.holding():
                    device.launch(kernel, 1)
                    print(*driver.pending()[0].engine)
        asyncio.run(main())
    """
    assert run_script(script, AIOZE_CPU_SHAPE="tiles", AIOZE_LISTS="immediate") == "0 3"


async def test_a_withdrawn_command_leaves_room_in_its_queue(device):
    queue = device.queue(max_pending=2)
    gate = Gate(queue)
    assert queue.call(int).withdraw()
    later = queue.call(int, "1")
    gate.open()
    assert await later == 1


@pytest.mark.cpu_driver
async def test_commands_that_a_loss_has_failed_never_run(driver):
    async with aioze.open_device(lists="regular") as device:
        empty = (await device.compile(KERNELS))["empty"]
        x = await device.from_host(np.full(MIB, 7))
        out = (await device.zeros(MIB, int, kind="host")).numpy()
        driver.fail("zeCommandListClose")
        for operation in (device.launch(empty, 1), device.memcpy(out, x)):
            with pytest.raises(aioze.DeviceLostError):
                await operation
    assert not out.any()


@pytest.mark.cpu_driver
async def test_a_loss_on_the_way_to_an_append_ends_the_command_once(driver):
    async with aioze.open_device(lists="regular") as device:
        empty = (await device.compile(KERNELS))["empty"]
        driver.fail("zeFenceReset", "DEVICE_LOST")
        with pytest.raises(aioze.DeviceLostError, match="zeFenceReset"):
            while True:
                await device.launch(empty, 1)
        await turns()
        assert device.stats().pending == 0


async def test_nothing_is_copied_or_made_by_hand(device):
    for each in (device, device.queue(), device.graph()):
        with pytest.raises(TypeError, match="cannot be pickled or copied"):
            copy.copy(each)
    for kind in (aioze.Operation, aioze.Event):
        for arguments in ((), (None,)):
            with pytest.raises((TypeError, AttributeError)):
                kind(*arguments)
