"""The code that runs in a Ray worker: the choice of its device, and the body of an actor."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from typing import Any

import ray

from .._device.device import Device
from .._device.opening import open_device
from .._discovery.drivers import _sources
from .._discovery.selectors import devices
from .._errors import DeviceNotFoundError, name_given
from ._tasks import checked_awaitable

# The variables in which Ray may list a worker's GPUs, as (the selector's family, the variable, the
# text before the ids). Older releases of Ray use the second one for Intel.
_GPU_VARIABLES = (
    ("intel", "ZE_AFFINITY_MASK", ""),
    ("intel", "ONEAPI_DEVICE_SELECTOR", "level_zero:"),
    ("cuda", "CUDA_VISIBLE_DEVICES", ""),
)


def check_connected() -> None:
    if not ray.is_initialized():  # Ray's own calls would start a cluster.
        raise RuntimeError("this process is not connected to Ray; call ray.init() first")


def selector() -> str:
    """The selector for the device that Ray gave this actor or task: its GPU, or else the CPU.

    It raises `RuntimeError` outside Ray, and `DeviceNotFoundError` if that GPU cannot be selected.

    With `AIOZE_DEVICE=cpu` it selects the CPU, so that a cluster can be tried without GPUs. Drivers
    read Ray's variables once, so list no devices at the top level of a module that a worker
    imports.
    """
    check_connected()
    wanted = os.environ.get("AIOZE_DEVICE", "").strip().lower()
    family = wanted.partition(":")[0]
    if family == "cpu":
        return wanted
    # A worker that Ray gave no GPU can still see them all, so the default selector would take one.
    if not (ids := [*map(str, ray.get_runtime_context().get_accelerator_ids().get("GPU", ()))]):
        return "cpu"
    families = [
        each
        for each, variable, prefix in _GPU_VARIABLES
        if sorted(os.environ.get(variable, "").removeprefix(prefix).split(",")) == sorted(ids)
    ]
    if not families:
        variables = ", ".join(variable for _, variable, _ in _GPU_VARIABLES)
        raise DeviceNotFoundError(
            f"Ray gave this worker GPU {','.join(ids)}, but none of {variables} says so; it is "
            "neither Intel's nor NVIDIA's, or a RAY_EXPERIMENTAL_NOSET variable is set"
        )
    if family not in ("intel", "cuda"):
        family = families[0]
    elif family not in families:  # Without dpctl, Ray takes Intel's GPUs for NVIDIA's.
        return f"{family}:{ids[0]}"
    # A driver that is among `_sources` has started, and has read its variables for good.
    if family in _sources and len(devices(family)) > len(ids):
        raise DeviceNotFoundError(
            f"the {family} driver started before Ray chose this worker's GPU, so it shows the "
            "others too; list no devices while a module is imported"
        )
    return family


class ActorLostError(Exception):
    """An actor died, or a call failed and its device is lost."""


class DeviceActor:
    """The class of each of Ray's actors. Its device stays open until the process is killed."""

    async def start(self, setup: Callable[[Device], Awaitable[Any]]) -> str:
        """Open the device and run `setup`. Return the id of the node that the actor is on."""
        self._device = await open_device(selector())
        self._function = await checked_awaitable(setup(self._device), "setup")
        if not callable(self._function):
            raise TypeError(f"setup returns an async function, not {name_given(self._function)}")
        return str(ray.get_runtime_context().get_node_id())

    async def call(self, item: object) -> object:
        try:
            return await checked_awaitable(self._function(item))
        except Exception as error:
            if self._device.stats().lost:
                raise ActorLostError(str(error)) from error
            raise

    async def wait_for_death(self) -> None:
        """Never return. Ray fails this call when the actor dies, so an idle one's death is seen."""
        await asyncio.Event().wait()
