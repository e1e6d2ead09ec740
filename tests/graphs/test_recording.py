"""`Queue.record`: code that was written for a queue goes into a graph."""

import asyncio
import threading

import anyio
import numpy as np
import pytest
from support import BoomError, boom, turns

import aioze

pytestmark = pytest.mark.asyncio


def step(queue, add, x, out):
    """Submit some work to a queue, as code that knows nothing of graphs would."""
    first = queue.launch(add, x.size, x, 1)
    queue.launch(add, x.size, x, 10, after=[first, queue.last])
    return queue.memcpy(out, x)


async def test_commands_do_not_run_until_they_are_replayed(device, kernels):
    queue, x, out = device.queue(), await device.zeros(64, np.int32), np.zeros(64, np.int32)
    live = queue._target
    with queue.record() as graph:
        assert queue.idle and queue.last is None
        assert isinstance(step(queue, kernels["add"], x, out), aioze.Node)
        assert not (await device.to_host(x)).any()
    assert repr(graph) == "<aioze.Graph of 3 commands>"
    for replays in range(1, 5):
        await graph.replay()
        assert (out == 11 * replays).all()
    assert [run.is_ready for run in graph._snapshot._runs] == [True]
    await step(queue, kernels["add"], x, out)
    assert (out == 55).all() and queue._target is live


@pytest.mark.once
@pytest.mark.parametrize("ordered", [True, False])
async def test_the_graph_keeps_the_queues_order(device, ordered):
    queue, opened, seen = device.queue(ordered), asyncio.Event(), []

    async def slow():
        await opened.wait()
        seen.append("slow")

    async def note(name):
        seen.append(name)

    with queue.record() as graph:
        queue.call(slow)
        queue.call(note, "quick")
        queue.barrier()
        queue.call(note, "last")
    replay = graph.replay()
    await turns()
    assert seen == ([] if ordered else ["quick"])
    opened.set()
    await replay
    assert seen == (["slow", "quick", "last"] if ordered else ["quick", "slow", "last"])


@pytest.mark.once
async def test_a_failure_skips_the_rest_of_an_ordered_queue(device):
    queue, out = device.queue(), np.zeros(1)
    with queue.record() as graph:
        queue.call(boom)
        queue.fill(out, 1)
    with pytest.raises(BoomError):
        await graph.replay()
    assert out[0] == 0


@pytest.mark.once
async def test_waiting_for_a_recorded_command_says_why_it_cannot(device):
    queue, x = device.queue(), await device.zeros(4, np.int32)
    with queue.record() as graph:
        await queue.drain()
        node = queue.to_host(x)
        why = r"to_host was recorded into a graph and has not run; await graph\.replay\(\)"
        for waiting in lambda: node, lambda: asyncio.gather(node), queue.drain, lambda: queue.idle:
            with pytest.raises(TypeError, match=why):
                await waiting()
        with pytest.raises(AttributeError, match=why):
            await node.wait()
        with pytest.raises(TypeError, match="recorded and has not run"):
            await aioze.gather(node)
        with pytest.raises(TypeError, match="recorded and has not run"):
            device.fill(x, 1, after=[node])
        with pytest.raises(TypeError, match=r"after=\[operation\]"):
            queue.fill(x, 1, after=node)
        with pytest.raises(TypeError, match="operations, not int"):
            queue.fill(x, 1, after=[1])
        with pytest.raises(ValueError, match="another graph"):
            queue.fill(x, 1, after=[device.graph().fill(x, 2)])
        with pytest.raises(OverflowError):
            queue.fill(x, 2**40)
    await graph.replay()
    assert node.result().tolist() == [0] * 4 and "1 command" in repr(graph)


@pytest.mark.once
async def test_after_may_name_operations_that_really_run(device):
    queue, event, out = device.queue(ordered=False), device.event(), np.zeros(3)
    await (done := device.fill(out, 0))
    with queue.record() as graph:
        queue.fill(out[:1], 1, after=[done])
        queue.barrier([event])
        queue.fill(out[1:], 2)
    replay = graph.replay()
    await device.settled(out[:1])
    await turns()
    assert out.tolist() == [1, 0, 0] and not replay.done()
    event.set()
    await aioze.gather(replay, graph.replay())
    assert out.tolist() == [1, 2, 2]
    failing = device.event()
    with queue.record() as graph:
        queue.fill(out, 3, after=[failing])
    failing.fail(BoomError())
    with pytest.raises(aioze.DependencyError, match="BoomError"):
        await graph.replay()
    assert out.tolist() == [1, 2, 2]


@pytest.mark.once
@pytest.mark.parametrize("backend", ["asyncio", "trio"])
async def test_it_binds_the_calling_task_and_its_children_only(backend):
    async def main():
        async with aioze.open_device() as device, anyio.create_task_group() as tasks:
            queue, other, out = device.queue(), device.queue(), np.zeros(5)
            begun, ended, stranger_ran = anyio.Event(), anyio.Event(), anyio.Event()

            async def stranger():
                await begun.wait()
                await queue.fill(out[:1], 1)
                with queue.record() as own:
                    queue.fill(out[4:], 5)
                assert "1 command" in repr(own)
                await queue.drain()
                stranger_ran.set()

            async def child():
                queue.fill(out[1:2], 2)
                begun.set()
                await ended.wait()
                await queue.fill(out[2:3], 3)

            async with anyio.create_task_group() as children:
                tasks.start_soon(stranger)
                with queue.record() as graph:
                    children.start_soon(child)
                    await stranger_ran.wait()
                    await other.fill(out[3:4], 4)
                ended.set()
            assert out.tolist() == [1, 0, 3, 4, 0]
            await graph.replay()
            return out.tolist()

    assert await asyncio.to_thread(anyio.run, main, backend=backend) == [1, 2, 3, 4, 0]


@pytest.mark.once
async def test_nested_blocks_errors_and_the_queues_options(device):
    queue, out = device.queue(discard=True, max_pending=1), np.zeros(3)
    with pytest.raises(BoomError), queue.record() as outer:
        queue.fill(out[:1], 1)
        with queue.record() as inner:
            queue.fill(out[1:2], 2)
        queue.fill(out[2:], 3)
        raise BoomError
    await outer.replay()
    assert out.tolist() == [1, 0, 3]
    await inner.replay()
    queue.fill(out[:1], 7)
    await queue.drain()
    assert out.tolist() == [7, 2, 3]
    await device.aclose()
    with pytest.raises(aioze.ClosedError), queue.record():
        pass


@pytest.mark.once
async def test_in_blocking_mode_it_binds_the_calling_thread():
    def main():
        with aioze.blocking.open_device() as device:
            queue, x, out = device.queue(), device.zeros(2, np.int32), np.zeros(1)
            begun = threading.Event()
            stranger = threading.Thread(target=lambda: begun.wait(15) and queue.fill(out, 9))
            stranger.start()
            with queue.record() as graph:
                begun.set()
                filling = queue.fill(x, 1)
                result = queue.to_host(x, after=[queue.last])
                stranger.join()
                with pytest.raises(TypeError, match="has not run"):
                    queue.drain()
            assert (out[0], queue.to_host(x).tolist()) == (9, [0, 0])
            filling.update(x, 2)
            graph.replay()
            return result.result().tolist()

    assert await asyncio.to_thread(main) == [2, 2]


@pytest.mark.once
@pytest.mark.parametrize("tie", ["after", "hazard", "update"])
async def test_a_wait_holds_up_no_launch_that_merely_lies_beside_one_behind_it(
    device, kernels, tie
):
    """The answer that the wait needs is given only once the unrelated launches have run."""
    asked, answered, add = await device.semaphore(), await device.semaphore(), kernels["add"]
    x, y, z = [await device.zeros(4, np.int32) for _ in range(3)]
    queue = device.queue(ordered=False)
    with queue.record() as graph:
        wait = queue.wait_semaphore(answered, 0)
        queue.to_host(y, after=[wait])
        first = [queue.launch(add, 4, x, 1) for _ in range(2)]
        held = queue.launch(add, 4, y if tie == "hazard" else z, 1, after=[wait] * (tie == "after"))
        signal = queue.signal_semaphore(asked, 0, after=first)
    if tie == "update":
        await graph.replay()
        held.update(add, 4, y, 1)
    for turn in range(1, 5):
        wait.update(answered, turn)
        signal.update(asked, turn)
        device.signal_semaphore(answered, turn, after=[device.wait_semaphore(asked, turn)])
        await asyncio.wait_for(graph.replay(), 15)
    assert (await device.to_host(z if tie == "after" else y)).tolist() == [4] * 4
    assert [(run.is_ready, len(run.templates)) for run in graph._snapshot._runs] == [(True, 2)]


@pytest.mark.once
@pytest.mark.parametrize("withdraws", [False, True])
async def test_the_replays_of_an_ordered_queue_follow_each_other(device, withdraws):
    """The wait at the end of one replay guards the memory that the next one writes."""
    queue, read, out = device.queue(), await device.semaphore(), np.zeros(1)
    with queue.record() as graph:
        filling = queue.fill(out, 1)
        queue.wait_semaphore(read, 1)
    graph.replay()
    await device.settled(out)
    filling.update(out, 2)
    if withdraws:
        assert graph.replay().withdraw()
    last = graph.replay()
    await device.fill(np.zeros(1), 0)
    await turns()
    assert out[0] == 1
    device.signal_semaphore(read, 1)
    await last
    assert out[0] == 2


@pytest.mark.once
async def test_closing_skips_the_replays_behind_a_wait_that_it_fails(device):
    queue, read, out = device.queue(), await device.semaphore(), np.zeros(1)
    with queue.record() as graph:
        filling = queue.fill(out, 1)
        for turn in 1, 2:
            queue.wait_semaphore(read, turn)
            queue.fill(out, 9)
    first = graph.replay()
    filling.update(out, 2)
    outcomes = asyncio.gather(first, graph.replay(), return_exceptions=True)
    await device.aclose()
    assert [type(each) for each in await outcomes] == [aioze.ClosedError, aioze.DependencyError]
    assert out[0] == 1
