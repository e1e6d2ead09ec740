"""The CPU driver refuses the calls for images that Intel's driver refuses, or would get wrong."""

import pytest
from raw import NO_WAITS, NULL, raw_fixture  # noqa: F401

from aioze._native._binding import ffi, lib
from aioze._programs import build, image_header
from aioze._ze.library import structure

pytestmark = pytest.mark.cpu_driver

RGBA8 = lib.ZE_IMAGE_FORMAT_LAYOUT_8_8_8_8, lib.ZE_IMAGE_FORMAT_TYPE_UNORM, 0, 1, 2, 3
SOURCE = "kernel void k(write_only image2d_t image, sampler_t sampler) {}"


def create(raw, **changes):
    """Return the result, and the image."""
    fields = {"flags": 1, "type": 2, "format": RGBA8, "width": 8, "height": 4, "depth": 1}
    desc, out = structure("image_desc", **fields | changes), ffi.new("ze_image_handle_t *")
    result = raw.ze.zeImageCreate(raw.handle, raw.hardware.device, desc, out)
    if not result:
        raw.defer(raw.api.call, "zeImageDestroy", out[0])
    return result, out[0]


def sampler(raw, **fields):
    desc, out = structure("sampler_desc", **fields), ffi.new("ze_sampler_handle_t *")
    return raw.ze.zeSamplerCreate(raw.handle, raw.hardware.device, desc, out)


def has_images(raw):
    image_header.learn_limits(raw.context)
    return bool(raw.context.images.limits)


@pytest.mark.beyond_pocl
def test_only_a_chip_with_images_makes_them(raw):
    is_max = raw.hardware.chip is not None and raw.hardware.chip.family == "Xe-HPC"
    assert has_images(raw) != is_max
    if is_max:
        raw.refused(create(raw)[0], "has no images")
        assert sampler(raw) == lib.ZE_RESULT_ERROR_UNINITIALIZED
        assert "has no samplers" in raw.driver.take_misuse()
    else:
        assert create(raw)[0] == lib.ZE_RESULT_SUCCESS


@pytest.mark.once
def test_descriptors(raw):
    assert has_images(raw)
    raw.refused(create(raw, depth=0)[0], "a side is zero")
    raw.refused(create(raw, width=16385)[0], "over 16384")
    raw.refused(create(raw, format=(*RGBA8[:2], 0, 0, 0, 0))[0], "swizzles")
    wide = lib.ZE_IMAGE_FORMAT_LAYOUT_32_32_32_32
    raw.refused(create(raw, format=(wide, *RGBA8[1:]))[0], "no such type of channel")
    raw.refused(sampler(raw, addressMode=lib.ZE_SAMPLER_ADDRESS_MODE_REPEAT), "normalized")


@pytest.mark.once
def test_copies(raw):
    assert has_images(raw)
    image, cmdlist, memory = create(raw)[1], raw.list(), raw.memory(size=64)

    def download(address, *region):
        call = raw.ze.zeCommandListAppendImageCopyToMemory
        return call(cmdlist, address, image, [region], NULL, *NO_WAITS)

    def within(dst, src):
        call = raw.ze.zeCommandListAppendImageCopyRegion
        return call(cmdlist, image, image, [dst], [src], NULL, *NO_WAITS)

    raw.refused(download(memory, 0, 0, 0, 2, 2, 0), "unused sides must be 1")
    raw.refused(download(memory, 7, 0, 0, 2, 2, 1), "leaves the image")
    raw.refused(download(memory, 0, 0, 0, 8, 4, 1), "allocation")
    raw.refused(download(ffi.new("char[64]"), 0, 0, 0, 2, 2, 1), "")
    raw.refused(within((0, 0, 0, 2, 2, 1), (4, 0, 0, 2, 1, 1)), "differ in size")
    raw.refused(within((0, 0, 0, 2, 2, 1), (1, 1, 0, 2, 2, 1)), "overlap")
    raw.driver.hold("copy")
    assert within((0, 0, 0, 2, 2, 1), (2, 1, 0, 2, 2, 1)) == lib.ZE_RESULT_SUCCESS
    raw.refused(raw.ze.zeImageDestroy(image), "a pending command uses the image")
    raw.finish()


@pytest.mark.once
def test_arguments(raw):
    kernel = build.from_source(raw.context, SOURCE, "opencl", [], False)[0].kernels["k"].handle

    def give(index, handle):
        return raw.ze.zeKernelSetArgumentValue(kernel, index, 8, ffi.new("void **", handle))

    image = create(raw)[1]
    assert give(0, image) == lib.ZE_RESULT_SUCCESS
    raw.refused(give(0, NULL), "null, destroyed or of another type")
    raw.refused(give(1, image), "null, destroyed or of another type")
    raw.refused(give(0, create(raw, flags=0)[1]), "KERNEL_WRITE")
    raw.refused(give(0, create(raw, type=4)[1]), "image of another type")
