"""A context's images and samplers.

An image passes for an allocation whose kind is its `Format`, so that pools and limits treat it as
they treat memory. Its address is made up, and only names its pixels.
"""

import math
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from .._errors import DriverError, UnsupportedError
from .._native._binding import ffi, lib
from .hardware import Hardware
from .library import Handle, structure

FILTERS = {
    "nearest": lib.ZE_SAMPLER_FILTER_MODE_NEAREST,
    "linear": lib.ZE_SAMPLER_FILTER_MODE_LINEAR,
}
# These have OpenCL's names and order. Level Zero means something else by "clamp".
ADDRESS_MODES = {
    "none": lib.ZE_SAMPLER_ADDRESS_MODE_NONE,
    "clamp_to_edge": lib.ZE_SAMPLER_ADDRESS_MODE_CLAMP,
    "clamp": lib.ZE_SAMPLER_ADDRESS_MODE_CLAMP_TO_BORDER,
    "repeat": lib.ZE_SAMPLER_ADDRESS_MODE_REPEAT,
    "mirrored_repeat": lib.ZE_SAMPLER_ADDRESS_MODE_MIRROR,
}
_FIRST_ADDRESS = 1 << 62  # No memory has an address between this and twice this.
_BEFORE_API_1_3 = {"clamp": "clamp_to_edge", "clamp_to_edge": "clamp"}
_TYPES = lib.ZE_IMAGE_TYPE_1D, lib.ZE_IMAGE_TYPE_2D, lib.ZE_IMAGE_TYPE_3D
_SWIZZLES = {1: "R001", 2: "RG01", 4: "RGBA"}
_REFUSALS = (
    "ZE_RESULT_ERROR_DEPENDENCY_UNAVAILABLE",
    "ZE_RESULT_ERROR_UNSUPPORTED_IMAGE_FORMAT",
    "ZE_RESULT_ERROR_UNSUPPORTED_SIZE",
)


class Sampling(NamedTuple):
    filter: str
    address: str
    normalized: bool

    @property
    def is_defined(self) -> bool:
        return self.normalized or self.address not in ("repeat", "mirrored_repeat")


def _all_samplings() -> list[Sampling]:
    every = (Sampling(f, a, n) for f in FILTERS for a in ADDRESS_MODES for n in (False, True))
    return [each for each in every if each.is_defined]


class Format(NamedTuple):
    shape: tuple[int, ...]
    """NumPy's, which ends with the channels."""
    channel_size: int
    type: int
    """A `ze_image_format_type_t`."""

    def __str__(self) -> str:
        return "image"

    @property
    def dimensions(self) -> int:
        return len(self.shape) - 1

    @property
    def size(self) -> tuple[int, ...]:
        """The width, height and depth."""
        return (*self.shape[-2::-1], 1, 1)[:3]

    @property
    def pixel_size(self) -> int:
        return self.shape[-1] * self.channel_size

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.channel_size

    @property
    def reads_as_float(self) -> bool:
        return self.type not in (lib.ZE_IMAGE_FORMAT_TYPE_UINT, lib.ZE_IMAGE_FORMAT_TYPE_SINT)


class NativeImage:
    def __init__(self, format: Format) -> None:
        self.format = format
        self.handles: list[Handle] = []
        """The image's own, and then those of its views."""
        self.argument = 0
        """The image's own handle, as a number."""
        self.surface = 0
        self.textures: dict[Sampling, int] = {}
        """With `surface`, the objects that CUDA C takes."""


def _number(handle: Handle) -> int:
    return int(ffi.cast("uintptr_t", handle))


class Images:
    """Safe to use from several threads."""

    def __init__(self, hardware: Hardware, context: Handle) -> None:
        self._hardware, self._api, self._context = hardware, hardware.api, context
        self._lock = threading.Lock()
        self._next_address = _FIRST_ADDRESS
        self.by_address: dict[int, NativeImage] = {}
        self.samplers: dict[Sampling, int] = {}
        """Their handles, once `make_samplers` has been called."""
        self.are_bindless = "AIOZE_native_ptx" in hardware.extensions
        """Whether kernels take only texture and surface objects."""
        self.limits: tuple[int, ...] | None = None
        """Once they have been read: the longest side for one to three dimensions, or nothing if the
        driver has no images."""

    def read_limits(self) -> None:
        if self.limits is None:
            call, device = "zeDeviceGetImageProperties", self._hardware.device
            found = self._api.read(call, device, "device_image_properties")
            limits = found.maxImageDims1D, found.maxImageDims2D, found.maxImageDims3D
            self.limits = limits if all(limits) else ()

    @property
    def serves_opencl(self) -> bool:
        """Whether OpenCL C's own types of images and samplers can be passed."""
        return not self.are_bindless and bool(self.limits)

    def _sampler_desc(self, sampling: Sampling) -> Any:
        address = sampling.address
        if self._hardware.version < (1, 3):  # Intel's drivers had these two swapped.
            address = _BEFORE_API_1_3.get(address, address)
        return structure(
            "sampler_desc",
            addressMode=ADDRESS_MODES[address],
            filterMode=FILTERS[sampling.filter],
            isNormalized=sampling.normalized,
        )

    def make_samplers(self) -> None:
        """There are only sixteen, so a launch never has to wait for one."""
        self.read_limits()
        with self._lock:
            for sampling in _all_samplings() if self.serves_opencl else ():
                if sampling not in self.samplers:
                    place = self._context, self._hardware.device, self._sampler_desc(sampling)
                    handle = self._api.create("zeSamplerCreate", "sampler", *place)
                    self.samplers[sampling] = _number(handle)

    def allocate(self, format: Format) -> int:
        """Make an image, and return its address. This blocks."""
        with self._lock:
            address = self._next_address
            self._next_address += format.nbytes
            self.by_address[address] = image = NativeImage(format)
        try:
            self._make(image)
        except BaseException:
            self.free(address)
            raise
        return address

    def _make(self, image: NativeImage) -> None:
        format, (width, height, depth) = image.format, image.format.size
        channels, bits = format.shape[-1], str(8 * format.channel_size)
        layout = getattr(lib, "_".join(["ZE_IMAGE_FORMAT_LAYOUT", *[bits] * channels]))
        swizzles = (getattr(lib, f"ZE_IMAGE_FORMAT_SWIZZLE_{x}") for x in _SWIZZLES[channels])
        desc = structure(
            "image_desc",
            flags=lib.ZE_IMAGE_FLAG_KERNEL_WRITE,
            type=_TYPES[format.dimensions - 1],
            format=(layout, format.type, *swizzles),
            width=width,
            height=height,
            depth=depth,
        )
        image.argument = _number(self._create(image, "zeImageCreate", desc))
        if self.are_bindless:
            self._make_objects(image, desc)

    def _make_objects(self, image: NativeImage, desc: Any) -> None:
        """They are few, so a launch never has to wait for one."""
        image.surface = self._bindless(image, desc, None)
        for sampling in _all_samplings():
            blends_integers = sampling.filter == "linear" and not image.format.reads_as_float
            if sampling.address == "none" or blends_integers:
                continue
            image.textures[sampling] = texture = self._bindless(image, desc, sampling)
            if sampling.address == "clamp_to_edge":
                image.textures[sampling._replace(address="none")] = texture

    def _create(self, image: NativeImage, call: str, *args: Any) -> Handle:
        try:
            handle = self._api.create(call, "image", self._context, self._hardware.device, *args)
        except DriverError as error:
            if error.result not in _REFUSALS:
                raise
            raise UnsupportedError(f"{self._hardware.name} has no such image: {error}") from None
        image.handles.append(handle)
        return handle

    def _bindless(self, image: NativeImage, desc: Any, sampling: Sampling | None) -> int:
        bindless = ffi.new("ze_image_bindless_exp_desc_t *")
        bindless.stype = lib.ZE_STRUCTURE_TYPE_BINDLESS_IMAGE_EXP_DESC
        bindless.flags = lib.ZE_IMAGE_BINDLESS_EXP_FLAG_BINDLESS
        if sampling is not None:
            bindless.flags |= lib.ZE_IMAGE_BINDLESS_EXP_FLAG_SAMPLED_IMAGE
            bindless.pNext = _sampler = self._sampler_desc(sampling)  # The name keeps it alive.
        desc.pNext, out = bindless, ffi.new("uint64_t *")
        view = self._create(image, "zeImageViewCreateExp", desc, image.handles[0])
        self._api.call("zeImageGetDeviceOffsetExp", view, out)
        return int(out[0])

    def free(self, address: int) -> None:
        """Destroy an image that no command uses. On NVIDIA this waits for the running kernels."""
        with self._lock:
            image = self.by_address.pop(address)
        with ExitStack() as steps:  # Last first, and a refusal stops none of the others.
            for handle in image.handles:
                steps.callback(self._api.call, "zeImageDestroy", handle)

    def closing_steps(self) -> list[Callable[[], None]]:
        samplers = (ffi.cast("ze_sampler_handle_t", each) for each in self.samplers.values())
        return [
            *(partial(self.free, address) for address in self.by_address),
            *(partial(self._api.call, "zeSamplerDestroy", each) for each in samplers),
        ]
