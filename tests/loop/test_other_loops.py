"""Loops that another library has patched, and versions of trio that aioze does not run on."""

from importlib.util import find_spec

import pytest
from support import require, run_script

pytestmark = pytest.mark.once


@pytest.mark.parametrize("early", [True, False], ids=["patched early", "patched in the task"])
@pytest.mark.parametrize("pause", [0, 0.02], ids=["polled", "woken by a thread"])
def test_a_task_may_run_the_loop_again_under_nest_asyncio(early, pause):
    require(find_spec("nest_asyncio"), "nest_asyncio")
    script = f"""
    import time, warnings
    warnings.simplefilter("ignore", DeprecationWarning)

    async def inner(device, sibling):
        await sibling
        await device.call(time.sleep, 0.01)
        return (await device.to_host(await device.from_host(np.ones(1 << 18, int)))).sum()

    async def main():
        async with aioze.open_device() as device:
            x = await device.empty(1 << 20, int)
            first = device.call(time.sleep, {pause}) if {pause} else device.fill(x, 1)
            sibling = first if {not early} else asyncio.ensure_future(first.wait())
            await first
            import nest_asyncio
            nest_asyncio.apply()
            print(asyncio.run(inner(device, sibling)), asyncio.run(inner(device, sibling)))

    if {early}:
        import nest_asyncio
        nest_asyncio.apply()
    asyncio.run(main())
    """
    assert run_script(script) == "262144 262144"


def test_an_old_trio_matters_only_to_those_who_run_it():
    script = """
    import trio
    del trio.lowlevel.in_trio_task

    async def main():
        try:
            async with aioze.open_device() as device:
                print(await device.call(str, "works"))
        except RuntimeError as error:
            print(error)

    asyncio.run(main())
    trio.run(main)
    """
    assert run_script(script).startswith("works\naioze needs trio 0.29 or newer")


def test_trio_defers_ctrl_c_in_all_that_a_traced_submission_runs():
    script = """
    import trio

    def watch(frame, event, argument):
        if event == "call" and frame.f_globals["__name__"].startswith("aioze."):
            protected[frame.f_code.co_qualname] = trio.lowlevel.currently_ki_protected()

    async def main():
        async with aioze.open_device(profile=True) as device:
            from aioze.tracing import Trace

            x = await device.empty(4, int)
            with Trace(device):
                sys.setprofile(watch)
                for value in range(20):
                    await device.fill(x, value)
                await device.to_host(x)
                sys.setprofile(None)

    protected = {}
    trio.run(main)
    print(protected["_SpanRecorder.submitted"], [name for name in protected if not protected[name]])
    """
    assert run_script(script) == "True []"
