"""Ctrl-C and SIGTERM at seeded moments. `interrupted.py` tries any number of them by hand."""

import itertools
import signal
import sys

import numpy as np
import pytest
import trio
from support import TESTS, run_python

import aioze

pytestmark = [pytest.mark.once, pytest.mark.cpu_driver]


def interrupt(count, *styles):
    done = run_python(TESTS / "interrupted.py", 0, count, *styles)
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_a_first_ctrl_c_and_an_unhandled_sigterm_end_the_process_quietly():
    assert interrupt(2, "asyncio", "trio", "blocking", "killed") == ""


def test_a_handler_that_raises_ends_the_process():
    interrupt(1, "twice", "sigterm")  # asyncio may print the tasks that it left behind.


def test_under_trio_the_device_stays_usable_after_ctrl_c_in_a_submission():
    def strike(frame, event, _):
        inside = frame.f_globals.get("__package__") in (
            "aioze._commands",
            "aioze._order",
            "aioze._engine",
        )
        if inside and event in ("call", "c_return") and next(moments) == 0:
            signal.raise_signal(signal.SIGINT)

    async def main():
        nonlocal moments
        async with aioze.open_device() as device:
            x = await device.zeros(8, int)
            for moment in itertools.count(1):
                moments = itertools.count(-moment)
                try:
                    sys.setprofile(strike)
                    device.memcpy(x, np.full(8, moment))
                    device.fill(x[:4], 0)
                    sys.setprofile(None)
                    await trio.lowlevel.checkpoint()
                except KeyboardInterrupt:
                    sys.setprofile(None)
                    assert (await device.to_host(x)).tolist() == [0] * 4 + [moment] * 4
                else:
                    break
        return moment

    moments = None
    assert trio.run(main) > 10
