"""Python empties the modules at exit, one by one, while what they held is still being finalized."""

import pytest
from support import run_script


@pytest.mark.once
def test_objects_that_outlive_aiozes_modules_go_quietly():
    # https://github.com/NVIDIA/cuda-python/issues/1063
    script = """
        async def make(closes):
            device = await aioze.open_device()
            kernel = (await device.compile("kernel void k(global int *x) {}"))["k"]
            x, graph = await device.zeros(4, np.int32, kind="host"), device.graph()
            for _ in range(2):
                graph.launch(kernel, 1, x)
            for _ in range(3):
                await graph.replay()
            event = device.event()
            withdrawn = device.call(int, after=[event])
            withdrawn.withdraw()
            made = [device, kernel, x, x.numpy(), graph, event, withdrawn]
            if device.info.has("pinning"):
                made.append(await device.pin(np.zeros(1 << 16)[1024:-1024]))
            if closes:
                await device.aclose()
            return made

        loop = asyncio.new_event_loop()
        for module in sys, os:  # These are emptied late, and `sys` even loses its stderr first.
            module.kept = [loop.run_until_complete(make(closes)) for closes in (False, True)]
    """
    assert run_script(script) == ""
