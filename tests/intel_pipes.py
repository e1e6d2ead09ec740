"""The script with which current_intel.py tries pipes, clusters and recorded queues."""

SCRIPT = """
    from pathlib import Path
    import recording
    from aioze._native._binding import lib

    async def refused(call):
        try:
            await call()
        except aioze.UnsupportedError as error:
            return str(error).split("'")[1]

    async def main():
        async with open_played() as device:
            source = Path(recording.__file__).with_name("pipe_kernels.h").read_text()
            module, queue = await device.compile(source), device.queue()
            pipe, x = await device.pipe("i4", 8), await device.zeros(64, "i4")
            with queue.record() as graph:
                queue.launch(module["add"], 64, x, 1)
                queue.launch(module["add"], 64, x, 2)
                queue.launch(module["offer"], 64, pipe, 0, x)
            for _ in range(3):
                await graph.replay()
            await pipe.aclose()
            (variant,) = module._loaded.entries
            print(
                variant.indirect == lib.ZE_KERNEL_INDIRECT_ACCESS_FLAG_HOST,
                [item async for item in pipe],
                [device.info.has(each) for each in ("host_pipes", "live_pipes", "clusters")],
                await refused(lambda: device.pipe("i4", 8, to="device")),
                await refused(lambda: device.launch(module["add"], 64, x, 1, group=8, cluster=2)),
            )
    asyncio.run(main())
"""
EXPECTED = "True [] [True, False, False] live_pipes clusters"
