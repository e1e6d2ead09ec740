"""A Level Zero context, which remembers all that was made in it so that closing misses nothing."""

import os
import threading
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, TypeAlias

from .._errors import BuildError, DriverError, Error, UnsupportedError
from .._native._binding import ffi, lib
from .hardware import Hardware
from .library import Handle, result_name, structure, text

MemoryKind: TypeAlias = Literal["device", "host", "shared"]

_ALIGNMENT = 128  # that of OpenCL's widest vector
_NOT_BUILT = (
    lib.ZE_RESULT_ERROR_MODULE_BUILD_FAILURE,
    lib.ZE_RESULT_ERROR_MODULE_LINK_FAILURE,
    lib.ZE_RESULT_ERROR_INVALID_NATIVE_BINARY,
    lib.ZE_RESULT_ERROR_INVALID_ARGUMENT,
)
_CANNOT_BUILD = (
    lib.ZE_RESULT_ERROR_DEPENDENCY_UNAVAILABLE,
    lib.ZE_RESULT_ERROR_UNSUPPORTED_FEATURE,
)


@dataclass(frozen=True, slots=True)
class NativeList:
    """An immediate list and the ring of events that its appends signal."""

    handle: Handle
    ring: Handle


@dataclass(frozen=True, slots=True)
class NativeKernel:
    handle: Handle
    argument_count: int
    required_group: tuple[int, int, int] | None
    max_group: int
    static_local: int


@dataclass(slots=True, eq=False)
class NativeModule:
    handle: Handle
    log: str
    kernels: dict[str, NativeKernel] = field(default_factory=dict)
    kernel_handles: list[Handle] = field(default_factory=list)


class Context:
    """Safe to use from several threads."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self.api = hardware.api
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._addresses: set[int] = set()
        self._modules: set[NativeModule] = set()
        self._rings: list[Handle] = []
        self._lists: list[Handle] = []
        self._events: list[Handle] = []
        self._pools: list[Handle] = []
        self._handle = self.api.create(
            "zeContextCreate", "context", hardware.driver, structure("context_desc")
        )

    def create_list(self, ordinal: int, index: int, events: int) -> NativeList:
        api, device = self.api, self.hardware.device
        mode = lib.ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS
        desc = structure("command_queue_desc", ordinal=ordinal, index=index, mode=mode)
        create = partial(
            api.create, "zeCommandListCreateImmediate", "command_list", self._handle, device, desc
        )
        # The flag only saves the driver some work: the chain of events keeps the order without it.
        desc.flags = lib.ZE_COMMAND_QUEUE_FLAG_IN_ORDER if self.hardware.version >= (1, 7) else 0
        try:
            handle = create()
        except DriverError as error:
            if error.result != "ZE_RESULT_ERROR_INVALID_ENUMERATION":
                raise
            desc.flags = 0  # The validation layer of a loader older than the driver refuses it.
            handle = create()
        self._lists.append(handle)
        if os.environ.get("ZE_ENABLE_HANDLE_LIFETIME") == "1":
            # That validation layer takes a new immediate list for a closed one.
            api.call("zeCommandListReset", handle)
        ring = lib.aioze_ring_new(api.table, device, handle, self.create_events(events), events)
        if not ring:
            raise MemoryError
        self._rings.append(ring)
        return NativeList(handle, ring)

    def create_events(self, count: int) -> list[Handle]:
        desc = structure("event_pool_desc", flags=lib.ZE_EVENT_POOL_FLAG_HOST_VISIBLE, count=count)
        pool = self.api.create(
            "zeEventPoolCreate", "event_pool", self._handle, desc, 1, [self.hardware.device]
        )
        self._pools.append(pool)
        # Without the host's scope an event can fire before its data has left the GPU's caches.
        desc = structure("event_desc", signal=lib.ZE_EVENT_SCOPE_FLAG_HOST)
        for index in range(count):
            desc.index = index
            self._events.append(self.api.create("zeEventCreate", "event", pool, desc))
        return self._events[-count:]

    def allocate(self, kind: MemoryKind, size: int) -> int:
        out = ffi.new("void **")
        on_device, on_host = structure("device_mem_alloc_desc"), structure("host_mem_alloc_desc")
        call, device = self.api.call, self.hardware.device
        if kind == "device":
            call("zeMemAllocDevice", self._handle, on_device, size, _ALIGNMENT, device, out)
        elif kind == "host":
            call("zeMemAllocHost", self._handle, on_host, size, _ALIGNMENT, out)
        else:
            call(
                "zeMemAllocShared", self._handle, on_device, on_host, size, _ALIGNMENT, device, out
            )
        address = int(ffi.cast("uintptr_t", out[0]))
        with self._lock:
            self._addresses.add(address)
        return address

    def free(self, address: int) -> None:
        """Free memory that no command uses."""
        with self._lock:
            self._addresses.remove(address)
        self._free(address)

    def free_kept(self, address: int) -> None:
        """Wait for `close`, then free memory that it kept. The last of that ends the context."""
        self._closed.wait()
        with self._lock:
            if address in self._addresses:
                self._addresses.remove(address)
                self._free(address)
                self._destroy_if_empty()

    def _free(self, address: int) -> None:
        self.api.call("zeMemFree", self._handle, ffi.cast("void *", address))

    def _destroy_if_empty(self) -> None:
        if not self._addresses:
            self.api.call("zeContextDestroy", self._handle)

    def create_module(
        self, binary: bytes, spirv: bool, flags: str, constants: Mapping[int, bytes]
    ) -> NativeModule:
        """Build a module and all of its kernels."""
        # The descriptor's pointers keep nothing alive: these names do.
        data, options = ffi.from_buffer("uint8_t[]", binary), ffi.new("char[]", flags.encode())
        values = [ffi.new("char[]", value) for value in constants.values()]
        ids, pointers = ffi.new("uint32_t[]", list(constants)), ffi.new("const void *[]", values)
        table = ffi.new("ze_module_constants_t *", (len(values), ids, pointers))
        desc = structure(
            "module_desc",
            format=lib.ZE_MODULE_FORMAT_IL_SPIRV if spirv else lib.ZE_MODULE_FORMAT_NATIVE,
            inputSize=len(binary),
            pInputModule=data,
            pBuildFlags=options,
            pConstants=table if constants else ffi.NULL,
        )
        out, log_out = ffi.new("ze_module_handle_t *"), ffi.new("ze_module_build_log_handle_t *")
        result = self.api.table.zeModuleCreate(
            self._handle, self.hardware.device, desc, out, log_out
        )
        if result:
            raise self._build_failure(result, log_out[0])
        module = NativeModule(out[0], "")
        with self._lock:
            self._modules.add(module)
        try:
            module.log = self._take_log(log_out[0])
            for name in self.api.enumerate("zeModuleGetKernelNames", "const char *", out[0]):
                module.kernels[text(name)] = self._create_kernel(module, name)
        except BaseException:
            self.destroy_module(module)
            raise
        return module

    def _build_failure(self, result: int, log_handle: Handle) -> Error:
        error = self.api.error("zeModuleCreate", result)
        log = self._take_log(log_handle)
        if result in _NOT_BUILT:
            return BuildError(f"the driver rejected the program ({result_name(result)})", log)
        if result in _CANNOT_BUILD:
            return UnsupportedError(log.strip() or str(error))
        return error

    def _take_log(self, log: Handle) -> str:
        if not log:
            return ""
        try:
            size = ffi.new("size_t *")
            self.api.call("zeModuleBuildLogGetString", log, size, ffi.NULL)
            chars = ffi.new("char[]", size[0] + 1)
            self.api.call("zeModuleBuildLogGetString", log, size, chars)
            return text(chars)
        finally:
            self.api.call("zeModuleBuildLogDestroy", log)

    def _create_kernel(self, module: NativeModule, name: Handle) -> NativeKernel:
        desc = structure("kernel_desc", pKernelName=name)
        try:
            handle = self.api.create("zeKernelCreate", "kernel", module.handle, desc)
        except DriverError as error:
            if error.result != "ZE_RESULT_ERROR_INVALID_MODULE_UNLINKED":
                raise
            message = f"kernel {text(name)!r} uses a function or variable that nothing defines"
            raise BuildError(message, module.log) from error
        module.kernel_handles.append(handle)
        facts = self.api.read("zeKernelGetProperties", handle, "kernel_properties")
        required = facts.requiredGroupSizeX, facts.requiredGroupSizeY, facts.requiredGroupSizeZ
        most = self.hardware.max_group
        return NativeKernel(
            handle,
            facts.numKernelArgs,
            required if all(required) else None,
            min(facts.maxSubgroupSize * facts.maxNumSubgroups or most, most),
            facts.localMemSize,
        )

    def destroy_module(self, module: NativeModule) -> None:
        with self._lock:
            if module not in self._modules:
                return
            self._modules.remove(module)
        for kernel in module.kernel_handles:
            self.api.call("zeKernelDestroy", kernel)
        self.api.call("zeModuleDestroy", module.handle)

    def wait(self) -> None:
        """Sleep until the lists are empty, or the device is lost."""
        for ring in self._rings:
            lib.aioze_ring_wait(ring)

    def close(self, keep: Collection[int] = ()) -> list[Error]:
        """Destroy everything but the memory at `keep`, children first. Return what went wrong."""
        errors: list[Error] = []

        def attempt(step: Callable[[], None]) -> None:
            try:
                step()
            except Error as error:
                errors.append(error)

        for ring in self._rings:
            lib.aioze_ring_free(ring)
        for call, handles in (
            ("zeCommandListDestroy", self._lists),
            ("zeEventDestroy", self._events),
            ("zeEventPoolDestroy", self._pools),
        ):
            for handle in handles:
                attempt(partial(self.api.call, call, handle))
        for module in list(self._modules):
            attempt(partial(self.destroy_module, module))
        with self._lock:
            self._closed.set()
            for address in self._addresses.difference(keep):
                self._addresses.remove(address)
                attempt(partial(self._free, address))
            attempt(self._destroy_if_empty)
        return errors
