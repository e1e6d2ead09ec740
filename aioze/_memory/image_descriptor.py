"""Images and samplers in the form that `_programs/images.cl` reads."""

import struct

from .._native._binding import lib
from .._ze.images import ADDRESS_MODES, FILTERS, Format, NativeImage, Sampling

SIZE = 256
"""An image in plain memory has its pixels behind a descriptor of this many bytes."""

_SAMPLER_VARIANTS = 16  # `aioze_image.filtering` is indexed by a sampler's lowest four bits.
_pack = struct.Struct("=7iIiI2fi4x18Q").pack
_ADDRESS_BITS = {name: 2 * at for at, name in enumerate(ADDRESS_MODES)}
_FILTER_BITS = dict(zip(FILTERS, (0x10, 0x20), strict=True))
_SIGNED = lib.ZE_IMAGE_FORMAT_TYPE_SINT, lib.ZE_IMAGE_FORMAT_TYPE_SNORM
_UNORM = lib.ZE_IMAGE_FORMAT_TYPE_UNORM
_FLOAT_ONE = 0x3F800000  # the bits of 1.0f
_NEAREST = Sampling("nearest", "clamp_to_edge", False)


def sampler_bits(sampling: Sampling) -> int:
    """The sampler as OpenCL C's `CLK_*` flags spell it."""
    return _FILTER_BITS[sampling.filter] | _ADDRESS_BITS[sampling.address] | sampling.normalized


def _cuda_objects(native: NativeImage | None) -> list[int]:
    """The fields `surface`, `texture` and `filtering`, which are zero for plain memory.

    Each entry of `filtering` is a valid texture, even if no correct kernel ever asks for it.
    """
    if native is None:
        return [0] * (2 + _SAMPLER_VARIANTS)
    filtering = [native.textures[_NEAREST]] * _SAMPLER_VARIANTS
    for sampling, texture in native.textures.items():
        if sampling.filter == "linear":
            filtering[sampler_bits(sampling) % _SAMPLER_VARIANTS] = texture
    return [native.surface, native.textures[_NEAREST], *filtering]


def describe(format: Format, native: NativeImage | None) -> bytes:
    """The `aioze_image` of an image in plain memory, or of a bindless one of the driver's."""
    values = 1 << 8 * format.channel_size
    lowest = -values // 2 if format.type in _SIGNED else 0
    highest = lowest + values - 1
    layout = *format.size, format.shape[-1], format.type, format.channel_size, format.pixel_size
    default_alpha = _FLOAT_ONE if format.reads_as_float else 1
    is_rgba8 = (format.type, format.shape[-1], format.channel_size) == (_UNORM, 4, 1)
    scales = highest, 1 / highest
    objects = _cuda_objects(native)
    packed = _pack(*layout, default_alpha, lowest, highest, *scales, is_rgba8, *objects)
    return packed.ljust(SIZE, b"\0")
