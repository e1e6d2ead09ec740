"""The work behind `aioze selftest`'s checks of sharing. Each returns what the device then holds."""

import asyncio
import os
import pickle
import sys
from typing import Any

from numpy.typing import NDArray

from .._device.device import Device
from .._device.opening import open_device

_PARTNER = f"import asyncio, {__name__} as checks; asyncio.run(checks.be_partner())"
_PARTNER_PATIENCE = 60


async def be_partner() -> None:
    """The other process. It ends by itself, even if the one that started it is killed."""
    selector, memory, turn = pickle.load(sys.stdin.buffer)
    async with asyncio.timeout(_PARTNER_PATIENCE), open_device(selector) as device:
        x, semaphore, queue = await device.attach(memory), await device.attach(turn), device.queue()
        queue.signal_semaphore(semaphore, 1)
        queue.wait_semaphore(semaphore, 2)
        queue.memcpy(x[1], x[0])
        queue.signal_semaphore(semaphore, 3)
        await queue.drain()


async def through_another_process(device: Device, data: NDArray[Any]) -> NDArray[Any]:
    """Another process copies the data from one row of a shared buffer to the next."""
    x = await device.zeros((2, *data.shape), data.dtype, shareable=True)
    turn, queue = await device.semaphore(), device.queue()
    queue.wait_semaphore(turn, 1)
    queue.memcpy(x[0], data)
    queue.signal_semaphore(turn, 2)
    queue.wait_semaphore(turn, 3)
    result = queue.to_host(x[1])
    pipe, environment = asyncio.subprocess.PIPE, os.environ | {"PYTHONPATH": ":".join(sys.path)}
    partner = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-c", _PARTNER, stdin=pipe, stderr=pipe, env=environment
    )
    _, errors = await partner.communicate(pickle.dumps((device.info.id, x.share(), turn.share())))
    if partner.returncode:
        cause = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise AssertionError(f"the other process ended with {partner.returncode}: {cause}")
    return await result


async def through_a_descriptor(device: Device, data: NDArray[Any]) -> NDArray[Any]:
    """The data, as an import of its buffer's descriptor shows it."""
    x = await device.from_host(data, shareable=True)
    with x.share() as handle:
        imported = await device.import_memory(handle.fileno(), data.nbytes)
    return await device.to_host(imported.view(data.dtype))
