"""The work behind `aioze selftest`'s checks of sharing. Each returns what the device then holds."""

import asyncio
import os
import pickle
import sys
from typing import Any

from numpy.typing import NDArray

from .._device.device import Device
from .._device.opening import open_device

_PARTNER_CODE = f"import asyncio, {__name__} as checks; asyncio.run(checks.be_partner())"
_PARTNER_SECONDS = 60


async def be_partner() -> None:
    """In the other process, attach the shared buffer, and copy its first row to its second.

    This has a time limit, so that the process ends even if the one that started it is killed.
    """
    selector, memory, turn = pickle.load(sys.stdin.buffer)
    async with asyncio.timeout(_PARTNER_SECONDS), open_device(selector) as device:
        x = await device.attach(memory)
        semaphore = await device.attach(turn)
        queue = device.queue()
        queue.signal_semaphore(semaphore, 1)
        queue.wait_semaphore(semaphore, 2)
        queue.memcpy(x[1], x[0])
        queue.signal_semaphore(semaphore, 3)
        await queue.drain()


async def through_another_process(device: Device, data: NDArray[Any]) -> NDArray[Any]:
    """Have another process copy the data from one row of a shared buffer to the next.

    The semaphore counts the turns: 1 when that process has attached, 2 when the data is there, and
    3 when it has been copied.
    """
    x = await device.zeros((2, *data.shape), data.dtype, shareable=True)
    turn = await device.semaphore()
    queue = device.queue()
    queue.wait_semaphore(turn, 1)
    queue.memcpy(x[0], data)
    queue.signal_semaphore(turn, 2)
    queue.wait_semaphore(turn, 3)
    result = queue.to_host(x[1])
    pipe = asyncio.subprocess.PIPE
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    partner = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-c", _PARTNER_CODE, stdin=pipe, stderr=pipe, env=environment
    )
    _, errors = await partner.communicate(pickle.dumps((device.info.id, x.share(), turn.share())))
    if partner.returncode:
        cause = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise AssertionError(f"the other process ended with {partner.returncode}: {cause}")
    return await result


async def through_a_descriptor(device: Device, data: NDArray[Any]) -> NDArray[Any]:
    """Upload the data, import its buffer's descriptor, and download from that import."""
    x = await device.from_host(data, shareable=True)
    with x.share() as handle:
        imported = await device.import_memory(handle.fileno(), data.nbytes)
    return await device.to_host(imported.view(data.dtype))
