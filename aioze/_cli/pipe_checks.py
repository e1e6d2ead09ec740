"""The work behind `aioze selftest`'s checks of pipes and clusters."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._device.device import Device

GotAndExpected: TypeAlias = tuple[NDArray[Any], NDArray[Any]]

_PIPES = """
#include <aioze/pipe.h>
kernel void offer(aioze_pipe out, global const uint *x) {
    uint item = x[get_global_id(0)];
    (void)aioze_pipe_try_write(out, &item);
}
kernel void triple(aioze_pipe in, aioze_pipe out) {
    uint item;
    while (aioze_pipe_read_for(in, &item, 5000000)) {
        item *= 3;
        if (!aioze_pipe_write_for(out, &item, 5000000)) break;
    }
    aioze_pipe_close(in);
    aioze_pipe_close(out);
}
"""
_CLUSTERS = """
kernel void ranks(global uint *x) {
    uint rank;
    __asm__("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    x[get_global_id(0)] = rank;
}
"""


async def from_many_items(device: Device, data: NDArray[np.uint32]) -> GotAndExpected:
    """Each work-item writes one number to a pipe, which the host reads after the kernel's end."""
    offer = (await device.compile(_PIPES))["offer"]
    async with await device.pipe(np.uint32, data.size) as pipe:
        await device.launch(offer, data.size, pipe, await device.from_host(data))
    return np.sort([item async for item in pipe]), np.sort(data)


async def through_a_running_kernel(device: Device, data: NDArray[np.uint32]) -> GotAndExpected:
    """A running kernel triples the numbers that the host sends, and sends them back."""
    triple = (await device.compile(_PIPES))["triple"]
    answers = await device.pipe(np.uint32, 3)
    got = []
    async with await device.pipe(np.uint32, 8, to="device") as questions:
        device.launch(triple, 1, questions, answers)
        for row in data.reshape(-1, 8):
            await questions.send_many(row)
            got += [await answers.receive() for _ in row]
    return np.array(got), data * 3


async def in_clusters(device: Device) -> GotAndExpected:
    """Each work-item writes the rank of its group within a cluster of four groups."""
    x = await device.zeros(12 * 32, np.uint32)
    device.launch((await device.compile(_CLUSTERS))["ranks"], x.size, x, group=32, cluster=4)
    return await device.to_host(x), np.arange(x.size) // 32 % 4
