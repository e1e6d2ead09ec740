"""`enqueue` on any device, and on the stand-in for NVIDIA's driver."""

import threading

import numpy as np
import pytest
from native.test_two_gpus import run  # noqa: F401
from support import BoomError, Gate, boom, turns

import aioze


def double(source, target):
    np.multiply(np.from_dlpack(source), 2, out=np.from_dlpack(target))
    return threading.current_thread()


@pytest.mark.asyncio
async def test_a_chain_takes_one_await(device):
    x, y = [await device.zeros(4, np.int64, kind="host") for _ in range(2)]
    gate = Gate(device, x)
    device.memcpy(x, np.arange(4))
    doubling = device.enqueue(double, x.readonly(), y)
    download = device.to_host(y)
    x.free()
    await turns()
    assert not doubling.done()
    gate.open()
    assert (await download).tolist() == [0, 2, 4, 6]
    assert doubling.result() is not threading.current_thread()


@pytest.mark.asyncio
async def test_an_exception_fails_only_what_depends_on_it(device):
    x, y = [await device.zeros(4, np.int64) for _ in range(2)]
    failing = device.enqueue(boom, x.readonly(), y)
    reader = device.to_host(y)
    with pytest.raises(BoomError):
        await failing
    with pytest.raises(aioze.DependencyError, match="BoomError"):
        await reader
    assert not (await device.to_host(x)).any()


@pytest.mark.asyncio
async def test_it_takes_only_a_plain_function(device):
    with pytest.raises(TypeError, match="enqueue takes a function, not int"):
        device.enqueue(1)
    with pytest.raises(TypeError, match="plain function"):
        device.enqueue(turns)
    with pytest.raises(TypeError, match="plain function"):
        await device.enqueue(lambda: turns())


@pytest.mark.asyncio
@pytest.mark.cpu_driver
async def test_there_is_no_stream_off_nvidia_or_outside_the_function(device):
    with pytest.raises(aioze.UnsupportedError, match="no CUDA stream"):
        await device.enqueue(aioze.current_stream)
    with pytest.raises(RuntimeError, match="only inside"):
        await device.call(aioze.current_stream)


def test_in_a_graph_and_in_blocking_mode():
    with aioze.blocking.open_device() as device:
        x, y = [device.from_host(np.arange(2), kind="host") for _ in range(2)]
        assert device.queue().enqueue(divmod, 7, 2) == (3, 1)
        graph = device.graph()
        node = graph.enqueue(double, x.readonly(), y)
        graph.memcpy(x, y)
        graph.replay()
        graph.replay()
        assert device.to_host(x).tolist() == [0, 4]
        assert "enqueue double" in graph.to_dot()
        node.update(len, "abc")
        graph.replay()
        assert node.result() == 3


@pytest.mark.once
@pytest.mark.cpu_driver
@pytest.mark.unsanitized
@pytest.mark.parametrize("fails", [False, True])
def test_on_nvidia_it_ends_with_the_work_of_its_stream(run, fails):  # noqa: F811
    assert run(f"""
        def work(x):
            version, stream = aioze.current_stream().__cuda_stream__()
            print(version, stream > 2, cuda.current_gpu())
            flag("busy").value = 1
            if {fails}:
                raise KeyError
            return "result"

        async with aioze.open_device("cuda:1", profile=True) as device:
            x = await round_trip(device)
            with aioze.tracing.Trace(device):
                first, second = device.enqueue(work, x), device.to_host(x)
                while not (flag("waiters").value or first._command.number >= 0):
                    assert not first.done()
                    await asyncio.sleep(0.001)
                await device.call(int)
                print(first.done(), second.done(), first.withdraw())
                flag("busy").value = 0
                waits = first.wait(), second.wait()
                for each in await asyncio.gather(*waits, return_exceptions=True):
                    print(type(each).__name__)
            times = first.profile()
            assert times.submitted <= times.started <= times.ended
    """) == ["0", "True", "1", "False", "False", "False"] + (
        ["KeyError", "DependencyError"] if fails else ["str", "ndarray"]
    )


@pytest.mark.once
@pytest.mark.cpu_driver
@pytest.mark.unsanitized
def test_on_nvidia_only_device_memory_lets_it_run_ahead(run):  # noqa: F811
    assert run("""
        streams = []

        def work(*args):
            streams.append(aioze.current_stream())

        async with aioze.open_device("cuda", lists="immediate") as device:
            x, pinned = await round_trip(device), await round_trip(device, "host")
            await device.enqueue(int)
            flag("busy").value = 1
            filling = device.fill(x, 0)
            waiting = [device.enqueue(work, *args, after=[filling]) for args in ([], [pinned])]
            chain = [device.enqueue(work, x) for _ in range(3)]
            while chain[-1]._command.number < 0:
                await asyncio.sleep(0.001)
            print(len(streams), len(set(streams)), any(each.done() for each in (filling, *chain)))
            print(chain[0].withdraw(), waiting.pop().withdraw())
            flag("busy").value = 0
            await aioze.gather(*chain, *waiting)
            print(len(streams))
    """) == ["3", "1", "False", "False", "True", "4"]


@pytest.mark.once
@pytest.mark.cpu_driver
@pytest.mark.unsanitized
def test_running_ahead_makes_a_consumers_own_stream_wait(run):  # noqa: F811
    assert run("""
        from aioze._memory.cuda import Gpu

        def export(x):
            own, follow, waiting = aioze.current_stream().__cuda_stream__()[1], Gpu.follow, []
            Gpu.follow = lambda gpu, stream, event: waiting.append(stream)
            for stream in own, -1, None, 4096:
                x.__dlpack__(stream=stream)
            Gpu.follow = follow
            print(*waiting, {own: "own", None: "none"}[x.__cuda_array_interface__["stream"]])
            flag("busy").value = 0

        async with aioze.open_device("cuda", lists="immediate") as device:
            x = await round_trip(device)
            await device.enqueue(export, x)
            flag("busy").value = 1
            device.fill(x, 0)
            await device.enqueue(export, x)
    """) == ["none", "1", "4096", "own"]


@pytest.mark.once
@pytest.mark.cpu_driver
@pytest.mark.unsanitized
def test_it_does_not_run_ahead_of_another_device_or_into_a_stalled_driver(run):  # noqa: F811
    assert run("""
        import threading

        def runs_ahead(*args, **options):
            return device.enqueue(id, *args, **options)._command.state.name == "RUNNING"

        async with (
            aioze.open_device("cuda:0", lists="immediate") as device,
            aioze.open_device("cuda:1", lists="immediate") as other,
        ):
            x, theirs, more = [await round_trip(each) for each in (device, other, other)]
            await device.memcpy(theirs, more)
            fill, copy = lambda: device.fill(x, 0), lambda: device.memcpy(theirs, more)
            for argument, dependency in (x, fill), (theirs, fill), (x, copy):
                await device.enqueue(int)
                flag("busy").value = 1
                print(runs_ahead(argument, after=[dependency()]))
                flag("busy").value = 0
                await device.drain()

            (await device.empty(64 << 20, "u1")).free()
            flag("slow_frees").value = 1
            trimming = asyncio.create_task(device.trim())
            flag("busy").value = 1
            device.fill(x, 0)
            while not flag("freeing").value:
                await asyncio.sleep(0)
            print(runs_ahead(x), flag("stalled").value == threading.get_native_id())
            flag("slow_frees").value = flag("busy").value = 0
            await trimming
    """) == ["True", "False", "False", "False", "False"]
