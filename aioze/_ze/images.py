"""A context's images and samplers.

An image is treated as an allocation whose kind is its `Format`, so that pools and limits handle it
as they handle memory. Its address is made up: it identifies the pixels, and points to nothing.
"""

import math
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import product, starmap
from typing import Any, NamedTuple

from .._errors import DriverError, UnsupportedError
from .._native._binding import ffi, lib
from .hardware import Hardware
from .library import Handle, as_number, structure

FILTERS = {
    "nearest": lib.ZE_SAMPLER_FILTER_MODE_NEAREST,
    "linear": lib.ZE_SAMPLER_FILTER_MODE_LINEAR,
}
# The keys are OpenCL's names, in its order. Level Zero means something else by "clamp".
ADDRESS_MODES = {
    "none": lib.ZE_SAMPLER_ADDRESS_MODE_NONE,
    "clamp_to_edge": lib.ZE_SAMPLER_ADDRESS_MODE_CLAMP,
    "clamp": lib.ZE_SAMPLER_ADDRESS_MODE_CLAMP_TO_BORDER,
    "repeat": lib.ZE_SAMPLER_ADDRESS_MODE_REPEAT,
    "mirrored_repeat": lib.ZE_SAMPLER_ADDRESS_MODE_MIRROR,
}
_FIRST_ADDRESS = 1 << 62  # No memory has an address between this and twice this.
_SWAPPED_BEFORE_API_1_3 = {"clamp": "clamp_to_edge", "clamp_to_edge": "clamp"}
_TYPES = lib.ZE_IMAGE_TYPE_1D, lib.ZE_IMAGE_TYPE_2D, lib.ZE_IMAGE_TYPE_3D
_SWIZZLES = {1: "R001", 2: "RG01", 4: "RGBA"}
_UNSUPPORTED_IMAGE = (
    "ZE_RESULT_ERROR_DEPENDENCY_UNAVAILABLE",
    "ZE_RESULT_ERROR_UNSUPPORTED_IMAGE_FORMAT",
    "ZE_RESULT_ERROR_UNSUPPORTED_SIZE",
)


class Sampling(NamedTuple):
    """The settings of a sampler: a key of `FILTERS`, one of `ADDRESS_MODES`, and whether
    coordinates run from zero to one."""

    filter: str
    address: str
    normalized: bool

    @property
    def is_defined(self) -> bool:
        """Whether OpenCL defines this combination. Only normalized coordinates can repeat."""
        return self.normalized or self.address not in ("repeat", "mirrored_repeat")


def _all_samplings() -> list[Sampling]:
    combinations = starmap(Sampling, product(FILTERS, ADDRESS_MODES, (False, True)))
    return [sampling for sampling in combinations if sampling.is_defined]


class Format(NamedTuple):
    """The size and the pixel type of an image. Images of equal formats can replace each other."""

    shape: tuple[int, ...]
    """The shape as NumPy has it, with the channels last."""
    channel_size: int
    type: int
    """A `ze_image_format_type_t`."""

    def __str__(self) -> str:
        """Name this kind of allocation in messages, where memory has "device" or "host"."""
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
    """The driver's objects for one image."""

    def __init__(self, format: Format) -> None:
        self.format = format
        self.handles: list[Handle] = []
        """The image's own handle, and then those of its views."""
        self.argument = 0
        """What an OpenCL C kernel takes: the image's own handle, as a number."""
        self.surface = 0
        self.textures: dict[Sampling, int] = {}
        """What a CUDA C kernel takes: the surface object, and the texture objects."""


class Images:
    """Creates and destroys a context's images and samplers. Any thread may use it."""

    def __init__(self, hardware: Hardware, context: Handle) -> None:
        self._hardware = hardware
        self._api = hardware.api
        self._context = context
        self._lock = threading.Lock()
        self._next_address = _FIRST_ADDRESS
        self.by_address: dict[int, NativeImage] = {}
        self.samplers: dict[Sampling, int] = {}
        """The samplers' handles, once `make_samplers` has been called."""
        self.are_bindless = "AIOZE_native_ptx" in hardware.extensions
        """Whether kernels take only texture and surface objects."""
        self.limits: tuple[int, ...] | None = None
        """The longest side of an image of one, two and three dimensions. It is None until
        `read_limits` has been called, and empty if the driver has no images."""

    def read_limits(self) -> None:
        if self.limits is None:
            found = self._api.read(
                "zeDeviceGetImageProperties", self._hardware.device, "device_image_properties"
            )
            limits = found.maxImageDims1D, found.maxImageDims2D, found.maxImageDims3D
            self.limits = limits if all(limits) else ()

    @property
    def serves_opencl(self) -> bool:
        """Whether kernels can take OpenCL C's own image and sampler types, after `read_limits`."""
        return not self.are_bindless and bool(self.limits)

    def _sampler_desc(self, sampling: Sampling) -> Any:
        address = sampling.address
        if self._hardware.version < (1, 3):  # Intel's drivers had the two clamping modes swapped.
            address = _SWAPPED_BEFORE_API_1_3.get(address, address)
        return structure(
            "sampler_desc",
            addressMode=ADDRESS_MODES[address],
            filterMode=FILTERS[sampling.filter],
            isNormalized=sampling.normalized,
        )

    def make_samplers(self) -> None:
        """Create every sampler in advance, so that no launch has to wait for one. There are 16."""
        self.read_limits()
        with self._lock:
            for sampling in _all_samplings() if self.serves_opencl else ():
                if sampling not in self.samplers:
                    desc = self._sampler_desc(sampling)
                    handle = self._api.create(
                        "zeSamplerCreate", "sampler", self._context, self._hardware.device, desc
                    )
                    self.samplers[sampling] = as_number(handle)

    def allocate(self, format: Format) -> int:
        """Create an image, and return its made-up address. This blocks."""
        with self._lock:
            address = self._next_address
            self._next_address += format.nbytes
            self.by_address[address] = image = NativeImage(format)
        try:
            self._create_image(image)
        except BaseException:
            self.free(address)
            raise
        return address

    def _create_image(self, image: NativeImage) -> None:
        format = image.format
        width, height, depth = format.size
        channels = format.shape[-1]
        bits = str(8 * format.channel_size)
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
        image.argument = as_number(self._create_handle(image, "zeImageCreate", desc))
        if self.are_bindless:
            self._create_cuda_objects(image, desc)

    def _create_cuda_objects(self, image: NativeImage, desc: Any) -> None:
        """Create the image's surface and its few textures now, so that no launch waits for one."""
        image.surface = self._create_bindless_view(image, desc, None)
        for sampling in _all_samplings():
            blends_integers = sampling.filter == "linear" and not image.format.reads_as_float
            if sampling.address == "none" or blends_integers:
                continue
            image.textures[sampling] = texture = self._create_bindless_view(image, desc, sampling)
            if sampling.address == "clamp_to_edge":
                # The mode "none" leaves reads beyond the edge undefined, so it can share this one.
                image.textures[sampling._replace(address="none")] = texture

    def _create_handle(self, image: NativeImage, call: str, *args: Any) -> Handle:
        """Create the image or one of its views with this function, and note the handle in it."""
        try:
            handle = self._api.create(call, "image", self._context, self._hardware.device, *args)
        except DriverError as error:
            if error.result not in _UNSUPPORTED_IMAGE:
                raise
            raise UnsupportedError(f"{self._hardware.name} has no such image: {error}") from None
        image.handles.append(handle)
        return handle

    def _create_bindless_view(
        self, image: NativeImage, desc: Any, sampling: Sampling | None
    ) -> int:
        """Create a view, and return its texture object, or its surface if `sampling` is None."""
        bindless = ffi.new("ze_image_bindless_exp_desc_t *")
        bindless.stype = lib.ZE_STRUCTURE_TYPE_BINDLESS_IMAGE_EXP_DESC
        bindless.flags = lib.ZE_IMAGE_BINDLESS_EXP_FLAG_BINDLESS
        if sampling is not None:
            bindless.flags |= lib.ZE_IMAGE_BINDLESS_EXP_FLAG_SAMPLED_IMAGE
            sampler_desc = self._sampler_desc(sampling)  # A `pNext` alone would not keep it alive.
            bindless.pNext = sampler_desc
        desc.pNext = bindless
        view = self._create_handle(image, "zeImageViewCreateExp", desc, image.handles[0])
        out = ffi.new("uint64_t *")
        self._api.call("zeImageGetDeviceOffsetExp", view, out)
        return int(out[0])

    def free(self, address: int) -> None:
        """Destroy an image that no command uses. On NVIDIA this waits for the running kernels."""
        with self._lock:
            image = self.by_address.pop(address)
        with ExitStack() as stack:  # The views go first, and one failure stops none of the others.
            for handle in image.handles:
                stack.callback(self._api.call, "zeImageDestroy", handle)

    def destructors(self) -> list[Callable[[], None]]:
        """Return the functions that destroy all images and samplers, for the context's closing."""
        samplers = (ffi.cast("ze_sampler_handle_t", each) for each in self.samplers.values())
        return [
            *(partial(self.free, address) for address in self.by_address),
            *(partial(self._api.call, "zeSamplerDestroy", each) for each in samplers),
        ]
