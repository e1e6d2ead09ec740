"""Finds the event loop that the caller is in, and makes its adapter."""

import sys
from types import ModuleType

from .adapter import Loop


def _in_trio_task(trio: ModuleType) -> bool:
    # Another library may have imported a trio of any age, so this asks in the oldest way.
    try:
        trio.lowlevel.current_task()
    except (RuntimeError, AttributeError):
        return False
    return True


def running_loop() -> Loop:
    # This imports neither library, since the one that runs the loop is imported already.
    trio = sys.modules.get("trio")
    if trio is not None and _in_trio_task(trio):
        if not hasattr(trio.lowlevel, "in_trio_task"):
            raise RuntimeError(f"aioze needs trio 0.29 or newer, and this is {trio.__version__}")
        from .on_trio import TrioLoop

        return TrioLoop()
    asyncio = sys.modules.get("asyncio")
    loop = None if asyncio is None else asyncio._get_running_loop()
    if loop is None:
        raise RuntimeError(
            "a device is opened inside a running asyncio or trio event loop; "
            "without one, use aioze.blocking.open_device"
        )
    from .on_asyncio import AsyncioLoop

    return AsyncioLoop(loop)
