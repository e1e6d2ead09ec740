"""Ctrl-C inside `call_soon`, which is Python code, must not lose what aioze was scheduling."""

import asyncio

import pytest
from support import PATIENCE, turns, until

import aioze


class Interruptible(asyncio.SelectorEventLoop):
    struck = True

    def call_soon(self, *args, **options):
        if not self.struck:
            self.struck = True
            raise KeyboardInterrupt
        return super().call_soon(*args, **options)


@pytest.mark.once
@pytest.mark.parametrize("what", ["a task", "a turn"])
def test_it_is_scheduled_all_the_same(what):
    async def main():
        async with aioze.open_device() as device:
            event, poller = device.event(), device._scheduler.poller
            waiter = event.wait() if what == "a task" else device.barrier([event]).wait()
            waiter = asyncio.create_task(waiter)
            await turns()
            await until(lambda: not poller._turn_due)
            with pytest.raises(KeyboardInterrupt):
                asyncio.get_running_loop().struck = False
                waiter.cancel() if what == "a task" else poller.kick()
            event.set()
            assert (await asyncio.wait([waiter], timeout=PATIENCE))[0]

    with asyncio.Runner(loop_factory=Interruptible, debug=False) as runner:
        runner.run(main())
