"""`aioze.files` for blocking mode."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from .. import files
from .._commands.files import FilePath
from .._errors import name_given
from .._memory.buffer import Buffer
from ._calls import wait_for
from ._device import Device
from ._mirrors import documented_as

__all__ = ["load", "save"]


@documented_as(files.load)
def load(device: Device, path: FilePath) -> Any:
    if not isinstance(device, Device):
        raise TypeError(f"load takes a blocking.Device, not {name_given(device)}")
    return wait_for(partial(files.load, device._inner, path))


@documented_as(files.save)
def save(path: FilePath, buffers: Buffer | Mapping[str, Buffer]) -> None:
    wait_for(partial(files.save, path, buffers))
