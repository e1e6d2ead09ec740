"""The CPU driver refuses what the specification leaves undefined, or Intel's driver punishes.

These call Level Zero directly, and wrongly. The other tests rely on those checks to catch misuse.
"""

import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from raw import FOREVER, NO_WAITS, NULL, raw_fixture  # noqa: F401
from support import KERNELS, run_python, wait_until

import aioze
from aioze._native._binding import ffi, lib
from aioze._programs import compilers, toolchain
from aioze._ze.context import Context
from aioze._ze.library import structure

pytestmark = pytest.mark.cpu_driver

SYNCHRONOUS = 1  # ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS


def test_structures(raw):
    device, query = raw.hardware.device, raw.ze.zeDeviceGetProperties
    raw.refused(query(device, ffi.new("ze_device_properties_t *")), "stype")
    raw.refused(query(device, structure("device_properties", pNext=device)), "pNext")
    groups = ffi.new("ze_command_queue_group_properties_t[1]")
    raw.refused(raw.ze.zeDeviceGetCommandQueueGroupProperties(device, [1], groups), "stype")


def test_calls_and_flags_newer_than_the_driver(raw):
    result = raw.ze.zeCommandListHostSynchronize(raw.list(), 0)
    assert raw.hardware.api.has("zeCommandListHostSynchronize") == (not result)
    if raw.hardware.version < (1, 6):
        raw.refused(result, "needs API version 1.6")
    if raw.hardware.version < (1, 7):
        with pytest.raises(aioze.DriverError) as caught:
            raw.list(flags=lib.ZE_COMMAND_QUEUE_FLAG_IN_ORDER)
        assert "needs API version 1.7" in raw.driver.take_misuse(), caught


@pytest.mark.beyond_pocl
def test_engines_that_do_not_exist_or_cannot_compute(raw):
    with pytest.raises(aioze.DriverError):
        raw.list(ordinal=len(raw.hardware.groups))
    assert "no such ordinal" in raw.driver.take_misuse()
    kernel = raw.kernel("empty")
    for group in raw.hardware.groups[1:]:
        launch = raw.ze.zeCommandListAppendLaunchKernel
        raw.refused(
            launch(raw.list(group.ordinal), kernel, [[1, 1, 1]], NULL, *NO_WAITS), "no kernels"
        )


def test_fills(raw):
    cmdlist, memory = raw.list(), raw.memory()
    raw.refused(raw.fill(cmdlist, memory, b"abc", 63), "no pattern of 3")
    raw.refused(raw.fill(cmdlist, memory, b"abcd", 63), "multiple of the pattern")
    raw.refused(raw.fill(cmdlist, memory + 1, b"abcd"), "not aligned")
    raw.refused(raw.fill(cmdlist, ffi.new("char[64]"), b"a"), "pageable")
    for group in raw.hardware.groups[1:]:
        raw.refused(raw.fill(raw.list(group.ordinal), memory, bytes(32)), "no pattern of 32")
    results = [raw.fill(cmdlist, memory, b"ab") for _ in range(1025)]
    assert not any(results[:-1])
    raw.refused(results[-1], "never synchronized")
    raw.finish()


def test_copies_and_memory(raw):
    cmdlist, a, b = raw.list(), raw.memory(), raw.memory("device")
    raw.refused(raw.copy(cmdlist, b, ffi.new("char[64]")), "pageable")
    raw.refused(raw.copy(cmdlist, b, a, 0), "empty")
    raw.refused(raw.copy(cmdlist, a + 8, a), "overlapping")
    raw.refused(raw.copy(cmdlist, b + 4090, a), "leaves its allocation")
    foreign = Context(raw.hardware)
    raw.defer(foreign.close)
    raw.refused(
        raw.copy(cmdlist, b, ffi.cast("char *", foreign.allocate("host", 64))), "another context"
    )
    region, copy_region = [[0, 0, 0, 4, 2, 2]], raw.ze.zeCommandListAppendMemoryCopyRegion
    raw.refused(
        copy_region(cmdlist, b, region, 8, 20, a, region, 4, 8, NULL, *NO_WAITS), "whole number"
    )
    raw.refused(raw.ze.zeMemFree(raw.handle, a + 1), "not an allocation")
    with pytest.raises(aioze.DriverError):
        raw.memory(size=0)
    assert "not a legal size" in raw.driver.take_misuse()
    if raw.imitating:
        assert ffi.buffer(a, 4)[:] == b"\xa5" * 4


def test_regions_that_a_copy_engine_gets_wrong(raw):
    a, b = raw.memory(size=1 << 20), raw.memory(size=1 << 20)
    for group in raw.hardware.groups:
        for extent, pitch, why in [
            ((4, 2, 0), 1 << 18, "pitch is too long"),
            ((20000, 2, 0), 20000, "too wide"),
            ((4, 2, 1025), 8, "too many slices"),
        ]:
            side = [[0, 0, 0, *extent]], pitch, 2 * pitch
            result = raw.ze.zeCommandListAppendMemoryCopyRegion(
                raw.regular(group.ordinal), a, *side, b, *side, NULL, *NO_WAITS
            )
            if raw.imitating and not group.computes:
                raw.refused(result, why)
            else:
                assert not result


def test_a_list_whose_appends_would_wait(raw):
    desc, out = (
        structure("command_queue_desc", mode=SYNCHRONOUS),
        ffi.new("ze_command_list_handle_t *"),
    )
    result = raw.ze.zeCommandListCreateImmediate(raw.handle, raw.hardware.device, desc, out)
    raw.refused(result, "only the asynchronous mode")


def test_advice_that_would_stop_migration(raw):
    advice, shared = lib.ZE_MEMORY_ADVICE_SET_READ_MOSTLY, raw.memory("shared")
    result = raw.ze.zeCommandListAppendMemAdvise(raw.list(), raw.hardware.device, shared, 8, advice)
    if raw.hardware.concurrent_shared:
        assert not result
    else:
        raw.refused(result, "stale values")
    raw.finish()


@pytest.mark.beyond_pocl
def test_local_arguments_take_whole_kibibytes(raw):
    source = """kernel void k(global int *x, local int *given) {
        local int own[25];
        own[x[0]] = given[x[1]] = 1;
        barrier(CLK_LOCAL_MEM_FENCE);
        x[2] = own[x[3]] + given[x[4]];
    }"""
    toolchain.offer_cpu_runtime()
    binary = next(compilers.for_opencl(raw.hardware)).compile(source, ["-cl-std=CL2.0"])
    kernel = raw.module(binary).kernels["k"]
    room, cmdlist = raw.hardware.local_room(kernel.static_local), raw.regular()
    assert (room == 63 << 10) == raw.imitating

    def launch(nbytes):
        assert not raw.ze.zeKernelSetArgumentValue(kernel.handle, 1, nbytes, NULL)
        groups = [[1, 1, 1]]
        return raw.ze.zeCommandListAppendLaunchKernel(
            cmdlist, kernel.handle, groups, NULL, *NO_WAITS
        )

    assert not raw.ze.zeKernelSetGroupSize(kernel.handle, 1, 1, 1)
    assert not raw.ze.zeKernelSetArgumentValue(kernel.handle, 0, 8, NULL)
    assert not launch(room)
    raw.refused(launch(room + 1), "local memory is over the limit")


def test_nothing_is_released_under_a_pending_command(raw):
    cmdlist, a, b, first, second = raw.list(), raw.memory(), raw.memory(), raw.event(), raw.event()
    raw.driver.hold("copy")
    assert not raw.copy(cmdlist, a, b, signal=first)
    assert not raw.copy(cmdlist, a, b, signal=second, waits=[first])
    raw.refused(raw.copy(cmdlist, a, b, signal=first), "a pending command signals it")
    raw.refused(raw.ze.zeMemFree(raw.handle, b), "pending command uses")
    raw.refused(raw.ze.zeCommandListDestroy(cmdlist), "would block")
    raw.refused(raw.ze.zeContextDestroy(raw.handle), "destroyed before")
    raw.driver.release(raw.driver.pending()[0])
    assert not raw.ze.zeEventHostSynchronize(first, FOREVER)
    raw.refused(raw.ze.zeEventHostReset(first), "waits for it")
    raw.refused(raw.ze.zeEventDestroy(second), "signals the event")
    raw.finish()
    raw.refused(raw.copy(cmdlist, a, b, signal=first), "not reset")


def test_a_destroyed_handle(raw):
    cmdlist = raw.list()
    assert not raw.ze.zeCommandListDestroy(raw.context.lists._handles["CommandList"].popitem()[0])
    raw.refused(raw.ze.zeCommandListReset(cmdlist), "destroyed")


def test_events_that_the_host_cannot_trust(raw):
    raw.refused(raw.ze.zeEventQueryStatus(raw.event(visible=False)), "not visible")
    unflushed = raw.event(scope=0)
    assert not raw.fill(raw.list(), raw.memory(), b"a", signal=unflushed)
    raw.refused(raw.ze.zeEventHostSynchronize(unflushed, FOREVER), "no host scope")


def test_a_wait_for_a_later_signal_of_the_same_engine(raw):
    a, b, event = raw.memory(), raw.memory(), raw.event()
    assert not raw.copy(raw.list(), a, b, waits=[event])
    raw.refused(raw.fill(raw.list(), raw.memory(), b"a", signal=event), "deadlock")
    assert not raw.ze.zeEventHostSignal(event)
    raw.finish()


def test_order_that_was_not_asked_for(raw):
    cmdlist, memory = raw.list(), raw.memory()

    def last_to_finish(seed):
        raw.driver.shuffle(seed)
        with raw.driver.holding():
            assert not any(raw.fill(cmdlist, memory, bytes([value])) for value in range(6))
        wait_until(lambda: not raw.driver.pending())
        return memory[0][0]

    assert last_to_finish(0) == (0 if raw.imitating else 5)
    shuffled = [last_to_finish(seed) for seed in range(1, 12)]
    assert len(set(shuffled)) > 2
    assert shuffled == [last_to_finish(seed) for seed in range(1, 12)]


def test_what_would_block_or_corrupt_on_a_gpu(raw):
    host, device, event = raw.memory(), raw.memory("device"), raw.event()
    cmdlist = raw.list(flags=lib.ZE_COMMAND_QUEUE_FLAG_IN_ORDER * (raw.hardware.version >= (1, 7)))
    raw.driver.hold("copy")
    assert not raw.copy(cmdlist, device, host, signal=event)
    if raw.hardware.discrete and raw.hardware.version >= (1, 7):
        raw.refused(raw.copy(cmdlist, host, device), "would block")
        raw.refused(raw.barrier(cmdlist, raw.event(timed=True)), "timed event on an in-order list")
    host[0] = b"!"
    raw.finish()
    assert bool(raw.ze.zeEventQueryStatus(event)) == raw.imitating
    assert ("changed the source" in raw.driver.take_misuse()) == raw.imitating


def collide_with_a_wait(raw, wait, event, call, why):
    """Make the call while another thread is inside `wait`, which ends when the event fires."""
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(wait_until, lambda: not wait(FOREVER))
        try:
            # The other thread retries if this one is inside. Once it has entered, it stays.
            wait_until(lambda: wait(0) == lib.ZE_RESULT_ERROR_HANDLE_OBJECT_IN_USE)
            raw.driver.take_misuse()
            raw.refused(call(), why)
        finally:
            assert not raw.ze.zeEventHostSignal(event)
        waiting.result()
    raw.finish()


def test_two_threads_in_one_list(raw):
    cmdlist, event = raw.list(), raw.event()
    wait = partial(raw.ze.zeCommandListHostSynchronize, cmdlist)
    if not raw.hardware.api.has("zeCommandListHostSynchronize"):
        raw.refused(wait(0), "needs API version")
        return
    assert not raw.copy(cmdlist, raw.memory(), raw.memory(), waits=[event])
    collide_with_a_wait(raw, wait, event, lambda: raw.barrier(cmdlist), "inside one list")


@pytest.mark.parametrize("call", ["query", "reset", "signal"])
def test_two_threads_in_one_event(raw, call):
    event = raw.event()
    calls = {
        "query": partial(raw.ze.zeEventQueryStatus, event),
        "reset": partial(raw.ze.zeEventHostReset, event),
        "signal": partial(raw.barrier, raw.list(), event),
    }
    wait = partial(raw.ze.zeEventHostSynchronize, event)
    collide_with_a_wait(raw, wait, event, calls[call], "inside one event")
    assert not calls["query"]()


@pytest.mark.once
def test_two_threads_in_one_module(raw):
    toolchain.offer_cpu_runtime()
    binary = next(compilers.for_opencl(raw.hardware)).compile(KERNELS, ["-cl-std=CL2.0"])
    modules, name = raw.context.modules, ffi.new("char[]", b"empty")
    module, desc = raw.module(binary), structure("kernel_desc", pKernelName=name)
    misuses = []

    def collides():
        out = ffi.new("ze_kernel_handle_t *")
        if raw.ze.zeKernelCreate(module.handle, desc, out):
            misuses.append(raw.driver.take_misuse())
        else:
            raw.ze.zeKernelDestroy(out[0])
        return misuses

    def collide(_):
        wait_until(lambda: any(collides() for _ in range(5000)))

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda _: modules.new_handle(module, "empty"), range(200)))
        assert raw.driver.take_misuse() == ""
        list(threads.map(collide, range(2)))
    assert "two threads" in "".join(misuses)


def test_only_the_status_of_the_device_reveals_a_hang(raw):
    event = raw.event()
    raw.driver.hang()
    assert not raw.fill(raw.list(), raw.memory(), b"a", signal=event)
    assert raw.ze.zeEventQueryStatus(event) == lib.ZE_RESULT_NOT_READY
    assert raw.ze.zeEventHostSynchronize(event, 1000) == lib.ZE_RESULT_NOT_READY
    assert raw.ze.zeContextGetStatus(raw.handle) == lib.ZE_RESULT_SUCCESS
    assert raw.ze.zeDeviceGetStatus(raw.hardware.device) == lib.ZE_RESULT_ERROR_DEVICE_LOST


@pytest.mark.beyond_pocl
def test_launches(raw):
    cmdlist, kernel, set_argument = raw.list(), raw.kernel("add"), raw.ze.zeKernelSetArgumentValue

    def launch(*counts):
        return raw.ze.zeCommandListAppendLaunchKernel(cmdlist, kernel, [counts], NULL, *NO_WAITS)

    raw.refused(launch(1, 1, 1), "group size was never set")
    raw.refused(raw.ze.zeKernelSetGroupSize(kernel, 1024, 2, 1), "not a legal group")
    assert not raw.ze.zeKernelSetGroupSize(kernel, 4, 1, 1)
    raw.refused(launch(1, 1, 1), "argument 0 was never set")
    raw.refused(set_argument(kernel, 2, 4, ffi.new("int *")), "no argument 2")
    raw.refused(set_argument(kernel, 1, 8, ffi.new("long *")), "not 8 bytes")
    assert not set_argument(kernel, 1, 4, ffi.new("int *"))
    pageable = ffi.new("int[4]")
    assert not set_argument(kernel, 0, 8, ffi.new("void **", pageable))
    raw.refused(launch(1, 1, 1), "pageable")
    assert not set_argument(kernel, 0, 8, ffi.new("void **", raw.memory()))
    raw.refused(launch(0, 1, 1), "group count")
    raw.driver.hold("launch")
    assert not launch(1, 1, 1)
    raw.refused(raw.ze.zeKernelDestroy(kernel), "pending launch")
    raw.finish()


@pytest.mark.beyond_pocl
def test_indirect_shared_memory_on_an_immediate_list(raw):
    kernel = raw.kernel("empty")
    assert not raw.ze.zeKernelSetGroupSize(kernel, 1, 1, 1)
    assert not raw.ze.zeKernelSetIndirectAccess(kernel, lib.ZE_KERNEL_INDIRECT_ACCESS_FLAG_SHARED)
    launch, rest = raw.ze.zeCommandListAppendLaunchKernel, (kernel, [[1, 1, 1]], NULL, *NO_WAITS)
    assert not launch(raw.regular(), *rest)
    result = launch(raw.list(), *rest)
    if raw.hardware.concurrent_shared:
        assert not result
    else:
        raw.refused(result, "would move all shared memory")
    raw.finish()


def test_truncated_spirv_never_reaches_the_runtime(raw):
    toolchain.offer_cpu_runtime()
    binary = next(compilers.for_opencl(raw.hardware)).compile(KERNELS, ["-cl-std=CL2.0"])
    for length in range(3, len(binary) // 2, 97):
        with pytest.raises(aioze.BuildError, match="module is invalid"):
            raw.module(binary[:length])


@pytest.mark.once
@pytest.mark.unsanitized
def test_handles_after_a_fork_and_device_memory_from_the_host():
    script = """
import ctypes, os, aioze
from aioze._cpu_controls import CpuControls
from aioze._ze.context import Context
hardware = aioze.devices("cpu")[0]._hardware
if not (child := os.fork()):
    hardware.api.table.zeDeviceGetStatus(hardware.device)
    print(CpuControls().take_misuse(), flush=True)
    os._exit(0)
os.waitpid(child, 0)
ctypes.string_at(Context(hardware).allocate("device", 64), 1)
"""
    done = run_python("-c", script, AIOZE_CPU_SHAPE="discrete")
    assert "from before a fork" in done.stdout
    assert done.returncode == -signal.SIGSEGV
