"""Starts a library's drivers, and reads what their devices report."""

from dataclasses import dataclass

from .._errors import Error
from .._native._binding import ffi, lib
from .library import Api, Handle, Library, structure, text


@dataclass(frozen=True, slots=True)
class QueueGroup:
    ordinal: int
    computes: bool
    copies: bool
    engines: int
    max_pattern: int


@dataclass(frozen=True, slots=True, eq=False)
class Hardware:
    """One device's handles and facts. Everything above decides from these, never from a name."""

    api: Api
    driver: Handle
    device: Handle
    version: tuple[int, int]
    extensions: frozenset[str]
    name: str
    type: int
    vendor_id: int
    device_id: int
    discrete: bool
    total_memory: int
    max_allocation: int
    has_shared: bool
    concurrent_shared: bool
    groups: tuple[QueueGroup, ...]
    max_group: int
    max_group_size: tuple[int, int, int]
    max_group_count: tuple[int, int, int]
    max_local: int
    spirv_version: tuple[int, int]
    has_fp64: bool


def _version(packed: int) -> tuple[int, int]:
    return packed >> 16, packed & 0xFFFF


def start_drivers(library: Library) -> list[Handle]:
    api = Api(library)
    if api.has("zeInitDrivers"):
        desc = structure("init_driver_type_desc", flags=lib.ZE_INIT_DRIVER_TYPE_FLAG_GPU)
        try:
            if drivers := api.enumerate("zeInitDrivers", "ze_driver_handle_t", after=(desc,)):
                return drivers
        except Error:
            pass  # Drivers before 1.10 refuse it. A real fault shows again below.
    api.call("zeInit", lib.ZE_INIT_FLAG_GPU_ONLY)
    return api.enumerate("zeDriverGet", "ze_driver_handle_t")


def read_devices(library: Library, driver: Handle) -> list[Hardware]:
    packed = ffi.new("ze_api_version_t *")
    Api(library).call("zeDriverGetApiVersion", driver, packed)
    version = _version(packed[0])
    api = Api(library, version, driver)
    extensions = frozenset(
        text(extension.name)
        for extension in api.enumerate(
            "zeDriverGetExtensionProperties", "ze_driver_extension_properties_t", driver
        )
    )
    return [
        _read_device(api, driver, device, version, extensions)
        for device in api.enumerate("zeDeviceGet", "ze_device_handle_t", driver)
    ]


def _read_device(
    api: Api, driver: Handle, device: Handle, version: tuple[int, int], extensions: frozenset[str]
) -> Hardware:
    core = api.read("zeDeviceGetProperties", device, "device_properties")
    compute = api.read("zeDeviceGetComputeProperties", device, "device_compute_properties")
    modules = api.read("zeDeviceGetModuleProperties", device, "device_module_properties")
    access = api.read(
        "zeDeviceGetMemoryAccessProperties", device, "device_memory_access_properties"
    )
    memories = api.enumerate("zeDeviceGetMemoryProperties", "ze_device_memory_properties_t", device)
    groups = api.enumerate(
        "zeDeviceGetCommandQueueGroupProperties", "ze_command_queue_group_properties_t", device
    )
    shared = access.sharedSingleDeviceAllocCapabilities
    return Hardware(
        api=api,
        driver=driver,
        device=device,
        version=version,
        extensions=extensions,
        name=text(core.name),
        type=core.type,
        vendor_id=core.vendorId,
        device_id=core.deviceId,
        discrete=not core.flags & lib.ZE_DEVICE_PROPERTY_FLAG_INTEGRATED,
        total_memory=sum(memory.totalSize for memory in memories) or core.maxMemAllocSize,
        max_allocation=core.maxMemAllocSize,
        has_shared=bool(shared & lib.ZE_MEMORY_ACCESS_CAP_FLAG_RW),
        concurrent_shared=bool(shared & lib.ZE_MEMORY_ACCESS_CAP_FLAG_CONCURRENT),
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
        max_group=compute.maxTotalGroupSize,
        max_group_size=(compute.maxGroupSizeX, compute.maxGroupSizeY, compute.maxGroupSizeZ),
        max_group_count=(compute.maxGroupCountX, compute.maxGroupCountY, compute.maxGroupCountZ),
        max_local=compute.maxSharedLocalMemory,
        spirv_version=_version(modules.spirvVersionSupported),
        has_fp64=bool(modules.flags & lib.ZE_DEVICE_MODULE_FLAG_FP64),
    )
