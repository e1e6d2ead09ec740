"""The pipeline, the batcher and the group of devices, under every loop."""

import asyncio
import contextvars
import itertools
import time
import traceback
import weakref
from collections import defaultdict
from contextlib import asynccontextmanager

import anyio
import numpy as np
import pytest
from loops import backends
from support import KERNELS, BoomError, turns, until

import aioze
from aioze.serving import Batcher, DeviceGroup, pipeline

pytestmark = [pytest.mark.anyio, pytest.mark.once]


@pytest.fixture(params=backends())
def anyio_backend(request):
    return request.param


class Work:
    """A function whose calls, counted from zero, each end when they are released."""

    def __init__(self, answer=lambda item: item):
        self.calls, self.running = [], 0
        self._answer = answer
        self._gates = defaultdict(anyio.Event)

    async def __call__(self, item):
        gate = self._gates[len(self.calls)]
        self.calls.append(item)
        self.running += 1
        try:
            await gate.wait()
            return self._answer(item)
        finally:
            with anyio.CancelScope(shield=True):
                await turns(2)
            self.running -= 1

    async def release(self, *calls):
        for call in calls:
            self._gates[call].set()
            await turns()


class Callers:
    """Tasks that each await one item, and keep its result or failure."""

    def __init__(self, call, tasks):
        self.outcomes, self.scopes = {}, {}
        self._call, self._tasks = call, tasks

    async def _ask(self, item):
        with anyio.CancelScope() as self.scopes[item]:
            try:
                self.outcomes[item] = await self._call(item)
            except Exception as error:
                self.outcomes[item] = error

    async def send(self, *items):
        for item in items:
            self._tasks.start_soon(self._ask, item)
        await turns()


@asynccontextmanager
async def batching(function, **options):
    async with anyio.create_task_group() as tasks, Batcher(function, **options) as batcher:
        yield batcher, Callers(batcher, tasks)


async def echo(item):
    return item


async def count_up(stop):
    for item in range(stop):
        yield item


def fail_on(*bad):
    def answer(item):
        if item in bad:
            raise BoomError(item)
        return item

    return answer


sources = pytest.mark.parametrize("source", [range, count_up])


@sources
async def test_an_item_counts_against_the_depth_until_the_next_is_asked_for(source):
    work = Work()
    async with pipeline(work, source(5), depth=3) as results:
        await work.release(2, 1, 0)
        assert await anext(results) == 0
        await turns()
        assert sorted(work.calls) == [0, 1, 2]
        assert await anext(results) == 1
        await turns()
        assert sorted(work.calls) == [0, 1, 2, 3]
        await work.release(3, 4)
        assert [result async for result in results] == [2, 3, 4]
    async with pipeline(work, source(0)) as results:
        assert [result async for result in results] == []


@sources
async def test_results_as_they_finish(source):
    work = Work()
    async with pipeline(work, source(3), ordered=False) as results:
        await turns()
        await work.release(2)
        assert await anext(results) == work.calls[2]
        await work.release(0, 1)
        assert [result async for result in results] == work.calls[:2]


async def test_an_item_may_reuse_the_memory_of_the_one_a_depth_before_it():
    async with aioze.open_device() as device:
        scale = (await device.compile(KERNELS))["scale"]
        x, y = [await device.empty((3, 64), np.float32, kind="host") for _ in range(2)]

        async def double(i):
            device.fill(x[i % 3], i)
            await device.launch(scale, 64, x[i % 3], y[i % 3], 2)
            return y[i % 3].numpy()

        seen = []
        async with pipeline(double, range(20), depth=3) as results:
            async for result in results:
                await device.drain()
                seen.append(set(result))
        assert seen == [{2 * i} for i in range(20)]


@sources
async def test_a_failure_comes_at_its_turn_and_leaves_no_work(source, caplog):
    work, seen = Work(fail_on(1, 2)), []

    async def function(item):
        return await work(item) if item > 2 else fail_on(1, 2)(item)

    with pytest.raises(BoomError, match="1"):
        async with pipeline(function, source(100)) as results:
            async for result in results:
                seen.append(result)
                await until(lambda: work.running)
    assert (seen, work.running) == ([0], 0)
    assert [record.exc_info[1].args for record in caplog.records] == [(2,)]


async def test_the_consumer_can_go_on_after_a_failure_or_a_timeout():
    work = Work(fail_on(0))
    async with pipeline(work, range(2), depth=1) as results:
        with anyio.move_on_after(0) as scope:
            await anext(results)
        assert scope.cancelled_caught
        await work.release(0, 1)
        with pytest.raises(BoomError):
            await anext(results)
        assert [result async for result in results] == [1]


@pytest.mark.parametrize("ordered", [True, False])
async def test_a_failing_source_comes_after_its_items(ordered):
    def plain():
        yield from range(3)
        raise BoomError

    async def awaited():
        for item in plain():
            yield item

    for source in plain(), awaited():
        async with pipeline(echo, source, ordered=ordered) as results:
            assert sorted([await anext(results) for _ in range(3)]) == [0, 1, 2]
            with pytest.raises(BoomError):
                await anext(results)


@pytest.mark.parametrize("depth", [1, 4])
async def test_a_stalled_source_holds_back_no_result_and_is_closed(depth):
    closed = []

    async def source():
        try:
            yield 7
            await anyio.sleep_forever()
        finally:
            closed.append(True)

    items = source()
    async with pipeline(echo, items, depth=depth) as results:
        assert await anext(results) == 7
    assert closed


@pytest.mark.parametrize("asked", [False, True])
async def test_the_cleanup_of_a_source_runs_to_its_end(asked):
    closed = []

    async def source():
        try:
            for item in itertools.count():
                yield item
        finally:
            await turns(2)
            closed.append(True)

    items = source()
    assert await anext(items) == 0
    async with pipeline(echo, items) as results:
        if asked:
            assert await anext(results) == 1
    assert closed


async def test_a_source_that_is_interrupted_at_the_start_leaves_no_work():
    def source():
        yield 0
        raise SystemExit

    work = Work()
    with pytest.raises(SystemExit):
        async with pipeline(work, source()):
            pytest.fail("the block was entered")
    await turns()
    assert work.calls == []


async def test_a_plain_source_cannot_end_a_pipeline_by_mistake():
    def source():
        yield anext(count_up(0)).send(None)

    async with pipeline(echo, source()) as results:
        with pytest.raises(RuntimeError, match="items raised StopAsyncIteration"):
            await anext(results)


async def test_leaving_a_pipeline_early_or_cancelled_ends_its_calls(caplog):
    work, items = Work(), itertools.count()
    async with pipeline(work, items) as results:
        await until(lambda: work.running == 4)
    assert (work.running, next(items)) == (0, 4)
    with pytest.raises(aioze.ClosedError):
        await anext(results)
    with anyio.CancelScope() as scope:
        async with pipeline(work, items) as results:
            await until(lambda: work.running == 4)
            scope.cancel()
            await anext(results)
    assert (scope.cancelled_caught, work.running) == (True, 0)
    async with pipeline(work, items):
        pass
    await turns()
    assert (len(work.calls), caplog.records) == (8, [])


async def test_a_pipeline_has_one_consumer_and_never_ends_by_mistake():
    work = Work(lambda item: anext(count_up(0)).send(None))
    async with anyio.create_task_group() as tasks, pipeline(work, [0]) as results:
        callers = Callers(lambda _: anext(results), tasks)
        await callers.send("first")
        with pytest.raises(RuntimeError, match="already waiting"):
            await anext(results)
        await work.release(0)
    assert "raised StopAsyncIteration" in str(callers.outcomes["first"])


async def test_an_idle_batcher_does_not_wait():
    work = Work()
    async with batching(work, max_size=8, max_wait=1000) as (_, callers):
        await callers.send(0)
        await callers.send(1)
        await callers.send(2)
        assert work.calls == [[0]]
        await work.release(0)
        assert work.calls == [[0], [1, 2]]
        await work.release(1)
    assert callers.outcomes == {0: 0, 1: 1, 2: 2}


async def test_a_busy_batcher_waits_for_a_full_batch_or_for_max_wait():
    work = Work()
    async with batching(work, max_size=2, max_wait=1000, max_in_flight=3) as (_, callers):
        for item in range(4):
            await callers.send(item)
        assert work.calls == [[0], [1, 2]]
        await work.release(0, 1, 2)
    work = Work()
    async with batching(work, max_size=2, max_wait=0.02) as (_, callers):
        await callers.send(0)
        start = time.monotonic()
        await callers.send(1)
        await until(lambda: work.running == 2)
        assert time.monotonic() - start > 0.015
        await work.release(0, 1)


async def test_batches_are_bounded_in_size_and_number_and_overload_is_refused():
    work = Work(lambda items: -np.array(items))
    async with batching(work, max_size=3, max_pending=6) as (batcher, callers):
        await callers.send(*range(6))
        await callers.send(*range(6, 12))
        assert (list(map(len, work.calls)), batcher.pending) == ([3, 3], 6)
        with pytest.raises(aioze.OverloadedError, match="max_pending"):
            await batcher(12)
        await work.release(1)
        assert (work.running, len(callers.outcomes), batcher.pending) == (2, 3, 3)
        await work.release(0, 2, 3)
    assert callers.outcomes == {item: -item for item in range(12)}


async def test_cancelled_items_give_back_their_places_and_never_run():
    # https://github.com/ray-project/ray/pull/21438
    work = Work()
    async with batching(work, max_size=4, max_pending=4, max_in_flight=1) as (batcher, callers):
        await callers.send("running")
        for _ in range(10):
            await callers.send(*range(4))
            assert batcher.pending == 4
            for scope in callers.scopes.values():
                scope.cancel()
            await turns()
        await callers.send("kept")
        await work.release(0, 1)
    assert (work.calls, callers.outcomes) == ([["running"], ["kept"]], {"kept": "kept"})


async def test_a_batch_that_loses_its_callers_while_forming_stops_nothing():
    work = Work()
    async with batching(work, max_size=2, max_wait=1000) as (_, callers):
        await callers.send(0)
        await callers.send(1)
        callers.scopes[1].cancel()
        await turns()
        await callers.send(2, 3)
        await work.release(0, 1)
    assert callers.outcomes == {0: 0, 2: 2, 3: 3}


async def test_an_item_past_its_deadline_is_dropped_before_its_timer_has_fired():
    work = Work()
    await work.release(0)
    async with Batcher(work, max_size=4) as batcher:
        with anyio.move_on_after(0.002):
            time.sleep(0.005)
            await batcher("late")
        assert await batcher("fresh") == "fresh"
    assert work.calls == [["fresh"]]


async def test_a_bad_item_fails_alone():
    async def function(items):
        return [BoomError(item) if item == 3 else item for item in items]

    async with batching(function, max_size=8) as (_, callers):
        await callers.send(*range(8))
    assert isinstance(callers.outcomes.pop(3), BoomError)
    assert callers.outcomes == {item: item for item in range(8) if item != 3}


@pytest.mark.parametrize(
    ("answer", "kind", "text"),
    [
        (lambda items: 1 / 0, ZeroDivisionError, "zero"),
        (lambda items: items[1:], ValueError, "49 results for 50 items"),
        (lambda items: None, TypeError, "not NoneType"),
        (dict.fromkeys, TypeError, "not dict"),
    ],
)
async def test_a_broken_batch_fails_its_items_and_no_others(answer, kind, text):
    async def function(items):
        return items if items == ["next"] else answer(items)

    async with batching(function, max_size=50) as (batcher, callers):
        await callers.send(*range(50))
        assert await batcher("next") == "next"
    assert [type(error) for error in callers.outcomes.values()] == [kind] * 50
    assert text in str(callers.outcomes[0])
    assert len(traceback.extract_tb(callers.outcomes[0].__traceback__)) < 10


async def test_a_failure_that_no_caller_is_left_for_is_logged(caplog):
    work = Work(fail_on([0]))
    async with batching(work, max_size=1) as (_, callers):
        await callers.send(0)
        callers.scopes[0].cancel()
        await work.release(0)
    assert [record.exc_info[0] for record in caplog.records] == [BoomError]


async def test_closing_finishes_what_was_accepted():
    work = Work()
    batcher = Batcher(work, max_size=4, max_wait=1000)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(batcher.__aenter__)
        await turns()
        callers = Callers(batcher, tasks)
        await callers.send(0)
        await callers.send(1)
        tasks.start_soon(batcher.__aexit__, None, None, None)
        await turns()
        with pytest.raises(aioze.ClosedError):
            await batcher(2)
        assert work.calls == [[0], [1]]
        await work.release(0, 1)
    assert callers.outcomes == {0: 0, 1: 1}


@pytest.mark.parametrize("while_closing", [False, True])
async def test_a_cancelled_batcher_fails_its_items(while_closing):
    work = Work()
    async with anyio.create_task_group() as tasks:
        with anyio.CancelScope() as scope:
            async with Batcher(work, max_size=1, max_in_flight=1) as batcher:
                callers = Callers(batcher, tasks)
                await callers.send(0, 1)
                scope.cancel()
                if not while_closing:
                    await anyio.sleep_forever()
        assert (scope.cancelled_caught, work.running, len(work.calls)) == (True, 0, 1)
    assert [type(error) for error in callers.outcomes.values()] == [aioze.ClosedError] * 2


async def test_a_batcher_keeps_nothing_and_runs_in_the_context_of_its_block():
    variable = contextvars.ContextVar("variable")

    async def function(items):
        return [np.array(variable.get())]

    variable.set("block")
    async with Batcher(function, max_size=1) as batcher:
        variable.set("caller")
        item = np.zeros(1)
        result = await batcher(item)
        assert result == "block"
        references = weakref.ref(item), weakref.ref(result)
        del item, result
        await turns()
        assert [reference() for reference in references] == [None, None]


async def test_a_pipeline_can_be_left_from_another_task():
    work = Work()
    manager = pipeline(work, count_up(9))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(manager.__aenter__)
    await until(lambda: work.running == 4)
    await manager.__aexit__(None, None, None)
    assert work.running == 0


@pytest.mark.parametrize("anyio_backend", [("asyncio", {"debug": True})])
async def test_the_cancellations_of_asyncio(anyio_backend):
    async def cancelled(item):
        raise asyncio.CancelledError

    async with Batcher(cancelled, max_size=1) as batcher, pipeline(cancelled, [0]) as results:
        for call in batcher(0), anext(results):
            with pytest.raises(RuntimeError, match="was cancelled"):
                await call
    work = Work()

    async def consume():
        async with pipeline(work, range(9)):
            await until(lambda: work.running == 4)
            asyncio.current_task().cancel()  # It arrives while the block is being left.

    with pytest.raises(asyncio.CancelledError):
        await asyncio.create_task(consume())
    assert work.running == 0


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_misuse_is_named(anyio_backend):
    for name in "max_size", "max_wait", "max_pending", "max_in_flight":
        for kind, value in (ValueError, -1), (TypeError, "1"):
            with pytest.raises(kind, match=name):
                Batcher(echo, **{"max_size": 1, name: value})
    with pytest.raises(ValueError, match="depth"):
        pipeline(echo, [], depth=0)
    with pytest.raises(TypeError, match="not iterable"):
        pipeline(echo, 3)
    with pytest.raises(TypeError, match="async function"):
        pipeline([], echo)
    with pytest.raises(RuntimeError, match="async with"):
        await anext(aiter(pipeline(echo, [0])))
    async with (
        aioze.open_device() as device,
        Batcher(list, max_size=1) as plain,
        pipeline(list, ["a"]) as results,
    ):
        for call in plain(0), anext(results), DeviceGroup([device]).run(lambda _: []):
            with pytest.raises(TypeError, match="async function, not one that returns list"):
                await call
    with pytest.raises(ValueError, match="at least one"):
        DeviceGroup([])
    with pytest.raises(TypeError, match="open devices, not str"):
        DeviceGroup(["cpu"])
    batcher = Batcher(echo, max_size=1)
    with pytest.raises(RuntimeError, match="async with"):
        await batcher(0)
    async with batcher:
        with pytest.raises(RuntimeError, match="only once"):
            await batcher.__aenter__()
        with pytest.raises(RuntimeError, match="belongs to the event loop"):
            await asyncio.to_thread(asyncio.run, batcher(0))


async def test_a_batcher_serves_again_on_another_loop():
    batcher = Batcher(echo, max_size=2)

    async def serve():
        async with batcher:
            return [await batcher(item) for item in range(3)]

    assert await serve() == await anyio.to_thread.run_sync(asyncio.run, serve()) == [0, 1, 2]
    with pytest.raises(aioze.ClosedError):
        await batcher(0)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_batcher_that_was_cancelled_twice_serves_again(anyio_backend):
    work = Work()
    batcher = Batcher(work, max_size=1)
    await work.release(1)

    async def serve(callers):
        async with batcher:
            await callers.send("running")
            asyncio.current_task().cancel()  # It arrives while the running batch is cancelled.
            raise asyncio.CancelledError

    async with anyio.create_task_group() as tasks:
        with pytest.raises(asyncio.CancelledError):
            await asyncio.create_task(serve(Callers(batcher, tasks)))
    async with batcher:
        assert await batcher("again") == "again"


async def test_a_group_picks_the_least_loaded_device():
    async with aioze.open_device() as a, aioze.open_device() as b:
        group, work = DeviceGroup([a, b]), Work()
        assert [await group.run(echo) for _ in range(4)] == [a, b, a, b]
        event = a.event()
        assert [await group.run(echo) for _ in range(2)] == [b, b]
        event.set()
        await event
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(group.run, work)
            await until(lambda: work.calls == [a])
            assert [await group.run(echo) for _ in range(2)] == [b, b]
            tasks.cancel_scope.cancel()
        assert await group.run(echo) is a
        await a.aclose()
        assert [await group.run(echo) for _ in range(2)] == [b, b]
    with pytest.raises(aioze.ClosedError):
        await group.run(echo)


@pytest.mark.cpu_driver
async def test_a_group_leaves_out_a_lost_device(driver):
    async def ones(device, size):
        with await device.empty(size, np.int32) as buffer:
            await device.fill(buffer, 1)
            return (await device.to_host(buffer)).sum()

    async def lose(group):
        driver.fail("zeMemAllocDevice", "DEVICE_LOST")
        with pytest.raises(aioze.DeviceLostError):
            await group.run(ones, 1 << 24)

    async with aioze.open_device() as a:
        await lose(DeviceGroup([a]))  # The driver loses all of its devices that are open.
        async with aioze.open_device() as b:
            group = DeviceGroup([a, b])
            assert group.devices == (b,)
            assert [await group.run(ones, 8) for _ in range(3)] == [8] * 3
            await lose(group)
            assert group.devices == ()
            with pytest.raises(aioze.DeviceLostError, match="every device"):
                await group.run(echo)
