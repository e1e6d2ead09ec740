"""`capture` and `apply`. Each test of a library runs on the device that the suite is given."""

import asyncio
import gc
import importlib
import pickle
import random
import sys
import threading
import weakref
from importlib.util import find_spec

import ml_dtypes
import numpy as np
import pytest
from support import PATIENCE, BoomError, Gate, require, run_script, turns, until

import aioze
from aioze.serving import Batcher

ROWS = np.arange(24, dtype=np.float32).reshape(8, 3)


@pytest.fixture(params=["arrays", pytest.param("torch", marks=pytest.mark.once)])
def library(request):
    on_nvidia = aioze.devices()[0].id.startswith("cuda")
    name = request.param.replace("arrays", "cupy" if on_nvidia else "numpy")
    require(find_spec(name), name)
    if name not in sys.modules:
        importlib.import_module(name)
        gc.freeze()  # Or else every later test's collections would walk its objects.
    return name


def affine(x):
    return x * 2 + 1


@pytest.mark.asyncio
async def test_every_batch_up_to_the_largest(device, library):
    model = await device.capture(affine, ROWS[:1], library=library, batch_sizes=(8, 1, 4))
    assert model.recorded == device.info.id.startswith("cuda")
    results = await aioze.gather(*(device.apply(model, ROWS[:n]) for n in range(9)))
    for n, result in enumerate(results):
        np.testing.assert_array_equal(result, affine(ROWS[:n]), strict=True)


@pytest.mark.asyncio
async def test_several_inputs_and_results(device, library):
    scale = np.float32(3)
    model = await device.capture(lambda x, k: (x.T * k, x.sum(), x), ROWS, scale, library=library)
    result = await device.apply(model, ROWS[::-1], scale)
    assert type(result) is tuple
    for got, expected in zip(result, (ROWS[::-1].T * 3, ROWS.sum(), ROWS[::-1]), strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)
        assert got.flags.c_contiguous and got.flags.owndata
    outs = np.empty((3, 8), "f4"), np.empty((), "f4"), np.empty((8, 6), "f4")[:, ::2]
    assert await device.apply(model, ROWS[::-1], scale, out=outs) is None
    assert all(map(np.array_equal, outs, result))


@pytest.mark.asyncio
@pytest.mark.parametrize("kind", ["device", "host", "shared"])
async def test_buffers_in_any_layout_keep_the_order_of_commands(device, library, kind):
    x, y = [await device.zeros((8, 6), np.float32, kind=kind) for _ in range(2)]
    source, target = x[::-1, ::2], y[:, :2:-1]
    model = await device.capture(affine, source, library=library)
    if kind == "device" and device.info.type == "gpu" and not model.recorded:
        with pytest.raises(aioze.UnsupportedError, match="kind 'shared' or 'host'"):
            device.apply(model, source)
        return
    gate = Gate(device, x)
    device.memcpy(source, ROWS)
    applying = device.apply(model, source, out=target)
    device.fill(x, 0)
    x.free()
    download = device.to_host(target)
    await turns()
    assert not applying.done()
    gate.open()
    np.testing.assert_array_equal(await download, affine(ROWS))


@pytest.mark.asyncio
async def test_a_function_that_works_in_place_leaves_the_input_alone(device, library):
    def bump(x):
        x += 1
        return x

    data = ROWS.copy()
    model = await device.capture(bump, data, library=library)
    for _ in range(2):
        np.testing.assert_array_equal(await device.apply(model, data), ROWS + 1)
    np.testing.assert_array_equal(data, ROWS)
    await device.apply(model, data, out=data)
    np.testing.assert_array_equal(data, ROWS + 1)


@pytest.mark.asyncio
async def test_wrong_arguments_raise_at_the_call(device, library):
    model = await device.capture(lambda a, b: a + b, ROWS, ROWS, library=library, batch_sizes=[4])
    good, fixed = ROWS[:2], np.broadcast_to(np.float32(0), (2, 3))
    for error, text, inputs, out in [
        (ValueError, "batches of up to 4", (ROWS, ROWS), None),
        (ValueError, "batches of up to 4", (np.float32(1), good), None),
        (ValueError, r"input 1 has shape \(3, 3\)", (good, ROWS[:3]), None),
        (ValueError, r"input 0 has shape \(2, 2\)", (good[:, :2], good), None),
        (TypeError, "input 1 has dtype float64", (good, good.astype(float)), None),
        (TypeError, "takes 2 inputs, not 1", (good,), None),
        (TypeError, "input 0 must be a Buffer", (good.tolist(), good), None),
        (ValueError, r"out has shape \(4, 3\)", (good, good), np.empty((4, 3), "f4")),
        (TypeError, "out has dtype int32", (good, good), np.empty((2, 3), "i4")),
        (ValueError, "out has 0 arrays", (good, good), ()),
        (ValueError, "read-only", (good, good), fixed),
    ]:
        with pytest.raises(error, match=text):
            device.apply(model, *inputs, out=out)
    with pytest.raises(TypeError, match=r"device\.capture"):
        device.apply(affine, good)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(model)
    async with aioze.open_device() as other:
        with pytest.raises(ValueError, match="model of another device"):
            other.apply(model, good, good)
    assert device.stats().pending == 0


@pytest.mark.asyncio
async def test_capture_refuses_what_cannot_be_a_model(device, library):
    def fail(x):
        raise BoomError

    for error, text, function, examples, sizes in [
        (BoomError, None, fail, [ROWS], None),
        (TypeError, "plain function", turns, [ROWS], None),
        (TypeError, "an example", affine, [], None),
        (TypeError, "not dict", lambda x: {"y": x}, [ROWS], None),
        (TypeError, "not tuple", lambda x: (), [ROWS], None),
        (ValueError, "one row for each", lambda x: x.sum(0), [ROWS], [3, 4]),
        (ValueError, "one row for each", lambda x: x[:1], [ROWS], [1, 4]),
        (ValueError, "no first axis", affine, [np.float32(1)], [1]),
        (ValueError, "at least 1", affine, [ROWS], [0]),
        (ValueError, "from 1 to", affine, [ROWS], []),
        (TypeError, "sequence of ints", affine, [ROWS], 8),
    ]:
        with pytest.raises(error, match=text):
            await device.capture(function, *examples, library=library, batch_sizes=sizes)
    with pytest.raises(ValueError, match="not 'jax'"):
        await device.capture(affine, ROWS, library="jax")


@pytest.mark.asyncio
@pytest.mark.cpu_driver
async def test_a_library_that_is_missing_or_needs_another_device(device, monkeypatch):
    with pytest.raises(aioze.UnsupportedError, match="needs an NVIDIA GPU"):
        await device.capture(affine, ROWS, library="cupy")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(aioze.UnsupportedError, match="cannot be imported"):
        await device.capture(affine, ROWS)


@pytest.mark.asyncio
@pytest.mark.cpu_driver
async def test_a_failure_spoils_only_its_own_result(device):
    def fussy(x):
        if x[0, 0] < 0:
            raise BoomError
        return x[:, :1] if x[0, 0] > 0 else x

    model = await device.capture(fussy, ROWS, library="numpy")
    y = await device.zeros(ROWS.shape, np.float32, kind="host")
    failing, reader = device.apply(model, ROWS - 1, out=y), device.to_host(y)
    with pytest.raises(BoomError):
        await failing
    with pytest.raises(aioze.DependencyError):
        await reader
    with pytest.raises(ValueError, match=r"returned float32 \(8, 1\) in place of"):
        await device.apply(model, ROWS + 1)
    await device.apply(model, ROWS, out=y)
    np.testing.assert_array_equal(await device.to_host(y), ROWS)


@pytest.mark.asyncio
@pytest.mark.cpu_driver
async def test_four_run_at_once_and_the_rest_can_be_withdrawn(device):
    entered, opened = [], threading.Event()

    def held(x):
        if x.any():
            entered.append(int(x[0]))
            assert opened.wait(PATIENCE)
        return x

    model = await device.capture(held, np.zeros(1, int), library="numpy")
    operations = [device.apply(model, np.array([n])) for n in range(1, 8)]
    await until(lambda: len(entered) == 4)
    assert not operations[0].withdraw()
    assert operations.pop(4).withdraw()
    opened.set()
    assert np.concatenate(await aioze.gather(*operations)).tolist() == [1, 2, 3, 4, 6, 7]
    assert sorted(entered) == [1, 2, 3, 4, 6, 7]


@pytest.mark.asyncio
@pytest.mark.once
@pytest.mark.parametrize(
    ("library", "batched"), [("arrays", False), ("torch", True)], indirect=["library"]
)
async def test_cancelled_requests_corrupt_no_other(device, library, batched):
    model = await device.capture(affine, ROWS[:1], library=library, batch_sizes=(1, 8, 32))
    chance, numbers, answered, cancelled = random.Random(0), iter(range(10_000)), [], []

    async def run(rows):
        return await device.apply(model, np.stack(rows))

    async def request(number):
        row = np.float32([number, -number, 0.5])
        result = await batcher(row) if batched else (await run([row]))[0]
        assert result.tolist() == [2 * number + 1, 1 - 2 * number, 2]

    async def client():
        for number in numbers:
            task = asyncio.create_task(request(number))
            if chance.random() < 1 / 3:
                await turns(chance.randrange(1, 4))
                task.cancel()
            await asyncio.wait([task])
            (cancelled if task.cancelled() else answered).append(task)

    async with Batcher(run, max_size=32, max_in_flight=4) as batcher:
        await asyncio.gather(*(client() for _ in range(48)))
    await device.drain()
    assert [task.exception() for task in answered if task.exception()] == []
    assert len(answered) > 6000 and len(cancelled) > 1000
    assert device.stats().pending == 0


def test_in_a_graph_and_in_blocking_mode(library):
    with aioze.blocking.open_device(profile=True) as device:
        model = device.capture(affine, ROWS, library=library)
        np.testing.assert_array_equal(device.queue().apply(model, ROWS), affine(ROWS))
        x, graph = device.from_host(ROWS, kind="host"), device.graph()
        graph.apply(model, x, out=x)
        node = graph.apply(model, x)
        graph.replay()
        first = node.result()
        node.update(model, -ROWS)
        graph.replay()
        np.testing.assert_array_equal(first, affine(affine(ROWS)))
        np.testing.assert_array_equal(device.to_host(x), first)
        np.testing.assert_array_equal(node.result(), affine(-ROWS))
        assert "apply affine" in graph.to_dot()


@pytest.mark.asyncio
async def test_a_dropped_model_lets_go_of_its_function(device, library):
    def function(x):
        return x + 1

    model = await device.capture(function, ROWS, library=library)
    pending, alive = device.apply(model, ROWS), weakref.ref(function)
    del model, function
    np.testing.assert_array_equal(await pending, ROWS + 1)
    await until(lambda: alive() is None)


@pytest.mark.asyncio
@pytest.mark.once
@pytest.mark.parametrize("library", ["torch"], indirect=True)
async def test_a_network_gives_what_plain_pytorch_gives(device, library):
    import torch
    from torch import nn

    where = device.info.id if device.info.id.startswith("cuda") else "cpu"
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 5)
    net = nn.Sequential(*layers).eval().to(where)
    images = np.random.default_rng(0).integers(0, 256, (5, 8, 8, 3), np.uint8)

    def forward(images):
        assert not torch.is_grad_enabled()
        return net(images.permute(0, 3, 1, 2) / 255)

    model = await device.capture(forward, images[:1], batch_sizes=(1, 8))
    with torch.no_grad():
        expected = forward(torch.from_numpy(images).to(where)).cpu().numpy()
    np.testing.assert_allclose(await device.apply(model, images), expected, atol=1e-2)

    def sort(x, y):
        torch.from_dlpack(y).copy_(torch.from_dlpack(x).sort().values)

    kind = "host" if where == "cpu" else "device"
    x, y = [await device.empty(3, np.int64, kind=kind) for _ in range(2)]
    device.memcpy(x, np.array([3, 1, 2]))
    device.enqueue(sort, x.readonly(), y)
    assert (await device.to_host(y)).tolist() == [1, 2, 3]


@pytest.mark.asyncio
@pytest.mark.once
@pytest.mark.parametrize("library", ["torch"], indirect=True)
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
async def test_small_floats_go_in_and_come_out(device, library, dtype):
    data = (ROWS % 8).astype(dtype)
    model = await device.capture(lambda x: (x.float() * 2).to(x.dtype), data, batch_sizes=[8])
    imitates_gpu = device.info.type == "gpu" and not model.recorded
    x = await device.from_host(data, kind="host" if imitates_gpu else "device")
    device.apply(model, x, out=x)
    for source, factor in (data[:3], 2), (x[:3], 4):
        result = await device.apply(model, source)
        assert result.dtype == dtype
        assert result.astype(float).tolist() == (ROWS[:3] % 8 * factor).tolist()


@pytest.mark.once
@pytest.mark.cpu_driver
def test_no_library_is_imported_unasked():
    script = """
    with aioze.blocking.open_device() as device:
        device.enqueue(int)
        device.apply(device.capture(np.sqrt, np.ones(1), library="numpy"), np.ones(1))
    print({"torch", "cupy", "dpctl"} & set(sys.modules))
    """
    assert run_script(script) == "set()"


@pytest.mark.once
@pytest.mark.asyncio
@pytest.mark.parametrize("library", ["torch"], indirect=True)
async def test_a_model_takes_tensors_on_the_cpu(device, library):
    torch = sys.modules[library]
    model = await device.capture(torch.neg, torch.zeros(3))
    assert (await device.apply(model, torch.tensor([1.0, 2.0, 3.0]))).tolist() == [-1, -2, -3]
