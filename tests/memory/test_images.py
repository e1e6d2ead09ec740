"""Images as memory: making them, copies, their lifetime, and their hazards."""

import asyncio
import pickle

import numpy as np
import pytest
from support import MIB, BoomError, Gate, until

import aioze
from aioze.tracing import Trace

pytestmark = pytest.mark.asyncio

SOURCE = """
kernel void twice(read_only image2d_t src, sampler_t sampler, write_only image2d_t dst) {
    int2 at = (int2)(get_global_id(0), get_global_id(1));
    write_imageui(dst, at, 2 * read_imageui(src, sampler, at));
}
"""
NEAREST = aioze.Sampler()


def random_pixels(*shape, dtype="u2"):
    return np.random.default_rng(shape).integers(0, 200, shape).astype(dtype)


async def image_of(device, pixels, **options):
    image = await device.image(pixels.shape, pixels.dtype, **options)
    device.memcpy(image, pixels)
    return image


async def compile_twice(device, binaries):
    if SOURCE not in binaries:
        binaries[SOURCE] = await (await device.compile(SOURCE)).native_binary()
    return (await device.load(binaries[SOURCE]))["twice"]


async def assert_holds(device, image, expected):
    np.testing.assert_array_equal(await device.to_host(image), expected, strict=True)


async def test_an_image_describes_itself(device):
    assert device.info.has("images")
    with await device.image((3, 5, 4), np.uint8, normalized=True) as image:
        assert (image.shape, image.dtype, image.nbytes) == ((3, 5, 4), np.uint8, 60)
        assert repr(image[1:, 2]) == "<aioze.Image normalized uint8 (2, 4)>"
        with pytest.raises(TypeError, match="not an array"):
            np.asarray(image)
        with pytest.raises(TypeError, match="cannot be pickled"):
            pickle.dumps(image)
    assert repr(image) == "<aioze.Image normalized uint8 (3, 5, 4) closed>"


BOXES = [
    ((21, 1), np.s_[3:14], np.s_[10:]),
    ((9, 13, 2), np.s_[2:7, 3:10], np.s_[4:, :7, :]),
    ((9, 13, 4), np.s_[5, :9], np.s_[:, 2]),
    ((4, 5, 7, 1), np.s_[1:, 2:4, 1:6], np.s_[:3, 3:, 2:, ...]),
    ((4, 5, 7, 4), np.s_[:, 1], np.s_[2, 1:]),
    ((4, 5, 2), np.s_[1, 2], np.s_[3, 4]),
    ((4, 5, 2), np.s_[2:2], np.s_[:0]),
]


@pytest.mark.parametrize("dtype", ["u1", "f4"])
async def test_boxes_move_between_images_buffers_and_arrays(device, dtype):
    for shape, dst_box, src_box in BOXES:
        a = random_pixels(*shape, dtype=dtype)
        b, expected = a + 1, a.copy()
        expected[dst_box] = b[src_box]
        kinds = "device", "host", "shared"
        sources = [
            b,
            await image_of(device, b),
            *[await device.from_host(b, kind=x) for x in kinds],
        ]
        image = await device.image(shape, dtype)
        for source in sources:
            device.memcpy(image, a)
            device.memcpy(image[dst_box], source[src_box])
            await assert_holds(device, image, expected)
        for kind in kinds:
            buffer = await device.from_host(a, kind=kind)
            device.memcpy(buffer[dst_box], sources[1][src_box])
            await assert_holds(device, buffer, expected)
        await device.memcpy(a[dst_box], sources[1][src_box])
        np.testing.assert_array_equal(a, expected)


async def test_any_layout_of_an_array_will_do(device):
    pixels = random_pixels(6, 8, 4)
    image = await device.image(pixels.shape, pixels.dtype)
    swapped, everywhere = pixels.astype(">u2"), np.broadcast_to(pixels[0, 0], pixels.shape)
    for source in pixels[::-1, ::-1, ::-1], np.asfortranarray(pixels), swapped, everywhere:
        device.memcpy(image, source)
        await assert_holds(device, image, source.astype("u2"))
    device.memcpy(image, pixels.tobytes())
    await device.memcpy(back := np.zeros(pixels.shape, ">u2", "F"), image)
    np.testing.assert_array_equal(back, pixels)
    device.memcpy(image, (await device.from_host(pixels))[::-1])
    await assert_holds(device, image, pixels[::-1])


async def test_overlapping_boxes_and_other_formats(device):
    image = await image_of(device, pixels := random_pixels(6, 8, 2))
    normalized = await device.image(pixels.shape, pixels.dtype, normalized=True)
    device.memcpy(image[1:, 1:], image[:-1, :-1])
    device.memcpy(normalized, image)
    expected = pixels.copy()
    expected[1:, 1:] = pixels[:-1, :-1]
    await assert_holds(device, normalized, expected)


@pytest.mark.parametrize("shape", [(16384, 4), (301, 700, 1), (3, 200, 150, 4), (50, 30, 70, 2)])
async def test_a_copy_of_many_chunks(device, shape):
    pixels = np.arange(np.prod(shape), dtype="u4").reshape(shape)
    image = await image_of(device, pixels)
    await assert_holds(device, image[1:], pixels[1:])


async def test_copies_reach_other_devices(device):
    pixels = random_pixels(5, 6, 4)
    async with aioze.open_device() as other:
        here, there = await image_of(device, pixels), await other.image(pixels.shape, "u2")
        buffer = await other.empty(pixels.shape, "u2")
        device.memcpy(there, here)
        device.memcpy(buffer[::-1], there)
        other.memcpy(here, buffer)
        await assert_holds(device, there, pixels)
        await assert_holds(other, here, pixels[::-1])


async def test_hazards_order_copies_and_launches(device, binaries):
    kernel, pixels = await compile_twice(device, binaries), random_pixels(8, 16, 4)
    a, b = [await device.image(pixels.shape, "u2") for _ in range(2)]
    await device.memcpy(a[4:], pixels[4:])
    device.memcpy(a[:4], pixels[:4], after=[gate := device.event()])
    await assert_holds(device, a[4:], pixels[4:])  # Other rows are free.
    device.launch(kernel, (16, 8), a, NEAREST, b)
    device.launch(kernel, (16, 8), b, NEAREST, a)
    result = device.to_host(a)
    gate.set()
    await device.settled(a)
    np.testing.assert_array_equal(result.result(), 4 * pixels)


async def test_a_failure_spoils_an_image_until_it_is_overwritten(device):
    image = await image_of(device, pixels := random_pixels(4, 4, 1))
    gate = Gate(device, fails=True)
    skipped = device.memcpy(image[:2, :2], pixels[2:, 2:], after=[gate.operation])
    gate.open()
    for operation in skipped, device.to_host(image):
        with pytest.raises(aioze.DependencyError) as caught:
            await operation
        assert isinstance(caught.value.__cause__, BoomError)
    await assert_holds(device, image[:, 2:], pixels[:, 2:])
    device.memcpy(image[:2], pixels[:2])
    await assert_holds(device, image, pixels)


async def test_a_graph_replays_images_until_one_is_freed(device, binaries):
    kernel, pixels = await compile_twice(device, binaries), random_pixels(4, 16, 1)
    a, b = [await device.image(pixels.shape, "u2") for _ in range(2)]
    c, graph = await device.image(pixels.shape, "u2"), device.graph()
    graph.memcpy(a, pixels)
    graph.launch(kernel, (16, 4), a, NEAREST, c)
    graph.launch(kernel, (16, 4), c, NEAREST, b)
    result = graph.to_host(b)
    for _ in range(4):  # The later replays use a recorded list.
        pixels += 1
        await graph.replay()
        np.testing.assert_array_equal(result.result(), 4 * pixels)
    c.free()
    with pytest.raises(aioze.ClosedError, match="was freed"):
        graph.replay()


async def test_a_freed_image_lasts_for_its_commands_and_counts_until_then():
    pixels = np.ones((512, 512, 4), "u1")
    async with aioze.open_device(memory_limit=MIB + MIB // 2) as device:
        image = await image_of(device, pixels)
        with pytest.raises(aioze.OutOfMemoryError):
            await device.image(pixels.shape, "u1")
        result, part = device.to_host(image, after=[gate := device.event()]), image[1:]
        image.free()
        for closed in image, part:
            with pytest.raises(aioze.ClosedError, match="the image was freed"):
                device.to_host(closed)
        second = asyncio.ensure_future(device.image(pixels.shape, "u1"))
        await until(lambda: device._runtime.allocator.budget.sleepers)
        gate.set()
        np.testing.assert_array_equal(await result, pixels)
        (await second).free()
        await until(lambda: not device.stats().bytes_in_use)
        image = await device.image((1, 1), "u1")
    with pytest.raises(aioze.ClosedError, match="the image's device is closed"):
        image[:]


async def test_a_freed_image_serves_the_next_of_its_format(device):
    images = device._runtime.context.images
    for _ in range(3):
        with await image_of(device, pixels := random_pixels(64, 64, 4)) as image:
            await assert_holds(device, image, pixels)
    assert len(images.by_address) == bool(images.limits)
    with await device.image(pixels.shape, "i2") as image:
        assert len(images.by_address) == 2 * bool(images.limits)
    assert await device.trim() >= pixels.nbytes and not images.by_address


async def test_cancelling_leaves_nothing_allocated(device):
    for turns in range(8):
        making = asyncio.ensure_future(device.image((64, 64, 4), "f4"))
        for _ in range(turns):
            await asyncio.sleep(0)
        making.cancel()
        await asyncio.wait([making])
    del making
    await until(lambda: not device.stats().bytes_in_use)
    for _ in range(2):  # The first may be ahead of an image that was still being made.
        await device.trim()
    assert not device._runtime.context.images.by_address


@pytest.mark.cpu_driver
async def test_the_drivers_refusals_are_raised(device, driver):
    await device.zeros(MIB, "u1")
    driver.limit_memory(driver.counts().nbytes + MIB // 2)
    image = await device.image((512, 512, 4), "u1")  # The cache makes room.
    with pytest.raises(aioze.OutOfMemoryError):
        await device.image((512, 512, 4), "u1")
    driver.limit_memory(0)
    call = "ImageCopyToMemory" if device._runtime.context.images.limits else "MemoryCopy"
    driver.fail(f"zeCommandListAppend{call}", "UNKNOWN")
    with pytest.raises(aioze.DriverError, match=call):
        await device.to_host(image)
    assert device.stats().bytes_in_use < 2 * MIB


@pytest.mark.once
async def test_wrong_shapes_and_types_are_named(device):
    for shape, dtype, normalized, error, message in [
        ((4,), "u1", False, ValueError, "1, 2 or 4 channels"),
        ((2, 2, 2, 2, 4), "u1", False, ValueError, "one to three extents"),
        ((4, 4, 3), "u1", False, ValueError, "give RGB a fourth channel"),
        ((0, 4, 1), "u1", False, ValueError, "positive"),
        ((4, 1), "f8", False, TypeError, "not float64"),
        ((4, 1), ">u2", False, TypeError, "native byte order"),
        ((4, 1), "f4", True, ValueError, "8 or 16 bits can be normalized"),
        ((4, 1), "u1", "yes", TypeError, "is a bool"),
        ((1 << 23, 1), "u1", False, aioze.UnsupportedError, "sides of such an image are at most"),
    ]:
        with pytest.raises(error, match=message):
            await device.image(shape, dtype, normalized=normalized)
    image = await device.image((4, 4, 4), "u1")
    for index in np.s_[::2], np.s_[:, ::-1], None, np.s_[..., 0], np.s_[:, :, :2], 4:
        with pytest.raises(IndexError):
            image[index]
    with pytest.raises(ValueError, match="does not broadcast"):
        device.memcpy(image, np.zeros((4, 4), "u1"))
    with pytest.raises(TypeError, match="uint16"):
        device.memcpy(image, np.zeros(image.shape, "u2"))
    with pytest.raises(TypeError, match="not Image"):
        device.fill(image, 0)


@pytest.mark.once
async def test_wrong_samplers_are_named():
    assert aioze.Sampler("nearest", "clamp_to_edge", False) == pickle.loads(pickle.dumps(NEAREST))
    with pytest.raises(ValueError, match="filter is one of nearest, linear; not 'cubic'"):
        aioze.Sampler("cubic")
    with pytest.raises(ValueError, match="address is one of"):
        aioze.Sampler(address=[])
    with pytest.raises(ValueError, match="needs normalized_coordinates=True"):
        aioze.Sampler(address="repeat")
    with pytest.raises(TypeError, match="is a bool"):
        aioze.Sampler(normalized_coordinates="no")


@pytest.mark.once
async def test_wrong_arguments_are_named(device, binaries, kernels):
    kernel, image = await compile_twice(device, binaries), await device.image((4, 4, 1), "u2")
    with await device.image((4, 4, 1), "u2") as freed:
        await device.launch(kernel, 1, freed, NEAREST, image)
    async with aioze.open_device() as other:
        for wrong, error, message in [
            (await device.zeros(4, "u2"), TypeError, "takes an Image, not Buffer"),
            (None, TypeError, "takes an Image, not NoneType"),
            (image[1:], ValueError, "takes a whole image"),
            (await device.image((4, 1), "u2"), TypeError, "takes an image of 3 axes"),
            (await other.image((4, 4, 1), "u2"), ValueError, "is an image of another device"),
            (freed, aioze.ClosedError, "the image was freed"),
        ]:
            with pytest.raises(error, match=rf"argument 0 \(image2d_t src\) of twice:? {message}"):
                device.launch(kernel, 1, wrong, NEAREST, image)
    with pytest.raises(TypeError, match=r"takes an aioze\.Sampler, not int"):
        device.launch(kernel, 1, image, 18, image)
    with pytest.raises(TypeError, match="takes a Buffer or None, not Image"):
        device.launch(kernels["add"], 1, image, 1)
    if "cuda" not in device.info.languages:
        with pytest.raises(aioze.UnsupportedError, match="texture objects are for CUDA C"):
            image.texture(NEAREST)


@pytest.mark.once
async def test_a_trace_shows_the_commands(binaries, tmp_path):
    async with aioze.open_device(profile=True) as device:
        kernel = await compile_twice(device, binaries)
        a, b = [await device.image((4, 16, 1), "u2") for _ in range(2)]
        with Trace(device) as trace:
            device.memcpy(a, random_pixels(4, 16, 1))
            device.launch(kernel, (16, 4), a, NEAREST, b)
            await device.to_host(b[1:])
    trace.save_perfetto(path := tmp_path / "trace.json")
    for name in "memcpy 128 bytes", "launch twice", "memcpy 96 bytes":
        assert name in path.read_text()


@pytest.mark.once
async def test_blocking_mode():
    def script():
        with aioze.blocking.open_device() as device:
            a, b = [device.image((4, 16, 1), "u2") for _ in range(2)]
            device.memcpy(a, random_pixels(4, 16, 1))
            device.launch(device.compile(SOURCE)["twice"], (16, 4), a, NEAREST, b)
            return device.to_host(b)

    np.testing.assert_array_equal(await asyncio.to_thread(script), 2 * random_pixels(4, 16, 1))
