"""What `aioze doctor` asks of the drivers. It runs in the child process."""

import os
from typing import Any, Literal

import numpy as np

from .._device.opening import open_device
from .._discovery import drivers
from .._discovery.selectors import select
from .._discovery.visibility import Visibility
from .._ze.library import Library

_SOURCES = {
    "opencl": "kernel void add(global int *x) { x[get_global_id(0)] += 3; }",
    "cuda": 'extern "C" __global__ void add(int *x) '
    "{ x[blockIdx.x * blockDim.x + threadIdx.x] += 3; }",
}


async def start(family: str) -> dict[str, Any]:
    """Start a family's driver. Return its listed devices, its hidden ones, and its errors."""
    visibility = Visibility()
    infos = list(drivers.all_of(family, visibility))
    behind_loader = os.environ.get("ZE_ENABLE_ALT_DRIVERS") and infos
    return {
        "listed": [
            (info.id, info.name, info.languages) for info in infos if visibility.lists(info)
        ],
        "hidden": [info.id for info in infos if not info.parent and not visibility.allows(info)],
        "problems": [] if behind_loader and family != "intel" else drivers.problems(family),
    }


async def load(library: str) -> None:
    """Load a shared library, or raise with the dynamic linker's reason."""
    Library(library)


async def default() -> tuple[str, str]:
    """Return the id and the name of the device that `open_device()` takes."""
    info = select(None)
    return info.id, info.name


async def work(selector: str, language: Literal["opencl", "cuda"] | None) -> None:
    """Copy data to a device and back, with a kernel in between if a language is given."""
    data = np.arange(64, dtype=np.int32)
    async with open_device(selector) as device:
        x = await device.from_host(data)
        if language:
            module = await device.compile(_SOURCES[language], language=language)
            await device.launch(module["add"], 64, x)
        expected = data + 3 if language else data
        if not np.array_equal(await device.to_host(x), expected):
            raise AssertionError("the device returned wrong numbers")
