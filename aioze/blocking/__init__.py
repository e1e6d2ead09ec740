"""aioze for scripts and threads: the same calls with no loop. Each returns when it is done.

Each call has the docstring of its awaitable form. Where that speaks of cancelling, read Ctrl-C. A
call runs in a copy of the caller's context, so a reservation covers only the thread that entered
it, and that thread's host tasks.
"""

from . import files as files
from ._device import Device, Graph, Queue, open_device
from ._objects import Event, Kernel, Module, Node, Operation, gather
from ._pipe import Pipe
from ._trace import Trace

__all__ = [
    "Device",
    "Event",
    "Graph",
    "Kernel",
    "Module",
    "Node",
    "Operation",
    "Pipe",
    "Queue",
    "Trace",
    "gather",
    "open_device",
]

for _name in __all__:  # Tracebacks and reprs then show the public names.
    globals()[_name].__module__ = __name__
    if _name.istitle():  # An error of the async API then says "takes a Queue, not blocking.Queue".
        globals()[_name].__name__ = f"blocking.{_name}"
