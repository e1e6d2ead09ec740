"""An asyncio-native GPU runtime on Level Zero: await copies, fills and kernel launches."""

from ._commands.events import Event
from ._commands.operation import Operation, gather
from ._commands.queue import Queue
from ._device.device import Device, Stats
from ._device.opening import open_device
from ._discovery.info import DeviceInfo
from ._discovery.selectors import devices
from ._errors import (
    BuildError,
    ClosedError,
    DependencyError,
    DeviceLostError,
    DeviceNotFoundError,
    DriverError,
    Error,
    OutOfMemoryError,
    OverloadedError,
    UnsupportedError,
    WithdrawnError,
)
from ._graphs.graph import Graph, Node
from ._memory.buffer import Buffer
from ._programs.arguments import Local
from ._programs.module import Kernel, Module

__all__ = [
    "Buffer",
    "BuildError",
    "ClosedError",
    "DependencyError",
    "Device",
    "DeviceInfo",
    "DeviceLostError",
    "DeviceNotFoundError",
    "DriverError",
    "Error",
    "Event",
    "Graph",
    "Kernel",
    "Local",
    "Module",
    "Node",
    "Operation",
    "OutOfMemoryError",
    "OverloadedError",
    "Queue",
    "Stats",
    "UnsupportedError",
    "WithdrawnError",
    "devices",
    "gather",
    "open_device",
]

for _name in __all__:  # Tracebacks and reprs then show the public names.
    globals()[_name].__module__ = __name__
