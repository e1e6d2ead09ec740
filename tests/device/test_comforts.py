"""The small things that a user of NumPy expects of buffers and launches."""

import gc
import tomllib
import weakref

import numpy as np
import pytest
from support import ROOT

import aioze

pytestmark = pytest.mark.once

VALUES = np.arange(24, dtype=np.int16).reshape(2, 3, 4)


@pytest.mark.asyncio
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.T,
        lambda x: x.transpose(),
        lambda x: x.transpose(None),
        lambda x: x.transpose(1, -1, 0),
        lambda x: x[:, ::-2].transpose((2, 0, 1)),
        lambda x: x[1, 2].transpose(0),
        lambda x: x[1, 2, 3, ...].T,
    ],
)
async def test_a_view_is_described_as_numpy_describes_it(device, view):
    ours, theirs = view(await device.from_host(VALUES)), view(VALUES)
    for name in ("shape", "ndim", "strides", "itemsize"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert (await device.to_host(ours)).tolist() == theirs.tolist()


@pytest.mark.asyncio
async def test_transpose_names_each_axis_once_and_stays_read_only(device):
    x = await device.from_host(VALUES)
    for axes in [(0, 1), (0, 1, 1), (0, 1, 3), (0, 1, -4), ()]:
        with pytest.raises(ValueError, match="each axis"):
            x.transpose(axes)
    with pytest.raises(ValueError, match="read-only"):
        device.fill(x.readonly().T, 0)


@pytest.mark.asyncio
async def test_a_buffer_has_a_length_and_rows(device):
    x = await device.from_host(VALUES)
    assert len(x) == 2
    assert [(await device.to_host(row)).tolist() for row in x] == VALUES.tolist()
    for function in (len, iter):
        with pytest.raises(TypeError, match="no dimensions"):
            function(x[0, 0, 0])


@pytest.mark.asyncio
async def test_a_length_does_not_make_a_buffer_a_sequence(device, kernels):
    kernel = kernels[next(iter(kernels))]
    for length in (0, 2, 5):
        x = await device.zeros(length, "i4")
        assert x
        for refused in (np.asarray, aioze.grid, x.reshape, lambda x: device.launch(kernel, x)):
            with pytest.raises(TypeError):
                refused(x)
        with pytest.raises(TypeError):
            await device.from_host([x])
        with pytest.raises(TypeError):
            device.fill(x, x)
    with pytest.warns(RuntimeWarning, match="always true"):
        assert x[:1]


@pytest.mark.asyncio
async def test_a_buffer_knows_its_device_and_does_not_keep_it():
    async with aioze.open_device() as device:
        x = await device.zeros(4, "i4")
        assert x[1:].device is device
    assert x.device is device
    dropped = weakref.ref(device)
    del device
    gc.collect()
    assert dropped() is None
    with pytest.raises(aioze.ClosedError):
        _ = x.device


def test_blocking_mode_has_them_too():
    device = aioze.blocking.open_device()
    x = device.zeros_like(VALUES)
    assert x.device is device
    assert device.empty_like(x.T).shape == (4, 3, 2)
    queue = device.queue()
    del device
    with x.device as device:  # The queue has kept it open.
        assert device is x.device
        assert not queue.to_host(x).any()


@pytest.mark.asyncio
async def test_like_takes_the_shape_and_the_type(device):
    x = await device.empty_like(VALUES.astype(">i2").T)
    assert (x.shape, x.dtype, x.strides, x.kind) == ((4, 3, 2), "i2", (12, 4, 2), "device")
    await device.fill(x, 7)
    x.free()
    zeros = await device.zeros_like(x)
    assert (await device.to_host(zeros)).tolist() == np.zeros((4, 3, 2)).tolist()
    other = await device.zeros_like(zeros, "f4", kind="host")
    assert (other.dtype, other.kind) == ("f4", "host")
    with pytest.raises(TypeError, match="not tuple"):
        await device.empty_like((2, 3))


@pytest.mark.asyncio
async def test_a_source_may_be_whatever_offers_numpy_an_array(device):
    class Tensor:
        def __array__(self, dtype=None, copy=None):
            return VALUES

    class Picture:
        @property
        def __array_interface__(self):
            return {"shape": VALUES.shape, "typestr": "<i2", "data": (-VALUES).tobytes()}

    class OnGpu:
        def __array__(self, dtype=None, copy=None):
            raise RuntimeError("call cpu() first")

    x = await device.from_host(Tensor())
    assert (await device.to_host(x) == VALUES).all()
    await device.memcpy(x, Picture())
    assert (await device.to_host(x) == -VALUES).all()
    with pytest.raises(TypeError, match="destination"):  # The array might be a temporary copy.
        device.memcpy(Tensor(), x)
    with pytest.raises(TypeError, match="not list"):
        device.memcpy(x, VALUES.tolist())
    with pytest.raises(TypeError, match=r"OnGpu.*call cpu\(\) first"):
        await device.from_host(OnGpu())


def test_grid_reverses_and_rounds_up():
    assert aioze.grid((480, 641)) == (641, 480)
    assert aioze.grid((3, 480, 641), (32, 7)) == (672, 483, 3)
    assert aioze.grid(1000, 256) == (1024,)
    assert aioze.grid((5,), (2, 4)) == (6, 4)
    assert aioze.grid((0, 3), 2) == (4, 0)
    assert aioze.grid(()) == (1,)
    for arguments in [((1, 2, 3, 4),), (-1,), (4, 0)]:
        with pytest.raises(ValueError, match=r"three dimensions|negative|at least one"):
            aioze.grid(*arguments)


@pytest.mark.asyncio
async def test_a_path_is_compiled_with_its_folder(device, tmp_path):
    (folder := tmp_path / "my kernels").mkdir()
    (folder / "value.h").write_text("#define VALUE 42\n")
    (path := folder / "put.cl").write_bytes(
        b'\xef\xbb\xbf#include "value.h"\n// caf\xe9\nkernel void put(global int *x) {*x = VALUE;}'
    )
    x = await device.zeros(1, "i4")
    device.launch((await device.compile(path))["put"], 1, x)
    assert await device.to_host(x) == [42]
    with pytest.raises(FileNotFoundError, match=r"missing\.cl"):
        await device.compile(folder / "missing.cl")
    path.write_text("nonsense")
    with pytest.raises(aioze.BuildError) as caught:
        await device.compile(path)
    assert str(path) in caught.value.__notes__[-1]


def test_the_version_is_the_projects():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert aioze.__version__ == project["version"]


@pytest.mark.cpu_driver
@pytest.mark.asyncio
async def test_a_held_launch_tells_its_kernels_name():
    with aioze.testing.Driver("host") as driver:
        async with aioze.open_device() as device:
            module = await device.compile("kernel void first() {} kernel void second() {}")
            with driver.hold("launch"):
                device.launch(module["second"], 1)
                (command,) = await driver.wait_held()
    _, kind, _, held = command
    assert (kind, held, command.kernel) == ("launch", True, "second")
    assert "kernel='second'" in repr(command)
