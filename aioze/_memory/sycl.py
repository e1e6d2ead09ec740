"""Whether memory can pass between a device and the libraries that run on SYCL. Any thread."""

from .._errors import UnsupportedError
from .._ze.context import Context
from .._ze.foreign import ForeignMemory, as_number, locate
from .._ze.sycl import Neighbour, failure_of, neighbours_of
from .region import Region


def sharer_of(context: Context, refused: str, otherwise: str) -> Neighbour:
    """The first library that works in the context. It raises `BufferError` if there is none.

    Its message says that memory cannot be `refused`, and what the user can do `otherwise`.
    """
    hardware = context.hardware
    neighbours = neighbours_of(hardware)
    for neighbour in neighbours:
        if neighbour.context == as_number(context.handle):
            return neighbour
    if neighbours:
        cause = (
            "the driver's default context is not SYCL's, and "
            f"{neighbours[0].name} was not imported before open_device; import it first"
        )
    else:
        cause = (
            "neither dpnp nor PyTorch XPU is imported and has this device, and only they can tell "
            "SYCL's default context; import one before open_device"
        )
    raise BufferError(
        f"the memory cannot be {refused} on {hardware.name}, because {cause}, or else {otherwise}"
    ) from failure_of(hardware)


def locate_loan(context: Context, region: Region) -> ForeignMemory:
    """The allocation that a library's array lies in. It raises if the device cannot use that."""
    hardware = context.hardware
    family = sharer_of(context, "imported", "copy it through the host").family
    if (memory := locate(hardware, context.handle, region.low)) is None:
        raise UnsupportedError(
            f"the array is in the memory of another SYCL context than that of {hardware.name}; "
            "copy it through the host"
        )
    if memory.device and memory.device not in family:
        raise ValueError(f"the array is on another GPU than this {hardware.name}")
    if region.high > memory.addresses.stop:
        raise BufferError("the array reaches past the end of its allocation")
    return memory
