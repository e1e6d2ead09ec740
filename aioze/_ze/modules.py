"""A context's modules and kernels."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from .._errors import BuildError, DriverError, Error, UnsupportedError
from .._native._binding import ffi, lib
from .hardware import Hardware
from .library import Handle, as_number, result_name, structure, text

_INVALID_PROGRAM = (
    lib.ZE_RESULT_ERROR_MODULE_BUILD_FAILURE,
    lib.ZE_RESULT_ERROR_MODULE_LINK_FAILURE,
    lib.ZE_RESULT_ERROR_INVALID_NATIVE_BINARY,
    lib.ZE_RESULT_ERROR_INVALID_ARGUMENT,
)
_MISSING_CAPABILITY = (
    lib.ZE_RESULT_ERROR_DEPENDENCY_UNAVAILABLE,
    lib.ZE_RESULT_ERROR_UNSUPPORTED_FEATURE,
)
# Intel's compiler attaches a module's symbols to this empty kernel, which some drivers list.
_SYMBOL_TABLE = "Intel_Symbol_Table_Void_Program"
_NO_SUCH_GLOBAL = (
    lib.ZE_RESULT_ERROR_INVALID_GLOBAL_NAME,
    lib.ZE_RESULT_ERROR_INVALID_ARGUMENT,  # Intel's older drivers
    lib.ZE_RESULT_ERROR_UNSUPPORTED_FEATURE,
)


class Input(NamedTuple):
    """One of the binaries that a module is linked from, with its specialization constants by id."""

    data: bytes
    flags: str
    constants: Mapping[int, bytes]


class NativeKernel(NamedTuple):
    """A kernel's handles, and what the driver reports of it. Sizes of memory are in bytes."""

    handle: Handle
    probe: Handle
    """A second handle, or None on a device without cooperative launches. `cooperative_groups` sets
    arguments on it, while another thread may be appending a launch with `handle`."""
    argument_count: int
    required_group: tuple[int, int, int] | None
    max_group: int
    static_local: int
    sub_group: int
    private: int
    spilled: int


class NativeModule:
    """A module that the driver has built, with its kernels and its global variables."""

    def __init__(self, handle: Handle) -> None:
        self.handle = handle
        self.log = ""
        self.kernels: dict[str, NativeKernel] = {}
        self.kernel_handles: list[Handle] = []
        """Every handle that was created of any of its kernels. They are destroyed with it."""
        self.kernel_lock = threading.Lock()
        """Held while a kernel's handle is created. Intel's driver adds each kernel that prints to a
        list in its module, and takes no lock for that."""
        self.variables: dict[str, tuple[int, int]] = {}
        """The address and size of each global."""


class Modules:
    """Builds and destroys a context's modules and kernels. Any thread may use it."""

    def __init__(self, hardware: Hardware, context: Handle) -> None:
        self.hardware = hardware
        self.api = hardware.api
        self._context = context
        self._lock = threading.Lock()
        self._modules: set[NativeModule] = set()

    def build(self, inputs: Sequence[Input], spirv: bool, variables: Iterable[str]) -> NativeModule:
        """Build a module and all of its kernels, and look up those `variables` that it has."""
        keep_alive: list[Any] = []  # A pointer in a cffi structure does not keep its target alive.

        def new(ctype: str, value: Any) -> Any:
            keep_alive.append(ffi.new(ctype, value))
            return keep_alive[-1]

        def constants_table(constants: Mapping[int, bytes]) -> Any:
            values = [new("char[]", value) for value in constants.values()]
            ids, pointers = new("uint32_t[]", list(constants)), new("const void *[]", values)
            return new("ze_module_constants_t *", (len(values), ids, pointers))

        data = [ffi.from_buffer("uint8_t[]", each.data) for each in inputs]
        # Intel's driver joins the flags of several inputs with nothing in between.
        flags = [new("char[]", f"{each.flags} ".lstrip().encode()) for each in inputs]
        tables = [
            constants_table(each.constants) if each.constants else ffi.NULL for each in inputs
        ]
        desc = structure(
            "module_desc",
            format=lib.ZE_MODULE_FORMAT_IL_SPIRV if spirv else lib.ZE_MODULE_FORMAT_NATIVE,
            inputSize=len(data[0]),
            pInputModule=data[0],
        )
        if len(inputs) == 1:
            desc.pBuildFlags, desc.pConstants = flags[0], tables[0]
        else:
            desc.pNext = program_desc = structure(
                "module_program_exp_desc",
                count=len(inputs),
                inputSizes=new("size_t[]", list(map(len, data))),
                pInputModules=new("const uint8_t *[]", data),
                pBuildFlags=new("const char *[]", flags),
            )
            if any(tables):
                program_desc.pConstants = new("const ze_module_constants_t *[]", tables)
        out, log_out = ffi.new("ze_module_handle_t *"), ffi.new("ze_module_build_log_handle_t *")
        result = self.api.table.zeModuleCreate(
            self._context, self.hardware.device, desc, out, log_out
        )
        if result:
            raise self._build_failure(result, log_out[0])
        module = NativeModule(out[0])
        with self._lock:
            self._modules.add(module)
        try:
            module.log = self._take_log(log_out[0])
            for name in self.api.enumerate("zeModuleGetKernelNames", "const char *", out[0]):
                if text(name) != _SYMBOL_TABLE:
                    module.kernels[text(name)] = self._create_kernel(module, text(name))
            for name in variables:
                self._find_variable(module, name)
        except BaseException:
            self.destroy(module)
            raise
        return module

    def _build_failure(self, result: int, log_handle: Handle) -> Error:
        """Return the exception for a failed `zeModuleCreate`, and destroy the build's log."""
        error = self.api.error("zeModuleCreate", result)
        try:
            log = self._take_log(log_handle)
        except DriverError as refusal:
            # The loader's lifetime checker refuses the log of a build that failed.
            log = f"the build log cannot be read: {refusal}"
        if result in _INVALID_PROGRAM:
            return BuildError(f"the driver rejected the program ({result_name(result)})", log)
        if result in _MISSING_CAPABILITY:
            return UnsupportedError(log.strip() or str(error))
        return error

    def _take_log(self, log: Handle) -> str:
        """Return the text of a build log, and destroy the log."""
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

    def _find_variable(self, module: NativeModule, name: str) -> None:
        """Add a global to `module.variables`, if the driver finds it."""
        size, address = ffi.new("size_t *"), ffi.new("void **")
        result = self.api.table.zeModuleGetGlobalPointer(
            module.handle, name.encode(), size, address
        )
        if result and result not in _NO_SUCH_GLOBAL:
            raise self.api.error("zeModuleGetGlobalPointer", result)
        if not result and size[0]:
            module.variables[name] = as_number(address[0]), size[0]

    def new_handle(
        self, module: NativeModule, name: str, indirect: int = 0, cache: int = 0
    ) -> Handle:
        """Create a handle of a kernel, with these flags for indirect access and for the cache.

        Each combination of flags needs its own handle, because Intel's driver never clears a flag
        for indirect access.
        """
        chars = ffi.new("char[]", name.encode())
        desc = structure("kernel_desc", pKernelName=chars)
        try:
            with module.kernel_lock:
                handle = self.api.create("zeKernelCreate", "kernel", module.handle, desc)
        except DriverError as error:
            if error.result != "ZE_RESULT_ERROR_INVALID_MODULE_UNLINKED":
                raise
            message = f"kernel {name!r} uses a function or variable that nothing defines"
            raise BuildError(message, module.log) from error
        module.kernel_handles.append(handle)
        if indirect:
            self.api.call("zeKernelSetIndirectAccess", handle, indirect)
        if cache:  # The cache's configuration is a hint, which a driver may decline.
            result = self.api.table.zeKernelSetCacheConfig(handle, cache)
            if result and result != lib.ZE_RESULT_ERROR_UNSUPPORTED_FEATURE:
                raise self.api.error("zeKernelSetCacheConfig", result)
        return handle

    def _create_kernel(self, module: NativeModule, name: str) -> NativeKernel:
        handle = self.new_handle(module, name)
        facts = self.api.read("zeKernelGetProperties", handle, "kernel_properties")
        required = facts.requiredGroupSizeX, facts.requiredGroupSizeY, facts.requiredGroupSizeZ
        device_limit = self.hardware.max_group
        kernel_limit = facts.maxSubgroupSize * facts.maxNumSubgroups or device_limit
        return NativeKernel(
            handle=handle,
            probe=self.new_handle(module, name) if self.hardware.cooperative else None,
            argument_count=facts.numKernelArgs,
            required_group=required if all(required) else None,
            max_group=min(kernel_limit, device_limit),
            static_local=facts.localMemSize,
            sub_group=facts.maxSubgroupSize,
            private=facts.privateMemSize,
            spilled=facts.spillMemSize,
        )

    def cooperative_groups(
        self, kernel: NativeKernel, group: Sequence[int], local: Mapping[int, int]
    ) -> int:
        """Return how many groups of this size a cooperative launch of the kernel may have.

        `local` gives the bytes of each local argument, by its index. Only one thread at a time may
        ask about a kernel.
        """
        self.api.call("zeKernelSetGroupSize", kernel.probe, *group)
        for index, nbytes in local.items():
            self.api.call("zeKernelSetArgumentValue", kernel.probe, index, nbytes, ffi.NULL)
        count = ffi.new("uint32_t *")
        self.api.call("zeKernelSuggestMaxCooperativeGroupCount", kernel.probe, count)
        return int(count[0])

    def native_binary(self, module: NativeModule) -> bytes:
        size = ffi.new("size_t *")
        self.api.call("zeModuleGetNativeBinary", module.handle, size, ffi.NULL)
        data = ffi.new("uint8_t[]", size[0])
        self.api.call("zeModuleGetNativeBinary", module.handle, size, data)
        return bytes(ffi.buffer(data, size[0]))

    def destroy(self, module: NativeModule) -> None:
        """Destroy a module and its kernels. A second call does nothing."""
        with self._lock:
            if module not in self._modules:
                return
            self._modules.remove(module)
        # The kernels go first, and one failure stops none of the others.
        with ExitStack() as stack:
            stack.callback(self.api.call, "zeModuleDestroy", module.handle)
            for kernel in module.kernel_handles:
                stack.callback(self.api.call, "zeKernelDestroy", kernel)

    def destructors(self) -> list[Callable[[], None]]:
        """Return the functions that destroy all modules, for the context's closing."""
        return [partial(self.destroy, module) for module in self._modules]
