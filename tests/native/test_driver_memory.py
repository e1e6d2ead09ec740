"""Hints, residency, peers, imports, limits and alignment on the CPU driver."""

import mmap

import pytest
from raw import raw_fixture  # noqa: F401
from support import MIB, TESTS, run_script

from aioze._native._binding import ffi, lib
from aioze._ze.library import structure

pytestmark = pytest.mark.cpu_driver

PAGE = mmap.PAGESIZE
PRELUDE = """
    from contextlib import ExitStack
    from aioze._cpu_controls import CpuControls
    from raw import *
    stack, driver = ExitStack(), CpuControls()
    raw = Raw(driver, stack)
"""


def address_of(pointer):
    return int(ffi.cast("uintptr_t", pointer))


def in_shape(shape, script):
    script = PRELUDE + script + "\n    stack.close()\n    print(driver.take_misuse())"
    return run_script(script, cwd=TESTS, AIOZE_CPU_SHAPE=shape)


def test_hints(raw):
    cmdlist, shared, device = raw.list(), raw.memory("shared"), raw.hardware.device
    prefetch, advise = raw.ze.zeCommandListAppendMemoryPrefetch, raw.ze.zeCommandListAppendMemAdvise
    raw.driver.hold("prefetch", "advise")
    assert not prefetch(cmdlist, shared + 8, 100)
    assert not advise(cmdlist, device, shared, 64, lib.ZE_MEMORY_ADVICE_BIAS_CACHED)
    assert [(p.kind, p.nbytes) for p in raw.driver.pending()] == [("prefetch", 100), ("advise", 64)]
    assert raw.driver.memory(address_of(shared))[:2] == (0, None)
    raw.refused(raw.ze.zeMemFree(raw.handle, shared), "pending command")
    raw.finish()
    assert raw.driver.memory(address_of(shared))[:2] == (100, "BIAS_CACHED")
    raw.refused(prefetch(cmdlist, raw.memory("device"), 8), "for shared memory")
    raw.refused(prefetch(cmdlist, shared, 4097), "leaves its allocation")
    raw.refused(advise(cmdlist, device, ffi.new("char[8]"), 8, 0), "pageable")
    raw.refused(advise(cmdlist, device, shared, 8, 10), "no such advice")


def test_residency(raw):
    memory = raw.memory("device")
    arguments = raw.handle, raw.hardware.device, memory, 4096
    raw.refused(raw.ze.zeContextEvictMemory(*arguments), "not made resident")
    assert not raw.ze.zeContextMakeMemoryResident(*arguments)
    assert raw.driver.memory(address_of(memory)).resident
    with raw.driver.holding():
        assert not raw.fill(raw.list(), memory, b"a")
        raw.refused(raw.ze.zeContextEvictMemory(*arguments), "pending command")
    raw.finish()
    assert not raw.ze.zeContextEvictMemory(*arguments)
    assert not raw.driver.memory(address_of(memory)).resident


@pytest.mark.once
def test_copies_between_contexts_and_peers():
    script = """
    twin, peer = Raw(driver, stack), Raw(driver, stack, index=1)
    cmdlist, host, answer = raw.list(), raw.memory(), ffi.new("uint8_t *")

    def pull(other, context):
        source = other.memory("device")
        assert not other.fill(other.list(), source, b"p")
        wait_until(lambda: not driver.pending())
        host[0] = b"-"
        copy = raw.ze.zeCommandListAppendMemoryCopyFromContext
        result = copy(cmdlist, host, context, source, 64, NULL, *NO_WAITS)
        wait_until(lambda: not driver.pending())
        assert (host[0] == b"p") == (not result)
        return result

    def reaches(device):
        assert not raw.ze.zeDeviceCanAccessPeer(raw.hardware.device, device, answer)
        return answer[0]

    assert reaches(peer.hardware.device) and not pull(peer, peer.handle)
    raw.refused(pull(peer, twin.handle), "another context")
    driver.allow_peers(False)
    assert not reaches(peer.hardware.device)
    raw.refused(pull(peer, peer.handle), "cannot reach")
    assert reaches(twin.hardware.device) and not pull(twin, twin.handle)
    tiles = raw.api.enumerate("zeDeviceGetSubDevices", "ze_device_handle_t", raw.hardware.device)
    assert [reaches(tile) for tile in tiles] == [1, 1]
    """
    assert in_shape("tiles", script) == ""


@pytest.mark.parametrize("kind", ["device", "host", "shared"])
def test_no_allocation_shares_a_page_with_the_clients_heap(raw, kind):
    """The client may import a page of its heap, and an import must not overlap an allocation."""
    ours, theirs = [], set()
    for size in range(600, 9000, 100):
        ours.append(ffi.new("char[]", 600))
        start = address_of(raw.memory(kind, size))
        theirs |= {start // PAGE, (start + size - 1) // PAGE}
    assert not theirs & {address_of(block + end) // PAGE for block in ours for end in (0, 599)}


def test_importing_host_memory(raw):
    pages = mmap.mmap(-1, 2 * PAGE)
    start = ffi.cast("char *", ffi.from_buffer(pages))

    def pin(address, size, kind="host"):
        desc = structure("external_memmap_sysmem_ext_desc", pSystemMemory=address, size=size)
        return raw.allocate(kind, size, chain=desc)

    result, address = pin(start, 2 * PAGE)
    if raw.hardware.version < (1, 14):
        raw.refused(result, "needs ZE_extension_external_memmap_sysmem")
        return
    assert (address, raw.driver.memory(address_of(start)).imported) == (start, True)
    raw.refused(pin(start + PAGE, PAGE)[0], "overlap")
    assert not raw.fill(raw.list(), start, b"i")
    raw.finish()
    assert not raw.ze.zeMemFree(raw.handle, start)
    assert (pages[:2], raw.driver.memory(address_of(start))) == (b"ii", None)
    raw.refused(pin(start + 8, PAGE)[0], "whole pages")
    raw.refused(pin(start, 100)[0], "whole pages")
    raw.refused(pin(start, PAGE, "device")[0], "does not belong")
    assert not pin(start, PAGE)[0]
    pages.close()
    raw.refused(raw.ze.zeMemFree(raw.handle, start), "unmapped before")
    raw.refused(pin(start, PAGE)[0], "not mapped")


@pytest.mark.once
def test_allocations_over_the_limit():
    script = """
    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGESIZE")

    size, relaxed = 2**32 + 4096, structure("relaxed_allocation_limits_exp_desc")
    raw.refused(raw.allocate("device", size)[0], "not a legal size")
    raw.refused(raw.allocate("device", size, chain=relaxed)[0], "MAX_SIZE")
    relaxed.flags = lib.ZE_RELAXED_ALLOCATION_LIMITS_EXP_FLAG_MAX_SIZE
    assert raw.allocate("device", 2**50, chain=relaxed)[0] == lib.ZE_RESULT_ERROR_UNSUPPORTED_SIZE
    before, cmdlist = resident(), raw.list()
    results, memories = zip(*(raw.allocate(k, size, chain=relaxed) for k in ("device", "host")))
    assert not any(results) and resident() - before < 2**23
    device, host = memories
    assert not raw.fill(cmdlist, device + 2**32, b"z") and not raw.barrier(cmdlist)
    assert not raw.copy(cmdlist, host + 2**32, device + 2**32)
    raw.finish()
    assert host[2**32] == b"z"

    def launch(flags):
        kernel = raw.kernel("add", flags)
        assert not raw.ze.zeKernelSetGroupSize(kernel, 1, 1, 1)
        assert not raw.ze.zeKernelSetArgumentValue(kernel, 0, 8, ffi.new("void **", device))
        assert not raw.ze.zeKernelSetArgumentValue(kernel, 1, 4, ffi.new("int *"))
        return raw.ze.zeCommandListAppendLaunchKernel(cmdlist, kernel, [[1, 1, 1]], NULL, *NO_WAITS)

    raw.refused(launch(""), "32-bit offsets")
    assert not launch("-ze-opt-greater-than-4GB-buffer-required")
    raw.finish()
    assert not any(raw.ze.zeMemFree(raw.handle, memory) for memory in memories)
    """
    assert in_shape("legacy", script) == ""


@pytest.mark.parametrize("kind", ["host", "device", "shared"])
def test_alignment(raw, kind):
    for alignment in 1, 512, 16 * PAGE, 64 * MIB:
        result, memory = raw.allocate(kind, 100, alignment)
        assert (result, address_of(memory) % alignment) == (0, 0)
        assert not raw.ze.zeMemFree(raw.handle, memory)
    raw.refused(raw.allocate(kind, 100, 48)[0], "power of two")
    assert raw.allocate(kind, 100, 2**63)[0] == lib.ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY
