"""Pipes between the host and kernels. The kernels are in pipe_kernels.h."""

import asyncio
import gc
import pickle
import shutil
import threading
from ctypes.util import find_library

import anyio
import numpy as np
import pytest
import pytest_asyncio
from native.test_two_gpus import run as on_stand_in  # noqa: F401
from support import TESTS, BoomError, Gate, require, run_script, turns, until, wait_until

import aioze
from aioze._programs import headers

pytestmark = pytest.mark.asyncio

SOURCE = (TESTS / "pipe_kernels.h").read_text()
ON_NVIDIA = aioze.devices()[0].id.startswith("cuda")
LANGUAGES = ["opencl", pytest.param("cuda", marks=pytest.mark.gpu)]
MANY_WORK_ITEMS = 1 << 16 if ON_NVIDIA else 256


def live(test):
    """Mark a test that needs live pipes, which the CPU driver has only in its host shape."""
    lacking = not aioze.devices()[0].has("live_pipes")
    return pytest.mark.once(pytest.mark.skipif(lacking, reason="needs live pipes")(test))


async def build(device, binaries, language="opencl"):
    if (SOURCE, language) not in binaries:
        module = await device.compile(SOURCE, language=language)
        assert module.log == ""
        binaries[SOURCE, language] = await module.native_binary()
    return await device.load(binaries[SOURCE, language])


@pytest_asyncio.fixture
async def module(device, binaries):
    return await build(device, binaries)


@pytest_asyncio.fixture(params=LANGUAGES)
async def any_module(device, binaries, request):
    return await build(device, binaries, request.param)


@pytest_asyncio.fixture
async def counter(device):
    return await device.zeros(1, np.int32)


async def value_of(device, counter):
    return (await device.to_host(counter)).item()


async def everything(pipe):
    """Receive until the pipe is closed, and return all the items."""
    parts = [np.empty(0, pipe.dtype)]
    with pytest.raises(aioze.ClosedError, match="pipe is closed"):
        while True:
            parts.append(await pipe.receive_many())
    return np.concatenate(parts)


def assert_complete_and_in_order(items, workers, each):
    """A stable sort by work-item leaves each one's items in the order in which they came."""
    by_worker = items[np.argsort(items // each, kind="stable")]
    assert np.array_equal(by_worker, np.arange(workers * each))


# On every device


async def test_a_pipe_takes_exactly_its_capacity_from_many_work_items(device, any_module, counter):
    pipe = await device.pipe(np.int32, 300)
    for turn in range(1, 4):  # The slots and the tickets both wrap around.
        await device.launch(any_module["offer"], 4096, pipe, turn << 16, counter)
        assert await value_of(device, counter) == 300 * turn
        items = [await pipe.receive() for _ in range(300)]
        assert type(items[0]) is np.int32
        assert len(set(items)) == 300 and {item >> 16 for item in items} == {turn}
    await pipe.aclose()
    assert [item async for item in pipe] == []


async def test_launches_of_one_pipe_keep_their_order(device, module):
    pipe = await device.pipe(np.int32, 64)
    gate = Gate(device, held := await device.zeros(1, np.int32))
    first = device.launch(module["offer"], 1, pipe, 0, held)
    for number in range(1, 20):
        device.launch(module["offer"], 1, pipe, number, await device.zeros(1, np.int32))
    device.launch(module["finish"], 1, pipe)
    receiver = asyncio.create_task(everything(pipe))
    await turns()
    assert not (first.done() or receiver.done())
    gate.open()
    assert (await receiver).tolist() == list(range(20))


async def test_records_and_bytes(device, any_module):
    hit = np.dtype([("index", "i4"), ("half", "f4"), ("parts", "i2", 4)])
    hits, small = await device.pipe(hit, 200), await device.pipe(np.uint8, 200)
    await device.launch(any_module["records"], 200, hits, small)
    for pipe in hits, small:
        await pipe.aclose()
    got = np.sort(await everything(hits), order="index")
    assert got["half"].tolist() == [n / 2 for n in range(200)]
    assert got["parts"].tolist() == [[1, 2, 3, -n] for n in range(200)]
    assert sorted(await everything(small)) == list(range(200))


async def test_a_failed_launch_breaks_the_pipe_after_its_items(device, module, counter):
    pipe, event = await device.pipe(np.int32, 8), device.event()
    device.launch(module["offer"], 1, pipe, 5, counter)
    device.launch(module["offer"], 1, pipe, 6, counter, after=[event])
    assert await pipe.receive() == 5
    waiting = asyncio.create_task(pipe.receive())
    await turns()
    event.fail(BoomError())
    with pytest.raises(aioze.DependencyError) as caught:
        await waiting
    assert type(caught.value.__cause__) is BoomError
    with pytest.raises(aioze.DependencyError):
        await anext(pipe)
    with pytest.raises(aioze.ClosedError, match=r"argument 0 .*pipe is closed"):
        device.launch(module["offer"], 1, pipe, 7, counter)
    await device.drain()  # The receiver has seen the failure, so nothing reports it.


async def test_replays_write_to_the_pipe_and_recording_does_not(device, module, counter):
    pipe, graph = await device.pipe(np.int32, 8), device.graph()
    graph.launch(module["offer"], 1, pipe, 1, counter)
    graph.launch(module["offer"], 1, pipe, 2, counter)
    assert "n0 -> n1" in graph.to_dot()
    for _ in range(4):
        graph.replay()
        assert [await pipe.receive(), await pipe.receive()] == [1, 2]
    await pipe.aclose()
    assert [item async for item in pipe] == []
    with pytest.raises(aioze.ClosedError, match="pipe is closed"):
        graph.replay()


async def test_without_live_pipes_items_come_at_the_end_and_nothing_waits(device, module, counter):
    if device.info.has("live_pipes"):
        assert (await device.pipe(np.int32, 4, to="device")).capacity == 4
        return
    with pytest.raises(aioze.UnsupportedError, match="live_pipes"):
        await device.pipe(np.int32, 4, to="device")
    pipe = await device.pipe(np.int32, 4)
    launch = device.launch(module["produce"], 1, pipe, 10, counter)
    assert await pipe.receive() == 0 and launch.done()
    assert (await pipe.receive_many()).tolist() == [1, 2, 3]
    with pytest.raises(aioze.UnsupportedError, match=r"live_pipes.*try_write"):
        await pipe.receive()


# Whatever the device's shape


@pytest.mark.once
async def test_a_kernels_mistake_is_raised_by_the_pipe(device, any_module, counter):
    wide = await device.pipe(np.int64, 4)
    await device.launch(any_module["produce"], 1, wide, 1, counter)
    with pytest.raises(TypeError, match="another size, 4 bytes"):
        await wide.receive()
    await wide.aclose()
    backwards = await device.pipe(np.int32, 4)
    await device.launch(any_module["peek"], 1, backwards, await device.zeros(2, np.int32), 10**6)
    with pytest.raises(TypeError, match="wrong way"):
        await backwards.aclose()
    assert await value_of(device, counter) == 0


@pytest.mark.once
async def test_wrong_arguments(device, module, counter):
    for error, text, args, options in [
        (ValueError, "capacity is at least 1", ("i4", 0), {}),
        (ValueError, "capacity is at most", ("i4", 2**40), {}),
        (TypeError, "capacity is an int", ("i4", 1.5), {}),
        (TypeError, "object", (object, 4), {}),
        (TypeError, "byte order", (">i4", 4), {}),
        (ValueError, "1 to 65536 bytes", ("V0", 4), {}),
        (ValueError, "'host' or 'device'", ("i4", 4), {"to": "gpu"}),
    ]:
        with pytest.raises(error, match=text):
            await device.pipe(*args, **options)
    pipe = await device.pipe(np.int32, 4)
    assert (repr(pipe), pipe.dtype) == ("<aioze.Pipe of 4 int32 to the host>", np.int32)
    with pytest.raises(TypeError, match="to='device'"):
        await pipe.send(1)
    with pytest.raises(ValueError, match="most is at least 1"):
        await pipe.receive_many(0)
    with pytest.raises(TypeError, match="takes a Pipe, not a Buffer"):
        device.launch(module["finish"], 1, counter)
    with pytest.raises(TypeError, match="declare the parameter as aioze_pipe"):
        device.launch(module["add"], 1, pipe, 1)
    with pytest.raises(TypeError, match="an integer, not Pipe"):
        device.launch(module["add"], 1, counter, pipe)
    with pytest.raises(TypeError, match="pickled"):
        pickle.dumps(pipe)
    with pytest.raises(RuntimeError, match="event loop"):
        await asyncio.to_thread(asyncio.run, pipe.receive())
    async with aioze.open_device() as other:
        with pytest.raises(ValueError, match="pipe of another device"):
            device.launch(module["finish"], 1, await other.pipe(np.int32, 4))


@pytest.mark.once
async def test_items_outlast_the_device_and_memory_goes_with_the_pipe(binaries):
    async with aioze.open_device() as device:
        module, counter = await build(device, binaries), await device.zeros(1, np.int32)
        used = device.stats().bytes_in_use
        launch = device.launch(module["offer"], 1, await device.pipe(np.int32, 999), 0, counter)
        await launch
        await until(lambda: device.stats().bytes_in_use == used)
        pipe, idle = await device.pipe(np.int32, 8), await device.pipe(np.int32, 8)
        await device.launch(module["produce"], 1, pipe, 3, counter)
        waiting = asyncio.create_task(idle.receive())
        await turns()
    with pytest.raises(aioze.ClosedError, match="device is closed"):
        await waiting
    assert [item async for item in pipe] == [0, 1, 2]


@pytest.mark.once
@pytest.mark.cpu_driver
async def test_a_lost_device_fails_those_who_wait(driver, binaries):
    async with aioze.open_device() as device:
        module, pipes = await build(device, binaries), [await device.pipe("i4", 8) for _ in "ab"]
        driver.hang()
        device.launch(module["finish"], 1, pipes[0])
        for waiting in [asyncio.create_task(pipe.receive()) for pipe in pipes]:
            with pytest.raises(aioze.DeviceLostError):
                await waiting


@pytest.mark.once
async def test_a_host_task_cannot_wait_for_a_launch_behind_it(device, module, counter):
    pipe, submitted = await device.pipe(np.int32, 8), asyncio.Event()

    async def task(counter):
        await submitted.wait()
        with pytest.raises(RuntimeError, match="would wait for the host task"):
            await pipe.receive()

    first = device.call(task, counter)
    device.launch(module["offer"], 1, pipe, 4, counter)
    submitted.set()
    await first
    assert await pipe.receive() == 4


@pytest.mark.once
async def test_a_trace_shows_the_launch(binaries, tmp_path):
    async with aioze.open_device(profile=True) as device:
        module, pipe = await build(device, binaries), await device.pipe(np.int32, 4)
        with aioze.tracing.Trace(device) as trace:
            await device.launch(module["finish"], 1, pipe)
    trace.save_svg(tmp_path / "trace.svg")
    assert "<title>launch finish" in (tmp_path / "trace.svg").read_text()


@pytest.mark.once
async def test_the_header_counts_in_the_cache_and_is_found_through_another(
    device, monkeypatch, tmp_path
):
    (tmp_path / "mine.h").write_text("#include <aioze/pipe.h>\n")
    monkeypatch.setattr(headers, "FOLDER", shutil.copytree(headers.FOLDER, tmp_path / "with space"))
    source, options = '#include "mine.h"\nkernel void k(aioze_pipe p) {}', [f"-I{tmp_path}"]
    await device.compile(source, options=[*options, "-cl-std=CL1.2"])
    with (headers.FOLDER / "aioze" / "pipe.h").open("a") as header:
        header.write("#error a newer header\n")
    with pytest.raises(aioze.BuildError, match="a newer header"):
        await device.compile(source, options=[*options, "-cl-std=CL1.2"])
    assert headers.with_bundled("kernel void k() {}", []) == []


# Live pipes


@live
@pytest.mark.parametrize(
    ("workers", "each", "capacity"), [(1, 20_000, 1000), (64, 8, 3), (MANY_WORK_ITEMS, 16, 4096)]
)
async def test_no_item_is_lost_doubled_or_reordered(
    device, any_module, counter, workers, each, capacity
):
    pipe = await device.pipe(np.int32, capacity)
    launch = device.launch(any_module["produce"], workers, pipe, each, counter)
    device.call(pipe.aclose, after=[launch])
    assert_complete_and_in_order(await everything(pipe), workers, each)


@live
@pytest.mark.parametrize(("workers", "capacity"), [(1, 5), (64, 7), (MANY_WORK_ITEMS // 4, 1000)])
async def test_many_work_items_read_each_item_once(device, any_module, counter, workers, capacity):
    pipe, sent = await device.pipe(np.int32, capacity, to="device"), np.arange(1, 2001, dtype="i4")
    rows = await device.zeros((workers, sent.size + 1), np.int32)
    device.launch(any_module["consume"], workers, pipe, rows, sent.size + 1, counter)
    await pipe.send_many(sent[:-3])
    await pipe.send_many([1998, 1999])
    await pipe.send(2000)
    await pipe.aclose()
    got = await device.to_host(rows)
    assert np.array_equal(np.sort(got[got > 0]), sent)
    assert ((np.diff(got) > 0) | (got[:, 1:] == 0)).all()
    assert await value_of(device, counter) == workers


@live
@pytest.mark.parametrize("ending", ["aclose", "dropping", "the device"])
async def test_a_full_pipe_pushes_back_until_it_is_closed(binaries, ending):
    async with aioze.open_device() as device:
        module, pipe = await build(device, binaries), await device.pipe(np.int32, 5)
        written = await device.zeros(1, np.int32, kind="host")
        count = written.numpy()
        launch = device.launch(module["produce"], 1, pipe, 100, written)
        assert [await pipe.receive(), await pipe.receive()] == [0, 1]
        await until(lambda: count[0] == 7)
        await device.to_host(await device.zeros(4, np.int32))
        assert count[0] == 7 and not launch.done()
        with anyio.fail_after(4):  # The kernel's own patience is longer.
            if ending == "dropping":
                del pipe
                await launch
                return
            await (pipe if ending == "aclose" else device).aclose()
            await launch
    assert [item async for item in pipe] == [2, 3, 4, 5, 6]


@live
async def test_closing_in_mid_stream_loses_nothing_that_went_in(device, any_module, counter):
    pipe = await device.pipe(np.int32, 500)
    device.launch(any_module["produce"], 64, pipe, 100_000, counter)
    first = [await pipe.receive_many() for _ in range(5)]
    await pipe.aclose()
    items = np.concatenate([*first, await everything(pipe)])
    assert len(np.unique(items)) == len(items) == await value_of(device, counter) < 6_400_000


@live
async def test_a_kernel_answers_while_it_runs_and_may_close_its_output(device, any_module):
    questions, answers = await device.pipe("i4", 2, to="device"), await device.pipe("i4", 2)
    launch = device.launch(any_module["square"], 1, questions, answers)
    for number in range(1, 150):
        await questions.send(number)
        assert await answers.receive() == number**2
    await questions.send_many([12, 0])
    assert [item async for item in answers] == [144] and not launch.done()
    await questions.aclose()
    await launch
    with pytest.raises(aioze.ClosedError, match="pipe is closed"):
        await questions.send(1)


@live
async def test_unrelated_commands_pass_waiting_kernels(device, module):
    printing = await device.compile("global int n; kernel void first_lane() { n++; }")
    pairs = [(await device.pipe("i4", 2, to="device"), await device.pipe("i4", 2)) for _ in "ab"]
    buffers = [await device.zeros(64, np.int32) for _ in range(12)]
    large = np.arange(1 << 20)
    for _ in range(3):  # Now the kernel is known to be tiny, and could share a lane.
        async with await device.pipe("i4", 2, to="device") as empty:
            pass
        await device.launch(module["square"], 1, empty, pairs[0][1])
    launches = [device.launch(module["square"], 1, *pair) for pair in pairs]
    for _ in range(5):
        await aioze.gather(*(device.launch(module["add"], 64, x, 1) for x in buffers))
        await device.launch(printing["first_lane"], 1)
    assert (await device.to_host(buffers[-1]) == 5).all()
    assert np.array_equal(await device.to_host(await device.from_host(large)), large)
    for (questions, answers), launch in zip(pairs, launches, strict=True):
        await questions.send(3)
        assert await answers.receive() == 9 and not launch.done()
        await questions.aclose()


@live
@pytest.mark.parametrize(("waiting", "passing"), [("normal", "high"), ("high", "normal")])
async def test_kernels_of_another_priority_pass_a_waiting_one(device, module, waiting, passing):
    """Each of the two takes the second lane of its priority."""
    ends = []
    for priority in waiting, passing:
        questions, answers = await device.pipe("i4", 2, to="device"), await device.pipe("i4", 2)
        launch = device.queue(priority=priority).launch(module["square"], 1, questions, answers)
        await questions.send(3)
        assert await answers.receive() == 9
        ends.append((questions, launch))
    for questions, launch in ends:
        assert not launch.done()
        await questions.aclose()


@live
async def test_frees_and_loads_hold_up_neither_the_loop_nor_a_launch(device, binaries):
    module = await build(device, binaries, "cuda" if ON_NVIDIA else "opencl")
    binary, x = await module.native_binary(), await device.zeros(64, np.int32)
    spare = await device.load(binary)
    for kind in "device", "host":
        (await device.empty(1 << 20, np.uint8, kind=kind)).free()
    questions, answers = await device.pipe("i4", 2, to="device"), await device.pipe("i4", 2)
    launch = device.launch(module["square"], 1, questions, answers)
    await questions.send(1)
    await answers.receive()
    spare.unload()
    others = asyncio.gather(device.trim(), device.load(binary))
    for number in range(2, 30):
        await asyncio.sleep(0.002)  # Nothing tells when the other threads are inside the driver.
        await device.launch(module["add"], 64, x, 1)
        await questions.send(number)
        assert await answers.receive() == number**2 and not launch.done()
    await questions.aclose()
    await others


@live
async def test_reads_that_give_up_and_items_that_were_sent_ahead(device, any_module):
    pipe, out = await device.pipe("i4", 3, to="device"), await device.pipe("i4", 1)
    found = await device.zeros(2, np.int32)

    async def peek(microseconds):
        device.launch(any_module["peek"], 1, pipe, found, microseconds)
        return (await device.to_host(found)).tolist()

    assert [await peek(0), await peek(2000)] == [[0, -1], [0, -1]]
    await pipe.send_many([7, 8, 9])
    fourth = asyncio.create_task(pipe.send(10))
    await turns()
    assert not fourth.done()
    assert await peek(0) == [1, 7]
    await fourth
    await pipe.aclose()
    await device.launch(any_module["unbounded"], 1, pipe, out)
    assert [await out.receive(), await peek(0), await peek(1)] == [8, [1, 9], [1, 10]]


@live
async def test_items_of_an_odd_size_and_shape(device, any_module):
    dtype = np.dtype((np.uint8, 7))
    into, out = await device.pipe(dtype, 10, to="device"), await device.pipe(dtype, 6)
    sent = np.random.default_rng(1).integers(0, 256, (300, 14), np.uint8)[:, ::2]
    device.call(out.aclose, after=[device.launch(any_module["relay_odd"], 1, into, out)])
    received = asyncio.create_task(everything(out))
    await into.send_many(sent[:-1])
    await into.send(sent[-1].tolist())
    for error, text, sending in [
        (ValueError, r"shape \(7,\), not \(\)", into.send(1)),
        (OverflowError, "256", into.send([256] * 7)),
        (TypeError, "does not suit", into.send([0.5] * 7)),
        (TypeError, "takes uint8, not int64", into.send_many(np.zeros((2, 7), np.int64))),
        (ValueError, "rows of the shape", into.send_many(np.zeros(7, np.uint8))),
        (TypeError, "to='host'", into.receive()),
    ]:
        with pytest.raises(error, match=text):
            await sending
    await into.aclose()
    assert np.array_equal(await received, sent)


@live
async def test_many_tasks_share_the_items_and_cancelling_loses_none(device, module, counter):
    pipe, got = await device.pipe(np.int32, 16), []
    device.call(pipe.aclose, after=[device.launch(module["produce"], 1, pipe, 3000, counter)])

    async def receiver():
        async for item in pipe:
            got.append(item)

    while len(got) < 1000:
        tasks = [asyncio.create_task(receiver()) for _ in range(3)]
        await turns(3)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    await asyncio.gather(*(receiver() for _ in range(5)))
    assert got == list(range(3000))


@live
async def test_a_sleeping_receiver_gets_what_another_one_left(device, module):
    into, out = await device.pipe("i4", 4, to="device"), await device.pipe("i4", 4)
    device.launch(module["square"], 1, into, out)
    await into.send(1)
    await out.receive()
    sleeper = asyncio.create_task(out.receive())
    await until(lambda: out._channel._sleepers)
    slots = out._channel.slots
    into._channel.slots.write(np.int32([2, 3]))  # The loop gets no turn until both answers are in.
    wait_until(lambda: slots._is_stamped(slots._next + 1))
    with anyio.fail_after(4):
        assert {await out.receive(), await sleeper} == {4, 9}
    await into.aclose()


@live
async def test_under_trio(binaries):
    async def main():
        async with aioze.open_device() as device:
            module = await build(device, binaries)
            into, out = await device.pipe("i4", 4, to="device"), await device.pipe("i4", 4)
            device.launch(module["square"], 1, into, out)
            with anyio.move_on_after(0.01):
                await out.receive()
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(into.send_many, range(40, -1, -1))
                return [item async for item in out]

    squares = await asyncio.to_thread(anyio.run, main, backend="trio")
    assert squares == [n * n for n in range(40, 0, -1)]


@live
async def test_in_blocking_mode():
    def main():
        with aioze.blocking.open_device() as device:
            square = device.compile(SOURCE)["square"]
            with device.pipe("i4", 4, to="device") as into, device.pipe("i4", 4) as out:
                assert repr(out) == "<aioze.blocking.Pipe of 4 int32 to the host>"
                device.queue(discard=True).launch(square, 1, into, out)
                into.send(5)
                assert out.receive_many().tolist() == [25]
                sender = threading.Thread(target=into.send_many, args=[range(20, -1, -1)])
                sender.start()
                squares = list(out)
                sender.join()
                return squares

    assert await asyncio.to_thread(main) == [n * n for n in range(20, 0, -1)]
    gc.collect()


@pytest.mark.once
@pytest.mark.cpu_driver
@pytest.mark.unsanitized
async def test_the_bridge_puts_off_a_free_until_the_pipe_is_closed(on_stand_in):  # noqa: F811
    assert on_stand_in("""
        async with aioze.open_device("cuda:0") as device, aioze.open_device("cuda:1") as other:
            pipe = await device.pipe("i4", 4)
            pipe._channel.note_start()
            for each in device, other:
                (await each.empty(1 << 20, "u1")).free()
            trimming = asyncio.create_task(device.trim())
            print(await other.trim() >= 1 << 20)
            await round_trip(device)
            print(trimming.done())
            await pipe.aclose()
            print(await trimming >= 1 << 20)
    """) == ["True", "False", "True"]


ABANDONING = f"""
    import time, warnings
    warnings.simplefilter("ignore", ResourceWarning)

    async def main():
        global device, pipe, written
        device = await aioze.open_device()
        module = await device.compile({SOURCE!r})
        pipe, counter = await device.pipe("i4", 4), await device.zeros(1, "i4", kind="host")
        written = counter.numpy()
        device.launch(module["produce"], 1, pipe, 100, counter)
        return await pipe.receive()

    print(asyncio.run(main()))
"""


@live
async def test_a_loop_that_ends_lets_a_waiting_kernel_end():
    script = ABANDONING + "    print(device._lifetime._released.wait(4), written[0] <= 5)"
    assert run_script(script).split() == ["0", "True", "True"]


@live
async def test_an_exit_lets_a_waiting_kernel_end(device, module, tmp_path):
    (tmp_path / "module").write_bytes(await module.native_binary())
    script = """
        import time, warnings
        from aioze._discovery.drivers import exit_hooks
        warnings.simplefilter("ignore", ResourceWarning)

        device = aioze.blocking.open_device()
        pipe, rows = device.pipe("i4", 1, to="device"), device.zeros(9, "i4")
        closed = device.zeros(1, "i4", kind="host")
        consume = device.load("module")["consume"]
        device.queue(discard=True).launch(consume, 1, pipe, rows, 9, closed)
        pipe.send_many([1, 2])

        @exit_hooks.append
        def look(count=closed.numpy()):
            deadline = time.monotonic() + 4
            while not count[0] and time.monotonic() < deadline:
                time.sleep(0.001)
            print(count[0])
    """
    assert run_script(script, tmp_path) == "1"


@live
@pytest.mark.cpu_driver
async def test_on_pocl(tmp_path):
    require(find_library("pocl"), "PoCL (pocl-opencl-icd)")
    source = SOURCE.partition("KERNEL void offer")[0]
    script = ABANDONING.replace(repr(SOURCE), repr(source)).replace(
        "return await pipe.receive()",
        "async with device: return sum([await pipe.receive() for _ in range(100)])",
    )
    settings = {"AIOZE_OPENCL_RUNTIME": "libpocl.so.2", "POCL_CACHE_DIR": str(tmp_path)}
    assert run_script(script, **settings) == "4950"
