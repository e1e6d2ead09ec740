"""Level Zero calls made straight to a bundled driver."""

from contextlib import ExitStack

import pytest
from support import KERNELS, wait_until

from aioze._discovery.drivers import bundled_path
from aioze._native._binding import ffi, lib
from aioze._programs import compilers, toolchain
from aioze._ze.context import Context
from aioze._ze.hardware import read_devices, start_drivers
from aioze._ze.library import Api, Library, structure
from aioze._ze.modules import Input

NULL, FOREVER = ffi.NULL, 2**64 - 1
NO_WAITS = 0, NULL
ASYNCHRONOUS = lib.ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS
ANY_VERSION = 1, 99
"""Lets a test call functions that are newer than the driver."""


class Raw:
    """A context of a bundled driver, reached without any loader.

    `stack` destroys all that is created through it. The methods that append or execute return
    Level Zero's result, so that a test can hand a failure to `refused`.
    """

    def __init__(self, driver, stack, name="cpu", index=0):
        library = Library(bundled_path(name))
        self.hardware = read_devices(library, start_drivers(library)[0])[index]
        self.api = Api(library, ANY_VERSION, self.hardware.driver)
        self.ze, self.driver, self.defer = self.api.table, driver, stack.callback
        self.context = Context(self.hardware)
        self.handle = self.context.handle
        self.defer(lambda: self.context.close())
        self.imitating = self.hardware.type == lib.ZE_DEVICE_TYPE_GPU

    def memory(self, kind="host", size=4096):
        return ffi.cast("char *", self.context.allocate(kind, size))

    def allocate(self, kind, size, alignment=0, chain=NULL):
        """Call `zeMemAlloc*` with `chain` as its extensions. Return the result and the address."""
        out, device = ffi.new("void **"), self.hardware.device
        on_device = structure("device_mem_alloc_desc", pNext=chain)
        on_host = structure("host_mem_alloc_desc", pNext=chain if kind == "host" else NULL)
        call, *arguments = {
            "host": (self.ze.zeMemAllocHost, on_host, size, alignment),
            "device": (self.ze.zeMemAllocDevice, on_device, size, alignment, device),
            "shared": (self.ze.zeMemAllocShared, on_device, on_host, size, alignment, device),
        }[kind]
        return call(self.handle, *arguments, out), ffi.cast("char *", out[0])

    def list(self, ordinal=0, flags=0, priority=0, index=0):
        """Create an immediate list."""
        desc = structure(
            "command_queue_desc",
            ordinal=ordinal,
            index=index,
            flags=flags,
            mode=ASYNCHRONOUS,
            priority=priority,
        )
        arguments = self.handle, self.hardware.device, desc
        handle = self.api.create("zeCommandListCreateImmediate", "command_list", *arguments)
        self.context.lists._handles["CommandList"][handle] = None
        return handle

    def regular(self, ordinal=0, flags=0):
        """Create a regular list, which is open."""
        desc = structure("command_list_desc", commandQueueGroupOrdinal=ordinal, flags=flags)
        arguments = self.handle, self.hardware.device, desc
        handle = self.api.create("zeCommandListCreate", "command_list", *arguments)
        self.defer(self.api.call, "zeCommandListDestroy", handle)
        return handle

    def queue(self, ordinal=0, priority=0):
        desc = structure(
            "command_queue_desc", ordinal=ordinal, mode=ASYNCHRONOUS, priority=priority
        )
        arguments = self.handle, self.hardware.device, desc
        handle = self.api.create("zeCommandQueueCreate", "command_queue", *arguments)
        self.defer(self.api.call, "zeCommandQueueDestroy", handle)
        return handle

    def fence(self, queue):
        handle = self.api.create("zeFenceCreate", "fence", queue, structure("fence_desc"))
        self.defer(self.api.call, "zeFenceDestroy", handle)
        return handle

    def closed(self, cmdlist):
        self.api.call("zeCommandListClose", cmdlist)
        return cmdlist

    def execute(self, queue, *lists, fence=NULL):
        return self.ze.zeCommandQueueExecuteCommandLists(queue, len(lists), lists, fence)

    def replay(self, cmdlist, *lists, signal=NULL, waits=()):
        """Execute regular lists through an immediate one."""
        return self.ze.zeCommandListImmediateAppendCommandListsExp(
            cmdlist, len(lists), lists, signal, len(waits), waits or NULL
        )

    def barrier(self, cmdlist, signal=NULL, waits=()):
        return self.ze.zeCommandListAppendBarrier(cmdlist, signal, len(waits), waits or NULL)

    def event(self, visible=True, scope=lib.ZE_EVENT_SCOPE_FLAG_HOST, timed=False):
        flags = visible | timed * lib.ZE_EVENT_POOL_FLAG_KERNEL_TIMESTAMP
        desc = structure("event_pool_desc", flags=flags, count=1)
        pool = self.api.create("zeEventPoolCreate", "event_pool", self.handle, desc, 0, NULL)
        event = self.api.create(
            "zeEventCreate", "event", pool, structure("event_desc", signal=scope)
        )
        self.context.lists._handles["EventPool"][pool] = None
        self.context.lists._handles["Event"][event] = None
        return event

    def times(self, event):
        """Wait for the event, and return its start and end in ticks."""
        out = ffi.new("ze_kernel_timestamp_result_t *")
        self.api.call("zeEventHostSynchronize", event, FOREVER)
        self.api.call("zeEventQueryKernelTimestamp", event, out)
        return getattr(out, "global").kernelStart, getattr(out, "global").kernelEnd

    def clocks(self):
        """Return the host's time and the device's ticks."""
        pair = ffi.new("uint64_t[2]")
        self.api.call("zeDeviceGetGlobalTimestamps", self.hardware.device, pair, pair + 1)
        return tuple(pair)

    def module(self, spirv, flags=""):
        return self.context.modules.build([Input(spirv, flags, {})], True, ())

    def kernel(self, name, flags=""):
        toolchain.offer_cpu_runtime()
        binary = next(compilers.for_opencl(self.hardware)).compile(KERNELS, ["-cl-std=CL2.0"])
        return self.module(binary, flags).kernels[name].handle

    def copy(self, cmdlist, dst, src, size=64, signal=NULL, waits=()):
        return self.ze.zeCommandListAppendMemoryCopy(
            cmdlist, dst, src, size, signal, len(waits), list(waits) or NULL
        )

    def fill(self, cmdlist, dst, pattern, size=64, signal=NULL):
        return self.ze.zeCommandListAppendMemoryFill(
            cmdlist, dst, ffi.from_buffer(pattern), len(pattern), size, signal, *NO_WAITS
        )

    def refused(self, result, why):
        """Assert that the call failed as a misuse, with `why` in the driver's description."""
        assert result not in (lib.ZE_RESULT_SUCCESS, lib.ZE_RESULT_NOT_READY)
        assert why in self.driver.take_misuse()

    def finish(self):
        """Undo the driver's controls, and wait for every command."""
        self.driver.reset()
        wait_until(lambda: not self.driver.pending())


@pytest.fixture(name="raw")
def raw_fixture(driver):
    with ExitStack() as stack:
        yield Raw(driver, stack)
        driver.reset()
