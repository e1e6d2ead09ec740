import array
import asyncio
import contextvars
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import MIB, BoomError, Gate, boom, spin_bound, turns, until

import aioze

pytestmark = pytest.mark.asyncio


async def test_an_operation_can_be_awaited_often_and_by_many(device):
    gate = Gate(device)
    operation = device.call(lambda: 42, after=[gate.operation])
    assert not asyncio.isfuture(operation)
    assert not inspect.iscoroutine(operation)
    for ask in (operation.result, operation.exception):
        with pytest.raises(RuntimeError, match="pending"):
            ask()
    tasks = [asyncio.create_task(operation.wait()) for _ in range(10)]
    await turns()
    gate.open()
    assert await asyncio.gather(*tasks, operation, asyncio.wait_for(operation, 30)) == [42] * 12
    assert (await operation, operation.result(), operation.exception()) == (42, 42, None)


async def test_gather_waits_for_all_before_raising_the_first_failure(device):
    gate, failed = Gate(device), device.call(boom)
    gathering = asyncio.create_task(aioze.gather(failed, gate.operation))
    await until(failed.done)
    await turns()
    assert not gathering.done()
    gate.open()
    with pytest.raises(BoomError):
        await gathering
    assert await aioze.gather(device.call(int, "1"), device.call(int, "2")) == [1, 2]
    assert await aioze.gather() == []
    with pytest.raises(TypeError, match="not list"):
        await aioze.gather([failed])


@pytest.mark.cpu_driver
async def test_a_cancelled_await_frees_nothing_early(device, driver):
    x, out = await device.from_host(np.arange(MIB)), np.zeros(MIB, int)
    with driver.holding("copy"):
        operation = device.memcpy(out, x)
        waiting = asyncio.create_task(operation.wait())
        x.free()
        await until(driver.pending)
        waiting.cancel()
        with pytest.raises(asyncio.CancelledError):
            await waiting
        assert (device.stats().bytes_in_use, device.stats().bytes_cached) == (out.nbytes, 0)
        assert not operation.done()
    await operation
    assert np.array_equal(out, np.arange(MIB))
    assert device.stats().bytes_in_use == 0


async def test_other_tasks_run_while_a_kernel_does(device, kernels):
    """The kernel ends only when a task, which must therefore be running, tells it to."""
    flags = await device.zeros(3, np.int32, kind="host")
    go, started, saw_go = (flags.numpy()[i : i + 1] for i in range(3))
    operation = device.launch(kernels["spin"], 1, flags, spin_bound(device))
    try:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(operation, 0)
        waiting = asyncio.create_task(operation.wait())
        await until(lambda: started[0])
        flags.free()
        assert not operation.done()
    finally:
        go[0] = 1
    await waiting
    assert saw_go[0] == 1


async def test_a_run_of_finished_awaits_yields_and_sees_cancellation(device):
    operation = device.barrier()
    assert operation.done()

    async def hog():
        while True:
            await operation

    task = asyncio.create_task(hog())
    await turns()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_withdrawing(device):
    x, y, z = [await device.zeros(4, np.int32) for _ in range(3)]
    gate = Gate(device, x)
    withdrawn = device.memcpy(y, x)
    needs_it = device.fill(z, 1, after=[withdrawn])
    assert withdrawn.withdraw()
    assert not withdrawn.withdraw()
    assert not gate.operation.withdraw()
    with pytest.raises(aioze.WithdrawnError):
        await withdrawn
    for skipped in (needs_it, device.to_host(y)):
        with pytest.raises(aioze.DependencyError) as caught:
            await skipped
        assert isinstance(caught.value.__cause__, aioze.WithdrawnError)
    assert device.stats().pending == 1
    gate.open()


async def test_a_withdrawn_command_still_keeps_its_neighbours_apart(device):
    x, queue = await device.zeros(4, np.int32), device.queue(ordered=True)
    gate = Gate(device, x)
    earlier, withdrawn, later = device.to_host(x), device.fill(x, 1), device.fill(x, 2)
    in_order = Gate(queue)
    middle, last = queue.barrier(), queue.barrier([])
    assert withdrawn.withdraw()
    assert middle.withdraw()
    settled = asyncio.create_task(device.settled(x))
    await turns()
    assert not (later.done() or last.done() or settled.done())
    gate.open()
    in_order.open()
    assert (await earlier == 0).all()
    assert (await device.to_host(x) == 2).all()
    await asyncio.gather(last, settled)


async def test_max_pending():
    async with aioze.open_device(max_pending=3) as device:
        gates = [Gate(device) for _ in range(3)]
        with pytest.raises(aioze.OverloadedError, match="3 operations"):
            device.barrier()
        gates[0].open()
        await gates[0].operation
        await device.call(lambda: None)
        for gate in gates:
            gate.open()


async def test_host_tasks_run_where_they_should_in_the_callers_context(device):
    variable = contextvars.ContextVar("variable")

    def plain():
        found = threading.current_thread() is threading.main_thread(), variable.get()
        variable.set("changed")
        return found

    async def on_loop():
        return plain()

    class Callable:
        __call__ = staticmethod(on_loop)

    variable.set("mine")
    assert await device.call(plain) == (False, "mine")
    for function in (on_loop, Callable(), lambda: on_loop()):
        assert await device.call(function) == (True, "mine")
    assert variable.get() == "mine"
    with pytest.raises(TypeError, match="takes a function"):
        device.call(5)


async def test_a_host_task_is_ordered_by_anything_with_the_buffer_protocol(device):
    x, host = await device.from_host(np.int32([1, 2])), array.array("i", [0, 0])
    gate = Gate(device, x)
    device.memcpy(host, x)
    operation = device.call(list, host)
    gate.open()
    assert await operation == [1, 2]


async def test_a_host_task_in_a_thread_cannot_wait_for_itself(device):
    x, loop = await device.zeros(4, np.int32), asyncio.get_running_loop()

    async def fill():
        await device.fill(x, 1)

    with pytest.raises(RuntimeError, match="would wait for the host task"):
        await device.call(lambda x: asyncio.run_coroutine_threadsafe(fill(), loop).result(), x)


async def test_a_host_task_does_not_wait_for_memory_that_waits_for_it():
    async with aioze.open_device(memory_limit=MIB) as device:
        x, queue = await device.empty(MIB, np.uint8), device.queue(ordered=True)

        async def allocate():
            with pytest.raises(aioze.OutOfMemoryError):
                await device.empty(MIB, np.uint8)

        queue.call(allocate)
        queue.fill(x, 0)
        x.free()
        await queue.drain()


async def test_a_full_default_executor_holds_nothing_up(device):
    loop, release = asyncio.get_running_loop(), threading.Event()
    loop.set_default_executor(ThreadPoolExecutor(1))
    blockers = [loop.run_in_executor(None, release.wait)]
    blockers += [device.call(release.wait) for _ in range(20)]
    try:
        x = await device.from_host(np.ones(MIB))
        assert await device.call(len, await device.to_host(x)) == MIB
    finally:
        release.set()
    await asyncio.gather(*blockers)


async def test_a_host_task_cannot_wait_for_itself(device):
    x, y, z = [await device.zeros(4, np.int32) for _ in range(3)]
    queue = device.queue(ordered=True)

    async def task(x):
        await device.fill(z, 1)
        for command in (
            lambda: device.fill(x, 1),
            lambda: device.to_host(y),  # It would wait for the copy, which waits for this task.
            lambda: queue.fill(z, 1),
            device.barrier,
        ):
            with pytest.raises(RuntimeError, match="would wait for the host task"):
                command()
        for wait in (copy.wait, device.drain, lambda: device.settled(x), device.aclose):
            with pytest.raises(RuntimeError, match="would wait for the host task"):
                await wait()

    operation, copy = queue.call(task, x), device.memcpy(y, x)
    await aioze.gather(operation, copy)


async def test_results_are_right_beside_a_busy_thread(device, kernels):
    """That is when appends wait for their own commands, to spare a retaking of the GIL."""
    x, out, stop = await device.zeros(4, np.int32), np.zeros(4, np.int32), threading.Event()
    dispatcher = device._scheduler.dispatcher

    def burn():
        while not stop.is_set():
            sum(range(100))

    burning = device.call(burn)
    try:
        for count in range(1, 20):
            # It is forced here, since the timing that asks for it may not come.
            dispatcher.linger = patience = 50_000_000 * (count % 2)
            device.launch(kernels["add"], 4, x, 1)
            await device.launch(kernels["add"], 4, x, 1)
            dispatcher.linger = patience
            await device.memcpy(out, x)
            assert (out == 2 * count).all()
    finally:
        stop.set()
    await burning


@pytest.mark.once
async def test_taking_an_operation_for_a_future_says_what_to_do(device):
    event = device.event()
    with pytest.raises(AttributeError, match=r"create_task\(operation.wait\(\)\)"):
        await asyncio.wait([event])
    with pytest.raises(AttributeError, match=r"withdraw\(\)"):
        event.cancel()
    event.set()
    assert not asyncio.isfuture(event)
