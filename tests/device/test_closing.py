"""Closing a device: with pending work, after an exception, when cancelled, and by the collector."""

import asyncio
import gc
import os
import threading

import numpy as np
import pytest
from support import MIB, BoomError, Gate, boom, run_python, run_script, turns, until, wait_until

import aioze
from aioze._loop import workers


@pytest.mark.asyncio
async def test_closing_waits_for_pending_work_and_refuses_more():
    device = await aioze.open_device(memory_limit=MIB)
    x, out = await device.from_host(np.ones(MIB, np.uint8)), np.zeros(MIB, np.uint8)
    gate = Gate(device, x)
    device.memcpy(out, x)
    x.free()
    waiting = [
        asyncio.create_task(each) for each in (device.empty(1, int), device.reserve(1).__aenter__())
    ]
    await turns()
    closings = [asyncio.create_task(device.aclose()) for _ in range(2)]
    for task in waiting:
        with pytest.raises(aioze.ClosedError):
            await task
    with pytest.raises(aioze.ClosedError):
        device.barrier()
    assert not any(closing.done() for closing in closings)
    gate.open()
    await asyncio.gather(*closings)
    await device.aclose()
    assert out.all()
    assert device.stats() == aioze.Stats(pending=0, bytes_in_use=0, bytes_cached=0, lost=False)
    with pytest.raises(aioze.ClosedError):
        await device.compile("kernel void k() {}")


@pytest.mark.asyncio
async def test_an_exception_withdraws_unstarted_work_and_is_not_replaced():
    with pytest.raises(KeyError):
        async with aioze.open_device() as device:
            device.call(boom)
            gate = Gate(device)
            behind = device.call(boom, after=[gate.operation])
            await turns()
            raise KeyError
    for operation in (gate.operation, behind):
        assert isinstance(operation.exception(), aioze.WithdrawnError)


@pytest.mark.cpu_driver
@pytest.mark.asyncio
@pytest.mark.parametrize("where", ["block", "closing"])
async def test_a_cancelled_close_leaves_running_work_its_memory(driver, where):
    submitted = asyncio.Event()

    async def use():
        async with aioze.open_device() as device:
            x = await device.empty(MIB, np.uint8)
            driver.hold("fill")
            operation = device.fill(x, 0)
            submitted.set()
            if where == "block":
                await operation

    task = asyncio.create_task(use())
    await submitted.wait()
    await turns()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert driver.counts().nbytes > MIB
    driver.release()
    await until(lambda: driver.counts()[:3] == (0, 0, 0))


@pytest.mark.cpu_driver
def test_running_work_is_released_after_its_loop_has_closed(driver):
    async def main():
        async with asyncio.timeout(None) as limit, aioze.open_device() as device:
            x = await device.empty(MIB, np.uint8)
            driver.hold("fill")
            operation = device.fill(x, 0)
            limit.reschedule(0)
            await operation

    with pytest.raises(TimeoutError):
        asyncio.run(main())
    assert driver.pending()
    driver.release()
    wait_until(lambda: driver.counts()[:3] == (0, 0, 0))


@pytest.mark.asyncio
async def test_a_cancelled_opening_leaves_nothing_behind(driver):
    before = threading.active_count()
    task = asyncio.ensure_future(aioze.open_device())
    await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await until(lambda: threading.active_count() <= before and not driver.counts().handles)


@pytest.mark.asyncio
async def test_closing_after_another_tasks_cancellation_withdraws_nothing():
    device, task = await aioze.open_device(), asyncio.create_task(asyncio.Event().wait())
    operation = device.call(int, after=[device.call(turns)])
    task.cancel()
    try:
        await task
    except asyncio.CancelledError:
        await device.aclose()
    assert operation.result() == 0


@pytest.mark.asyncio
async def test_a_close_cut_short_reports_failures_and_withdraws_a_long_backlog():
    reported, release = [], threading.Event()
    with pytest.raises(asyncio.CancelledError):
        async with aioze.open_device(on_error=reported.append) as device:
            failed, stuck = device.call(boom), device.call(release.wait)
            backlog = [device.call(boom, after=[stuck]) for _ in range(1000)]
            await until(failed.done)
            raise asyncio.CancelledError
    assert [type(error) for error in reported] == [BoomError]
    release.set()
    await device.aclose()
    assert {type(operation.exception()) for operation in backlog} == {aioze.WithdrawnError}


@pytest.mark.asyncio
async def test_a_forgotten_device_warns_and_closes_itself():
    device = await aioze.open_device()
    x = await device.zeros(4, int, kind="host")
    with pytest.warns(ResourceWarning, match="never closed"):
        del device
        gc.collect()
    await until(lambda: "closed" in repr(x))


@pytest.mark.asyncio
async def test_buffers_that_are_dropped_while_the_device_closes():
    for _ in range(5):
        device = await aioze.open_device()
        buffers = [await device.empty(8, int, kind="host") for _ in range(200)]
        arrays = [buffer.numpy() for buffer in buffers[::10]]
        closing = asyncio.create_task(device.aclose())
        while buffers:
            del buffers[-10:], arrays[-1]
            await asyncio.sleep(0)
        await closing
        assert device.stats().bytes_in_use == 0


@pytest.mark.cpu_driver
@pytest.mark.once
def test_closing_leaves_no_thread_or_descriptor():
    async def main():
        async with aioze.open_device() as device:
            await device.call(len, await device.to_host(await device.from_host(np.ones(MIB))))

    def count():
        gc.collect()
        return [len(os.listdir(f"/proc/self/{what}")) for what in ("task", "fd")]  # noqa: PTH208

    before = count()
    for _ in range(5):
        asyncio.run(main())
    wait_until(lambda: all(now <= then for now, then in zip(count(), before, strict=True)))


@pytest.mark.once
def test_ctrl_c_ends_a_process_whose_host_task_never_does():
    # https://github.com/NVIDIA/raft/pull/433
    script = """
        import signal, threading

        async def main():
            async with aioze.open_device() as device:
                stuck = device.call(threading.Event().wait)
                asyncio.get_running_loop().call_soon(signal.raise_signal, signal.SIGINT)
                await stuck
        try:
            asyncio.run(main())
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert run_script(script) == "interrupted"


@pytest.mark.once
def test_exit_with_an_open_device_and_pending_work():
    script = """
        async def main():
            global device, x
            device = await aioze.open_device()
            module = await device.compile("kernel void k(global int *x) { x[get_global_id(0)]++; }")
            x = await device.zeros(1 << 22, np.int32)
            for _ in range(200):
                device.launch(module["k"], x.size, x)
            device.memcpy(await device.empty(1 << 26, np.uint8), np.ones(1 << 26, np.uint8))
        asyncio.run(main())
        print("done")
    """
    assert run_script(script) == "done"


@pytest.mark.cpu_driver
@pytest.mark.once
def test_exit_under_a_kernel_that_never_ends():
    script = """
        async def main():
            global device
            device = await aioze.open_device()
            source = "kernel void k(global volatile int *x) { while (*x < 2) *x = 1; }"
            module = await device.compile(source)
            x = await device.zeros(1, np.int32, kind="host")
            device.launch(module["k"], 1, x)
            while not x.numpy()[0]:
                await asyncio.sleep(0)
        asyncio.run(main())
        print("done")
    """
    assert run_script(script) == "done"


@pytest.mark.asyncio
async def test_a_failure_during_closing_is_raised():
    with pytest.raises(ExceptionGroup) as caught:
        async with aioze.open_device() as device:
            kept = device.call(boom)
    assert caught.value.exceptions == (kept.exception(),)
    assert isinstance(kept.exception(), BoomError)


@pytest.mark.once
@pytest.mark.asyncio
async def test_a_build_that_ends_as_the_last_device_closes_still_returns(monkeypatch):
    device, post = await aioze.open_device(), workers.partial
    lifetime = device._lifetime

    def late(function, *args):
        if function is workers._deliver and threading.current_thread().name == "aioze-build":
            # If closing did not wait for this thread, it would finish during this wait.
            lifetime._released.wait(0.5)
            wait_until(lambda: lifetime.state.name == "RELEASED" or not lifetime._released.is_set())
        return post(function, *args)

    monkeypatch.setattr(workers, "partial", late)
    build = asyncio.create_task(device.compile("kernel void k() {}"))
    await asyncio.sleep(0)
    await device.aclose()
    with pytest.raises(aioze.ClosedError):
        await asyncio.wait_for(build, 15)


@pytest.mark.once
@pytest.mark.parametrize("run", ["asyncio.run(main())", "trio.run(main)"])
def test_a_hasty_close_imports_nothing_on_the_loop(run):
    script = f"""
import sys, threading, aioze, {run.partition(".")[0]}
started, go = threading.Event(), threading.Event()

async def main():
    try:
        async with aioze.open_device() as device:
            device.call(lambda: (started.set(), go.wait()))
            started.wait()
            before = set(sys.modules)
            raise KeyboardInterrupt
    except KeyboardInterrupt:
        print(sorted(set(sys.modules) - before))
    finally:
        go.set()
{run}
"""
    done = run_python("-c", script)
    assert (done.stdout, done.returncode) == ("[]\n", 0), done.stderr
