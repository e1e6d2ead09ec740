"""The mistakes that newcomers make get a message that says what to write instead."""

import numpy as np
import pytest
from PIL import Image
from support import KERNELS

import aioze
from aioze.serving import Batcher

pytestmark = [pytest.mark.asyncio, pytest.mark.once]


async def test_a_missing_await_is_named(device):
    kernel = (await device.compile(KERNELS))["add"]
    forgotten = device.zeros(4, np.int32)
    for mistake in (
        lambda: device.to_host(forgotten),
        lambda: device.memcpy(forgotten, np.zeros(4, np.int32)),
        lambda: device.launch(kernel, 4, forgotten, 1),
        lambda: device.launch(forgotten, 4),
        lambda: device.apply(aioze.fuse(np.negative), forgotten),
    ):
        with pytest.raises(TypeError, match=r"not coroutine \(is an `await` missing"):
            mistake()
    forgotten.close()


async def test_a_wrong_string_is_shown(device):
    with pytest.raises(TypeError, match="memory_limit is an int, not str '1GB'"):
        aioze.open_device(memory_limit="1GB")


async def test_a_priority_in_the_place_of_ordered_warns_and_still_gives_a_queue(device):
    with pytest.warns(RuntimeWarning, match="taken as ordered=True; write priority='high'"):
        queue = device.queue("high")
    assert repr(queue) == "<aioze.Queue ordered>"


async def test_opening_without_async_names_both_remedies():
    with pytest.raises(TypeError, match=r"async with.*aioze\.blocking"), aioze.open_device():
        pass


async def test_a_buffer_used_as_an_array_names_the_command(device):
    x = await device.zeros(4, np.float32)
    with pytest.raises(TypeError, match=r"device\.fill"):
        x[0] = 1
    with pytest.raises(TypeError, match=r"device\.apply"):
        aioze.fuse(lambda x: x * 2)(x)


async def test_a_list_of_operations_is_to_be_unpacked(device):
    with pytest.raises(TypeError, match=r"not list; unpack it with \*"):
        await aioze.gather([device.barrier()])


@pytest.mark.parametrize(
    ("source", "advice"),
    [("blur.cl", r"pathlib\.Path\('blur.cl'\)"), ("__global__ void k() {}", "language='cuda'")],
)
async def test_a_source_that_is_not_opencl_c_is_recognized(device, source, advice):
    with pytest.raises(aioze.BuildError, match=advice):
        await device.compile(source)


async def test_a_batch_that_returns_a_tuple_of_arrays_is_told_to_zip_them():
    async def two_arrays(items):
        return np.array(items), np.array(items)

    async with Batcher(two_arrays, max_size=4) as batcher:
        with pytest.raises(ValueError, match=r"2 results for 1 items.*zip"):
            await batcher(1)


async def test_apply_takes_what_from_host_takes(device):
    pixels = np.arange(12, dtype=np.uint8).reshape(3, 4)
    inverted = await device.apply(aioze.fuse(lambda x: ~x), Image.fromarray(pixels))
    assert np.array_equal(inverted, ~pixels)
    with pytest.raises(TypeError, match=r"input 1 must be.*not list"):
        device.apply(aioze.fuse(np.add), pixels, [1, 2])
