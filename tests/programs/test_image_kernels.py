"""What kernels read from images and write to them, with the driver's images and with the header."""

import os
from ctypes.util import find_library

import numpy as np
import pytest
import pytest_asyncio
from image_cases import FORMATS, SAMPLED, SOURCE, by_the_specification, coordinates
from support import ROOT, require, run_python, run_script

import aioze
from aioze._programs import toolchain

pytestmark = [pytest.mark.once, pytest.mark.asyncio]

ON_CPU = os.environ["AIOZE_DEVICE"].strip().lower().startswith("cpu")


@pytest_asyncio.fixture(params=["usual", "in plain memory"] if ON_CPU else ["usual"])
async def device(request, device):
    if request.param != "usual":  # as on Data Center Max
        device._runtime.context.images.limits = ()
    return device


@pytest_asyncio.fixture
async def module(device, binaries):
    key = SOURCE, device._runtime.context.images.limits
    if key not in binaries:
        binaries[key] = await (await device.compile(SOURCE)).native_binary()
    return await device.load(binaries[key])


async def image_of(device, pixels, normalized=False):
    image = await device.image(pixels.shape, pixels.dtype, normalized=normalized)
    device.memcpy(image, pixels)
    return image


async def read(device, kernel, format, at, *arguments):
    at = await device.from_host(at)
    out = await device.empty(at.shape, np.uint32)
    device.launch(kernel, at.shape[0], *arguments, format.reads, at, out, group=1)
    return (await device.to_host(out)).view(format.texel)


def all_coordinates(format):
    """Return the coordinates of every pixel, in the order in which an array holds them."""
    indices = np.indices(format.shape[:-1], np.int32).reshape(format.dimensions, -1)[::-1]
    return np.ascontiguousarray(np.pad(indices, ((0, 4 - format.dimensions), (0, 0))).T)


def assert_close(got, expected, what):
    if got.dtype.kind == "f":
        np.testing.assert_allclose(got, expected, rtol=0, atol=2e-5, err_msg=what)
    else:
        np.testing.assert_array_equal(got, expected, what)


async def check_sampling(device, module, expected):
    for format in SAMPLED:
        image = await image_of(device, format.pixels(), format.normalized)
        kernel = module[f"sample{format.dimensions}"]
        for sampler in format.samplers():
            at = coordinates(format, sampler)
            got = await read(device, kernel, format, at, image, aioze.Sampler(*sampler))
            assert_close(got, expected(format, sampler, at), f"{format} {sampler}")


async def test_every_sampler_follows_the_specification(device, module):
    await check_sampling(device, module, by_the_specification)


@pytest.fixture(scope="module")
def by_pyopencl(tmp_path_factory):
    """PyOpenCL's results. It runs in a process of its own, on the runtime that aioze uses."""
    require(runtime := toolchain.cpu_runtime(), "the [cpu] extra")
    path = tmp_path_factory.mktemp("pyopencl") / "results.npz"
    chosen = {"OCL_ICD_VENDORS": runtime, "OCL_ICD_FILENAMES": runtime, "PYOPENCL_NO_CACHE": "1"}
    done = run_python(ROOT / "tests" / "image_cases.py", path, **chosen)
    assert done.returncode == 0, done.stderr
    with np.load(path) as results:
        return dict(results)


@pytest.mark.cpu_driver
async def test_every_sampler_agrees_with_pyopencl(device, module, by_pyopencl):
    await check_sampling(device, module, lambda *case: by_pyopencl["{} {}".format(*case)])


async def test_every_format_is_read(device, module):
    for format in FORMATS:
        image = await image_of(device, pixels := format.pixels(), format.normalized)
        got = await read(
            device, module[f"load{format.dimensions}"], format, all_coordinates(format), image
        )
        expected = format.texels(pixels).reshape(-1, 4)
        if format.normalized:  # The ends of the range must be exact.
            np.testing.assert_array_max_ulp(got, expected, 2)
            assert (got[abs(expected) == 1] == expected[abs(expected) == 1]).all(), format
        else:
            np.testing.assert_array_equal(got, expected, str(format))


async def test_every_format_is_written_and_saturates(device, module):
    for format in FORMATS:
        pixels, at = format.pixels(), await device.from_host(all_coordinates(format))
        texels = format.texels(pixels).reshape(-1, 4)
        if format.dtype[0] != "f" and format.dtype[1] != "4":
            limits = np.iinfo(format.dtype)
            texels[2:4, 0] = 1e6, -1e6 * (format.reads != 2)
            pixels.reshape(-1, format.channels)[2:4, 0] = limits.max, limits.min
        image = await device.image(format.shape, format.dtype, normalized=format.normalized)
        values = await device.from_host(texels.view(np.uint32))
        kernel = module[f"store{format.dimensions}"]
        device.launch(kernel, len(texels), image, format.reads, at, values, group=1)
        got = await device.to_host(image)
        # The two lowest values of a normalized signed channel both stand for -1.
        np.testing.assert_array_equal(format.texels(got), format.texels(pixels), str(format))


async def test_whole_coordinates_are_clamped(device, module):
    for format in (each for each in SAMPLED if each.dimensions == 2):
        image = await image_of(device, format.pixels(), format.normalized)
        for address in "clamp_to_edge", "clamp":
            at = coordinates(format, sampler := ("nearest", address, False))
            whole, arguments = np.floor(at).astype(np.int32), (image, aioze.Sampler(*sampler))
            got = await read(device, module["pick"], format, whole, *arguments)
            assert_close(got, by_the_specification(format, sampler, at), f"{format} {address}")


async def test_the_queries(device, module):
    a = await device.image((9, 1), "u1", normalized=True)
    b, c = await device.image((6, 8, 2), "f4"), await device.image((3, 4, 5, 4), "i2")
    device.launch(module["query"], 1, a, b, c, out := await device.zeros(17, "i4"))
    assert (await device.to_host(out)).tolist() == [9, 8, 6, 8, 6, 5, 4, 3, 5, 4, 3] + [1] * 6


async def test_a_launch_reads_or_writes_an_image_as_its_kernel_declares(device, module):
    image, at = await device.image((2, 2, 1), "f4"), await device.zeros((1, 4), "i4")
    outs = [await device.zeros((1, 4), "u4") for _ in range(3)]
    gate = device.event()
    held = device.launch(module["load2"], 1, image, 0, at, outs[0], after=[gate])
    await device.launch(module["load2"], 1, image, 0, at, outs[1])
    store = device.launch(module["store2"], 1, image, 0, at, outs[2])
    assert held._command in store._command.earlier
    gate.set()
    await store


WAYS_TO_WRITE = """
#include "helper.h"
const sampler_t nearest = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_CLAMP_TO_EDGE |
                          CLK_FILTER_NEAREST;  // no address space
__constant sampler_t border = CLK_ADDRESS_CLAMP | CLK_FILTER_NEAREST;

kernel void shift(__read_only const image2d_t src, image2d_t write_only dst) {
    const sampler_t blend = CLK_FILTER_LINEAR | CLK_ADDRESS_CLAMP_TO_EDGE;
    int2 p = (int2)(get_global_id(0), get_global_id(1));
    float left = neighbour(src, nearest, p, -1), right = neighbour(src, border, p, 1);
    float between = read_imagef(src, blend, convert_float2(p) + (float2)(1, 0.5f)).x;
    write_imagef(dst, p, (float4)(left, right, between, size + __LINE__));
}
"""
HELPER = """
float neighbour(read_only image2d_t image, sampler_t sampler, int2 p, int step) {
    return read_imagef(image, sampler, p + (int2)(step, 0)).x;
}
"""


@pytest.mark.parametrize("standard", ["CL1.2", "CL2.0"])
async def test_existing_source_runs_unchanged(device, tmp_path, standard):
    (tmp_path / "helper.h").write_text(HELPER)
    options = [f"-cl-std={standard}", f"-I{tmp_path}", "-Dsize=100", "-Werror"]
    module = await device.compile(WAYS_TO_WRITE, options=options)
    assert not module.variables
    src = await image_of(device, np.float32([[[2], [4], [8]]]))
    dst = await device.image((1, 3, 4), "f4")
    device.launch(module["shift"], (3, 1), src, dst)
    expected = [[2, 4, 3, 112], [2, 8, 6, 112], [4, 0, 8, 112]]
    assert (await device.to_host(dst))[0].tolist() == expected


async def test_a_kernel_sees_its_own_writes(device):
    module = await device.compile("""kernel void k(read_write image2d_t image) {
        int2 p = (int2)(get_global_id(0), 0);
        for (int i = 0; i < 2; i++) {
            write_imagef(image, p, read_imagef(image, p) * 2);
            atomic_work_item_fence(CLK_IMAGE_MEM_FENCE, memory_order_acq_rel,
                                   memory_scope_work_item);
        }
    }""")
    for shape, dtype in ((1, 8, 1), "u1"), ((1, 8, 2), "u1"), ((1, 8, 2), "f2"), ((1, 8, 4), "f4"):
        pixels = np.arange(np.prod(shape)).astype(dtype).reshape(shape)
        image = await image_of(device, pixels, normalized=dtype == "u1")
        device.launch(module["k"], 8, image)
        np.testing.assert_array_equal(await device.to_host(image), pixels * 4)


async def test_an_error_names_the_line_of_the_source(device):
    source = "kernel void k(read_only image2d_t image) {\nwrite_imagef(image, (int2)0, (float4)0);}"
    with pytest.raises(aioze.BuildError) as caught:
        await device.compile(source)
    assert ":2:1: error" in caught.value.log


async def test_other_types_of_images_are_refused_only_at_their_launch(device):
    module = await device.compile("""
        kernel void layers(read_only image2d_array_t a, read_only image2d_t b, global float *x) {
            *x = read_imagef(a, (int4)0).x + get_image_array_size(a);
        }
        kernel void fine(read_only image2d_t b, global float *x) { *x = read_imagef(b, (int2)0).x; }
    """)
    x, image = await device.zeros(1, "f4"), await image_of(device, np.ones((2, 2, 1), "f4"))
    with pytest.raises(aioze.UnsupportedError, match=r"argument 0 .*of layers cannot be passed"):
        device.launch(module["layers"], 1, image, image, x)
    device.launch(module["fine"], 1, image, x)
    assert await device.to_host(x) == 1


async def test_a_source_that_the_header_cannot_take_builds_without_it(device):
    module = await device.compile("""
        kernel void size(read_only image2d_array_t a, read_only image2d_t b, global int2 *x) {
            *x = get_image_dim(a);
        }
        kernel void fine(global float *x) { *x = 1; }""")
    device.launch(module["fine"], 1, x := await device.zeros(1, "f4"))
    assert await device.to_host(x) == 1


FROM_SOURCE = """
    from aioze._programs import toolchain
    toolchain.wheel_compiler = lambda: None

    with aioze.blocking.open_device() as device:
        kernel = device.compile('''kernel void k(image2d_t a, sampler_t s, write_only image2d_t b) {
            write_imagef(b, (int2)0, read_imagef(a, s, (float2)(0, 0.5f)));
        }''')["k"]
        a, b = device.image((1, 2, 2), "f4"), device.image((1, 1, 4), "f4")
        device.memcpy(a, np.float32([[[1, 2], [5, 8]]]))
        device.launch(kernel, 1, a, aioze.Sampler("linear", "repeat", True), b)
        parameters = kernel._entry.binder._parameters
        print(device.to_host(b).ravel(), [(x.kind, x.const) for x in parameters])
"""


@pytest.mark.cpu_driver
@pytest.mark.parametrize(("runtime", "kind"), [(None, "image"), ("pocl", "described_image")])
async def test_a_cpu_runtime_that_compiles_the_source_itself(runtime, kind, tmp_path):
    library = runtime and find_library(runtime)
    require(library or not runtime, "PoCL (pocl-opencl-icd)")
    variables = {"AIOZE_OPENCL_RUNTIME": library, "POCL_CACHE_DIR": str(tmp_path)}
    printed = run_script(FROM_SOURCE, AIOZE_CPU_SHAPE="host", **variables)
    assert printed.startswith(f"[3. 5. 0. 1.] [('{kind}', True), ('sampler")
    assert printed.endswith(f"('{kind}', False)]")
