"""The blocking `Trace`."""

from __future__ import annotations

from typing import Self

from .. import tracing
from ._calls import on_loop
from ._device import Device


class Trace(tracing.Trace):
    """An `aioze.tracing.Trace` of blocking devices. It names threads in place of tasks."""

    def __init__(self, *devices: Device, limit: int = 1_000_000) -> None:
        for device in devices:
            if not isinstance(device, Device):
                raise TypeError(f"this Trace takes blocking devices, not {device!r}")
        super().__init__(*(device._inner for device in devices), limit=limit)

    def __enter__(self) -> Self:
        on_loop(super().__enter__)
        return self

    def __exit__(self, *exception: object) -> None:
        on_loop(super().__exit__)
