"""Every public call that awaits is cancelled and then finished, under every loop.

A scenario lists the calls that it covers, and fails if it does not make them. The last test fails
if a public call is in no list.
"""

import asyncio
import ctypes
import inspect
import re
from functools import partial

import anyio
import numpy as np
import pytest
from commands.test_events import foreign_event
from loops import backends
from support import turns

import aioze
from aioze import files, serving, testing, tracing

pytestmark = [pytest.mark.anyio, pytest.mark.cpu_driver, pytest.mark.beyond_pocl]

SOURCE = """
#include <aioze/pipe.h>
kernel void put(global int *x, int at, int value) { x[at] = value; }
kernel void relay(aioze_pipe in, aioze_pipe out) {
    int item;
    while (aioze_pipe_try_read(in, &item)) aioze_pipe_try_write(out, &item);
}
"""
DATA = np.arange(4, dtype=np.int32)
COMMANDS = """advise apply barrier call enqueue fill launch memcpy native prefetch read_file
    signal_semaphore to_host wait_semaphore write_file""".split()  # noqa: SIM905
CANCELLED = object()
COVERED = set()
negated = aioze.fuse(lambda x: -x)


def covers(**members):
    """Mark a scenario with its calls: for each class or module, their names in one string."""
    names = {f"{owner}.{name}" for owner, each in members.items() for name in each.split()}
    COVERED.update(names)

    def mark(scenario):
        scenario.covered = names
        return scenario

    return mark


def name_of(function):
    if inspect.ismethod(function):
        return f"{type(function.__self__).__name__}.{function.__name__}"
    return f"{function.__module__.split('.')[-1]}.{function.__name__}"


class Calls:
    """Makes calls in tasks of their own, cancels those as the loop's users do, and notes names."""

    def __init__(self, backend):
        self.seen = set()
        self._cancel_after = self._on_trio if backend == "trio" else self._on_asyncio

    async def _on_trio(self, count, call):
        result = CANCELLED

        async def run():
            nonlocal result
            result = await call()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(run)
            await turns(count)
            tasks.cancel_scope.cancel()
        return result

    async def _on_asyncio(self, count, call):
        async def run():
            return await call()

        task = asyncio.create_task(run())
        await turns(count)
        task.cancel()
        await asyncio.wait([task])
        return CANCELLED if task.cancelled() else task.result()

    async def finish(self, function, *args, name=None, **options):
        """The call's result. It is first tried with a cancellation in each of the next turns."""
        self.seen.add(name or name_of(function))
        call = partial(function, *args, **options)
        for count in range(3):
            if (result := await self._cancel_after(count, call)) is not CANCELLED:
                return result
        return await call()

    async def cancel(self, function, *args, name=None):
        """Cancel a call that cannot end yet."""
        self.seen.add(name or name_of(function))
        assert await self._cancel_after(5, partial(function, *args)) is CANCELLED


@pytest.fixture(params=backends(pytest.mark.once))
def anyio_backend(request):
    return request.param


@pytest.fixture
def calls(request, anyio_backend_name):
    calls, failures = Calls(anyio_backend_name), request.session.testsfailed
    yield calls
    if request.session.testsfailed == failures:
        assert calls.seen == request.function.covered


@pytest.fixture
def controls(driver):
    with testing.Driver("host") as controls:  # No other shape has live pipes.
        yield controls


@pytest.fixture
async def device(anyio_backend, controls):
    async with aioze.open_device(memory_limit=1 << 28, guard=True) as device:
        yield device


async def build(device, binaries):
    if SOURCE not in binaries:
        binaries[SOURCE] = await (await device.compile(SOURCE)).native_binary()
    return await device.load(binaries[SOURCE])


async def holds(device, buffer, expected):
    return np.array_equal(await device.to_host(buffer), expected)


@covers(aioze="open_device", Device="__aenter__ aclose timestamps")
async def test_opening_and_closing(controls, calls):
    async def block():
        async with await aioze.open_device() as device:
            await device.call(anyio.sleep_forever)

    await calls.cancel(block, name="Device.__aenter__")
    device = await calls.finish(aioze.open_device)
    assert await calls.finish(device.timestamps) <= await device.timestamps()
    await calls.finish(device.aclose)
    with pytest.raises(aioze.ClosedError):
        device.barrier()


@covers(Device="empty empty_like zeros zeros_like from_host from_dlpack pin image trim reserve")
async def test_memory(device, calls):
    async def reserve(nbytes):
        async with device.reserve(nbytes):
            return nbytes

    async def occupy():
        async with device.reserve(200 << 20):
            occupied.set()
            await anyio.sleep_forever()

    assert (await calls.finish(device.empty, 4, int)).shape == (4,)
    assert (await calls.finish(device.empty_like, DATA)).dtype == DATA.dtype
    assert await holds(device, await calls.finish(device.zeros, 4, int), 0 * DATA)
    assert await holds(device, await calls.finish(device.zeros_like, DATA), 0 * DATA)
    for making in device.from_host, device.from_dlpack, device.pin:
        assert await holds(device, await calls.finish(making, DATA.copy()), DATA)
    image = await calls.finish(device.image, (2, 2, 1), np.int32)
    device.memcpy(image, DATA.reshape(2, 2, 1))
    assert await holds(device, image, DATA.reshape(2, 2, 1))
    await calls.finish(device.trim)
    occupied = anyio.Event()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(occupy)  # Not in this task, whose children would draw on its promise.
        await occupied.wait()
        await calls.cancel(reserve, 200 << 20, name="Device.reserve")
        tasks.cancel_scope.cancel()
    assert await reserve(200 << 20)


@covers(Device="compile load link", Module="native_binary")
async def test_programs(device, calls):
    source = "kernel void nine(global int *x) { x[0] = 9; }"
    linked = await calls.finish(device.link, await device.compile(source, partial=True))
    binary = await calls.finish((await calls.finish(device.compile, source)).native_binary)
    for module in linked, await calls.finish(device.load, binary):
        x = await device.zeros(1, np.int32)
        device.launch(module["nine"], 1, x)
        assert await holds(device, x, [9])


@covers(Device=" ".join(COMMANDS), Queue=" ".join(COMMANDS))
async def test_commands_outlive_a_cancelled_wait(device, calls, binaries, tmp_path):
    async def run(command, *args, **options):
        gate = device.event()
        operation = command(*args, after=[gate], **options)
        await calls.cancel(lambda: operation, name=name_of(command))
        assert not operation.done()
        gate.set()
        return await operation

    put, path = (await build(device, binaries))["put"], tmp_path / "data"
    barrier = ctypes.CDLL(device.native_handles.library).zeCommandListAppendBarrier
    barrier.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint32, ctypes.c_void_p]
    for on in device, device.queue():
        x, semaphore = await device.empty_like(DATA, kind="shared"), await device.semaphore()
        await run(on.memcpy, x, DATA)
        await run(on.write_file, path, x)
        await run(on.fill, x, 5)
        await run(on.launch, put, 1, x, 1, 7)
        assert (await run(on.apply, negated, x)).tolist() == [-5, -7, -5, -5]
        await run(on.read_file, x, path)
        await run(on.advise, x, "read_mostly")
        await run(on.prefetch, x)
        await run(on.barrier)
        await run(on.signal_semaphore, semaphore, 2)
        await run(on.wait_semaphore, semaphore, 1)
        assert await run(on.native, lambda commands: barrier(commands, None, 0, None)) == 0
        assert await run(on.call, int, "3") == await run(on.enqueue, int, "3") == 3
        assert np.array_equal(await run(on.to_host, x), DATA)
    with pytest.raises(aioze.Error, match="past the end"):  # The device has guards.
        await run(device.launch, put, 1, await device.empty_like(DATA), 4, 7)


@covers(
    aioze="gather",
    Device="drain settled watch",
    Driver="wait_held",
    Event="__await__ wait",
    Operation="__await__ wait",
    Queue="drain",
)
async def test_waits(device, controls, calls):
    x, queue, event = await device.empty_like(DATA), device.queue(), device.event()
    fill = queue.fill(x, 1, after=[event])
    waits = {
        "aioze.gather": partial(aioze.gather, fill),
        "Device.drain": device.drain,
        "Device.settled": partial(device.settled, x),
        "Event.__await__": lambda: event,
        "Event.wait": event.wait,
        "Operation.__await__": lambda: fill,
        "Operation.wait": fill.wait,
        "Queue.drain": queue.drain,
    }
    for name, wait in waits.items():
        await calls.cancel(wait, name=name)
    async with anyio.create_task_group() as tasks:
        for name, wait in waits.items():
            tasks.start_soon(partial(calls.finish, wait, name=name))
        await turns()
        event.set()
    assert fill.done()

    with foreign_event(device) as (handle, signal):
        watched = device.watch(handle)
        await calls.cancel(lambda: watched, name="Device.watch")
        signal()
        await watched

    with controls.hold():
        await calls.cancel(controls.wait_held)
        device.fill(await device.empty(1 << 20, np.uint8), 0)
        assert await controls.wait_held()


@covers(Device="capture", Graph="replay")
async def test_models_and_recorded_graphs(device, calls):
    model = await calls.finish(device.capture, np.square, DATA, library="numpy")
    x, queue, gate = await device.zeros_like(DATA), device.queue(), device.event()
    with queue.record() as graph:
        queue.apply(model, DATA, out=x)
    assert await holds(device, x, 0 * DATA)
    replay = graph.replay(after=[gate])
    await calls.cancel(lambda: replay, name="Graph.replay")
    gate.set()
    await replay
    assert await holds(device, x, DATA**2)


@covers(files="load save")
async def test_files(device, calls, tmp_path):
    x, names = await device.from_host(DATA), {"x.npy", "x.npz", "x.safetensors"}
    for name in sorted(names):
        is_one = name == "x.npy"
        await calls.finish(files.save, tmp_path / name, x if is_one else {"x": x})
        loaded = await calls.finish(files.load, device, tmp_path / name)
        assert await holds(device, loaded if is_one else loaded["x"], DATA)
    assert {path.name for path in tmp_path.iterdir()} == names


@covers(Device="attach import_memory import_semaphore semaphore")
async def test_sharing(device, calls):
    x, semaphore = (
        await device.from_host(DATA, shareable=True),
        await calls.finish(device.semaphore),
    )
    with x.share() as handle:
        assert await holds(device, await calls.finish(device.attach, handle), DATA)
        imported = await calls.finish(device.import_memory, handle, DATA.nbytes)
        assert await holds(device, imported, DATA.view(np.uint8))
    with semaphore.share() as handle:
        twin = await calls.finish(device.import_semaphore, handle.fileno())
    waiting = device.wait_semaphore(twin, 1)
    await turns()
    assert not waiting.done()
    await aioze.gather(device.signal_semaphore(semaphore, 1), waiting)


@covers(Device="pipe", Pipe="__aenter__ __anext__ aclose receive receive_many send send_many")
async def test_pipes(device, calls, binaries):
    async def block():
        async with inward:
            await inward.send(9)

    relay = (await build(device, binaries))["relay"]
    inward = await calls.finish(device.pipe, np.int32, 4, to="device")
    outward = await device.pipe(np.int32, 4)
    for wait in outward.receive, outward.receive_many, outward.__anext__:
        await calls.cancel(wait)
    await calls.finish(inward.send, 0)
    await inward.send_many(DATA[1:])
    await calls.cancel(inward.send, 9)
    await calls.cancel(inward.send_many, DATA)
    await calls.cancel(block, name="Pipe.__aenter__")
    launch = device.launch(relay, 1, inward, outward)
    assert await calls.finish(outward.receive) == 0
    assert list(await calls.finish(outward.receive_many, 1)) == [1]
    await launch
    await calls.finish(outward.aclose)
    assert [item async for item in outward] == [2, 3]


@covers(
    serving="pipeline read_body while_connected",
    Admission="middleware pace_answer",
    Batcher="__aenter__ __call__",
    DeviceGroup="run",
)
async def test_serving(device, calls):
    async def echo(value):
        await gate
        return value

    async def piped():
        async with serving.pipeline(echo, range(9)) as results:
            return [result async for result in results]

    async def batched():
        async with serving.Batcher(echo, max_size=2) as batcher:
            return await batcher(1)

    async def receive():
        return await echo({"type": "http.request", "body": b"body"})

    async def app(scope, receive, send):
        await send(await serving.read_body(scope, receive, max_bytes=4))

    def connected():
        return serving.while_connected(anyio.sleep_forever, echo(3))

    gate, scope = device.event(), {"type": "http", "path": "/"}
    sent, group = [], serving.DeviceGroup([device])
    async with serving.Batcher(echo, max_size=2) as batcher:
        admission = serving.Admission(batcher, paths=["/"])
        guarded = partial(admission.middleware(app), scope, receive)
        expected = {
            "serving.pipeline": (piped, [*range(9)]),
            "serving.read_body": (partial(serving.read_body, scope, receive, max_bytes=4), b"body"),
            "serving.while_connected": (connected, 3),
            "Admission.middleware": (partial(guarded, partial(device.call, sent.append)), None),
            "Batcher.__aenter__": (batched, 1),
            "Batcher.__call__": (partial(batcher, 2), 2),
            "DeviceGroup.run": (partial(group.run, echo), device),
        }
        for name, (call, _) in expected.items():
            await calls.cancel(call, name=name)
        gate.set()
        for call, result in expected.values():
            assert await call() == result
        await calls.finish(admission.pace_answer)
    assert sent == [b"body"]


def awaits(function):
    returned = str(getattr(function, "__annotations__", {}).get("return")).removeprefix("<class '")
    pattern = r"[\w.]*(Operation|Opening|Awaitable|Coroutine|Async\w+)\b"
    return inspect.iscoroutinefunction(function) or bool(re.match(pattern, returned))


def public_awaitables():
    for module in aioze, files, serving, testing, tracing:
        for name in module.__all__:
            value = getattr(module, name)
            if not inspect.isclass(value):
                if awaits(value):
                    yield name_of(value)
                continue
            for key in dir(value):
                if key in ("__await__", "__aenter__", "__anext__") or (
                    (key == "__call__" or key[0] != "_") and awaits(getattr(value, key))
                ):
                    yield f"{name}.{key}"


@pytest.mark.once
def test_no_public_call_that_awaits_is_missing():
    # A graph's commands only record, and each `__await__` here only raises a helpful error.
    never_wait = {f"Graph.{name}" for name in COMMANDS}
    never_wait |= {"Graph.__await__", "Node.__await__", "Queue.__await__", "Device.__await__"}
    returns_an_application = {"Admission.middleware"}
    assert set(public_awaitables()) - never_wait == COVERED - returns_an_application
