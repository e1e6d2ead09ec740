"""Fails the Level Zero calls of a broad workload, one in each run, on the CPU driver.

For all of them, in the shape that AIOZE_CPU_SHAPE names:

    python tests/faults.py
"""

import argparse
import asyncio
import gc
import logging
import mmap
import os
import random
import warnings
from collections import defaultdict
from contextlib import suppress
from multiprocessing import get_context
from unittest.mock import patch

import numpy as np
from support import PATIENCE, turns, until

import aioze
from aioze._cpu_controls import CpuControls
from aioze._engine import dispatcher
from aioze._engine.resources import STRIP_COPY_LIMIT
from aioze._native._binding import ffi, lib

SOURCE = """
global int total = 7;
kernel void add(global int *x, int n) { x[get_global_id(0)] += n * (total == 7); }
"""
OPTIONS = ["-cl-std=CL2.0"]
FUNCTIONS = [name for name, _ in ffi.typeof("struct aioze_api").fields]
ERRORS = {"OUT_OF_DEVICE_MEMORY": aioze.OutOfMemoryError, "DEVICE_LOST": aioze.DeviceLostError}
KEPT = {
    **{f"ze{kind}Destroy": 3 for kind in ("Event", "Fence", "Kernel")},
    **{f"ze{kind}Destroy": 2 for kind in ("CommandList", "CommandQueue", "EventPool", "Module")},
    **dict.fromkeys(("zeContextDestroy", "zeModuleBuildLogDestroy", "zeMemFree"), 1),
}
"""The handles that stay when a function refuses to release something: that, and its parents."""
VITAL = {
    *("zeEventQueryStatus", "zeDeviceGetStatus", "zeCommandListHostSynchronize"),
    *("zeCommandListClose", "zeCommandQueueExecuteCommandLists", "zeCommandListReset"),
    *("zeFenceQueryStatus", "zeFenceHostSynchronize", "zeFenceReset"),
}
"""After any failure of these, nothing may tell what the device is doing, and it counts as lost."""
NEVER = 1 << 31
RUNS_IN_A_PROCESS = 150
DATA = np.arange(STRIP_COPY_LIMIT // 2, dtype=np.int32)


async def _equal(operation, wanted):
    assert np.array_equal(await operation, wanted), "wrong data"


async def copies(device):
    x, y = await device.from_host(DATA), await device.zeros(DATA.size, np.int32)
    device.fill(x[:8], 0)
    device.memcpy(x[:8], DATA[:8])
    device.memcpy(y[:64].reshape(8, 8)[:, :4], x[:32].reshape(8, 4))
    await _equal(device.to_host(y[8:16]), [4, 5, 6, 7, 0, 0, 0, 0])
    device.memcpy(x[1:], x[:-1])
    await _equal(device.to_host(x[1:]), DATA[:-1])
    x.free()
    await device.trim()


async def host_memory(device):
    x, pinned = await device.empty(8, np.int32), await device.from_host(DATA[:8], kind="host")
    shared = await device.zeros(8, np.int32, kind="shared")
    queue = device.queue()
    queue.advise(shared, "read_mostly")
    queue.prefetch(shared)
    queue.memcpy(x, pinned)
    queue.memcpy(shared, x)
    await _equal(queue.call(np.copy, shared.numpy()), DATA[:8])
    if device.info.has("pinning"):
        array = np.frombuffer(mmap.mmap(-1, 32), np.int32)
        with await device.pin(array):
            await device.memcpy(array, x)
        assert np.array_equal(array, DATA[:8])
        await device.trim()


async def launches(device):
    module = await device.compile(SOURCE, options=OPTIONS)
    add, x = module["add"], await device.zeros(8, np.int32)
    assert await module.native_binary()
    shared = await device.zeros(8, np.int32, kind="shared")
    device.launch(add, 8, x, 1)
    device.queue(priority="high").launch(add, 8, x, 1)
    device.launch(add, 8, x, 1, cache="data", reaches=[shared])
    device.launch(add, 4, x, 0, offset=4)
    if device.info.has("cooperative_launch"):
        device.launch(add, 8, x, 0, group=8, cooperative=True)
    graph = device.graph()
    for _ in range(2):
        graph.launch(add, 8, x, 1)
    for _ in range(3):
        await graph.replay()
    device.memcpy(shared, x)
    device.launch(add, 8, shared, 1)
    await _equal(device.to_host(shared), [10] * 8)


async def runs(device):
    """Enough launches in a row for a native thread to append them."""
    add, x = (await device.compile(SOURCE, options=OPTIONS))["add"], await device.zeros(8, np.int32)
    for _ in range(100):
        device.launch(add, 8, x, 1)
    await _equal(device.to_host(x), [100] * 8)


async def odds_and_ends(device):
    x = await device.empty(8, np.int32)
    await device.timestamps()
    await device.native(lambda handle: None, x)
    for value in range(lib.AIOZE_BATCHES + 2):  # until a batch's list comes round again
        await device.fill(x, value)
    for value in range(270):  # and an event
        device.fill(x[:1], value)
    await _equal(device.to_host(x[:2]), [269, lib.AIOZE_BATCHES + 1])


async def neighbours(device):
    """The last device is another card, where the shape has two."""
    x = await device.from_host(DATA[:8])
    async with aioze.open_device(aioze.devices("cpu")[-1]) as other:
        y = await other.empty(8, np.int32)
        await other.memcpy(y, x)
        await _equal(other.to_host(y), DATA[:8])


PARTS = copies, host_memory, launches, runs, odds_and_ends, neighbours


def _roots(error):
    if isinstance(error, BaseExceptionGroup):
        return [root for each in error.exceptions for root in _roots(each)]
    return [error.__cause__ if isinstance(error, aioze.DependencyError) else error]


async def _work(parts, errors):
    options = {
        "profile": odds_and_ends in parts,
        "staging_chunk": STRIP_COPY_LIMIT,
        "staging_chunks": 2,
    }
    async with aioze.open_device("cpu", on_error=errors.append, **options) as device:
        for part in parts:
            try:
                await part(device)
                await device.drain()
            except (aioze.Error, ExceptionGroup) as error:
                errors.append(error)
            if neighbours in parts:  # Either of the two devices may be the one that has heard.
                continue
            if any(isinstance(each, aioze.DeviceLostError) for each in errors):
                await turns()
                assert device.stats().lost, "a DeviceLostError was raised, and it is not lost"
        await device.drain()
        assert device.stats().pending == 0
        if device.stats().lost:
            for attempt in (device.barrier, lambda: device.empty(1, int)):
                with suppress(aioze.DeviceLostError):
                    await attempt()
                    raise AssertionError("a lost device took a command")
        elif errors and neighbours not in parts:
            try:
                await _equal(device.to_host(await device.from_host(DATA[:4])), DATA[:4])
            except aioze.Error as error:
                raise AssertionError("the device did not recover") from error


async def run(parts=PARTS):
    """Return the errors that the user was given, in any way."""
    errors, loop = [], asyncio.get_running_loop()
    loop.set_exception_handler(lambda _, context: errors.append(context.get("exception", context)))
    try:
        with patch.object(dispatcher, "SPARE_CORES", 1 if runs in parts else 4):
            async with asyncio.timeout(PATIENCE):
                await _work(parts, errors)
    except aioze.Error as error:
        errors.append(error)
    return [root for error in errors for root in _roots(error)]


async def count_calls(driver, parts=PARTS):
    """How often a run without a fault calls each function."""
    for function in FUNCTIONS:
        driver.fail(function, skip=NEVER)
    assert await run(parts) == []
    counts = {function: NEVER + 1 - driver.planned(function) for function in FUNCTIONS}
    driver.reset()
    return {function: count for function, count in counts.items() if count}


async def fail_one(driver, function, result, skip, parts=PARTS):
    """Return whether that call was made. How often a thread polls differs from run to run."""
    before = driver.counts()
    driver.fail(function, result, skip=skip)
    try:
        errors = await run(parts)
        reached = not driver.planned(function)
        driver.reset()
        # What the driver will not release stays, and it then refuses to release the parents too.
        kept = KEPT.get(function, 0) * reached
        for error in errors:
            lost = function in VITAL and isinstance(error, aioze.DeviceLostError)
            right = lost or isinstance(error, ERRORS[result])
            assert right or (kept and "OBJECT_IN_USE" in str(error)), f"wrong error: {error!r}"
        assert reached or not errors
        error = errors = None
        await until(lambda: _is_released(driver, before, kept, function == "zeMemFree"))
        misuse = driver.take_misuse()
        assert not misuse or (kept and "destroyed before what was made from it" in misuse)
    except BaseException as error:
        error.add_note(f"Call {skip + 1} of {function} failed with {result}")
        raise
    return reached


def _is_released(driver, before, handles, allocations):
    def is_so():
        now = driver.counts()
        spare = before.handles + handles - now.handles
        return min(spare, before.allocations + allocations - now.allocations) >= 0

    return is_so() or (gc.collect(), is_so())[1]  # An error's traceback may hold an array.


async def _cases(driver):
    """For each function: how many of its calls pass, and the part of the workload to run."""
    await run()  # Some calls are made only once in a process.
    opening, cases = await count_calls(driver, ()), defaultdict(list)
    for parts in [(), *((part,) for part in PARTS)]:
        for function, count in (await count_calls(driver, parts)).items():
            shared = opening.get(function, 0) if parts else 0  # with the run that has no part
            skips = range(count - shared) if function in KEPT else range(shared, count)
            cases[function] += ((skip, parts) for skip in skips)
    return cases


async def _plan(driver, functions, sample):
    shape, plan = os.environ.get("AIOZE_CPU_SHAPE"), []
    for function, cases in (await _cases(driver)).items():
        faults = [(function, result, *case) for case in cases for result in ERRORS]
        if function in functions:
            plan += random.Random(f"{shape} {function}").sample(faults, min(sample, len(faults)))
    return plan


async def _carry_out(driver, plan):
    failed = [fault[0] for fault in plan if await fail_one(driver, *fault)]
    assert await run() == []
    return failed


async def sweep(driver, functions=FUNCTIONS, sample=NEVER):
    """Make up to `sample` runs for each function. Return the function that failed in each run."""
    return await _carry_out(driver, await _plan(driver, functions, sample))


def _in_new_process(plan):
    warnings.simplefilter("error")
    logging.getLogger("aioze").addHandler(logging.NullHandler())
    asyncio.run(run())
    return asyncio.run(_carry_out(CpuControls(), plan))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sample", type=int, default=NEVER, help="runs for each function")
    parser.add_argument("functions", nargs="*", default=FUNCTIONS, help="only these")
    arguments = parser.parse_args()
    plan = asyncio.run(_plan(CpuControls(), arguments.functions, arguments.sample))
    # A context that could not be destroyed keeps its threads, and tens of megabytes with them.
    shares = [plan[at : at + RUNS_IN_A_PROCESS] for at in range(0, len(plan), RUNS_IN_A_PROCESS)]
    with get_context("spawn").Pool(min(4, os.cpu_count()), maxtasksperchild=1) as pool:
        failed = [function for each in pool.imap(_in_new_process, shares) for function in each]
    print(f"{len(failed)} runs survived a failed call, of {len(set(failed))} functions")


if __name__ == "__main__":
    main()
