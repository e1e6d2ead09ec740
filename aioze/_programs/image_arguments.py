"""Checks a launch's images and samplers, and finds the handle or address to pass for each."""

from .._errors import ClosedError, UnsupportedError, name_given
from .._memory.image import Image, Passed, Sampler, Texture, native_of
from .._memory.image_descriptor import sampler_bits
from .._ze.images import Images
from .signature import SURFACE, TEXTURE, Kind, Parameter

KINDS = frozenset({"image", "described_image", "bindless"})
"""The kinds of parameters that take an image or a texture."""
_DIMENSIONS = {f"image{count}d_t": count for count in (1, 2, 3)}
_DEFAULT_SAMPLER = Sampler()


def guess_kind(images: Images, value: object) -> Kind | None:
    """Return the kind of a parameter that the binary does not describe, from its argument.

    It is None if the argument is no image, texture or sampler that the device can take.
    """
    if isinstance(value, Sampler):
        return "sampler" if images.serves_opencl else None
    if not isinstance(value, Image | Texture):
        return None
    if images.are_bindless:
        return "bindless"
    return "image" if images.serves_opencl else "described_image"


def cannot_pass(label: str) -> UnsupportedError:
    return UnsupportedError(
        f"{label} cannot be passed. aioze has none of OpenCL's pipes and queues, and no images but "
        "image1d_t, image2d_t and image3d_t. Where the driver has no images for OpenCL C, aioze "
        "adds its own images and samplers to the source: the module must then come from compile(), "
        "and use only the image functions that aioze defines"
    )


def pass_sampler(images: Images, parameter: Parameter, value: object, label: str) -> int:
    """Check a sampler, and return its handle, or its bits for `images.cl`."""
    if not isinstance(value, Sampler):
        raise TypeError(f"{label} takes an aioze.Sampler, not {name_given(value)}")
    if parameter.kind == "sampler_bits":
        return sampler_bits(value._sampling)
    if not images.serves_opencl:
        raise cannot_pass(label)
    return images.samplers[value._sampling]


def _checked_image(allocator: object, parameter: Parameter, image: object, label: str) -> Image:
    if not isinstance(image, Image):
        advice = "; OpenCL C takes the image and the sampler apart" * isinstance(image, Texture)
        raise TypeError(f"{label} takes an Image, not {name_given(image)}{advice}")
    try:
        region = image._open_pixels()._region
    except ClosedError as error:
        raise ClosedError(f"{label}: {error}") from None
    if image._pixels._allocation.owner is not allocator:
        raise ValueError(f"{label} is an image of another device; make one on the kernel's device")
    if region.shape != image._format.shape:
        raise ValueError(f"{label} takes a whole image, not a slice of one")
    declared = _DIMENSIONS.get(parameter.type_name)
    if declared and declared + 1 != len(region.shape):
        raise TypeError(
            f"{label} takes an image of {declared + 1} axes, counting the channels, "
            f"not one of the shape {image.shape}"
        )
    return image


def pass_image(allocator: object, parameter: Parameter, value: object, label: str) -> Passed:
    """Check an image or a texture, and return its argument and the regions that the kernel uses.

    The result holds for as long as the image is open, so the value keeps it under `cache_key`.
    """
    passed = _argument_for(allocator, parameter, value, label)
    assert isinstance(value, Image | Texture)
    value._passed[cache_key(allocator, parameter)] = passed
    return passed


def cache_key(allocator: object, parameter: Parameter) -> tuple[object, ...]:
    """Return all that the result of `pass_image` depends on, beside the value."""
    return id(allocator), parameter.kind, parameter.type_name, parameter.const


def _argument_for(allocator: object, parameter: Parameter, value: object, label: str) -> Passed:
    sampler = _DEFAULT_SAMPLER if parameter.type_name == TEXTURE else None
    if parameter.kind == "bindless" and isinstance(value, Texture):
        if parameter.type_name == SURFACE:
            raise TypeError(f"{label} takes the image itself, not a texture of it")
        sampler, value = value.sampler, value.image
    image = _checked_image(allocator, parameter, value, label)
    pixels = image._pixels._region_alone()
    reads, writes = (pixels, ()) if parameter.const or sampler else ((), pixels)
    if (native := native_of(pixels[0])) is None:
        if parameter.kind != "described_image":
            raise cannot_pass(label)
        return image._pixels._allocation.block.address, reads, writes
    if parameter.kind == "image":
        return native.argument, reads, writes
    if parameter.kind == "bindless":
        return native.textures[sampler._sampling] if sampler else native.surface, reads, writes
    if image._descriptor is None:
        raise UnsupportedError(
            f"{label} was built for a device without images; compile() the source for this device"
        )
    descriptor = image._descriptor._region
    return descriptor.address, (*reads, descriptor), writes
