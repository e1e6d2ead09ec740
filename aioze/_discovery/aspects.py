"""The capabilities that `DeviceInfo.has` knows."""

from collections.abc import Callable

from .._errors import name_given
from .._native._binding import lib
from .._ze import external
from .._ze.hardware import INTEL, NVIDIA, Hardware
from .partitions import sliced_group

# An NVIDIA GPU's `device_id` is its compute capability.
_VOLTA, _HOPPER = 70, 90


def _large_buffers(hardware: Hardware) -> bool:
    relaxed = hardware.relaxes_limit_for(hardware.total_memory)
    return (hardware.total_memory if relaxed else hardware.max_allocation) > 4 << 30


def _live_pipes(hardware: Hardware) -> bool:
    """Whether a running kernel and the host see each other's writes. Intel does not promise it."""
    return ASPECTS["item_progress"](hardware) or hardware.type == lib.ZE_DEVICE_TYPE_CPU


def _clusters(hardware: Hardware) -> bool:
    return "AIOZE_clusters" in hardware.extensions and hardware.device_id >= _HOPPER


def _never(hardware: Hardware) -> bool:
    """The answer for a capability that aioze offers on no device, whatever the hardware can do."""
    return False


ASPECTS: dict[str, Callable[[Hardware], bool]] = {
    "fp16": lambda h: h.has_fp16,
    "fp64": lambda h: h.has_fp64,
    "atomic64": lambda h: h.has_atomic64,
    "device_memory": lambda h: h.has_device,
    "host_memory": lambda h: h.has_host,
    "shared_memory": lambda h: h.has_shared,
    "concurrent_shared": lambda h: h.concurrent_shared,
    "atomic_host_memory": lambda h: h.atomic_host,
    "atomic_shared_memory": lambda h: h.atomic_shared,
    "pinning": lambda h: "ZE_extension_external_memmap_sysmem" in h.extensions,
    "large_buffers": _large_buffers,
    "ecc": lambda h: h.ecc,
    "copy_engine": lambda h: any(g.engines and g.copies and not g.computes for g in h.groups),
    "timestamps": lambda h: h.ticks_per_second > 0 and h.kernel_timestamp_bits > 0,
    "priority": lambda h: h.priorities,
    "cooperative_launch": lambda h: h.cooperative,
    "global_offset": lambda h: "ZE_experimental_global_offset" in h.extensions,
    "linking": lambda h: "ZE_experimental_module_program" in h.extensions,
    "spirv": lambda h: h.spirv_version >= (1, 0),
    # Level Zero has no query for forward progress, so these rest on each vendor's promises. A CPU
    # runtime runs a group's items one after another. NVIDIA's are independent from Volta on.
    "group_progress": lambda h: h.cooperative and h.vendor_id in (INTEL, NVIDIA),
    "sub_group_progress": lambda h: h.vendor_id in (INTEL, NVIDIA),
    "item_progress": lambda h: h.vendor_id == NVIDIA and h.device_id >= _VOLTA,
    "tiles": lambda h: bool(h.tiles),
    "compute_slices": lambda h: sliced_group(h) is not None,
    "images": lambda h: h.has_device,  # They are in plain memory where the driver has none.
    "sharing": external.shares_memory,
    "external_memory": external.imports_memory,
    "external_semaphores": external.imports_semaphores,
    "host_pipes": lambda h: h.has_host,
    "live_pipes": _live_pipes,
    "clusters": _clusters,
    "cluster_launch": _clusters,
    "system_memory": _never,
    "kernel_fusion": _never,
}


def has(hardware: Hardware, aspect: str) -> bool:
    if not isinstance(aspect, str):
        raise TypeError(f"an aspect is a string, not {name_given(aspect)}")
    if aspect not in ASPECTS:
        raise ValueError(f"unknown aspect {aspect!r}; the known ones are {', '.join(ASPECTS)}")
    return ASPECTS[aspect](hardware)
