"""`Image` and `Sampler`.

An `Image` wraps a buffer of its pixels, from which it has its hazards, its slices and its lifetime.
If the driver holds the pixels in a layout of its own, the buffer's addresses are made up: they
identify the pixels, and no memory lies there.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn, Self, TypeAlias

import numpy as np

from .._errors import ClosedError, UnsupportedError, name_given
from .._native._binding import lib
from .._ze.images import ADDRESS_MODES, FILTERS, Format, NativeImage, Sampling
from .buffer import Buffer
from .region import Index, Region

_NORMALIZED = lib.ZE_IMAGE_FORMAT_TYPE_UNORM, lib.ZE_IMAGE_FORMAT_TYPE_SNORM


@dataclass(frozen=True, slots=True)
class Sampler:
    """The argument for a `sampler_t`: how a kernel reads between pixels and outside an image.

    Outside, "clamp" gives a border of zeros, and "none" anything. It raises `ValueError` for an
    unknown name, and for "repeat" or "mirrored_repeat" without `normalized_coordinates`, with which
    0 to 1 spans the image. It belongs to no device.
    """

    filter: Literal["nearest", "linear"] = "nearest"
    """Whether to take the nearest pixel, or to blend those of an image that reads as floats."""
    address: Literal["none", "clamp_to_edge", "clamp", "repeat", "mirrored_repeat"] = (
        "clamp_to_edge"
    )
    """What lies outside the image. "clamp_to_edge" gives the nearest pixel."""
    normalized_coordinates: bool = False
    """Whether 0 to 1 spans the image. Otherwise coordinates count pixels, centred at 0.5."""
    _sampling: Sampling = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name, known in ("filter", FILTERS), ("address", ADDRESS_MODES):
            if not isinstance(value := getattr(self, name), str) or value not in known:
                raise ValueError(f"{name} is one of {', '.join(known)}; not {value!r}")
        if not isinstance(normalized := self.normalized_coordinates, bool | np.bool_):
            raise TypeError(f"normalized_coordinates is a bool, not {name_given(normalized)}")
        sampling = Sampling(self.filter, self.address, bool(normalized))
        if not sampling.is_defined:
            raise ValueError(f"address={self.address!r} needs normalized_coordinates=True")
        object.__setattr__(self, "_sampling", sampling)


def native_of(region: Region) -> NativeImage | None:
    """The driver's image that the region is a part of, or None if it lies in plain memory."""
    if (allocation := region.allocation) is None or not isinstance(allocation.block.kind, Format):
        return None
    return allocation.owner.context.images.by_address[allocation.block.address]


Passed: TypeAlias = tuple[int, tuple[Region, ...], tuple[Region, ...]]
"""An image as a kernel's argument: the value that is passed, and the regions that the kernel reads
and writes through it."""


class Texture:
    """An image with a sampler, from `Image.texture`: the argument for a `cudaTextureObject_t`."""

    __slots__ = ("_passed", "_pixels", "image", "sampler")

    def __init__(self, image: Image, sampler: Sampler) -> None:
        self.image = image
        self.sampler = sampler
        self._pixels = image._pixels
        self._passed: dict[object, Passed] = {}


def _check_index(index: Index, shape: tuple[int, ...]) -> None:
    """Raise `IndexError` unless the index chooses a box of whole pixels."""
    keys = index if isinstance(index, tuple) else (index,)
    if any(key is None or (isinstance(key, slice) and key.step not in (None, 1)) for key in keys):
        raise IndexError(
            f"a slice of an image is a box of pixels, so it has no steps or new axes; got {index!r}"
        )
    given = [key for key in keys if key is not ...]
    follows_ellipsis = len(given) < len(keys) and keys[-1] is not ...
    if follows_ellipsis or len(given) == len(shape):
        channels = given[-1]
        if not (isinstance(channels, slice) and channels.indices(shape[-1]) == (0, shape[-1], 1)):
            raise IndexError(f"a slice of an image has all of its channels, not {channels!r}")


class Image:
    """Pixels that kernels read through a sampler, from `Device.image`; or a box of those.

    Its members work from any thread. None of them waits, so there is nothing to cancel. Once it is
    freed or its device is closed, slicing it or giving it to a command raises `ClosedError`.
    """

    __slots__ = ("__weakref__", "_descriptor", "_format", "_passed", "_pixels")

    def __init__(self, pixels: Buffer, format: Format, descriptor: Buffer | None = None) -> None:
        """`format` is that of the whole image, even for a slice. A bindless image has a
        `descriptor`, in which OpenCL C finds its CUDA surface and textures."""
        self._pixels, self._format, self._descriptor = pixels, format, descriptor
        self._passed: dict[object, Passed] = {}
        """How launches pass the image, cached for each kind of parameter that has taken it."""

    @property
    def shape(self) -> tuple[int, ...]:
        """As NumPy has it, such as (height, width, channels)."""
        return self._pixels.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of a channel."""
        return self._pixels.dtype

    @property
    def normalized(self) -> bool:
        """Whether kernels see its integers as 0 to 1, or as -1 to 1 if they have a sign."""
        return self._format.type in _NORMALIZED

    @property
    def nbytes(self) -> int:
        """The bytes of its pixels, without the padding that a driver may add."""
        return self._pixels.nbytes

    def _open_pixels(self) -> Buffer:
        pixels = self._pixels
        if pixels._allocation.owner.detached:
            raise ClosedError("the image's device is closed")
        if pixels._lease.claim is None:
            raise ClosedError("the image was freed")
        return pixels

    def __getitem__(self, index: Index) -> Image:
        """A box of its pixels, for `memcpy` and `to_host`. Kernels take only whole images.

        It raises `IndexError` for an index out of bounds, a step, or a part of the channels.
        """
        part = self._open_pixels()[index]
        _check_index(index, self.shape)
        return Image(part, self._format, None if self._descriptor is None else self._descriptor[:])

    def texture(self, sampler: Sampler) -> Texture:
        """The argument for CUDA C's `cudaTextureObject_t`. A launch counts it as read.

        It raises `UnsupportedError` on a device that has no CUDA C, and `ValueError` for a linear
        filter on integers that are not normalized.
        """
        if not isinstance(sampler, Sampler):
            raise TypeError(f"texture takes an aioze.Sampler, not {name_given(sampler)}")
        owner = self._open_pixels()._allocation.owner
        if not owner.context.images.are_bindless:
            raise UnsupportedError(
                f"texture objects are for CUDA C, which {owner.hardware.name} does not run; "
                "OpenCL C takes the image and the sampler as two arguments"
            )
        if sampler.filter == "linear" and not self._format.reads_as_float:
            raise ValueError("a linear filter needs floats, or an image with normalized=True")
        return Texture(self, sampler)

    def free(self) -> None:
        """Close this image and its slices or, if it is a slice, only itself.

        The memory goes back once no operation uses it. It may be repeated, and raises nothing.
        """
        for buffer in self._buffers():
            buffer.free()

    def _buffers(self) -> tuple[Buffer, ...]:
        return (self._pixels,) if self._descriptor is None else (self._pixels, self._descriptor)

    def __enter__(self) -> Self:
        self._open_pixels()
        return self

    def __exit__(self, *exception: object) -> None:
        self.free()

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("an Image is not an array; await device.to_host(image)")

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Image cannot be pickled or copied; copy its pixels with memcpy")

    def __repr__(self) -> str:
        pixels = self._pixels
        closed = pixels._lease.claim is None or pixels._allocation.owner.detached
        element = f"{'normalized ' * self.normalized}{self.dtype}"
        return f"<aioze.Image {element} {self.shape}{' closed' * closed}>"
