"""What the actors of ray_scenarios.py run. Each imports this, so it imports little."""

import asyncio
import os
from unittest import mock

import numpy as np
import ray

import aioze
from aioze._cpu_controls import CpuControls
from aioze.serving.ray import selector

SQUARE = "kernel void square(global int *x) { x[get_global_id(0)] *= x[get_global_id(0)]; }"


async def squaring(folder, doomed, device):
    """On the doomed node, the device holds every launch from item 4 on."""
    square = (await device.compile(SQUARE))["square"]
    node = ray.get_runtime_context().get_node_id()

    async def function(item):
        held = node == doomed and item >= 4
        if held:
            CpuControls().hold("launch")
        with await device.from_host(np.arange(item, item + 4, dtype=np.int32)) as x:
            launch = device.launch(square, x.size, x)
            (folder / f"{'held' if held else 'ran'}-{item}-{os.getpid()}").touch()
            await launch
            return item, node, (await device.to_host(x)).tolist()

    return function


async def obeying(folder, device):
    """An item is the name of what to do, and its arguments."""
    if (folder / "broken").exists():
        raise aioze.BuildError("no kernel", "its log")

    async def describe():
        with mock.patch.dict(os.environ, AIOZE_DEVICE=""):
            return os.getpid(), selector()

    async def wait(name):
        with (folder / name).open("a") as starts:
            starts.write(".")
        try:
            while not (folder / f"{name}.go").exists():
                await asyncio.sleep(0.01)
        except asyncio.CancelledError:
            (folder / f"{name}.cancelled").touch()
            raise
        return name

    async def fail(kind):
        raise kind()

    async def crash():
        os._exit(1)

    async def lose_the_device_once():
        x = await device.empty(1 << 20, np.int32)
        if not (folder / "lost").exists():
            (folder / "lost").touch()
            CpuControls().fail("zeCommandListAppendMemoryFill", "DEVICE_LOST")
        await device.fill(x, 7)
        return await device.to_host(x)

    actions = {each.__name__: each for each in (describe, wait, fail, crash, lose_the_device_once)}
    return lambda item: actions[item[0]](*item[1:])
