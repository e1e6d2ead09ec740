"""A loop that goes on after a signal handler has raised inside aioze, and a child that leaves."""

import asyncio
import itertools
import os
import sys
import traceback

import numpy as np
import pytest
from support import MIB, PATIENCE, require, run_script, until

import aioze
from aioze._device import device as closing
from aioze._order import scheduler

SCHEDULING = "aioze._commands", "aioze._order", "aioze._engine"
STEP = 1 if os.environ.get("AIOZE_TEST_FULL") else 3


def interrupt_at(moment, function):
    """Raise at that call or return of the scheduling code, where a signal's handler could run.

    Return whether it got there.
    """
    moments = itertools.count()

    def count(frame, event, _):
        if event in ("call", "c_return") and frame.f_globals.get("__name__", "").startswith(
            SCHEDULING
        ):
            callers = {each.f_code.co_name for each, _ in traceback.walk_stack(frame)}
            # Python ignores an exception from a finalizer.
            if not callers & {"__del__", "guarded"} and next(moments) == moment:
                raise KeyboardInterrupt

    sys.setprofile(count)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.once
@pytest.mark.cpu_driver
def test_after_an_interruption_all_ends_rightly_or_says_that_the_device_is_lost(
    driver, monkeypatch
):
    require(not scheduler.__file__.endswith(".py"), "the compiled scheduler")
    monkeypatch.setattr(closing, "_GRACE", 0.001)

    async def start():
        device = await aioze.open_device(on_error=lambda error: None, staging_chunks=2)
        return device, await device.empty(MIB // 2, np.uint8), await device.zeros(8, int)

    async def work():
        operations.append(device.fill(x[:64], 1))
        operations.append(device.memcpy(x, array))
        operations.append(device.memcpy(array, x))
        await operations[-1]

    async def all_ends():
        """Also what another device does with the same array, and the release of the first."""
        await asyncio.gather(task, *(each.wait() for each in operations), return_exceptions=True)
        async with aioze.open_device() as other:
            await other.fill(array, 1)
        await until(lambda: driver.counts()[:3] == before)

    async def go_on():
        try:
            with driver.holding():  # A list that is out of step would end these too early.
                fill = device.fill(y, 7)
                out = device.to_host(y)
                for _ in range(20):
                    await asyncio.sleep(0)
                assert not fill.done() or fill.result()
            return (await out).tolist()
        except aioze.DeviceLostError as error:
            assert "KeyboardInterrupt" in str(error)
            return "lost"
        finally:
            await device.aclose()

    outcomes, array, before = [], np.ones(MIB // 2, np.uint8), driver.counts()[:3]
    for moment in itertools.count(0, STEP):
        with asyncio.Runner() as runner:
            device, x, y = runner.run(start())
            operations, task = [], runner.get_loop().create_task(work())
            struck = interrupt_at(moment, lambda: runner.get_loop().run_until_complete(task))  # noqa: B023
            outcomes.append(runner.run(asyncio.wait_for(go_on(), PATIENCE)))
            runner.run(asyncio.wait_for(all_ends(), PATIENCE))
        if not struck:
            break
    assert {str(each) for each in outcomes} == {"lost", str([7] * 8)}


@pytest.mark.once
def test_a_forked_child_leaves_through_the_block_and_takes_no_wake_up():
    script = """
        import select, selectors, warnings
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", DeprecationWarning)

        async def start():
            device = await aioze.open_device()
            return device, device.event(), device.fill(await device.zeros(1 << 20, int), 1)

        async def leave():
            async with device:
                await asyncio.sleep(0)
                sys.exit(5)

        # With poll: a child shares its parent's epoll, which closing its loop would empty.
        loop = lambda: asyncio.SelectorEventLoop(selectors.PollSelector())
        with asyncio.Runner(loop_factory=loop) as runner:
            device, event, fill = runner.run(start())
            event.set()
            if not (child := os.fork()):
                runner.run(leave())
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            print(bool(select.select([device._scheduler.poller.fd], [], [], 0)[0]))
            runner.run(aioze.gather(event, fill))
            runner.run(device.aclose())
    """
    assert run_script(script).split() == ["5", "True"]


@pytest.mark.once
@pytest.mark.asyncio
async def test_an_interruption_while_a_shape_is_checked_stays_itself(device):
    class Interrupting:
        @property
        def __class__(self):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        await device.empty(Interrupting(), int)
