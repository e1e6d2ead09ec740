"""The driver's calls for memory that a file descriptor stands for. Those that allocate block."""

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
_HIGH_DESCRIPTOR = 960

_importing = threading.Lock()


def _best_type(types: int) -> int:
    """Zero if none is a descriptor, as under WSL2. Intel's driver treats the two alike, but its
    older releases know only the first."""
    return int(types & _DMA_BUF or types & _OPAQUE)


def imports_memory(hardware: Hardware) -> bool:
    return bool(_best_type(hardware.import_types))


def shares_memory(hardware: Hardware) -> bool:
    return imports_memory(hardware) and bool(_best_type(hardware.export_types))


def imports_semaphores(hardware: Hardware) -> bool:
    """Whether Vulkan also has a driver for the GPU is not asked, because that takes long."""
    is_capable = hardware.vendor_id in (INTEL, NVIDIA) and imports_memory(hardware)
    return is_capable and bool(lib.aioze_vulkan_is_installed())


def allocate_for_export(context: Context, kind: MemoryKind, size: int, alignment: int) -> int:
    """Intel's driver keeps such memory out of its pools, whose descriptor it would export."""
    flags = _best_type(context.hardware.export_types)
    chain = structure("external_memory_export_desc", flags=flags)
    return context.allocate(kind, size, alignment, chain)


def export(context: Context, address: int) -> Descriptor:
    """The descriptor of all that the driver allocated for this address."""
    flags = _best_type(context.hardware.export_types)
    answer = structure("external_memory_export_fd", flags=flags, fd=-1)
    properties = structure("memory_allocation_properties", pNext=answer)
    base = ffi.cast("void *", context.base_of(address))
    result = context.api.table.zeMemGetAllocProperties(context.handle, base, properties, ffi.NULL)
    if result not in (lib.ZE_RESULT_SUCCESS, lib.ZE_RESULT_ERROR_UNSUPPORTED_FEATURE):
        raise context.api.error("zeMemGetAllocProperties", result)
    if result or answer.fd < 0:  # Intel's older drivers export device memory only.
        raise UnsupportedError(f"the driver of {context.hardware.name} cannot share this memory")
    return Descriptor.copy_of(answer.fd)  # The driver closes its own when the memory is freed.


def _length_of(descriptor: Descriptor) -> int | None:
    """The bytes of the memory, or None if only the driver can tell, as for NVIDIA's."""
    status = os.fstat(descriptor.number)
    if stat.S_ISCHR(status.st_mode):
        return None
    if stat.S_IFMT(status.st_mode) not in (0, stat.S_IFREG):
        raise ValueError("the descriptor does not stand for memory")
    if status.st_size or stat.S_ISREG(status.st_mode):
        return status.st_size
    try:  # Older kernels tell a dma-buf's size only this way. It has no position to disturb.
        return os.lseek(descriptor.number, 0, os.SEEK_END)
    except OSError:
        raise ValueError("the descriptor does not stand for memory") from None


def _copy_for_driver(descriptor: Descriptor) -> Descriptor:
    """Some drivers close the descriptor that they import, and only a later look tells which. So the
    copy gets a number that no other thread is likely to be given in between."""
    import fcntl

    try:
        return Descriptor(fcntl.fcntl(descriptor.number, fcntl.F_DUPFD_CLOEXEC, _HIGH_DESCRIPTOR))
    except OSError:  # The process may not have so many.
        return Descriptor.copy_of(descriptor.number)


def open_memory(context: Context, kind: MemoryKind, size: int, descriptor: Descriptor) -> int:
    """Make an allocation of the first `size` bytes of the memory, and return its address."""
    length = _length_of(descriptor)
    if length is not None and length < size:  # Intel's driver does not check.
        raise ValueError(f"the descriptor stands for {length} bytes of memory, not {size}")
    flags = _best_type(context.hardware.import_types)
    with _importing:
        copy = _copy_for_driver(descriptor)
        chain = structure("external_memory_import_fd", flags=flags, fd=copy.number)
        try:
            return context.allocate(kind, size, 1, chain)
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
            copy.close()  # Unless the driver has.
