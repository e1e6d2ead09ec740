"""Checks that memory can pass between a device and the libraries that run on SYCL.

It can only if both use the same Level Zero context. Any thread may call these functions.
"""

from .._errors import UnsupportedError
from .._ze.context import Context
from .._ze.foreign import ForeignMemory, locate
from .._ze.library import as_number
from .._ze.sycl import Neighbour, failure_of, neighbours_of
from .region import Region


def library_in_context(context: Context, action: str, alternative: str) -> Neighbour:
    """The first SYCL library that works in the context. It raises `BufferError` if there is none.

    The message says that the memory cannot be "imported" or "exported", as `action` has it, and
    ends with the `alternative` that the user has.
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
        f"the memory cannot be {action} on {hardware.name}, because {cause}, or else {alternative}"
    ) from failure_of(hardware)


def locate_loan(context: Context, region: Region) -> ForeignMemory:
    """The allocation around a SYCL library's array. It raises if the device cannot use that."""
    hardware = context.hardware
    family = library_in_context(context, "imported", "copy it through the host").family
    if (memory := locate(hardware, context.handle, region.low)) is None:
        raise UnsupportedError(
            f"the array is in the memory of another SYCL context than that of {hardware.name}; "
            "copy it through the host"
        )
    if memory.device and memory.device not in family:
        raise ValueError(
            f"the array is on another GPU than this {hardware.name}; import it on that device"
        )
    if region.high > memory.addresses.stop:
        raise BufferError("the array reaches past the end of its allocation")
    return memory
