"""`DeviceGroup`, which gives each job to the least loaded of several devices."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar, TypeVarTuple

from .._device.device import Device
from .._errors import ClosedError, DeviceLostError
from .._settings import all_of
from ._tasks import checked_awaitable

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")


class DeviceGroup:
    """Shares work among open devices of one loop. It does not close them."""

    def __init__(self, devices: Iterable[Device]) -> None:
        self._all = all_of(Device, devices, "a group takes open devices")
        for device in self._all:
            if device._scheduler.poller is not self._all[0]._scheduler.poller:
                raise RuntimeError("open all the devices of a group on one event loop")
        if not self._all:
            raise ValueError("a group needs at least one device")
        self._running = dict.fromkeys(self._all, 0)
        """How many jobs run on each device. The one chosen longest ago is first, and wins ties."""
        if len(self._running) < len(self._all):
            raise ValueError("a device can be in a group only once")

    @property
    def devices(self) -> tuple[Device, ...]:
        """The devices that still take work: neither lost nor closed."""
        return tuple(filter(_is_usable, self._all))

    async def run(
        self, function: Callable[[Device, *Arguments], Awaitable[Result]], *args: *Arguments
    ) -> Result:
        """Await `function(device, *args)` with the least loaded device.

        A device's load is its pending operations plus the calls of this group that are running on
        it. A call whose device is lost fails, and is not repeated.

        It raises what the function does, and `ClosedError` or `DeviceLostError` if no device is
        left. Cancelling it cancels the function.
        """
        self._all[0]._scheduler.poller.check_loop()
        running = self._running
        device = min(filter(_is_usable, running), key=self._load, default=None)
        if device is None:
            if all(each._scheduler.closing for each in running):
                raise ClosedError("every device of the group is closed")
            raise DeviceLostError("every device of the group is lost or closed")
        running[device] = running.pop(device) + 1  # This also moves the device to the end.
        try:
            return await checked_awaitable(function(device, *args))
        finally:
            running[device] -= 1

    def _load(self, device: Device) -> int:
        return self._running[device] + device._scheduler.unfinished

    def __repr__(self) -> str:
        return f"<aioze.serving.DeviceGroup {len(self.devices)} of {len(self._all)} usable>"


def _is_usable(device: Device) -> bool:
    return not device._scheduler.closing and device._scheduler.engines.lost is None
