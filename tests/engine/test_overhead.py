"""Host overhead, counted in function calls so that no clock is involved.

Compiled code's calls cannot be seen. So the count is taken twice: as built, which shows that the
path is compiled, and from the same modules as plain Python, which shows how long the path is.
"""

import os
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import pytest_asyncio
from support import ROOT, Gate, run_python, wait_until

import aioze

pytestmark = [pytest.mark.asyncio, pytest.mark.cpu_driver, pytest.mark.once]

COUNT = 100
# Calls of Python and C functions for one command: to submit it, and to end it. Lower these when the
# path gets shorter; raising one needs a benchmark that shows what it costs.
COMPILED = {
    "launch": (1, 0),
    "ordered launch": (1, 0),
    "upload": (12, 0),
    "download": (12, 0),
}
UNCOMPILED = {
    "launch": (49, 14),
    "ordered launch": (53, 15),
    "upload": (81, 27),
    "download": (82, 27),
}
BUDGETS = UNCOMPILED if os.environ.get("AIOZE_TEST_UNCOMPILED") else COMPILED


@pytest_asyncio.fixture
async def device(driver):
    """With one lane, no thread opens another while the calls are counted."""
    async with aioze.open_device(concurrent_kernels=1) as device:
        yield device


@contextmanager
def counting(totals):
    calls = 0

    def profile(frame, event, argument):
        nonlocal calls
        calls += event in ("call", "c_call")

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)
        totals.append(calls)


@pytest.mark.parametrize("name", BUDGETS)
async def test_calls_for_each_command(device, kernels, driver, name):
    add, queue = kernels["add"], device.queue(ordered=True)
    pairs = [(await device.zeros(64, np.int32), np.zeros(64, np.int32)) for _ in range(COUNT)]
    submit = {
        "launch": lambda x, host: device.launch(add, 64, x, 1),
        "ordered launch": lambda x, host: queue.launch(add, 64, x, 1),
        "upload": device.memcpy,
        "download": lambda x, host: device.memcpy(host, x),
    }[name]
    await submit(*pairs[0])
    totals = []
    with driver.holding(), counting(totals):
        operations = [submit(x, host) for x, host in pairs]
    wait_until(lambda: not driver.pending())
    totals.append(0)
    while device._scheduler.unfinished:
        with counting(polls := []):
            has_news = device._scheduler.take_news(0)
        totals[1] += polls[0] if has_news else 0  # How often it finds nothing depends on threads.
    assert all(operation.done() for operation in operations)
    found = tuple(total // COUNT for total in totals)
    assert all(n <= budget for n, budget in zip(found, BUDGETS[name], strict=True)), found


async def test_the_calls_of_the_uncompiled_modules():
    options = "-q", "-p", "no:cacheprovider", "-k", "not uncompiled"
    done = run_python("-m", "pytest", __file__, *options, cwd=ROOT, AIOZE_TEST_UNCOMPILED="1")
    assert done.returncode == 0, done.stdout


async def test_calls_do_not_grow_with_the_backlog(device, kernels):
    x = await device.zeros(10_000, np.int32)
    gate, totals = Gate(device, x), []
    views = [x[i : i + 1] for i in range(x.size)]
    for start in range(0, x.size, 1000):
        with counting(totals):
            for view in views[start : start + 1000]:
                device.launch(kernels["add"], 1, view, 1)
    gate.open()
    assert (await device.to_host(x) == 1).all()
    assert totals[-1] <= 1.05 * totals[0]
