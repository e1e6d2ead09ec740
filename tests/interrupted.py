"""Sends a signal to a busy process at seeded moments: `python interrupted.py FIRST COUNT STYLE...`.

A moment is a call or a return in aioze's Python code, which is where a handler can run. Each seed
gets a forked process, which must end by that signal alone, with right results and a content driver.
"""

import asyncio
import faulthandler
import itertools
import logging
import os
import random
import signal
import sys
import warnings

import anyio
import numpy as np
import trio
import uvloop

import aioze
from aioze._cpu_controls import CpuControls

MIB, PATIENCE = 1 << 20, 60
MOMENTS = 4000  # about as many as opening, one round and closing have
SOURCE = "kernel void add(global int *x) { x[get_global_id(0)]++; }"
KERNELS = bool(os.environ.get("AIOZE_TEST_FULL"))  # Each process takes a second to load a runtime.


async def request(device, add, size):
    data, queue = np.arange(size, dtype=np.int32), device.queue(ordered=True)
    async with device.reserve(data.nbytes):
        with await device.empty(size, np.int32) as x:
            queue.memcpy(x, data)
            queue.fill(x[:2], 7)
            if add:
                queue.launch(add, 1, x)
            out = queue.to_host(x)
            await queue.call(len, data)
    assert (await out).tolist()[:3] == [7 + bool(add), 7, 2] and (await out)[-1] == size - 1


async def serve():
    while True:
        async with aioze.open_device() as device:
            add = (await device.compile(SOURCE))["add"] if KERNELS else None
            await request(device, add, 16)
            async with anyio.create_task_group() as tasks:
                for size in 16, MIB // 4:
                    tasks.start_soon(request, device, add, size)


def serve_blocking():
    while True:
        with aioze.blocking.open_device() as device:
            for size in 16, MIB // 4:
                with device.from_host(np.ones(size)) as x:
                    device.fill(x[1:], 2)
                    assert device.to_host(x).sum() == 2 * size - 1


def raising(number, frame):
    """Like a second Ctrl-C, and like the usual handler of SIGTERM."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit


STYLES = {
    "asyncio": (lambda: asyncio.run(serve()), signal.SIGINT, signal.default_int_handler),
    "twice": (lambda: asyncio.run(serve()), signal.SIGINT, raising),
    "sigterm": (lambda: asyncio.run(serve()), signal.SIGTERM, raising),
    "killed": (lambda: asyncio.run(serve()), signal.SIGTERM, signal.SIG_DFL),
    "uvloop": (lambda: uvloop.run(serve()), signal.SIGINT, raising),
    "trio": (lambda: trio.run(serve), signal.SIGINT, signal.default_int_handler),
    "blocking": (serve_blocking, signal.SIGINT, signal.default_int_handler),
}


def signal_at(moment, number):
    moments = itertools.count()

    def count(frame, event, _):
        if event not in ("call", "c_return"):
            return
        caller = frame.f_back or frame
        if not any(f.f_globals.get("__name__", "").startswith("aioze") for f in (frame, caller)):
            return
        if next(moments) < moment:
            return
        while frame is not None:
            if frame.f_code.co_name in ("__del__", "guarded", "drop"):
                return  # Python ignores an exception from a finalizer.
            frame = frame.f_back
        sys.setprofile(None)
        signal.raise_signal(number)

    sys.setprofile(count)


def is_interruption(error):
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_interruption, error.exceptions))
    return isinstance(error, KeyboardInterrupt | SystemExit)


def is_expected(error):
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_expected, error.exceptions))
    return is_interruption(error) or "such as KeyboardInterrupt" in str(error)


def child(style, seed):
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    # asyncio logs an interruption that a task group has wrapped, and aioze the loss it caused.
    for name in "asyncio", "aioze":
        logging.getLogger(name).addFilter(
            lambda record: not (record.exc_info and is_expected(record.exc_info[1]))
        )
    warnings.filterwarnings("ignore", "coroutine .request. was never")  # a task yet to start
    run, number, handler = STYLES[style]
    signal.signal(number, handler)
    signal_at(random.Random(f"{style} {seed}").randrange(MOMENTS), number)
    try:
        run()
    except BaseException as error:
        if not is_interruption(error):
            raise
    assert CpuControls().take_misuse() == ""


def main(first, count, styles):
    failed = []
    for style, seed in itertools.product(styles, range(first, first + count)):
        expected = -signal.SIGTERM if style == "killed" else 0
        if not (pid := os.fork()):
            return child(style, seed)
        if (status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])) != expected:
            failed.append((style, seed, status))
    return f"these seeds ended with these statuses: {failed}" if failed else None


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:] or STYLES))
