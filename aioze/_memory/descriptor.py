"""Images and samplers in the form that `_programs/images.cl` reads."""

import struct

from .._native._binding import lib
from .._ze.images import ADDRESS_MODES, FILTERS, Format, NativeImage, Sampling

SIZE = 256
"""An image in plain memory has its pixels behind a descriptor of this many bytes."""

_pack = struct.Struct("=7iIiI2fi4x18Q").pack
_ADDRESS_BITS = {name: 2 * at for at, name in enumerate(ADDRESS_MODES)}
_FILTER_BITS = dict(zip(FILTERS, (0x10, 0x20), strict=True))
_SIGNED = lib.ZE_IMAGE_FORMAT_TYPE_SINT, lib.ZE_IMAGE_FORMAT_TYPE_SNORM
_UNORM = lib.ZE_IMAGE_FORMAT_TYPE_UNORM
_FLOAT_ONE = 0x3F800000
_NEAREST = Sampling("nearest", "clamp_to_edge", False)


def sampler_bits(sampling: Sampling) -> int:
    return _FILTER_BITS[sampling.filter] | _ADDRESS_BITS[sampling.address] | sampling.normalized


def _objects(native: NativeImage | None) -> list[int]:
    """Every entry is a valid object, even one that a sound kernel never asks for."""
    if native is None:
        return [0] * 18
    filtering = [native.textures[_NEAREST]] * 16
    for sampling, texture in native.textures.items():
        if sampling.filter == "linear":
            filtering[sampler_bits(sampling) % 16] = texture
    return [native.surface, native.textures[_NEAREST], *filtering]


def describe(format: Format, native: NativeImage | None) -> bytes:
    """The `aioze_image` of an image in plain memory, or of a bindless one of the driver's."""
    count = 1 << 8 * format.channel_size
    lowest = -count // 2 if format.type in _SIGNED else 0
    highest = lowest + count - 1
    layout = *format.size, format.shape[-1], format.type, format.channel_size, format.pixel_size
    one = _FLOAT_ONE if format.reads_as_float else 1
    is_rgba8 = (format.type, format.shape[-1], format.channel_size) == (_UNORM, 4, 1)
    scales = highest, 1 / highest
    packed = _pack(*layout, one, lowest, highest, *scales, is_rgba8, *_objects(native))
    return packed.ljust(SIZE, b"\0")
