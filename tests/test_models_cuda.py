"""What only an NVIDIA GPU shows of `enqueue` and of models. test_models.py runs there too."""

import asyncio
import threading

import numpy as np
import pytest
import pytest_asyncio
from support import PATIENCE, BoomError, until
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
