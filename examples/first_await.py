"""Upload an array, run a kernel on it, and download the result."""

import asyncio

import numpy as np

import aioze

SOURCE = """
kernel void square(global float *x) {
    size_t i = get_global_id(0);
    x[i] *= x[i];
}
"""


async def main() -> None:
    async with aioze.open_device() as device:
        module = await device.compile(SOURCE)
        x = await device.from_host(np.arange(8, dtype=np.float32))
        await device.launch(module["square"], x.size, x)
        print(f"{device.info.name}: {await device.to_host(x)}")


if __name__ == "__main__":
    asyncio.run(main())
