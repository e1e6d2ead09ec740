"""aioze's own semaphores. test_vulkan.py has the imported ones."""

import asyncio
import json
import os
import pickle

import numpy as np
import pytest
import trio
from other_process import OtherProcess
from support import BoomError, Gate, boom, run_script, turns, until, wait_until

import aioze

in_asyncio = pytest.mark.asyncio


def has_reached(semaphore, value):
    """Read the semaphore's counter directly, which works while the loop is blocked."""
    return semaphore._counter.has_reached(value)


@in_asyncio
@pytest.mark.once
async def test_a_wait_ends_at_its_value_or_above_and_the_value_never_falls(device):
    semaphore = await device.semaphore()
    await device.wait_semaphore(semaphore, 0)
    waits = {value: device.wait_semaphore(semaphore, value) for value in (9, 1, 5, 6, 2**64 - 1)}
    await aioze.gather(device.signal_semaphore(semaphore, 5), waits[1], waits[5])
    await device.signal_semaphore(semaphore, 2)
    await device.wait_semaphore(semaphore, 5)
    assert not (waits[6].done() or waits[9].done())
    device.signal_semaphore(semaphore, np.uint64(2**64 - 1))
    semaphore.free()  # The commands keep it.
    await aioze.gather(*waits.values())


@in_asyncio
async def test_a_wait_holds_up_only_what_depends_on_it(device):
    semaphore, queue = await device.semaphore(), device.queue()
    x, y, z = [await device.zeros(4, np.int32) for _ in range(3)]
    waits = [queue.wait_semaphore(semaphore, 1)]
    waits += [device.wait_semaphore(semaphore, 1) for _ in range(100)]
    held = queue.fill(x, 1), device.fill(y, 2, after=waits[-1:]), device.to_host(y)
    await device.fill(z, 3)
    assert (await device.to_host(z)).tolist() == [3] * 4
    z.free()
    await device.trim()
    assert not any(each.done() for each in (*waits, *held))
    await device.signal_semaphore(semaphore, 1)
    assert (await aioze.gather(*held))[-1].tolist() == [2] * 4


@in_asyncio
async def test_a_signal_follows_its_queue_and_after_and_nothing_else(device):
    first, second, third = [await device.semaphore() for _ in range(3)]
    queue = device.queue()
    gate = Gate(queue, await device.zeros(4, np.int32))
    held = queue.signal_semaphore(first, 1), device.signal_semaphore(second, 1, after=[queue.last])
    await device.signal_semaphore(third, 1)
    assert not (has_reached(first, 1) or has_reached(second, 1))
    gate.open()
    await aioze.gather(*held)
    assert has_reached(first, 1) and has_reached(second, 1)


@in_asyncio
async def test_waits_and_signals_advance_while_the_loop_is_blocked(device):
    start, middle, end = [await device.semaphore() for _ in range(3)]
    x, out = await device.zeros(4, np.int32), await device.zeros(4, np.int32, kind="host")
    await aioze.gather(device.fill(x, 1), device.memcpy(out, x))  # This opens the lanes.
    one, two = device.queue(), device.queue()
    one.wait_semaphore(start, 1)
    one.fill(x, 7)
    one.signal_semaphore(middle, 1)
    two.wait_semaphore(middle, 1)
    two.memcpy(out, x)
    two.signal_semaphore(end, 1)
    device.signal_semaphore(start, 1)
    wait_until(lambda: has_reached(end, 1))
    assert out.numpy().tolist() == [7] * 4


@in_asyncio
@pytest.mark.once
async def test_a_lone_signal_needs_no_loop(device):
    semaphore = await device.semaphore()
    device.signal_semaphore(semaphore, 1)
    wait_until(lambda: has_reached(semaphore, 1))


@in_asyncio
@pytest.mark.once
async def test_withdrawals_and_failures_signal_nothing(device):
    semaphore, done = await device.semaphore(), await device.semaphore()
    wait = device.wait_semaphore(semaphore, 1)
    follower = device.signal_semaphore(done, 1, after=[wait])
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(wait.wait(), 0.002)
    assert wait.withdraw()
    with pytest.raises(aioze.WithdrawnError):
        await wait
    with pytest.raises(aioze.DependencyError):
        await follower
    queue = device.queue()
    queue.call(boom)
    with pytest.raises(aioze.DependencyError) as caught:
        await queue.signal_semaphore(done, 1)
    assert isinstance(caught.value.__cause__, BoomError)
    event = device.event()
    assert device.signal_semaphore(done, 1, after=[event]).withdraw()
    event.set()
    await device.drain()
    assert not has_reached(done, 1) and not device._scheduler.external_queue.pending


@in_asyncio
@pytest.mark.parametrize("in_haste", [False, True])
@pytest.mark.once
async def test_closing_fails_the_waits_and_signals_nothing_behind_them(device, in_haste):
    done, failures = await device.semaphore(), []
    other = await aioze.open_device(on_error=failures.append)
    semaphore, theirs = await other.semaphore(), await other.attach(done.share())
    queue, gate = other.queue(), Gate(other)
    waits = [queue.wait_semaphore(semaphore, 1), other.wait_semaphore(semaphore, 2)]
    waits += [other.wait_semaphore(semaphore, 3, after=[gate.operation])]
    signal = queue.signal_semaphore(theirs, 1)
    satisfied = other.wait_semaphore(semaphore, 0, after=[gate.operation])
    await turns()
    closing = asyncio.create_task(other._close(KeyboardInterrupt() if in_haste else None))
    await until(waits[-1].done)
    gate.open()
    await closing
    assert [type(each.exception()) for each in waits] == [aioze.ClosedError] * 3
    assert signal.exception() is not None and not has_reached(done, 1)
    assert (satisfied.exception() is None) != in_haste
    assert not [each for each in failures if isinstance(each, aioze.ClosedError)]


@in_asyncio
@pytest.mark.once
async def test_a_wait_that_nothing_awaits_lets_the_device_close_quietly():
    async with aioze.open_device() as device:
        device.wait_semaphore(await device.semaphore(), 1)


@in_asyncio
@pytest.mark.cpu_driver
async def test_the_loss_of_the_device_fails_a_wait(driver):
    async with aioze.open_device() as device:
        x, wait = await device.empty(4, "i4"), device.wait_semaphore(await device.semaphore(), 1)
        driver.fail("zeCommandListAppendMemoryFill", "DEVICE_LOST")
        for operation in device.fill(x, 1), wait:
            with pytest.raises(aioze.DeviceLostError):
                await operation


@in_asyncio
@pytest.mark.once
async def test_bad_arguments(device):
    semaphore = await device.semaphore()
    async with aioze.open_device() as other:
        for command in device.wait_semaphore, device.signal_semaphore:
            for arguments, kind, cause in (
                ((semaphore.share(), 1), TypeError, "takes a Semaphore, not SharedHandle"),
                ((semaphore, 1.0), TypeError, "is an int"),
                ((semaphore, -1), ValueError, "at least 0"),
                ((semaphore, 2**64), ValueError, "at most"),
                ((await other.semaphore(), 1), ValueError, "another device"),
            ):
                with pytest.raises(kind, match=cause):
                    command(*arguments)
    with pytest.raises(TypeError, match="share"):
        pickle.dumps(semaphore)
    with semaphore.share() as handle:
        with pytest.raises(ValueError, match="stands for a semaphore"):
            await device.import_memory(handle.fileno(), 8)
        twin = await device.import_semaphore(handle.fileno())
    await aioze.gather(device.wait_semaphore(twin, 4), device.signal_semaphore(semaphore, 4))
    semaphore.free()
    with pytest.raises(aioze.ClosedError, match="was freed"):
        device.wait_semaphore(semaphore, 1)


@in_asyncio
async def test_in_a_graph(device):
    ready, done = await device.semaphore(), await device.semaphore()
    x, graph = await device.zeros(4, np.int32), device.graph()
    wait = graph.wait_semaphore(ready, 1)
    fill = graph.fill(x, 1, after=[wait])
    signal = graph.signal_semaphore(done, 1, after=[graph.memcpy(x[:2], x[2:]), fill])
    assert "wait_semaphore" in graph.to_dot()
    for n in range(1, 5):
        wait.update(ready, n)
        signal.update(done, n)
        replay = graph.replay()
        await turns()
        assert not has_reached(done, n)
        device.signal_semaphore(ready, n)
        await aioze.gather(replay, device.wait_semaphore(done, n))
    wait.update(ready, 9)
    signal.update(done, 9)
    assert graph.replay().withdraw()
    await device.drain()
    assert not has_reached(done, 9)


@in_asyncio
@pytest.mark.once
async def test_in_a_trace(tmp_path):
    async with aioze.open_device(profile=True) as device:
        semaphore = await device.semaphore()
        with aioze.tracing.Trace(device) as trace:
            wait = device.wait_semaphore(semaphore, 1)
            await turns()
            await aioze.gather(signal := device.signal_semaphore(semaphore, 1), wait)
    assert wait.profile().started < signal.profile().submitted < wait.profile().ended
    trace.save_perfetto(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = [each["name"] for each in events if each["ph"] == "X"]
    assert sorted(names) == ["signal_semaphore", "wait_semaphore"]


@pytest.mark.once
def test_under_trio():
    async def main():
        async with aioze.open_device() as device, trio.open_nursery() as nursery:
            x = await device.attach((await device.zeros(4, "i4", shareable=True)).share())
            semaphore = await device.attach((await device.semaphore()).share())
            nursery.start_soon(device.wait_semaphore(semaphore, 1).wait)
            await device.signal_semaphore(semaphore, 1, after=[device.fill(x, 1)])

    trio.run(main)


@in_asyncio
@pytest.mark.once
async def test_two_processes_take_turns_and_one_outlives_the_other(device):
    """Each copies the other's half to its own and adds a mark, so one early step would show."""
    turn, x = await device.semaphore(), await device.zeros((2, 50_000), np.int32, shareable=True)
    with OtherProcess() as other:
        code = """
x, turn, queue = device.attach(x), device.attach(turn), device.queue(discard=True)
for n in range(1, 41):
    queue.wait_semaphore(turn, 2 * n - 1)
    queue.memcpy(x[1], x[0])
    queue.fill(x[1, -n], -n)
    queue.signal_semaphore(turn, 2 * n)
queue.drain()
answer = os.getpid()
"""
        other.begin(code, x=x.share(), turn=turn.share())
        queue = device.queue()
        for n in range(1, 41):
            queue.memcpy(x[0], x[1])
            queue.fill(x[0, n], n)
            queue.signal_semaphore(turn, 2 * n - 1)
            queue.wait_semaphore(turn, 2 * n)
        result = await queue.to_host(x[1])
        assert await other.answer() != os.getpid()
        assert result[:41].tolist() == [*range(41)] and result[-40:].tolist() == [*range(-40, 0)]
        other.begin("device.signal_semaphore(turn, 81); device.wait_semaphore(turn, 99)")
        await device.wait_semaphore(turn, 81)
        pending = device.wait_semaphore(turn, 82)
    await aioze.gather(device.signal_semaphore(turn, 82), pending)


@pytest.mark.once
def test_a_pending_wait_does_not_hold_up_the_exit():
    script = """
        async def main():
            async with aioze.open_device() as device:
                await device.wait_semaphore(await device.semaphore(), 1)

        blocking = aioze.blocking.open_device()
        blocking.queue(discard=True).wait_semaphore(blocking.semaphore(), 1)
        try:
            asyncio.run(asyncio.wait_for(main(), 0.05))
        except TimeoutError:
            print("timed out")
    """
    assert run_script(script) == "timed out"
