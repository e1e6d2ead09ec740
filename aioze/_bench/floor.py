"""The same work in C, straight on CUDA's driver or on the Level Zero driver. It blocks the loop."""

from typing import NamedTuple

from .._device.device import Device
from .._errors import Error
from .._memory.buffer import Buffer
from .._native._binding import ffi, lib
from .._programs import compilers, ptx
from .._programs.module import Module
from .._ze.lists import ListKind
from .contender import OPENCL


class Step(NamedTuple):
    """As in floor.h."""

    lane: int = 0
    dst: int = 0
    src: int = 0
    size: int = 0
    rounds: int = 0

    @classmethod
    def work(cls, buffer: Buffer, rounds: int = 0) -> "Step":
        return cls(dst=buffer._region.address, rounds=rounds)

    @classmethod
    def copy(cls, dst: Buffer, src: Buffer) -> "Step":
        lane = 1 if dst.kind == "device" else 2
        return cls(lane, dst._region.address, src._region.address, dst.nbytes)


class Floor:
    """Times the work in C. It borrows the device's memory and context, so aioze must have nothing
    pending."""

    def __init__(self, device: Device, module: Module) -> None:
        context = device._lifetime.context
        hardware = context.hardware
        self._module = module
        if "AIOZE_driver_cuda" in hardware.extensions:
            text = next(compilers.for_opencl(hardware)).compile(OPENCL, ["-cl-kernel-arg-info"])
            ordinal = int(device.info.id.partition(":")[2])
            self._native = lib.aioze_floor_on_cuda(ordinal, ptx.read(text).data)
        else:
            engines = device._scheduler.engines
            routes = engines.compute, engines.up, engines.down
            lists = [
                context.lists.create(ListKind(each.group.ordinal, each.indices[0]), 1).handle
                for each in routes
            ]
            kernels = module["empty"]._handle, module["work"]._handle
            (event,) = context.lists.create_events(1)
            self._native = lib.aioze_floor_on_level_zero(context.api.table, lists, event, *kernels)
        if not self._native:
            raise Error("cannot set up the benchmark's floor on this driver")

    def time(self, steps: list[Step], samples: int, repeats: int = 1) -> list[float]:
        seconds = ffi.new("double[]", samples)
        if result := lib.aioze_floor_run(
            self._native, steps, len(steps), repeats, seconds, samples
        ):
            raise Error(f"the driver failed the benchmark's floor with {result:#x}")
        return list(seconds)

    def close(self) -> None:
        lib.aioze_floor_free(self._native)
