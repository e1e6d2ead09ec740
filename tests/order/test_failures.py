import asyncio
import dataclasses
import gc
import mmap
import sys

import numpy as np
import pytest
from support import MIB, BoomError, Gate, boom, turns, until

import aioze

pytestmark = pytest.mark.asyncio


async def spoil(device, *targets):
    with pytest.raises(BoomError) as caught:
        await device.call(boom, *targets)
    return caught.value


async def is_valid(device, view):
    try:
        await device.to_host(view)
    except aioze.DependencyError:
        return False
    return True


async def test_a_failure_says_where_it_was_submitted(device):
    operation, line = device.call(boom), sys._getframe().f_lineno
    with pytest.raises(BoomError) as caught:
        await operation
    assert caught.value.__notes__ == [
        f"The call was submitted at {__file__}:{line}, "
        "in test_a_failure_says_where_it_was_submitted"
    ]
    assert operation.exception() is caught.value


async def test_invalid_bytes_skip_their_readers_until_they_are_overwritten(device, kernels):
    x, y = await device.zeros(100, np.int32), await device.zeros(100, np.int32)
    first = await spoil(device, x[20:40])
    for skipped in (device.memcpy(y, x), device.launch(kernels["add"], 100, y, 1)):
        with pytest.raises(aioze.DependencyError) as caught:
            await skipped
        assert caught.value.__cause__ is first
    assert await is_valid(device, x[:20])
    assert await is_valid(device, x[40:])
    await device.fill(x[20:30], 1)
    assert await is_valid(device, x[:30])
    assert not await is_valid(device, x[39:])
    await device.memcpy(x[30:], np.ones(70, np.int32))
    assert await is_valid(device, x)
    assert not await is_valid(device, y)


async def test_invalid_bytes_are_exact_for_strided_views(device):
    x = await device.zeros((50, 10), np.int32)
    await spoil(device, x[:, :4])
    assert await is_valid(device, x[:, 4:])
    await device.fill(x[:, 0:4:2], 1)
    assert await is_valid(device, x[:, ::2])
    assert not await is_valid(device, x[7])
    await device.fill(x[::-1, 1::2], 1)
    assert await is_valid(device, x)


async def test_a_view_with_very_many_runs_errs_towards_invalid(device):
    x = await device.zeros(100_000, np.uint8)
    await spoil(device, x[::2])
    await device.fill(x[1::2], 1)
    assert not await is_valid(device, x)
    await device.fill(x[::2], 1)
    assert await is_valid(device, x)


async def test_repairing_one_such_view_leaves_the_other_invalid(device):
    x = await device.zeros((20_000, 2), np.int32)
    failed = device.call(boom)
    for column in range(2):
        with pytest.raises(aioze.DependencyError):
            await device.fill(x[:, column], 1, after=[failed])
    await device.fill(x[:, 1], 1)
    assert not await is_valid(device, x[5, 0])


@pytest.mark.parametrize("ordered", [False, True])
async def test_buffers_of_failed_requests_come_back(ordered):
    async with aioze.open_device(memory_limit=2 * MIB) as device:
        queue = device.queue(ordered=ordered)

        async def request():
            x = await device.empty(2 * MIB, np.uint8)
            queue.call(boom, x)
            await queue.to_host(x)

        for _ in range(4):
            try:
                await request()
            except aioze.DependencyError as error:
                outcome = type(error.__cause__)
            assert outcome is BoomError
            await turns()


async def test_an_exception_that_takes_no_attributes(device):
    @dataclasses.dataclass(frozen=True)
    class FrozenError(Exception):
        code: int

    def fail():
        raise FrozenError(3)

    operation = device.call(fail)
    await until(operation.done)
    assert operation.exception().code == 3
    assert "submitted at" in operation.exception().__notes__[0]


async def test_a_skipped_barrier_still_holds_later_commands_back(device):
    failed, slow = device.call(boom), Gate(device)
    await until(failed.done)
    barrier, later = device.barrier([failed, slow.operation]), device.barrier([])
    with pytest.raises(aioze.DependencyError):
        await barrier
    assert not later.done()
    slow.open()
    await later


async def test_a_halted_queue_does_not_keep_all_that_it_skipped():
    async with aioze.open_device(on_error=lambda error: None) as device:
        queue = device.queue(ordered=True)
        queue.call(boom)
        for _ in range(1000):
            queue.barrier()
            await device.drain()
        gc.collect()
        assert sum(type(each) is aioze.DependencyError for each in gc.get_objects()) < 300


@pytest.mark.cpu_driver
async def test_a_hang_under_a_running_kernel(device, kernels, driver):
    flags = await device.zeros(3, np.int32, kind="host")
    operation = device.launch(kernels["spin"], 1, flags, 1 << 36)
    await until(lambda: flags.numpy()[1])
    driver.hang()
    flags.numpy()[0] = 1
    with pytest.raises(aioze.DeviceLostError):
        await operation


async def test_what_was_only_read_stays_valid(device):
    x = await device.zeros(4, np.int32)
    await spoil(device, x.readonly())
    assert await is_valid(device, x)


async def test_a_host_array_skips_only_the_readers_that_were_waiting(device):
    x, host = await device.zeros(4, np.int32), np.ones(4, np.int32)
    gate = Gate(device, host, fails=True)
    waiting, overwriting = device.memcpy(x, host), device.fill(host, 2)
    gate.open()
    with pytest.raises(aioze.DependencyError):
        await waiting
    await overwriting
    await spoil(device, host)
    await device.memcpy(x, host)
    assert (await device.to_host(x) == 2).all()


async def test_a_copy_within_a_host_array_is_skipped_with_the_writer_of_its_source(device):
    array = np.arange(8)
    gate = Gate(device, array[2:4], fails=True)
    shifted = device.memcpy(array[1:], array[:-1])
    gate.open()
    with pytest.raises(aioze.DependencyError):
        await shifted


async def test_after_a_failure_is_skipped_whenever_it_is_submitted(device):
    gate = Gate(device, fails=True)
    early, unrelated = device.call(int, after=[gate.operation]), device.barrier()
    gate.open()
    await unrelated
    for operation in (early, device.barrier([gate.operation]), device.call(int, after=[early])):
        with pytest.raises(aioze.DependencyError) as caught:
            await operation
        assert isinstance(caught.value.__cause__, BoomError)


async def test_an_ordered_queue_skips_until_the_failure_is_seen(device):
    queue, ran = device.queue(ordered=True), []
    failed = queue.call(boom)
    queue.call(ran.append, 1)
    await until(lambda: device.stats().pending == 0)
    last = queue.call(ran.append, 2)
    await device.call(ran.append, "elsewhere")
    with pytest.raises(aioze.DependencyError) as caught:
        await last
    assert caught.value.__cause__ is failed.exception()
    await queue.call(ran.append, 3)
    assert ran == ["elsewhere", 3]


async def test_awaiting_the_end_of_a_chain_sees_all_of_it(device, caplog):
    x, queue = await device.zeros(4, np.int32), device.queue(ordered=True)
    queue.call(boom)
    for value in range(2000):
        queue.fill(x, value)
    with pytest.raises(aioze.DependencyError):
        await queue.barrier()
    await asyncio.gather(queue.drain(), device.drain())
    assert not caplog.records


async def test_a_queue_drain_raises_its_unseen_failures_once(device, caplog):
    queue = device.queue(ordered=False)
    seen, kept = queue.call(boom), queue.call(int, "x")
    with pytest.raises(BoomError):
        await seen
    queue.call(boom)
    with pytest.raises(ExceptionGroup) as caught:
        await queue.drain()
    assert {type(error) for error in caught.value.exceptions} == {ValueError, BoomError}
    assert kept.exception() in caught.value.exceptions
    await asyncio.gather(queue.drain(), device.drain())
    assert not caplog.records


async def test_an_unseen_failure_goes_to_on_error_when_it_is_dropped_or_at_closing():
    reported = []
    async with aioze.open_device(on_error=reported.append) as device:
        dropped, kept = device.call(boom), device.call(int, "x")
        withdrawn = device.call(boom, after=[kept])
        assert withdrawn.withdraw()
        await device.drain()
        assert reported == []
        del dropped, withdrawn
        await until(lambda: reported)
        assert [type(error) for error in reported] == [BoomError]
    assert [type(error) for error in reported] == [BoomError, ValueError]


async def test_without_on_error_it_is_logged_and_raised_by_drain_or_closing(caplog):
    device = await aioze.open_device()
    for _ in range(120):
        device.call(boom)
    with pytest.raises(ExceptionGroup) as caught:
        await device.drain()
    assert (len(caught.value.exceptions), len(caplog.records)) == (100, 120)
    device.call(int, "x")
    with pytest.raises(ExceptionGroup) as caught:
        await device.aclose()
    assert [type(error) for error in caught.value.exceptions] == [ValueError]
    await device.aclose()


async def test_a_raising_on_error_breaks_nothing(caplog):
    async with aioze.open_device(on_error=boom) as device:
        device.call(int, "x")
        await until(lambda: caplog.records)
        assert await device.call(int, "1") == 1
    assert "on_error raised" in caplog.text


async def test_a_host_task_that_cancels_itself_does_not_cancel_its_awaiter(device):
    async def cancelled():
        raise asyncio.CancelledError

    with pytest.raises(aioze.Error, match="was cancelled"):
        await device.call(cancelled)


@pytest.mark.cpu_driver
@pytest.mark.parametrize(
    ("call", "result", "error"),
    [
        ("zeCommandListAppendLaunchKernel", "INVALID_ARGUMENT", aioze.DriverError),
        ("zeKernelSetArgumentValue", "OUT_OF_HOST_MEMORY", aioze.OutOfMemoryError),
    ],
)
async def test_a_refused_append_fails_that_command_alone(
    device, kernels, driver, call, result, error
):
    buffers = [await device.zeros(4, np.int32) for _ in range(600)]
    driver.fail(call, result, skip=300)
    operations = [device.launch(kernels["add"], 4, x, 1) for x in buffers]
    outcomes = await asyncio.gather(*operations, return_exceptions=True)
    (failed,) = [i for i, outcome in enumerate(outcomes) if outcome is not None]
    assert type(outcomes[failed]) is error
    assert f"{call} failed with ZE_RESULT_ERROR_{result}" in str(outcomes[failed])
    assert not await is_valid(device, buffers[failed])
    assert (await device.to_host(buffers[-1]) == 1).all()


@pytest.mark.cpu_driver
@pytest.mark.parametrize("size", [16, 8 * MIB])
async def test_a_failed_copy_gives_its_staging_back(device, driver, size):
    data, x = np.ones(size, np.uint8), await device.empty(size, np.uint8)
    for _ in range(20):
        driver.fail("zeCommandListAppendMemoryCopy", skip=3 * (size > MIB))
        with pytest.raises(aioze.DriverError) as caught:
            await device.memcpy(x, data)
        assert (caught.value.call, caught.value.result) == (
            "zeCommandListAppendMemoryCopy",
            "ZE_RESULT_ERROR_UNKNOWN",
        )
    await device.memcpy(x, data)
    assert (await device.to_host(x) == 1).all()


@pytest.mark.cpu_driver
@pytest.mark.parametrize("how", ["hang", "append", "query"])
async def test_a_lost_device_fails_every_await(device, kernels, driver, how):
    # https://github.com/ggml-org/llama.cpp/issues/27198
    x, y = await device.zeros(MIB, np.int32), await device.zeros(MIB, np.int32)
    with driver.holding():
        pending = [device.launch(kernels["add"], 4, x, 1) for _ in range(300)]
        pending += [device.to_host(x), device.memcpy(y, np.ones(MIB, np.int32))]
        await turns()
        if how == "append":
            driver.fail("zeCommandListAppendLaunchKernel", "DEVICE_LOST")
            driver.release(driver.pending()[0])
            pending.pop(0)
        elif how == "query":
            driver.fail("zeEventQueryStatus", "DEVICE_LOST", times=1000)  # for any thread that asks
        else:
            driver.hang()
        outcomes = await asyncio.gather(*pending, return_exceptions=True)
    assert {type(outcome) for outcome in outcomes} == {aioze.DeviceLostError}
    assert device.stats().lost
    with pytest.raises(aioze.DeviceLostError):
        device.fill(x, 0)
    with pytest.raises(aioze.DeviceLostError):
        await device.empty(1, int)
    await device.aclose()
    driver.reset()
    async with aioze.open_device() as again:
        assert (await again.to_host(await again.zeros(4, int)) == 0).all()


@pytest.mark.cpu_driver
@pytest.mark.parametrize(
    ("call", "lists"),
    [
        *((call, None) for call in ("zeContextCreate", "zeEventCreate", "zeMemAllocHost")),
        ("zeCommandListCreateImmediate", "immediate"),
        *((f"ze{kind}Create", "regular") for kind in ("CommandQueue", "CommandList", "Fence")),
    ],
)
async def test_a_failed_opening_leaves_nothing_behind(driver, call, lists):
    driver.fail(call, skip=100 * (call == "zeEventCreate"))
    with pytest.raises(aioze.DriverError, match=call):
        await aioze.open_device(lists=lists)
    gc.collect()
    assert driver.counts()[:3] == (0, 0, 0)


@pytest.mark.cpu_driver
@pytest.mark.once
async def test_a_driver_that_cannot_tell_its_status_has_not_lost_the_device(driver):
    async with aioze.open_device() as device:
        x = await device.empty(MIB, np.uint8)
        driver.fail("zeDeviceGetStatus", "UNSUPPORTED_FEATURE")
        driver.hang()
        with pytest.raises(aioze.DeviceLostError, match="ERROR_DEVICE_LOST"):  # the second answer
            await device.fill(x, 0)


async def test_a_pinned_part_of_an_array_is_not_read_after_the_whole_has_failed(device):
    whole, x = np.frombuffer(mmap.mmap(-1, 8192), np.int32), await device.zeros(100, np.int32)
    pinned = await device.pin(whole[:100]) if device.info.has("pinning") else None
    device.call(boom, whole)
    with pytest.raises(aioze.DependencyError):
        await device.memcpy(x, whole[:100])
    del pinned
