"""Exports and imports memory as file descriptors. The functions that allocate may block."""

import os
import stat
import threading

from .._errors import DriverError, UnsupportedError
from .._native._binding import ffi, lib
from .context import Context, MemoryKind
from .descriptors import Descriptor
from .hardware import INTEL, NVIDIA, Hardware
from .library import structure

_DMA_BUF = lib.ZE_EXTERNAL_MEMORY_TYPE_FLAG_DMA_BUF
_OPAQUE = lib.ZE_EXTERNAL_MEMORY_TYPE_FLAG_OPAQUE_FD
_HIGH_DESCRIPTOR = 960  # near the usual limit of 1,024 open files
_NOT_MEMORY = (
    "the descriptor does not stand for memory; pass one that a GPU API has exported, "
    "such as a dma-buf"
)

_import_lock = threading.Lock()


def _descriptor_type(types: int) -> int:
    """Choose the kind of descriptor to use among a device's external memory types.

    The result is zero if none of them is a descriptor, as under WSL2. Intel's driver treats a
    dma-buf and an opaque descriptor alike, but its older releases know only the dma-buf.
    """
    return int(types & _DMA_BUF or types & _OPAQUE)


def imports_memory(hardware: Hardware) -> bool:
    return bool(_descriptor_type(hardware.import_types))


def shares_memory(hardware: Hardware) -> bool:
    return imports_memory(hardware) and bool(_descriptor_type(hardware.export_types))


def imports_semaphores(hardware: Hardware) -> bool:
    """Whether the device can import Vulkan's semaphores, as far as a quick check tells.

    This does not ask whether Vulkan has a driver for the GPU, because that takes long.
    """
    is_capable = hardware.vendor_id in (INTEL, NVIDIA) and imports_memory(hardware)
    return is_capable and bool(lib.aioze_vulkan_is_installed())


def allocate_for_export(context: Context, kind: MemoryKind, size: int, alignment: int) -> int:
    """Allocate memory that `export` accepts, and return its address.

    Intel's driver keeps such memory out of its pools. For pooled memory it would export the
    descriptor of the whole pool.
    """
    flags = _descriptor_type(context.hardware.export_types)
    extension = structure("external_memory_export_desc", flags=flags)
    return context.allocate(kind, size, alignment, extension)


def export(context: Context, address: int) -> Descriptor:
    """Return a descriptor of the driver's whole allocation for an address that the context gave."""
    flags = _descriptor_type(context.hardware.export_types)
    answer = structure("external_memory_export_fd", flags=flags, fd=-1)
    properties = structure("memory_allocation_properties", pNext=answer)
    base = ffi.cast("void *", context.base_of(address))
    result = context.api.table.zeMemGetAllocProperties(context.handle, base, properties, ffi.NULL)
    if result not in (lib.ZE_RESULT_SUCCESS, lib.ZE_RESULT_ERROR_UNSUPPORTED_FEATURE):
        raise context.api.error("zeMemGetAllocProperties", result)
    if result or answer.fd < 0:  # Intel's older drivers export device memory only.
        raise UnsupportedError(
            f"the driver of {context.hardware.name} cannot share this memory; "
            "share a buffer of kind='device', or update the driver"
        )
    return Descriptor.copy_of(answer.fd)  # The driver closes its own when the memory is freed.


def _length_of(descriptor: Descriptor) -> int | None:
    """Return the size of a descriptor's memory, or None if only NVIDIA's driver could tell."""
    status = os.fstat(descriptor.number)
    if stat.S_ISCHR(status.st_mode):
        return None
    if stat.S_IFMT(status.st_mode) not in (0, stat.S_IFREG):
        raise ValueError(_NOT_MEMORY)
    if status.st_size or stat.S_ISREG(status.st_mode):
        return status.st_size
    try:  # Older kernels tell a dma-buf's size only by a seek. A dma-buf has no position to lose.
        return os.lseek(descriptor.number, 0, os.SEEK_END)
    except OSError:
        raise ValueError(_NOT_MEMORY) from None


def _copy_for_driver(descriptor: Descriptor) -> Descriptor:
    """Return a duplicate of the descriptor, for the driver to import.

    Some drivers close the descriptor that they import, which shows only afterwards. The duplicate
    gets a high number, so that no other thread is likely to be given that number in between.
    """
    import fcntl

    try:
        return Descriptor(fcntl.fcntl(descriptor.number, fcntl.F_DUPFD_CLOEXEC, _HIGH_DESCRIPTOR))
    except OSError:  # The process's limit on open files is lower than that number.
        return Descriptor.copy_of(descriptor.number)


def open_memory(context: Context, kind: MemoryKind, size: int, descriptor: Descriptor) -> int:
    """Import the first `size` bytes of a descriptor's memory, and return their address."""
    length = _length_of(descriptor)
    if length is not None and length < size:  # Intel's driver does not check.
        raise ValueError(f"the descriptor stands for {length} bytes of memory, not {size}")
    flags = _descriptor_type(context.hardware.import_types)
    with _import_lock:
        copy = _copy_for_driver(descriptor)
        extension = structure("external_memory_import_fd", flags=flags, fd=copy.number)
        try:
            return context.allocate(kind, size, alignment=1, chain=extension)
        except DriverError as error:
            if error.result not in (
                "ZE_RESULT_ERROR_INVALID_ARGUMENT",
                "ZE_RESULT_ERROR_UNSUPPORTED_SIZE",
            ):
                raise
            raise ValueError(
                f"the descriptor does not stand for {size} bytes of memory that "
                f"{context.hardware.name} can import: {error}"
            ) from None
        finally:
            copy.close()  # This does nothing if the driver has closed it.
