"""Intel's real GPU driver, in its recording mode, accepts the calls that share memory. And the CPU
driver refuses what Intel's would."""

import os

import pytest
from raw import NULL, raw_fixture  # noqa: F401
from recording import run_recorded

from aioze._native._binding import ffi, lib
from aioze._ze.descriptors import file_behind
from aioze._ze.library import structure

pytestmark = pytest.mark.cpu_driver

DMA_BUF = lib.ZE_EXTERNAL_MEMORY_TYPE_FLAG_DMA_BUF

# Recording mode has no Linux driver behind it to make descriptors. The current driver then reports
# no kind of them, exports the number 0 all the same, and answers each import with one fake address.
SCRIPT = """
    os.dup2(os.open("memory", os.O_RDWR | os.O_CREAT), 0)
    os.ftruncate(0, 1 << 20)
    hardware = aioze.devices("intel")[0]._hardware
    is_current = not hardware.export_types
    hardware.import_types = hardware.export_types = 2

    async def main():
        async with open_played() as device, open_played() as other:
            x = await device.from_host(np.ones(1000), shareable=True)
            turn, queue = await device.semaphore(), device.queue()
            queue.wait_semaphore(turn, 1)
            queue.fill(x, 2)
            queue.signal_semaphore(turn, 2)
            theirs = await other.attach(turn.share())
            await aioze.gather(other.signal_semaphore(theirs, 1), other.wait_semaphore(theirs, 2))
            try:
                pinned = await device.empty(1000, "u1", kind="host", shareable=True)
            except aioze.UnsupportedError:
                print("no pinned memory is shared")
                return
            assert is_current
            hardware.max_allocation = other._lifetime.context.hardware.max_allocation = 500
            for handle in x.share(), pinned.share():
                (await other.attach(handle)).free()
                await other.trim()
            (await other.import_memory(0, 1000, offset=24)).free()
            print("all is shared")
    asyncio.run(main())
"""


@pytest.mark.once
def test_recording_mode(tmp_path):
    printed = run_recorded(SCRIPT, tmp_path, "dg1")
    assert printed.splitlines()[-1] in ("no pinned memory is shared", "all is shared")


def export(raw, address):
    answer = structure("external_memory_export_fd", flags=DMA_BUF)
    properties = structure("memory_allocation_properties", pNext=answer)
    return raw.ze.zeMemGetAllocProperties(raw.handle, address, properties, NULL), answer.fd


def test_only_memory_that_was_allocated_for_it_is_exported(raw):
    chain = structure("external_memory_export_desc", flags=DMA_BUF)
    raw.refused(raw.allocate("shared", 64, chain=chain)[0], "shared memory has no descriptor")
    raw.refused(export(raw, raw.memory("device"))[0], "not allocated for export")
    chain.pNext = limits = structure("relaxed_allocation_limits_exp_desc", flags=1)
    raw.refused(raw.allocate("host", 64, chain=chain)[0], "first in pNext")
    chain.pNext, limits.pNext = NULL, chain
    result, address = raw.allocate("host", 64, chain=limits)
    assert result == 0
    result, number = export(raw, address)
    assert result == 0 and file_behind(number)
    raw.api.call("zeMemFree", raw.handle, address)
    assert not file_behind(number)


def test_an_import_fits_its_memory_and_is_closed_only_by_recent_drivers(raw):
    chain = structure("external_memory_export_desc", flags=DMA_BUF)
    address = raw.context.allocate("device", 64, chain=chain)
    number = os.dup(export(raw, ffi.cast("void *", address))[1])
    chain = structure("external_memory_import_fd", flags=DMA_BUF | 1, fd=number)
    raw.refused(raw.allocate("device", 64, chain=chain)[0], "one of the device's types")
    chain.flags = DMA_BUF
    raw.refused(raw.allocate("device", 65, chain=chain)[0], "shorter than the size")
    raw.context.allocate("device", 64, chain=chain)
    assert bool(file_behind(number)) == (raw.hardware.version < (1, 14))
    if file_behind(number):
        os.close(number)
