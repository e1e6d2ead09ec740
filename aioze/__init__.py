"""An asyncio-native GPU runtime on Level Zero: await copies, fills and kernel launches."""

import typing as _typing

from ._commands.enqueue import current_stream
from ._commands.events import Event
from ._commands.fused import fuse
from ._commands.model import Model
from ._commands.pipe import Pipe
from ._device.device import Device, Stats
from ._device.opening import open_device
from ._device.queue import Queue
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
from ._fusion.plain import bincount, top_k
from ._graphs.graph import Graph, Node
from ._memory.buffer import Buffer
from ._memory.handles import SharedHandle
from ._memory.image import Image, Sampler
from ._memory.semaphores import Semaphore
from ._order.operation import Operation, gather
from ._programs.arguments import Local
from ._programs.grid import grid
from ._programs.module import Kernel, Module

__version__ = "0.1.0"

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
    "Image",
    "Kernel",
    "Local",
    "Model",
    "Module",
    "Node",
    "Operation",
    "OutOfMemoryError",
    "OverloadedError",
    "Pipe",
    "Queue",
    "Sampler",
    "Semaphore",
    "SharedHandle",
    "Stats",
    "UnsupportedError",
    "WithdrawnError",
    "bincount",
    "blocking",
    "current_stream",
    "devices",
    "files",
    "fuse",
    "gather",
    "grid",
    "open_device",
    "serving",
    "testing",
    "top_k",
    "tracing",
]

_ON_DEMAND = {"blocking", "files", "serving", "testing", "tracing"}
"""The subpackages that are imported on first use, because that is slow."""

for _name in set(__all__) - _ON_DEMAND:  # Tracebacks and reprs then show the public names.
    globals()[_name].__module__ = __name__

if _typing.TYPE_CHECKING:
    from . import blocking, files, serving, testing, tracing
else:

    def __getattr__(name: str) -> object:
        if name not in _ON_DEMAND:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import importlib

        return importlib.import_module(f".{name}", __name__)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_ON_DEMAND})
