"""A context's modules and kernels."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from .._errors import BuildError, DriverError, Error, UnsupportedError
from .._native._binding import ffi, lib
from .hardware import Hardware
from .library import Handle, result_name, structure, text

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


class Modules:
    """Safe to use from several threads."""

    def __init__(self, hardware: Hardware, context: Handle) -> None:
        self.hardware = hardware
        self.api = hardware.api
        self._handle = context
        self._lock = threading.Lock()
        self._modules: set[NativeModule] = set()

    def create(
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
            self.destroy(module)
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

    def destroy(self, module: NativeModule) -> None:
        with self._lock:
            if module not in self._modules:
                return
            self._modules.remove(module)
        for kernel in module.kernel_handles:
            self.api.call("zeKernelDestroy", kernel)
        self.api.call("zeModuleDestroy", module.handle)

    def closing_steps(self) -> list[Callable[[], None]]:
        return [partial(self.destroy, module) for module in self._modules]
