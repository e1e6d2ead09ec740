"""Memory and semaphores of another API: lavapipe's on the CPU, and NVIDIA's Vulkan on its GPUs."""

import asyncio
import ctypes
import os
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from other_process import leftovers, open_files
from support import MIB, require, run_script

import aioze

pytestmark = pytest.mark.asyncio

MESA, NO_DRIVER = 0x10005, -9
LAVAPIPE_OFFSET = 4096  # It keeps a header in front of the memory.
HERE = Path(__file__).parent


def compile_library(source, library, *flags):
    command = ["cc", "-shared", "-fPIC", "-Wall", "-Werror", "-o", library, HERE / source, *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    require("vulkan/vulkan.h" not in done.stderr, "Vulkan's headers (libvulkan-dev)")
    assert done.returncode == 0, done.stderr
    return library


class Vulkan:
    """The functions of vulkan_peer.c. The descriptors that it exports are closed with `stack`."""

    def __init__(self, library, stack):
        self._library, self._stack = library, stack

    def __getattr__(self, name):
        def call(*args):
            assert getattr(self._library, name)(*args) == 0

        return call

    def export(self, what, *args):
        getattr(self, f"export_{what}")(*args, ctypes.byref(number := ctypes.c_int()))
        self._stack.callback(os.close, number.value)  # This fails if aioze has closed it.
        return number.value

    def read_staging_words(self, count):
        words = np.empty(count, np.uint32)
        self.read_staging(ctypes.c_void_p(words.ctypes.data))
        return words


@pytest.fixture(scope="module")
def peer(tmp_path_factory):
    library = tmp_path_factory.mktemp("vulkan") / "peer.so"
    return ctypes.CDLL(compile_library("vulkan_peer.c", library, "-l:libvulkan.so.1"))


@pytest.fixture
def vulkan(peer, device):
    vendor = device.info.vendor_id
    result = peer.start(vendor or MESA, bool(vendor))
    require(result != NO_DRIVER, "a Vulkan driver for the device (mesa-vulkan-drivers)")
    assert result == 0
    with ExitStack() as stack:
        stack.callback(peer.stop)  # It signals whatever Vulkan's queue still waits for.
        yield Vulkan(peer, stack)


@pytest.mark.once
@pytest.mark.parametrize(("nbytes", "dedicated"), [(40_000, False), (4 * MIB, False), (MIB, True)])
async def test_memory_goes_both_ways(device, vulkan, nbytes, dedicated):
    number, offset = vulkan.export("memory", nbytes, dedicated), 0
    if not device.info.vendor_id:
        offset = LAVAPIPE_OFFSET
    x = (await device.import_memory(number, nbytes, offset=offset)).view(np.uint32)
    part = await device.import_memory(number, 400, offset=offset + 20_000)
    module = await device.compile("kernel void k(global uint *x) { x[get_global_id(0)] += 5; }")
    data = np.arange(nbytes // 4, dtype=np.uint32)
    device.memcpy(x, data)
    await device.launch(module["k"], x.size, x)
    np.testing.assert_array_equal(await device.to_host(part.view(np.uint32)), data[5000:5100] + 5)
    vulkan.swap(77, 0)
    np.testing.assert_array_equal(vulkan.read_staging_words(x.size), data + 5)
    assert (await device.to_host(x) == 77).all()
    with pytest.raises(ValueError, match="bytes"):
        await device.import_memory(number, nbytes + 64 * MIB, offset=offset)


@pytest.mark.gpu
async def test_a_timeline_semaphore_orders_both_queues(device, vulkan):
    assert device.info.has("external_semaphores")
    x = (await device.import_memory(vulkan.export("memory", 32 * MIB, 0), 32 * MIB)).view("u4")
    semaphore, queue = await device.import_semaphore(vulkan.export("semaphore")), device.queue()
    for turn in range(1, 12, 2):
        vulkan.swap(1000 + turn, turn)
        queue.fill(x, turn)
        queue.signal_semaphore(semaphore, turn)
        queue.wait_semaphore(semaphore, turn + 1)
        assert (await asyncio.wait_for(queue.to_host(x).wait(), 10) == 1000 + turn).all()
        assert (vulkan.read_staging_words(x.size) == turn).all()


@pytest.mark.gpu
async def test_waits_for_vulkan_hold_up_neither_other_work_nor_a_close(vulkan):
    number = vulkan.export("semaphore")
    try:
        async with asyncio.timeout(15), aioze.open_device() as device:
            semaphore = await device.import_semaphore(number)
            first, *others = [device.wait_semaphore(semaphore, n) for n in range(1, 41)]
            with await device.zeros(64 * MIB, np.uint8) as x:
                assert not (await device.to_host(x)).any()
            await device.trim()
            assert not first.done() and others.pop().withdraw()
            vulkan.raise_to(1)
            await first
        assert {type(each.exception()) for each in others} == {aioze.ClosedError}
    finally:
        vulkan.raise_to(40)


@pytest.mark.gpu
async def test_vulkans_descriptors_are_not_taken_for_each_other(device, vulkan):
    memory, semaphore = vulkan.export("memory", MIB, 0), vulkan.export("semaphore")
    with pytest.raises(ValueError, match="timeline semaphore"):
        await device.import_semaphore(memory)
    with pytest.raises(ValueError, match="memory"):
        await device.import_memory(semaphore, MIB)


async def test_a_descriptor_of_the_wrong_kind_raises_and_stays_the_callers(device, tmp_path):
    (tmp_path / "file").write_bytes(bytes(8192))
    refusal = ValueError if device.info.has("external_semaphores") else aioze.UnsupportedError
    with ExitStack() as stack:
        numbers = [*os.pipe(), os.eventfd(0), socket.socket(socket.AF_UNIX).detach()]
        numbers += [os.open(path, os.O_RDWR) for path in (os.devnull, tmp_path / "file")]
        numbers += [os.open(tmp_path, os.O_RDONLY)]
        for number in numbers:
            stack.callback(os.close, number)
        caught = []
        for is_warm in False, True:  # A GPU's drivers open files of their own at first.
            before = open_files()
            for number in numbers:
                with pytest.raises(ValueError, match="memory") as memory:
                    await device.import_memory(number, 4096)
                with pytest.raises(refusal, match="semaphore") as semaphore:
                    await device.import_semaphore(number)
                caught += memory, semaphore
            assert set(before) <= set(open_files()) and not (is_warm and leftovers(before))
        assert os.lseek(numbers[-2], 0, os.SEEK_CUR) == 0
    for call in device.import_memory(number, 1), device.import_semaphore(number):
        with pytest.raises(ValueError, match="is not open"):
            await call


@pytest.mark.cpu_driver
async def test_an_import_keeps_no_descriptor_whether_or_not_the_driver_closes_one(device):
    async with aioze.open_device() as other:
        handle = (await other.from_host(np.arange(100, dtype="u1"), shareable=True)).share()
    number, before = handle.fileno(), open_files()
    x = await device.import_memory(number, 10, offset=90)
    assert open_files() == before and device.stats().bytes_in_use == 0
    with pytest.raises(ValueError, match="stands for 100 bytes of memory, not 101"):
        await device.import_memory(number, 11, offset=90)
    handle.close()
    assert (await device.to_host(x)).tolist() == [*range(90, 100)]
    assert device.buffer_at(x.address) is x


@pytest.mark.once
@pytest.mark.cpu_driver
async def test_a_gpu_that_vulkan_does_not_know(device, vulkan, monkeypatch):
    monkeypatch.setitem(aioze._discovery.aspects.ASPECTS, "external_semaphores", bool)
    with pytest.raises(aioze.UnsupportedError, match="no driver for Vulkan"):
        await device.import_semaphore(vulkan.export("memory", 4096, 0))


ON_THE_STAND_IN = """
    import ctypes, mmap, tempfile
    from aioze._discovery.aspects import ASPECTS
    from aioze._memory import semaphores

    vulkan = ctypes.CDLL("libvulkan.so.1")
    live, opened = (ctypes.c_int.in_dll(vulkan, name) for name in ("semaphores", "opened_gpu"))
    ASPECTS["external_semaphores"] = bool
    file = tempfile.TemporaryFile()

    async def outcome(awaitable):
        try:
            await awaitable
        except Exception as error:
            return type(error).__name__

    async def main():
        async with aioze.open_device() as device:
            print(await outcome(device.import_semaphore(file)))
            (ctypes.c_char * 16).in_dll(vulkan, "uuid").raw = device.info._hardware.uuid
            print(await outcome(device.import_semaphore(file)), opened.value, live.value)
            file.truncate(8)
            counter = np.frombuffer(mmap.mmap(file.fileno(), 8), np.uint64)
            semaphore = await device.import_semaphore(file)
            waits = [device.wait_semaphore(semaphore, value) for value in (3, 5, 6, 9)]
            counter[0] = 3
            await waits[0]
            print(waits[1].done(), waits[2].withdraw())
            for value in 5, 5, 4:
                await device.signal_semaphore(semaphore, value)
            print(await outcome(waits[1]), counter[0])
            counter[0] = 2**64 - 1
            print(await outcome(waits[3]), await outcome(device.signal_semaphore(semaphore, 7)))
            counter[0] = 5
            last = device.wait_semaphore(semaphore, 6)
        print(type(last.exception()).__name__, live.value)

        # Intel's own UUID may differ from the one that Vulkan gives the GPU.
        gpu = type("Gpu", (), {"uuid": b"?" * 16, "vendor_id": 0x8086, "name": ""})
        ctypes.c_uint32.in_dll(vulkan, "vendor").value = gpu.vendor_id
        print(bool(semaphores._vulkan_device(gpu)), opened.value)
        file.close()

    asyncio.run(main())
"""


@pytest.mark.once
@pytest.mark.cpu_driver
async def test_imported_semaphores_on_a_stand_in_for_vulkan(tmp_path):
    compile_library("vulkan_stand_in.c", tmp_path / "libvulkan.so.1")
    assert run_script(ON_THE_STAND_IN, LD_LIBRARY_PATH=str(tmp_path)).splitlines() == [
        "UnsupportedError",
        "ValueError 2 0",
        "False True",
        "None 5",
        "DriverError DriverError",
        "ClosedError 0",
        "True 1",
    ]
