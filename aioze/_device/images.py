"""Makes images: the driver's own where it has them, and otherwise in plain memory."""

from functools import partial
from types import FrameType
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from .._commands.copy.choose import plan_memcpy
from .._commands.submitter import Submitter
from .._errors import UnsupportedError, name_given
from .._memory import image_descriptor
from .._memory.allocation import Lease, allocation_of
from .._memory.buffer import Buffer, buffer_over
from .._memory.image import Image, native_of
from .._memory.region import BYTE, Region, as_shape, plain_dtype
from .._native._binding import lib
from .._ze.context import Context, MemoryKind
from .._ze.images import Format, NativeImage

_TYPES = {
    **{(code, False): lib.ZE_IMAGE_FORMAT_TYPE_UINT for code in ("u1", "u2", "u4")},
    **{(code, False): lib.ZE_IMAGE_FORMAT_TYPE_SINT for code in ("i1", "i2", "i4")},
    **{(code, False): lib.ZE_IMAGE_FORMAT_TYPE_FLOAT for code in ("f2", "f4")},
    **{(code, True): lib.ZE_IMAGE_FORMAT_TYPE_UNORM for code in ("u1", "u2")},
    **{(code, True): lib.ZE_IMAGE_FORMAT_TYPE_SNORM for code in ("i1", "i2")},
}
"""The type of an image's format, by its dtype's code and whether it is normalized."""
# Beyond this many pixels, a float coordinate cannot tell the parts of a pixel apart.
_LONGEST_IN_MEMORY = 1 << 22


def _checked_format(shape: Any, dtype: np.dtype[Any], normalized: object) -> Format:
    extents = as_shape(shape)
    if not isinstance(normalized, bool | np.bool_):
        raise TypeError(f"normalized is a bool, not {name_given(normalized)}")
    if not 2 <= len(extents) <= 4 or extents[-1] not in (1, 2, 4):
        advice = "; give RGB a fourth channel" * (extents[-1:] == (3,))
        raise ValueError(
            "an image's shape is one to three extents and then 1, 2 or 4 channels, "
            f"not {extents}{advice}"
        )
    if min(extents) < 1:
        raise ValueError(f"an image's extents are positive, and these are {extents}")
    code = dtype.str[1:]
    if (code, False) not in _TYPES or not dtype.isnative:
        raise TypeError(
            "an image holds float16, float32 or integers of up to 32 bits, in native byte order; "
            f"not {dtype}"
        )
    if (code, normalized) not in _TYPES:
        raise ValueError(f"only integers of 8 or 16 bits can be normalized, not {dtype}")
    return Format(extents, dtype.itemsize, _TYPES[code, bool(normalized)])


def _buffer_at_offset(
    lease: Lease, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> Buffer:
    address = allocation_of(lease).block.address + offset
    return buffer_over(lease, Region(address, shape, None, dtype))


def _learn_limits(context: Context) -> None:
    from .._programs import image_header  # It is slow to import, and this is off the loop.

    image_header.learn_limits(context)


async def create(
    target: Submitter, shape: Any, dtype: DTypeLike, normalized: bool, caller: FrameType
) -> Image:
    """`Device.image`. An image has one of three forms.

    In plain memory, its descriptor and its pixels share one allocation. An image of the driver's
    needs no descriptor, unless it is bindless: then the descriptor is an allocation of its own.
    """
    allocator, element = target.runtime.allocator, plain_dtype(dtype)
    target.scheduler.check_usable()
    format, images = _checked_format(shape, element, normalized), allocator.context.images
    if images.limits is None:
        await allocator.on_thread(partial(_learn_limits, allocator.context))
    longest = images.limits[format.dimensions - 1] if images.limits else _LONGEST_IN_MEMORY
    if max(format.size) > longest:
        raise UnsupportedError(
            f"on {allocator.hardware.name}, the sides of such an image are at most {longest} "
            f"pixels, and the shape is {format.shape}"
        )

    async def upload_descriptor(lease: Lease, native: NativeImage | None) -> Buffer:
        head = _buffer_at_offset(lease, 0, (image_descriptor.SIZE,), BYTE)
        facts = np.frombuffer(image_descriptor.describe(format, native), BYTE)
        await target.submit(plan_memcpy, (head, facts), None, caller)
        return head

    leases: list[Lease] = []
    try:
        if not images.limits:
            leases.append(await allocator.allocate("device", image_descriptor.SIZE + format.nbytes))
            await upload_descriptor(leases[0], None)
            pixels = _buffer_at_offset(leases[0], image_descriptor.SIZE, format.shape, element)
            return Image(pixels, format)
        # The format stands in for a kind of memory. The allocator only compares kinds, and the
        # context makes an image when it is given a format.
        leases.append(await allocator.allocate(cast(MemoryKind, format), format.nbytes))
        pixels = _buffer_at_offset(leases[0], 0, format.shape, element)
        if not images.are_bindless:
            return Image(pixels, format)
        native = native_of(pixels._region)
        leases.append(await allocator.allocate("device", image_descriptor.SIZE))
        return Image(pixels, format, await upload_descriptor(leases[1], native))
    except BaseException:
        for lease in leases:  # The traceback keeps this frame, and would keep the memory.
            lease.claim = None
        raise
