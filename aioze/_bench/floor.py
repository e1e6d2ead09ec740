"""The benchmark's floor: the same work in C, straight on CUDA's driver or on Level Zero."""

from typing import NamedTuple

from .._device.device import Device
from .._errors import Error
from .._memory.buffer import Buffer
from .._native._binding import ffi, lib
from .._programs import compilers, ptx
from .._programs.module import Module
from .._ze.lists import ListKind
from .contender import OPENCL

_COMPUTE_LANE, _UPLOAD_LANE, _DOWNLOAD_LANE = range(3)


class FloorStep(NamedTuple):
    """One copy or launch, with the fields of `aioze_floor_step` in floor.h, in their order.

    With no field set, it launches the empty kernel.
    """

    lane: int = _COMPUTE_LANE
    dst: int = 0
    src: int = 0
    size: int = 0
    iterations: int = 0

    @classmethod
    def work(cls, buffer: Buffer, iterations: int = 0) -> "FloorStep":
        return cls(dst=buffer._region.address, iterations=iterations)

    @classmethod
    def copy(cls, dst: Buffer, src: Buffer) -> "FloorStep":
        lane = _UPLOAD_LANE if dst.kind == "device" else _DOWNLOAD_LANE
        return cls(lane, dst._region.address, src._region.address, dst.nbytes)


class Floor:
    """Times work in C, which blocks the loop.

    It borrows the device's memory and context, so aioze must have nothing pending meanwhile.
    """

    def __init__(self, device: Device, module: Module) -> None:
        context = device._lifetime.context
        hardware = context.hardware
        self._module = module  # The C code uses its kernels' handles.
        if "AIOZE_driver_cuda" in hardware.extensions:
            compiler = next(compilers.for_opencl(hardware))
            ptx_source = compiler.compile(OPENCL, ["-cl-kernel-arg-info"])
            ordinal = int(device.info.id.partition(":")[2])
            self._native = lib.aioze_floor_on_cuda(ordinal, ptx.read(ptx_source).data)
        else:
            engines = device._scheduler.engines
            routes = engines.compute, engines.up, engines.down
            lists = [
                context.lists.create(ListKind(route.group.ordinal, route.indices[0]), 1).handle
                for route in routes
            ]
            kernels = module["empty"]._handle, module["work"]._handle
            (event,) = context.lists.create_events(1)
            self._native = lib.aioze_floor_on_level_zero(context.api.table, lists, event, *kernels)
        if not self._native:
            raise Error("cannot set up the benchmark's floor on this driver")

    def time(self, steps: list[FloorStep], samples: int, repeats: int = 1) -> list[float]:
        """Return the seconds of each sample, which submits the steps `repeats` times and waits."""
        seconds = ffi.new("double[]", samples)
        result = lib.aioze_floor_run(self._native, steps, len(steps), repeats, seconds, samples)
        if result:
            raise Error(f"the driver failed the benchmark's floor with {result:#x}")
        return list(seconds)

    def close(self) -> None:
        lib.aioze_floor_free(self._native)
