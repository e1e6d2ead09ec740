"""The public `DeviceInfo`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from .._native._binding import lib
from .._ze.hardware import INTEL, NVIDIA, Hardware
from . import aspects, partitions

_VENDORS = {INTEL: "Intel", NVIDIA: "NVIDIA"}
_NVIDIA_FAMILIES = (
    (range(50, 60), "Maxwell"),
    (range(60, 70), "Pascal"),
    (range(70, 75), "Volta"),
    (range(75, 80), "Turing"),
    (range(80, 89), "Ampere"),
    (range(89, 90), "Ada"),
    (range(90, 100), "Hopper"),
    (range(100, 130), "Blackwell"),
)


@dataclass(frozen=True)
class DeviceInfo:
    """A device that can be opened. `aioze.devices()` lists them.

    What a driver does not tell is None. A `DeviceInfo` can be pickled, and selects its device in
    another process if that has the same id there.
    """

    name: str
    """The model's name, as the driver gives it."""
    id: str
    """A selector for this device, such as "intel:0", or "intel:0.1" for a sub-device."""
    type: Literal["gpu", "cpu"]
    """The kind of processor."""
    discrete: bool
    """Whether the device has memory of its own."""
    total_memory: int
    """The bytes of its memory."""
    parent: DeviceInfo | None = field(repr=False, compare=False)
    """The device that this one is a part of."""
    _hardware: Hardware = field(repr=False, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the facts without the handles. As a selector, the copy finds the device again."""
        return vars(self) | {"_hardware": _without_handles(self._hardware)}

    @property
    def vendor(self) -> str:
        """The maker's name: "Intel", "NVIDIA" or "unknown"."""
        return _VENDORS.get(self.vendor_id, "unknown")

    @property
    def vendor_id(self) -> int:
        """The maker's PCI vendor id, such as 0x8086."""
        return self._hardware.vendor_id

    @property
    def pci_id(self) -> int | None:
        """The PCI device id, such as 0xE20B."""
        if self.vendor_id != NVIDIA:
            return self._hardware.device_id or None
        from pathlib import Path  # It is slow to import.

        try:  # Most releases of CUDA do not tell it.
            return int(Path(f"/sys/bus/pci/devices/{self.pci_address}/device").read_text(), 16)
        except OSError:
            return None

    @property
    def pci_address(self) -> str | None:
        """Its place on the bus, such as "0000:03:00.0", or None if the driver does not tell it."""
        return self._hardware.pci_address

    @property
    def uuid(self) -> str:
        """Its unique id, in the 8-4-4-4-12 form. A compute slice has its parent's."""
        digits = self._hardware.uuid.hex()
        return "-".join((digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:]))

    @property
    def architecture(self) -> str:
        """The chip's name, such as "bmg-g21", "sm_90" or "x86_64", or else "unknown"."""
        if chip := self._hardware.chip:
            return chip.architecture
        if self.vendor_id == NVIDIA:
            return f"sm_{self._hardware.device_id}"
        return os.uname().machine if self.type == "cpu" else "unknown"

    @property
    def family(self) -> str:
        """The chip's generation, such as "Xe2" or "Hopper", or else "unknown"."""
        if chip := self._hardware.chip:
            return chip.family
        for capabilities, family in _NVIDIA_FAMILIES:
            if self.vendor_id == NVIDIA and self._hardware.device_id in capabilities:
                return family
        return "unknown"

    @property
    def ip_version(self) -> tuple[int, int, int] | None:
        """Intel's number for the chip: architecture, release and revision."""
        return self._hardware.ip_version

    @property
    def driver_version(self) -> tuple[int, int, int]:
        """The driver's major, minor and build number."""
        return self._hardware.driver_version

    @property
    def api_version(self) -> tuple[int, int]:
        """The major and minor version of Level Zero that the driver implements."""
        return self._hardware.version

    @property
    def extensions(self) -> frozenset[str]:
        """The names of the Level Zero extensions that the driver lists."""
        return self._hardware.extensions

    @property
    def languages(self) -> tuple[str, ...]:
        """The values of `language` that `compile` takes, once a compiler is installed."""
        if "AIOZE_native_ptx" in self.extensions:
            return "opencl", "cuda"
        return ("opencl",) if self.has("spirv") else ()

    @property
    def clock_mhz(self) -> int | None:
        """The clock rate of the cores, or None if the driver does not tell it."""
        return self._hardware.clock_mhz or None

    @property
    def memory_clock_mhz(self) -> int | None:
        """The clock rate of the memory, or None if the driver does not tell it."""
        return self._hardware.memory_clock_mhz or None

    @property
    def compute_units(self) -> int:
        """Intel's execution units, NVIDIA's multiprocessors, or a CPU's hardware threads."""
        return self._hardware.compute_units

    @property
    def compute_engines(self) -> int:
        """The number of queues that can run kernels."""
        return sum(group.engines for group in self._hardware.groups if group.computes)

    @property
    def copy_engines(self) -> int:
        """The number of queues that only copy, and so can work beside kernels."""
        groups = self._hardware.groups
        return sum(group.engines for group in groups if group.copies and not group.computes)

    @property
    def cache_sizes(self) -> tuple[int, ...]:
        """The bytes of each level of cache. A GPU's driver tells only the last level."""
        return self._hardware.caches

    @property
    def max_group_items(self) -> int:
        """The most work-items in one group. A kernel may allow fewer."""
        return self._hardware.max_group

    @property
    def max_group_size(self) -> tuple[int, int, int]:
        """The most work-items along each dimension of a group."""
        return self._hardware.max_group_size

    @property
    def max_group_count(self) -> tuple[int, int, int]:
        """The most groups along each dimension of a launch."""
        return self._hardware.max_group_count

    @property
    def sub_group_sizes(self) -> tuple[int, ...]:
        """The numbers of work-items that the device can run in step, as one sub-group."""
        return self._hardware.sub_group_sizes

    @property
    def max_allocation(self) -> int:
        """The bytes in the driver's largest ordinary allocation. See the aspect "large_buffers"."""
        return self._hardware.max_allocation

    @property
    def max_local_memory(self) -> int:
        """The most bytes of local memory for one group."""
        return self._hardware.max_local

    @property
    def max_argument_bytes(self) -> int:
        """The most bytes for all of a kernel's arguments together."""
        return self._hardware.max_arguments

    @property
    def aspects(self) -> frozenset[str]:
        """Every name that `has` says yes to."""
        return frozenset(filter(self.has, aspects.ASPECTS))

    def has(self, aspect: str) -> bool:
        """Whether the device has a capability, such as "fp64".

        It raises `ValueError` for a name that aioze does not know.
        """
        return aspects.has(self._hardware, aspect)

    @property
    def root(self) -> DeviceInfo:
        """The device at the top of this one's parents, which is itself if it has none."""
        return self.parent.root if self.parent else self

    def partition(
        self,
        *,
        by: str | None = None,
        equally: int | None = None,
        counts: Iterable[int] | None = None,
    ) -> list[DeviceInfo]:
        """Sub-devices that share no compute unit. Give exactly one argument.

        `by` is "numa" for tiles, "compute_slice", or "next_partitionable" for whichever comes next.
        `equally` is the number of compute units in every part, and `counts` has one for each part.
        A division that the driver does not offer raises `UnsupportedError`.
        """
        if by is not None and equally is None and counts is None:
            paths = partitions.by_domain(self._hardware, self.id, by)
        elif equally is not None and by is None and counts is None:
            paths = partitions.equally(self._hardware, self.id, equally)
        elif counts is not None and by is None and equally is None:
            paths = partitions.by_counts(self._hardware, self.id, counts)
        else:
            raise TypeError("partition() takes exactly one of by, equally and counts")
        below = {info.id: info for info in walk(self)}
        return [below[".".join((self.id, *map(str, path)))] for path in paths]


def _without_handles(hardware: Hardware) -> Hardware:
    nothing: Any = None
    tiles = tuple(map(_without_handles, hardware.tiles))
    return replace(hardware, api=nothing, driver=nothing, device=nothing, tiles=tiles)


def describe(hardware: Hardware, id: str, parent: DeviceInfo | None = None) -> DeviceInfo:
    return DeviceInfo(
        name=hardware.name,
        id=id,
        type="gpu" if hardware.type == lib.ZE_DEVICE_TYPE_GPU else "cpu",
        discrete=hardware.discrete,
        total_memory=hardware.total_memory,
        parent=parent,
        _hardware=hardware,
    )


def walk(info: DeviceInfo) -> Iterator[DeviceInfo]:
    """Yield the device and all of its sub-devices, each before its own parts."""
    yield info
    for index, part in enumerate(partitions.parts(info._hardware)):
        yield from walk(describe(part, f"{info.id}.{index}", info))
