"""The public `Module` and `Kernel`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import SupportsIndex

from numpy.typing import DTypeLike

from .._errors import ClosedError, UnsupportedError
from .._memory.allocation import Lease
from .._memory.buffer import Buffer
from .._memory.region import plain_dtype
from .._ze.library import Handle, as_number
from .._ze.modules import NativeModule
from .arguments import Binder, Local, LooseBinder
from .blueprint import Blueprint
from .entry import EntryPoint
from .grid import as_triple
from .loaded import DeviceServices, Loaded, VariableClaim
from .signature import Parameter, Signature


def _check_open(services: DeviceServices) -> None:
    if services.allocator.detached:
        raise ClosedError("the module's device is closed")


def _usable_signature(signature: Signature | None, argument_count: int) -> Signature:
    """Return the signature if it agrees with the driver's count, or else one of unknown kinds."""
    if signature is not None:
        # Drivers differ in how they count objects, but a launch with one is refused in any case.
        has_object = any(parameter.kind == "object" for parameter in signature.parameters)
        if has_object or len(signature.parameters) == argument_count:
            return signature
    return Signature((Parameter("", "unknown"),) * argument_count)


class Kernel:
    """A kernel of a `Module`. Any number of tasks may launch it."""

    __slots__ = ("__weakref__", "_entry", "_loaded", "_name", "_native", "_required", "_symbol")

    def __init__(self, name: str, symbol: str, loaded: Loaded) -> None:
        facts, allocator = loaded.blueprint.facts, loaded.services.allocator
        native = loaded.resident.native.kernels[symbol]
        signature = _usable_signature(facts.signatures.get(symbol), native.argument_count)
        kinds = {parameter.kind for parameter in signature.parameters}
        if not kinds.isdisjoint(("sampler", "unknown")):
            loaded.services.context.images.make_samplers()
        must_guess = not kinds.isdisjoint(("word", "unknown"))
        binder = (LooseBinder if must_guess else Binder)(
            name,
            signature.parameters,
            facts.prints,
            allocator,
            allocator.hardware.local_room(native.static_local),
            tuple(region for key, region in loaded.variables.items() if not facts.variables[key]),
            tuple(region for key, region in loaded.variables.items() if facts.variables[key]),
        )
        entry = EntryPoint(
            name, native, loaded.resident, binder, signature.required_group, facts.shares_state
        )
        self._name = name
        self._symbol = symbol
        self._native = native
        self._required = entry.required_group
        # `Module.unload` clears these two, so that a kernel does not keep the driver's module.
        self._entry: EntryPoint | None = entry
        self._loaded: Loaded | None = loaded

    @property
    def name(self) -> str:
        """The name that its module knows it by."""
        return self._name

    @property
    def argument_count(self) -> int:
        """The number of its parameters."""
        return self._native.argument_count

    @property
    def max_group_size(self) -> int:
        """The most work-items in one group."""
        return self._native.max_group

    @property
    def required_group(self) -> tuple[int, int, int] | None:
        """The only group that it takes, if it declares one."""
        return self._required

    @property
    def sub_group_size(self) -> int:
        """The work-items that run in step, as one sub-group."""
        return self._native.sub_group

    @property
    def local_memory(self) -> int:
        """The bytes of local memory that it declares for each group, beside `Local` arguments."""
        return self._native.static_local

    @property
    def private_memory(self) -> int:
        """The bytes of private memory, as the driver counts them for each thread."""
        return self._native.private

    @property
    def spill_memory(self) -> int:
        """The bytes of registers that the compiler moved to memory, where the driver tells."""
        return self._native.spilled

    @property
    def native_handle(self) -> int:
        """Its `ze_kernel_handle_t`, valid while the module stays loaded.

        aioze may set this handle's arguments at any time, so other code should make a kernel of its
        own from the module's handle.
        """
        return as_number(self._handle)

    @property
    def _handle(self) -> Handle:
        entry, _ = self._open()
        return entry.handle

    def max_cooperative_groups(
        self, group: SupportsIndex | Sequence[SupportsIndex], *local: Local
    ) -> int:
        """The most groups of this size in a cooperative launch with these `Local` arguments.

        It raises `TypeError` unless each local pointer is given a `Local`, `ValueError` for a group
        that the kernel does not take, and `ClosedError` once the module is unloaded.
        """
        entry, loaded = self._open()
        loaded.services.allocator.poller.check_loop()
        size = as_triple(group, "group")
        entry.grid(size, size)  # This raises if the kernel does not take such a group.
        parameters = entry.binder._parameters
        indices = [index for index, each in enumerate(parameters) if each.kind == "local"]
        if len(local) != len(indices) or not all(isinstance(each, Local) for each in local):
            raise TypeError(
                f"give an aioze.Local for each of the {len(indices)} local pointers of "
                f"{self._name}, not {local!r}"
            )
        entry.binder._check_local(local)
        sizes = {index: each.nbytes for index, each in zip(indices, local, strict=True)}
        return entry.cooperative_groups(size, sizes)

    def _open(self) -> tuple[EntryPoint, Loaded]:
        """Return the entry point and the loaded module, or raise `ClosedError`."""
        entry, loaded = self._entry, self._loaded
        if entry is None or loaded is None:
            raise self._unloaded()
        _check_open(loaded.services)
        return entry, loaded

    def _unloaded(self) -> ClosedError:
        return ClosedError(f"the module of the kernel {self._name} was unloaded")

    def __repr__(self) -> str:
        return f"<aioze.Kernel {self._name}>"


def _plain_name(symbol: str) -> str:
    """Return the unmangled name of a C++ function in no namespace, or else the symbol itself."""
    match = re.match(r"_Z(\d+)", symbol)
    return symbol[match.end() : match.end() + int(match[1])] if match else symbol


class Module:
    """A built program. Index it by a kernel's name, or iterate over the names."""

    __slots__ = ("__weakref__", "_blueprint", "_kernels", "_loaded", "_log", "_services")

    def __init__(
        self, native: NativeModule | None, blueprint: Blueprint, services: DeviceServices
    ) -> None:
        """Without `native` the module is partial, and only good for linking."""
        self._services = services
        self._blueprint: Blueprint | None = blueprint
        self._loaded: Loaded | None = None
        self._kernels: dict[str, Kernel] = {}
        logs = [*(unit.log for unit in blueprint.units), native.log if native else ""]
        self._log = "\n".join(filter(None, (log.strip() for log in logs)))
        if native is None:
            return
        self._loaded = Loaded(native, blueprint, services)
        plain_names = [_plain_name(symbol) for symbol in native.kernels]
        for symbol, plain in zip(native.kernels, plain_names, strict=True):
            # Overloads share a plain name, so each of them goes by its symbol.
            name = plain if plain == symbol or plain_names.count(plain) == 1 else symbol
            self._kernels[name] = Kernel(name, symbol, self._loaded)

    def _require_blueprint(self) -> Blueprint:
        """Return the blueprint, or raise if the module was unloaded."""
        if (blueprint := self._blueprint) is None:
            raise ClosedError("the module was unloaded")
        return blueprint

    def _require_loaded(self) -> Loaded:
        """Return the driver's side of the module, or raise if it is unloaded or partial."""
        if (loaded := self._loaded) is None:
            self._require_blueprint()
            raise ValueError("the module is partial; await device.link() makes a whole one of it")
        return loaded

    def __getitem__(self, name: str) -> Kernel:
        """The kernel of this name.

        It raises `KeyError` if there is none, `ValueError` for a partial module, and `ClosedError`
        once the module is unloaded.
        """
        self._require_loaded()
        if name not in self._kernels:
            raise KeyError(f"no kernel is named {name!r}; the module has {sorted(self._kernels)}")
        return self._kernels[name]

    def __iter__(self) -> Iterator[str]:
        """The names of its kernels. It raises nothing."""
        return iter(self._kernels)

    @property
    def log(self) -> str:
        """The warnings of its build, even if that came from the cache. Empty if there were none."""
        return self._log

    @property
    def variables(self) -> tuple[str, ...]:
        """The names that `variable` takes."""
        return tuple(self._require_loaded().variables)

    def variable(
        self,
        name: str,
        dtype: DTypeLike,
        shape: SupportsIndex | tuple[int, ...] | list[int] = -1,
    ) -> Buffer:
        """A global as a `Buffer`, which keeps its memory alive. By default it has one dimension.

        Every launch of the module's kernels counts as reading and writing all of its globals.

        It raises `KeyError` for an unknown name, `ValueError` if the dtype or the shape does not
        fit the global's bytes, `UnsupportedError` if the driver does not tell where the global is,
        and `ClosedError` once the module is unloaded.

        OpenCL C's `static`, `const` and `constant` variables are not offered. Globals do not count
        against `memory_limit`.
        """
        loaded = self._require_loaded()
        _check_open(self._services)
        if name not in loaded.variables:
            if name in loaded.blueprint.facts.variables:
                raise UnsupportedError(f"the driver does not tell where the global {name!r} is")
            raise KeyError(
                f"no global is named {name!r}; the module has {sorted(loaded.variables)}"
            )
        region, element = loaded.variables[name], plain_dtype(dtype)
        if not element.itemsize or region.nbytes % element.itemsize:
            raise ValueError(f"{name} has {region.nbytes} bytes, which {element} does not divide")
        allocation = region.allocation
        assert allocation is not None
        whole = Buffer(Lease(VariableClaim(allocation)), allocation, region, False, root=True)
        shaped = whole.view(element).reshape(shape)
        return Buffer(whole._lease, allocation, shaped._region, False, root=True)

    async def native_binary(self) -> bytes:
        """The machine code, which `Device.load` takes back on the same kind of device.

        It raises `ValueError` for a partial module, and `ClosedError` once the module is unloaded
        or its device is closed. Cancelling ends only the wait.
        """
        loaded, services = self._require_loaded(), self._services
        services.allocator.poller.check_loop()
        services.check_usable()

        def work() -> bytes:
            from . import saved

            native = services.context.modules.native_binary(loaded.resident.native)
            return saved.pack(native, loaded.blueprint)

        return await services.builders.run(work)

    @property
    def native_handle(self) -> int:
        """Its `ze_module_handle_t`, valid while it stays loaded."""
        loaded = self._require_loaded()
        _check_open(self._services)
        return as_number(loaded.resident.native.handle)

    def unload(self) -> None:
        """Refuse further launches. Calling it again does nothing, and it raises nothing.

        The driver's module is destroyed once no pending command and no buffer of a global needs it.
        """
        self._blueprint = self._loaded = None
        for kernel in self._kernels.values():
            kernel._entry = kernel._loaded = None

    def __repr__(self) -> str:
        state = " unloaded" if self._blueprint is None else " partial" * (self._loaded is None)
        return f"<aioze.Module {sorted(self._kernels)}{state}>"
