from dataclasses import dataclass, field
from typing import Literal

from .._ze.hardware import Hardware
from . import aspects


@dataclass(frozen=True)
class DeviceInfo:
    """A device that can be opened. `aioze.devices()` lists them."""

    name: str
    id: str
    """A selector for this device, such as "intel:0"."""
    type: Literal["gpu", "cpu"]
    discrete: bool
    """Whether the device has memory of its own."""
    total_memory: int
    """In bytes."""
    _hardware: Hardware = field(repr=False, compare=False)

    def has(self, aspect: str) -> bool:
        """Whether the device has a capability, such as "fp64". An unknown name is a ValueError."""
        return aspects.has(self._hardware, aspect)
