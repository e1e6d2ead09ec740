"""Helpers that the tests share."""

import asyncio
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import anyio
import pytest

TESTS = Path(__file__).parent
ROOT = TESTS.parent
KERNELS = (TESTS / "kernels.cl").read_text()
MIB = 1 << 20
PATIENCE = 15


class BoomError(Exception):
    pass


def boom(*args):
    raise BoomError


def spin_bound(device):
    """The turns after which `spin` gives up: some seconds. NVIDIA reads its flag over the bus."""
    return 1 << (23 if device.info.id.startswith("cuda") else 35)


class Gate:
    """A host task that holds its arguments until it is opened, and can then fail."""

    def __init__(self, commands, *args, fails=False, **options):
        self._opened = asyncio.Event()
        self._fails = fails
        self.operation = commands.call(self._wait, *args, **options)

    async def _wait(self, *args):
        await self._opened.wait()
        if self._fails:
            raise BoomError

    def open(self):
        self._opened.set()


async def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        await anyio.sleep(0.001)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.001)


async def turns(count=20):
    """Let the loop run whatever can run without the device."""
    for _ in range(count):
        await anyio.lowlevel.checkpoint()


def require(found, what):
    """Skip where the machine lacks something. CI must have it all, so there it is a failure."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def run_python(*args, cwd=None, **variables):
    """Run Python with these environment variables changed; None removes one."""
    environment = {k: v for k, v in (os.environ | variables).items() if v is not None}
    command = [sys.executable, *map(str, args)]
    return subprocess.run(
        command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=100
    )


def run_script(script, cwd=None, **variables):
    """Return what the script prints. It must succeed, and leave stderr empty."""
    prelude = "import asyncio, os, sys, aioze, numpy as np\n"
    done = run_python("-c", prelude + textwrap.dedent(script), cwd=cwd, **variables)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    return done.stdout.strip()


def has_handed_over(device):
    """Whether the loop has stopped polling, and left pending work to the dispatcher's thread."""
    poller = device._scheduler.poller
    return bool(poller.polled.unfinished) and not poller._turn_due
