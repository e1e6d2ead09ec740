"""Starts a library's drivers, and reads what their devices report."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from .._errors import Error
from .._native._binding import ffi, lib
from . import chips
from .library import Api, Handle, Library, structure, text

INTEL, NVIDIA = 0x8086, 0x10DE
_RELAXED_LIMITS = (
    "ZE_experimental_relaxed_allocation_limits",
    "ZE_extension_relaxed_allocation_limits",
)
# Before Xe-HPC, this is the highest limit that Intel's driver itself puts on one allocation.
_OLD_INTEL_MAX_ALLOCATION = (4 << 30) - 8192


class QueueGroup(NamedTuple):
    """Engines of one kind, which Level Zero calls a command queue group."""

    ordinal: int
    computes: bool
    copies: bool
    engines: int
    max_pattern: int
    """The longest pattern, in bytes, that the group's fills take."""
    first_index: int = 0
    """The driver's index of the first of the `engines`. Only a compute slice's is not zero."""


# It is not `frozen`, because each method that a dataclass generates slows down `import aioze`.
@dataclass(eq=False, repr=False)
class Hardware:
    """One device's handles, and the facts that it reports. They never change.

    The layers above decide from these facts, and never from the name of a driver.
    """

    api: Api
    driver: Handle
    device: Handle
    version: tuple[int, int]
    """The version of Level Zero that the driver implements."""
    driver_version: tuple[int, int, int]
    extensions: frozenset[str]
    name: str
    type: int
    vendor_id: int
    device_id: int
    """The PCI id, or from the CUDA bridge the compute capability: 90 for 9.0."""
    ip_version: tuple[int, int, int] | None
    chip: chips.Chip | None
    uuid: bytes
    pci_address: str | None
    compute_units: int
    clock_mhz: int
    memory_clock_mhz: int
    caches: tuple[int, ...]
    ecc: bool
    discrete: bool
    total_memory: int
    max_allocation: int
    has_device: bool
    has_host: bool
    has_shared: bool
    """Which kinds of memory the device can read and write."""
    concurrent_shared: bool
    """Whether the host may touch shared memory while the device uses it."""
    atomic_host: bool
    atomic_shared: bool
    """Whether the device's atomics on that kind of memory are atomic for the host too."""
    import_types: int
    export_types: int
    """Level Zero's flags for the kinds of external memory that it imports, and that it exports."""
    groups: tuple[QueueGroup, ...]
    cooperative: bool
    priorities: bool
    trusts_immediate_lists: bool
    region_limits: chips.RegionLimits | None
    max_group: int
    max_group_size: tuple[int, int, int]
    max_group_count: tuple[int, int, int]
    max_local: int
    local_step: int
    """A launch's `local` arguments together take a multiple of this many bytes."""
    sub_group_sizes: tuple[int, ...]
    max_arguments: int
    """The most bytes that a kernel's arguments may take together."""
    spirv_version: tuple[int, int]
    has_fp16: bool
    has_fp64: bool
    has_atomic64: bool
    ticks_per_second: int
    timestamp_bits: int
    kernel_timestamp_bits: int
    tiles: "tuple[Hardware, ...]"
    """The driver's own sub-devices."""

    @property
    def has_in_order_lists(self) -> bool:
        """Whether the driver has lists that keep their order by themselves.

        They came with API 1.7, but Intel's driver had sound ones while it still reported 1.6.
        """
        has_them_early = self.vendor_id == INTEL and self.driver_version >= (1, 6, 32149)
        return has_them_early or self.version >= (1, 7)

    def relaxes_limit_for(self, nbytes: int) -> bool:
        """Whether `max_allocation` can be lifted for an allocation of this size."""
        # Before Xe-HPC and API 1.5, Intel's own fill and copy kernels take an allocation's size
        # modulo 4 GiB, and skip what lies beyond. Under WSL2 the limit is far below that.
        is_old_intel = self.vendor_id == INTEL and self.version < (1, 5)
        if is_old_intel and self.max_allocation < 1 << 32 and nbytes > _OLD_INTEL_MAX_ALLOCATION:
            return False
        return not self.extensions.isdisjoint(_RELAXED_LIMITS)

    def local_room(self, static: int) -> int:
        """Return the bytes left for the `local` arguments of a kernel that declares `static` bytes
        of local memory itself."""
        return (self.max_local - static) // self.local_step * self.local_step


def _unpack_version(packed: int) -> tuple[int, int]:
    return packed >> 16, packed & 0xFFFF


def start_drivers(library: Library) -> list[Handle]:
    """Initialize the library's GPU drivers, and return their handles."""
    api = Api(library)
    if api.has("zeInitDrivers"):
        desc = structure("init_driver_type_desc", flags=lib.ZE_INIT_DRIVER_TYPE_FLAG_GPU)
        try:
            if drivers := api.enumerate("zeInitDrivers", "ze_driver_handle_t", after=(desc,)):
                return drivers
        except Error:
            pass  # Drivers before API 1.10 refuse this call. A real fault recurs in zeInit.
    api.call("zeInit", lib.ZE_INIT_FLAG_GPU_ONLY)
    return api.enumerate("zeDriverGet", "ze_driver_handle_t")


def read_devices(library: Library, driver: Handle) -> list[Hardware]:
    """Return the facts of each of a driver's whole devices."""
    packed = ffi.new("ze_api_version_t *")
    Api(library).call("zeDriverGetApiVersion", driver, packed)
    version = _unpack_version(packed[0])
    api = Api(library, version, driver)
    extensions = frozenset(
        text(extension.name)
        for extension in api.enumerate(
            "zeDriverGetExtensionProperties", "ze_driver_extension_properties_t", driver
        )
    )
    release = api.read("zeDriverGetProperties", driver, "driver_properties").driverVersion
    return [
        _read_device(api, driver, device, version, release, extensions)
        for device in api.enumerate("zeDeviceGet", "ze_device_handle_t", driver)
    ]


def driver_version(vendor: int, api: tuple[int, int], packed: int) -> tuple[int, int, int]:
    """Return the version that a driver goes by, from the number that it reports."""
    # Intel's driver has reported "1.3" ever since API 1.3. The version that it goes by is the
    # API's, followed by the build number.
    if vendor == INTEL and packed >> 16 == 0x0103:
        return *api, packed & 0xFFFF
    return packed >> 24, packed >> 16 & 0xFF, packed & 0xFFFF


def _read_core(
    api: Api, device: Handle, version: tuple[int, int], extensions: frozenset[str]
) -> tuple[Any, tuple[int, int, int] | None, int]:
    """Return the device's properties, its IP version and its number of execution units."""
    core = structure("device_properties")
    if version >= (1, 2):
        core.stype = lib.ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES_1_2
    ip, units = structure("device_ip_version_ext"), structure("eu_count_ext")
    for name, link in (("ZE_extension_device_ip_version", ip), ("ZE_extension_eu_count", units)):
        if name in extensions:
            link.pNext, core.pNext = core.pNext, link
    api.call("zeDeviceGetProperties", device, core)
    core.pNext = ffi.NULL
    return (
        core,
        chips.unpack(ip.ipVersion) if ip.ipVersion else None,
        # The product is only the fallback, because it also counts units that are fused off.
        units.numTotalEUs or core.numSlices * core.numSubslicesPerSlice * core.numEUsPerSubslice,
    )


def _read_pci_address(api: Api, device: Handle, extensions: frozenset[str]) -> str | None:
    call = "zeDevicePciGetPropertiesExt"
    if "ZE_extension_pci_properties" not in extensions or not api.has(call):
        return None
    try:
        properties = api.read(call, device, "pci_ext_properties")
    except Error:
        return None  # Intel's driver fails where the kernel does not tell it, as in some VMs.
    address = properties.address
    return f"{address.domain:04x}:{address.bus:02x}:{address.device:02x}.{address.function:x}"


def _read_device(
    api: Api,
    driver: Handle,
    device: Handle,
    version: tuple[int, int],
    release: int,
    extensions: frozenset[str],
) -> Hardware:
    core, ip_version, compute_units = _read_core(api, device, version, extensions)
    compute = api.read("zeDeviceGetComputeProperties", device, "device_compute_properties")
    modules = api.read("zeDeviceGetModuleProperties", device, "device_module_properties")
    access = api.read(
        "zeDeviceGetMemoryAccessProperties", device, "device_memory_access_properties"
    )
    external = api.read(
        "zeDeviceGetExternalMemoryProperties", device, "device_external_memory_properties"
    )
    memories = api.enumerate("zeDeviceGetMemoryProperties", "ze_device_memory_properties_t", device)
    groups = api.enumerate(
        "zeDeviceGetCommandQueueGroupProperties", "ze_command_queue_group_properties_t", device
    )
    caches = api.enumerate("zeDeviceGetCacheProperties", "ze_device_cache_properties_t", device)
    host, shared = access.hostAllocCapabilities, access.sharedSingleDeviceAllocCapabilities
    is_intel = core.vendorId == INTEL
    # Each vendor numbers its chips its own way. The CPU driver imitates Intel's.
    is_cpu_driver = "AIOZE_driver_cpu" in extensions
    chip = chips.identify(ip_version, core.deviceId) if is_intel or is_cpu_driver else None
    named_version = driver_version(core.vendorId, version, release)
    timer = core.timerResolution  # ticks a second from API 1.2 on, and nanoseconds a tick before
    is_like_intel = is_intel or chip is not None
    trusted = not is_like_intel or chips.trusts_immediate_lists(chip, named_version)
    cooperative = lib.ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COOPERATIVE_KERNELS
    return Hardware(
        api=api,
        driver=driver,
        device=device,
        version=version,
        driver_version=named_version,
        extensions=extensions,
        name=text(core.name),
        type=core.type,
        vendor_id=core.vendorId,
        device_id=core.deviceId,
        ip_version=ip_version,
        chip=chip,
        uuid=bytes(core.uuid),
        pci_address=_read_pci_address(api, device, extensions),
        compute_units=compute_units,
        clock_mhz=core.coreClockRate,
        memory_clock_mhz=max((memory.maxClockRate for memory in memories), default=0),
        caches=tuple(cache.cacheSize for cache in caches if cache.cacheSize),
        ecc=bool(core.flags & lib.ZE_DEVICE_PROPERTY_FLAG_ECC),
        discrete=not core.flags & lib.ZE_DEVICE_PROPERTY_FLAG_INTEGRATED,
        total_memory=sum(memory.totalSize for memory in memories) or core.maxMemAllocSize,
        max_allocation=core.maxMemAllocSize,
        has_device=bool(access.deviceAllocCapabilities & lib.ZE_MEMORY_ACCESS_CAP_FLAG_RW),
        has_host=bool(host & lib.ZE_MEMORY_ACCESS_CAP_FLAG_RW),
        has_shared=bool(shared & lib.ZE_MEMORY_ACCESS_CAP_FLAG_RW),
        concurrent_shared=bool(shared & lib.ZE_MEMORY_ACCESS_CAP_FLAG_CONCURRENT),
        atomic_host=bool(host & lib.ZE_MEMORY_ACCESS_CAP_FLAG_CONCURRENT_ATOMIC),
        atomic_shared=bool(shared & lib.ZE_MEMORY_ACCESS_CAP_FLAG_CONCURRENT_ATOMIC),
        import_types=external.memoryAllocationImportTypes,
        export_types=external.memoryAllocationExportTypes,
        groups=tuple(
            QueueGroup(
                ordinal,
                bool(group.flags & lib.ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE),
                bool(group.flags & lib.ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY),
                group.numQueues,
                group.maxMemoryFillPatternSize,
            )
            for ordinal, group in enumerate(groups)
        ),
        cooperative=any(group.flags & cooperative for group in groups),
        # Intel's driver reports a maximum of zero, and takes priorities all the same.
        priorities=is_intel or core.maxCommandQueuePriority > 0,
        trusts_immediate_lists=trusted,
        region_limits=chips.region_limits(chip) if is_like_intel else None,
        max_group=compute.maxTotalGroupSize,
        max_group_size=(compute.maxGroupSizeX, compute.maxGroupSizeY, compute.maxGroupSizeZ),
        max_group_count=(compute.maxGroupCountX, compute.maxGroupCountY, compute.maxGroupCountZ),
        max_local=compute.maxSharedLocalMemory,
        local_step=1024 if is_like_intel else 1,
        sub_group_sizes=tuple(sorted(list(compute.subGroupSizes)[: compute.numSubGroupSizes])),
        max_arguments=modules.maxArgumentsSize,
        spirv_version=_unpack_version(modules.spirvVersionSupported),
        has_fp16=bool(modules.flags & lib.ZE_DEVICE_MODULE_FLAG_FP16),
        has_fp64=bool(modules.flags & lib.ZE_DEVICE_MODULE_FLAG_FP64),
        has_atomic64=bool(modules.flags & lib.ZE_DEVICE_MODULE_FLAG_INT64_ATOMICS),
        ticks_per_second=timer if version >= (1, 2) or not timer else 10**9 // timer,
        timestamp_bits=core.timestampValidBits,
        kernel_timestamp_bits=core.kernelTimestampValidBits,
        tiles=tuple(
            _read_device(api, driver, tile, version, release, extensions)
            for tile in api.enumerate("zeDeviceGetSubDevices", "ze_device_handle_t", device)
        ),
    )
