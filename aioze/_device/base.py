"""The base of the classes that `Device` is put together from."""

from __future__ import annotations

from .._commands.commands import Commands
from .._commands.submitter import Submitter
from .._discovery.info import DeviceInfo
from .lifetime import Lifetime


class DeviceBase(Commands):
    """What the parts of `Device` share: its commands, and its `Lifetime`."""

    __slots__ = ("__weakref__", "_lifetime")

    def __init__(self, lifetime: Lifetime) -> None:
        self._lifetime = lifetime
        self._runtime, self._scheduler = lifetime.runtime, lifetime.scheduler
        self._target = Submitter(lifetime.runtime, lifetime.scheduler.own_queue)

    @property
    def info(self) -> DeviceInfo:
        """What the device is and what it can do. Any thread may ask."""
        return self._lifetime.info
