"""The same behaviour under every loop, and the rules between loops."""

import asyncio
import contextvars
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import anyio
import numpy as np
import pytest
import trio.testing
from loops import backends
from support import KERNELS, MIB, BoomError, has_handed_over, run_script, turns, until

import aioze
from aioze._loop import poller

everywhere = pytest.mark.anyio


@pytest.fixture(params=backends(debug=True))
def anyio_backend(request):
    return request.param


@pytest.fixture
async def device(anyio_backend, driver):
    async with aioze.open_device() as device:
        yield device
        driver.reset()


@everywhere
async def test_many_tasks_copy_and_launch(device):
    scale, results = (await device.compile(KERNELS))["scale"], {}

    async def work(n):
        data = np.arange(MIB if n % 10 == 0 else 64, dtype=np.float32)
        with await device.from_host(data) as x, await device.empty(x.shape, x.dtype) as y:
            await device.launch(scale, x.size, x, y, n)
            results[n] = np.array_equal(await device.to_host(y), data * n)

    async with anyio.create_task_group() as tasks:
        for n in range(40):
            tasks.start_soon(work, n)
    assert results == dict.fromkeys(range(40), True)


@everywhere
async def test_a_cancel_scope_ends_the_wait_and_not_the_host_task(device):
    go = anyio.Event()

    async def task():
        await go.wait()
        return "finished"

    with anyio.CancelScope() as scope:
        operation = device.call(task)
        scope.cancel()
        await operation
    assert scope.cancelled_caught
    go.set()
    assert await aioze.gather(operation, device.call(int, "3")) == ["finished", 3]


@everywhere
async def test_finished_awaits_see_a_cancel_scope(device):
    operation = device.barrier()
    with anyio.CancelScope() as scope:
        scope.cancel()
        while True:
            await operation
    assert scope.cancelled_caught


@everywhere
async def test_a_coroutine_host_task_fails_as_itself(device):
    async def fail():
        raise BoomError

    with pytest.raises(BoomError):
        await device.call(fail)


@everywhere
async def test_closing_inside_a_cancelled_scope(anyio_backend):
    with anyio.CancelScope() as scope:
        async with aioze.open_device() as device:
            forever = device.call(anyio.sleep_forever)
            await turns()
            scope.cancel()
            await forever
    assert scope.cancelled_caught
    assert isinstance(forever.exception(), aioze.WithdrawnError)
    assert not poller._pollers


@everywhere
async def test_reserve_waits(anyio_backend):
    entered = []
    async with aioze.open_device(memory_limit=MIB) as device, anyio.create_task_group() as tasks:

        async def second():
            async with device.reserve(MIB):
                entered.append(True)

        async with device.reserve(1):
            tasks.start_soon(second)
            await turns()
            assert not entered
    assert entered


@everywhere
@pytest.mark.cpu_driver
async def test_a_long_wait_leaves_the_loop_and_an_idle_poller_stops(device, driver):
    x, state = await device.empty(MIB, np.uint8), device._scheduler.poller
    with driver.holding():
        operation = device.fill(x, 0)
        await until(lambda: has_handed_over(device))
        assert not state._turn_due
    await operation
    await until(lambda: not state._turn_due)
    assert not state.polled.unfinished


@everywhere
async def test_the_devices_of_a_loop_share_one_poller_thread(device):
    def waiters():
        count = 0
        for task in Path("/proc/self/task").iterdir():
            with suppress(FileNotFoundError, ProcessLookupError):  # A thread may end at any moment.
                count += (task / "comm").read_text() == "aioze-watcher\n"
        return count

    async with aioze.open_device():
        await until(lambda: waiters() == 1)  # An earlier loop's may take a moment to vanish.


@pytest.mark.asyncio
async def test_the_asyncio_tests_get_the_loop_that_was_asked_for():
    task = asyncio.create_task(turns(0))
    found = "eager" if task.done() else type(asyncio.get_running_loop()).__module__.split(".")[0]
    await task
    assert found == os.environ.get("AIOZE_TEST_LOOP", "asyncio")


def test_under_trio_every_await_is_a_checkpoint():
    async def main():
        async with aioze.open_device() as device:
            (await device.empty(4, int)).free()
            operation = device.barrier()
            for wait in (
                operation.wait,
                device.drain,
                device.settled,
                lambda: device.empty(4, int),
                lambda: aioze.gather(operation),
                aioze.gather,
            ):
                with trio.testing.assert_checkpoints():
                    await wait()

    trio.run(main)


def test_each_thread_opens_the_hardware_in_a_loop_of_its_own():
    async def main(value):
        async with aioze.open_device() as device:
            x = await device.empty(MIB, np.int32)
            for _ in range(20):
                await device.fill(x, value)
            return set((await device.to_host(x)).tolist())

    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda value: asyncio.run(main(value)), range(4)))
    assert found == [{0}, {1}, {2}, {3}]


@pytest.mark.asyncio
async def test_another_thread_or_loop_is_told_what_to_do():
    async with aioze.open_device() as device:
        x, operation = await device.zeros(4, int), device.barrier()

        async def elsewhere():
            for call in (operation.wait, device.drain, device.aclose, lambda: device.empty(1, int)):
                with pytest.raises(RuntimeError, match="open the device again in this loop"):
                    await call()
            async with aioze.open_device() as other:
                for use in (lambda: other.barrier([operation]), lambda: other.to_host(x)):
                    with pytest.raises(RuntimeError, match="another event loop"):
                        use()
            return operation.done()

        assert await asyncio.to_thread(asyncio.run, elsewhere())
        with pytest.raises(RuntimeError, match="belongs to the event loop"):
            await asyncio.to_thread(device.fill, x, 1)


@pytest.mark.once
def test_a_forked_child_is_told_to_spawn_and_the_parent_goes_on():
    # https://github.com/intel/compute-runtime/pull/954
    script = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)

        async def main():
            async with aioze.open_device() as device:
                x = await device.zeros(4, int)
                if not (child := os.fork()):
                    for use in (lambda: device.fill(x, 1), aioze.devices):
                        try:
                            use()
                        except RuntimeError as error:
                            print("spawn" in str(error), flush=True)
                    x.free()
                    os._exit(0)
                os.waitpid(child, 0)
                await device.fill(x, 2)
                print((await device.to_host(x)).sum())
        asyncio.run(main())
    """
    assert run_script(script).split() == ["True", "True", "8"]


@pytest.mark.asyncio
async def test_a_sleeping_task_is_cancelled_with_its_message_and_keeps_its_context():
    device = await aioze.open_device()
    variable, event = contextvars.ContextVar("variable"), device.event()

    async def sleeper(value):
        variable.set(value)
        try:
            await event
        except asyncio.CancelledError as error:
            return error.args, variable.get()
        return variable.get()

    tasks = [asyncio.create_task(sleeper(n)) for n in range(3)]
    await turns()
    tasks[0].cancel("early")
    event.set()
    tasks[1].cancel("woken, and not yet resumed")
    results = await asyncio.gather(*tasks)
    await device.aclose()
    assert results == [(("early",), 0), (("woken, and not yet resumed",), 1), 2]


def test_a_task_that_stops_the_loop_strands_none_that_woke_with_it():
    async def stop(event):
        await event
        raise SystemExit

    async def start():
        device = await aioze.open_device()
        event = device.event()
        tasks = [asyncio.create_task(each) for each in (stop(event), event.wait())]
        await turns()
        return device, event, tasks

    with asyncio.Runner() as runner:
        device, event, (stopper, other) = runner.run(start())
        runner.get_loop().call_soon(event.set)
        with pytest.raises(SystemExit):
            runner.get_loop().run_forever()
        assert isinstance(stopper.exception(), SystemExit)
        runner.run(asyncio.wait_for(other, 15))
        runner.run(device.aclose())


def test_a_call_while_the_loop_is_paused_says_so():
    async def start():
        return await aioze.open_device()

    with asyncio.Runner() as runner:
        device = runner.run(start())
        with pytest.raises(RuntimeError, match="is not running now"):
            device.barrier()
        runner.run(device.aclose())
