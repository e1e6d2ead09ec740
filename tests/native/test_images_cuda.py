"""CUDA C takes images as texture and surface objects."""

import numpy as np
import pytest
import pytest_asyncio
from image_cases import SOURCE as OPENCL
from image_cases import Format, by_the_specification, coordinates

import aioze

pytestmark = [pytest.mark.gpu, pytest.mark.asyncio]

SOURCE = """
#define SAMPLE(n, ...)                                                                     \\
    extern "C" __global__ void sample##n(cudaTextureObject_t texture, const float4 *where, \\
                                         float4 *out) {                                    \\
        float4 at = where[blockIdx.x];                                                     \\
        out[blockIdx.x] = tex##n##D<float4>(texture, __VA_ARGS__);                         \\
    }
SAMPLE(1, at.x)
SAMPLE(2, at.x, at.y)
SAMPLE(3, at.x, at.y, at.z)

extern "C" __global__ void add(cudaSurfaceObject_t dst, cudaTextureObject_t src) {
    int x = threadIdx.x, y = threadIdx.y;
    int sum = surf2Dread<short>(dst, 2 * x, y) + tex2D<short>(src, x, y);
    surf2Dwrite((short)sum, dst, 2 * x, y);
}
"""
EIGHT_BIT_WEIGHTS = 3 * 2 / 256


@pytest_asyncio.fixture
async def module(device):
    return await device.compile(SOURCE, language="cuda")


@pytest.mark.parametrize("language", ["cuda", "opencl with relaxed math"])
async def test_the_hardware_has_every_sampler(device, module, language):
    if language != "cuda":
        module = await device.compile(OPENCL, options=["-cl-fast-relaxed-math"])
    for format in [Format(n, 4, *rest) for n in (1, 2, 3) for rest in (("f4",), ("u1", True))]:
        image = await device.image(format.shape, format.dtype, normalized=format.normalized)
        device.memcpy(image, format.pixels())
        for names in format.samplers():
            sampler, at = aioze.Sampler(*names), coordinates(format, names)
            where, out = await device.from_host(at), await device.empty(at.shape, "f4")
            if language == "cuda":
                arguments = image.texture(sampler), where, out
            else:
                arguments = image, sampler, 0, where, out.view("u4")
            device.launch(module[f"sample{format.dimensions}"], len(at), *arguments, group=1)
            got, expected = await device.to_host(out), by_the_specification(format, names, at)
            tolerance = EIGHT_BIT_WEIGHTS if sampler.filter == "linear" else 1e-6
            np.testing.assert_allclose(got, expected, 0, tolerance, err_msg=f"{format} {sampler}")


async def test_an_image_is_the_object_that_the_kernel_uses_it_as(device, module):
    pixels = np.arange(-6, 6, dtype="i2").reshape(3, 4, 1)
    total, other, step = [await device.image(pixels.shape, "i2") for _ in range(3)]
    for image in total, other, step:
        device.memcpy(image, pixels)
    held = device.launch(module["add"], (4, 3), other, step, after=[gate := device.event()])
    graph = device.graph()  # Both launches only read the texture, so this one does not wait.
    graph.launch(module["add"], (4, 3), total, step)
    graph.launch(module["add"], (4, 3), total, step.texture(aioze.Sampler(address="clamp")))
    for _ in range(3):
        await graph.replay()
    gate.set()
    np.testing.assert_array_equal(await device.to_host(total), 7 * pixels)
    np.testing.assert_array_equal(await device.to_host(other), 2 * pixels)
    assert held.done()


async def test_what_a_texture_is_not_for(device, module):
    image = await device.image((3, 4, 1), "i2")
    texture = image.texture(aioze.Sampler())
    with pytest.raises(TypeError, match=r"cudaSurfaceObject_t.*not a texture"):
        device.launch(module["add"], 1, texture, texture)
    with pytest.raises(ValueError, match="linear filter needs floats"):
        image.texture(aioze.Sampler("linear"))
    with pytest.raises(ValueError, match="whole image"):
        device.launch(module["add"], 1, image, image[1:].texture(aioze.Sampler()))
