"""What only an NVIDIA GPU shows of `enqueue` and of models. test_models.py runs there too."""

import asyncio
import threading

import numpy as np
import pytest
import pytest_asyncio
from support import PATIENCE, BoomError, until, wait_until
from test_interop_cuda import SPIN, load

import aioze

pytestmark = [
    pytest.mark.asyncio,
    pytest.mark.gpu,
    pytest.mark.once,
    pytest.mark.filterwarnings("default"),
]

ROWS = np.arange(24, dtype=np.float32).reshape(8, 3)


@pytest.fixture(params=["torch", "cupy"])
def library(request):
    return load(request.param)


@pytest_asyncio.fixture
async def brake(device):
    """A function that holds up CuPy's current stream, and the array whose 1 lets it go on."""
    kernel = load("cupy").RawKernel(SPIN, "spin")
    kernel.compile()
    opened = await device.zeros(1, np.int32, kind="host")
    address, flag = np.uint64(opened.address), opened.numpy()
    yield lambda: kernel((1,), (1,), (address,)), flag
    flag[0] = 1
    await device.drain()


async def test_both_libraries_have_the_stream(device):
    torch, cupy = load("torch"), load("cupy")

    def streams():
        ours = aioze.current_stream().__cuda_stream__()[1]
        return {ours, torch.cuda.current_stream().cuda_stream, cupy.cuda.get_current_stream().ptr}

    (stream,) = await device.enqueue(streams)
    assert stream > 2
    assert await device.call(lambda: torch.cuda.current_stream().cuda_stream) == 0


async def test_functions_that_run_together_have_a_stream_each(device):
    meeting = threading.Barrier(12)

    def stream():
        meeting.wait(PATIENCE)
        return aioze.current_stream().__cuda_stream__()

    assert len(set(await aioze.gather(*(device.enqueue(stream) for _ in range(12))))) == 12


@pytest.mark.parametrize("fails", [False, True])
async def test_the_operation_outlasts_the_work(device, library, brake, fails):
    hold, flag = brake
    x, queued = await device.zeros(4, np.int32), threading.Event()

    def bump(x):
        view = library.from_dlpack(x)
        view += 1

    def work(x):
        hold()
        bump(x)
        queued.set()
        if fails:
            raise BoomError

    await device.enqueue(bump, x)  # Loading a kernel for the first time may wait for the device.
    operation, download = device.enqueue(work, x), device.to_host(x)
    await until(queued.is_set)
    await device.call(int)
    assert not operation.done() and not download.done()
    flag[0] = 1
    if fails:
        with pytest.raises(BoomError):
            await operation
        with pytest.raises(aioze.DependencyError):
            await download
    else:
        assert (await download).tolist() == [2] * 4


async def test_the_work_follows_the_default_stream(device, brake):
    cupy, (hold, flag) = load("cupy"), brake
    weights = cupy.zeros(4, np.int32)
    await device.enqueue(weights.copy)
    weights.fill(7)
    hold()
    weights.fill(1)
    queued = threading.Event()
    copying = device.enqueue(lambda: (weights.copy(), queued.set())[0])
    await until(queued.is_set)
    flag[0] = 1
    assert (await copying).tolist() == [1] * 4


async def test_a_replay_runs_no_python_and_sees_no_other_request(device, library):
    calls = []

    def total(x):
        calls.append(len(x))
        return x * 0 + x.sum()

    model = await device.capture(total, ROWS, library=library.__name__, batch_sizes=(2, 8))
    assert model.recorded and set(calls) == {2, 8}
    calls.clear()
    for rows in [8] * 4 + [3] * 4:
        assert (await device.apply(model, ROWS[:rows]) == ROWS[:rows].sum()).all()
    assert calls == []


async def test_a_function_that_waits_for_the_device_is_called_each_time(device, library):
    name = library.__name__
    with pytest.warns(RuntimeWarning, match="cannot be recorded"):
        model = await device.capture(lambda x: x * x.max().item(), ROWS, library=name)
    assert not model.recorded
    x, y = await device.from_host(ROWS + 1), await device.empty(ROWS.shape, np.float32)
    device.apply(model, x[::-1], out=y)
    np.testing.assert_array_equal(await device.to_host(y), (ROWS + 1)[::-1] * 24)
    np.testing.assert_array_equal(await device.apply(model, ROWS), ROWS * 23)
    # The failed capture has left the library sound.
    assert (await device.capture(lambda x: x + 1, ROWS, library=name)).recorded
    if name == "torch":
        assert library.rand(4, device="cuda").max().item() < 1
        library.cuda.empty_cache()


async def test_capturing_disturbs_no_request_in_flight(device):
    torch = load("torch")
    weights = torch.eye(512, device="cuda")
    data = np.ones((64, 512), np.float32)
    serving = await device.capture(lambda x: x @ weights, data)

    async def client(number):
        while not capturing.done():
            assert (await device.apply(serving, data * number) == number).all()

    capturing = asyncio.create_task(
        device.capture(lambda x: x @ weights + 1, data, batch_sizes=range(1, 17))
    )
    await asyncio.gather(*map(client, range(8)))
    assert (await capturing).recorded


async def test_a_function_is_called_while_its_dependencies_run(device, library, kernels):
    x, flags = await device.zeros(4, np.int64), await device.zeros(3, np.int32, kind="host")
    flag, streams = flags.numpy(), []

    def push_two(x):
        view = library.from_dlpack(x)
        view *= 10
        view += 2
        streams.append(aioze.current_stream())

    # Loading a kernel for the first time may wait for the device.
    await device.enqueue(push_two, x)
    held = device.launch(kernels["spin"], 1, flags, np.int64(1 << 24))
    try:
        pushing = device.launch(kernels["push"], 4, x, 1, after=[held])
        device.enqueue(push_two, x)
        last = device.enqueue(push_two, x)
        with_host_memory = device.enqueue(lambda x, _: push_two(x), x, np.zeros(1))
        await until(lambda: len(streams) == 3 and last._command.number >= 0)
        assert not pushing.done() and not last.done() and streams[1] is streams[2]
    finally:
        flag[0] = 1
    await with_host_memory
    assert (await device.to_host(x)).tolist() == [21222] * 4


async def test_triton_follows_the_stream(device, brake):
    torch, triton, (hold, flag) = load("torch"), load("triton"), brake
    globals()["tl"] = tl = load("triton.language")  # Triton looks names up in the module.

    @triton.jit
    def add_one(x, y, width: tl.constexpr):
        at = tl.arange(0, width)
        tl.store(y + at, tl.load(x + at) + 1)

    def work(x, y):
        add_one[(1,)](torch.from_dlpack(x), torch.from_dlpack(y), 8)

    x, y = [await device.zeros(8, np.float32) for _ in range(2)]
    # Loading a kernel for the first time may wait for the device.
    await device.enqueue(work, x, y)
    await device.enqueue(lambda x: torch.from_dlpack(x).fill_(0), x)
    device.enqueue(lambda x: (hold(), torch.from_dlpack(x).fill_(5)), x)
    adding = device.enqueue(work, x.readonly(), y)
    await until(lambda: adding._command.number >= 0)
    flag[0] = 1
    assert (await device.to_host(y)).tolist() == [6] * 8
    model = await device.capture(lambda x: (work(x, y := torch.empty_like(x)), y)[1], ROWS[:, 0])
    assert model.recorded and (await device.apply(model, ROWS[:, 1]) == ROWS[:, 2]).all()


async def test_a_library_that_must_be_told_the_stream(device):
    cuda, x = load("cuda.bindings.driver"), await device.zeros(1 << 24, np.int32)

    def fill(x):
        stream = aioze.current_stream().__cuda_stream__()[1]
        return cuda.cuMemsetD32Async(x.address, 7, x.size, stream)

    device.fill(x, 1)
    filling = device.enqueue(fill, x)
    assert (await device.to_host(x) == 7).all() and filling.result() == (0,)


async def test_a_replay_sees_weights_that_the_default_stream_is_changing(device, brake):
    cupy, (hold, flag) = load("cupy"), brake
    weights = cupy.zeros(3, np.float32)
    weights.fill(1)
    model = await device.capture(lambda x: x * weights, ROWS, library="cupy")
    hold()
    weights.fill(2)
    applying = device.apply(model, ROWS)
    await device.call(int)
    assert not applying.done()
    flag[0] = 1
    assert (await applying == ROWS * 2).all()


async def test_a_function_that_draws_random_numbers_is_called_each_time(device):
    torch = load("torch")
    with pytest.warns(RuntimeWarning, match="random numbers"):
        model = await device.capture(torch.rand_like, ROWS)
    assert (await device.apply(model, ROWS) != await device.apply(model, ROWS)).any()


async def test_a_replay_needs_no_loop(device, library):
    model = await device.capture(lambda x: x + 1, ROWS, library=library.__name__)
    x, out = await device.empty(ROWS.shape, np.float32), np.zeros_like(ROWS)
    device.memcpy(x, ROWS)
    device.apply(model, x, out=x)
    device.apply(model, x, out=out)
    wait_until(lambda: (out == ROWS + 2).all())


async def test_replays_hold_up_no_unrelated_download(device, brake):
    (hold, flag), x = brake, await device.from_host(ROWS)
    flag[0] = 1
    model = await device.capture(lambda x: (hold(), x + 1)[1], ROWS, library="cupy")
    flag[0] = 0
    replays = [device.apply(model, ROWS * n) for n in range(4)]
    assert (await device.to_host(x) == ROWS).all()
    assert not any(each.done() for each in replays)
    flag[0] = 1
    for n, result in enumerate(await aioze.gather(*replays)):
        assert (result == ROWS * n + 1).all()
