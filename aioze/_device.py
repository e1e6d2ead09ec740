"""`Device`, which ties the layers below together, and `open_device`."""

from __future__ import annotations

import inspect
import math
import operator
import os
import sys
import warnings
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any, Literal, Self, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from ._commands import failures
from ._commands.command import Command
from ._commands.copy import plan_memcpy
from ._commands.fill import plan_zeros
from ._commands.host_task import footprint
from ._commands.operation import wait_for_ends
from ._commands.queue import Commands, Extent, Queue
from ._commands.scheduler import Scheduler
from ._discovery.info import DeviceInfo
from ._discovery.selectors import Selector
from ._errors import DeviceLostError
from ._lifetime import Lifetime
from ._memory.buffer import Buffer
from ._memory.host import as_array
from ._memory.region import Region, as_shape, plain_dtype
from ._programs.module import Loaded, Module
from ._programs.options import normalize
from ._ze.context import MemoryKind

if TYPE_CHECKING:
    from ._programs.build import Built

_GRACE = 1.0


@dataclass(frozen=True, kw_only=True)
class Stats:
    """A snapshot from `Device.stats`."""

    pending: int
    """Operations that are not done."""
    bytes_in_use: int
    """By live buffers, and by freed ones that operations still hold."""
    bytes_cached: int
    """Kept for later allocations."""
    lost: bool


def _count(value: SupportsIndex, name: str, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is an int, not {type(value).__name__}") from None
    if number < least:
        raise ValueError(f"{name} is at least {least}, not {number}")
    return number


class Device(Commands):
    """An open device, from `aioze.open_device`. It belongs to the event loop that opened it.

    Its own commands are unordered: only hazards, barriers and `after` order them.
    """

    __slots__ = ("__weakref__", "_lifetime")

    def __init__(self, lifetime: Lifetime) -> None:
        self._lifetime = lifetime
        self._scheduler = lifetime.scheduler
        self._queue = lifetime.scheduler.own_queue

    @property
    def info(self) -> DeviceInfo:
        return self._lifetime.info

    def stats(self) -> Stats:
        """Count pending operations and memory. Any thread may ask."""
        scheduler = self._scheduler
        allocator = scheduler.allocator
        if scheduler.poller.on_loop():
            allocator.collect()
        return Stats(
            pending=scheduler.unfinished,
            bytes_in_use=0 if allocator.detached else allocator.budget.in_use,
            bytes_cached=0 if allocator.detached else allocator.pool.cached,
            lost=scheduler.engines.lost is not None,
        )

    def queue(self, ordered: bool = True) -> Queue:
        """A new queue. An ordered one runs its commands in the order given."""
        return Queue(self, bool(ordered))

    async def empty(
        self, shape: Extent, dtype: DTypeLike, *, kind: MemoryKind = "device"
    ) -> Buffer:
        """Allocate a buffer in "device", "host" (pinned) or "shared" memory, with any contents."""
        scheduler = self._scheduler
        scheduler.poller.check_loop()
        if kind not in ("device", "host", "shared"):
            raise ValueError(f"kind is 'device', 'host' or 'shared', not {kind!r}")
        element = plain_dtype(dtype)
        extents = as_shape(as_shape(shape) + element.shape)
        if min(extents, default=0) < 0:
            raise ValueError(f"a shape cannot be negative: {extents}")
        if max(extents, default=0) > sys.maxsize:
            raise OverflowError(f"the shape {extents} is too large")
        if not element.itemsize:
            raise ValueError(f"the dtype {element} has no size")
        nbytes = math.prod(extents) * element.base.itemsize
        try:
            lease = await scheduler.allocator.allocate(kind, nbytes)
        except DeviceLostError as error:
            scheduler.engines.lose(error)
            raise
        assert lease.claim is not None
        allocation = lease.claim.allocation
        region = Region(allocation.block.address, extents, None, element.base, allocation)
        return Buffer(lease, allocation, region, readonly=False, root=True)

    async def zeros(
        self, shape: Extent, dtype: DTypeLike, *, kind: MemoryKind = "device"
    ) -> Buffer:
        """Allocate a buffer whose bytes are all zero."""
        caller = sys._getframe(1)
        buffer = await self.empty(shape, dtype, kind=kind)
        return await self._initialize(buffer, partial(plan_zeros, self._scheduler, buffer), caller)

    async def from_host(self, array: Any, *, kind: MemoryKind = "device") -> Buffer:
        """Allocate a buffer with the array's shape, type and values, in native byte order."""
        caller = sys._getframe(1)
        if isinstance(array, list | tuple | int | float | complex):
            array = np.asarray(array)
        source = array if isinstance(array, Buffer) else as_array(array, "the array")
        dtype = plain_dtype(source.dtype).newbyteorder("=")
        buffer = await self.empty(source.shape, dtype, kind=kind)
        plan = partial(plan_memcpy, self._scheduler, buffer, source)
        return await self._initialize(buffer, plan, caller)

    async def _initialize(
        self, buffer: Buffer, plan: Callable[[], Command], caller: FrameType
    ) -> Buffer:
        try:
            self._scheduler.admit()
            await self._scheduler.submit(plan(), self._queue, None, caller)
        except BaseException:
            buffer.free()
            raise
        return buffer

    def reserve(self, nbytes: int) -> AbstractAsyncContextManager[None]:
        """Wait, first come first served, until that much memory can be promised.

        Allocations inside the `async with` block draw on the promise.
        """
        return self._scheduler.allocator.reserve(_count(nbytes, "nbytes", 0))

    async def compile(
        self,
        source: str,
        *,
        language: Literal["opencl", "cuda"] = "opencl",
        options: Iterable[str] = (),
    ) -> Module:
        """Build OpenCL C, or CUDA C on an NVIDIA GPU, off the loop and through a disk cache."""
        if not isinstance(source, str):
            raise TypeError(f"the source is a str, not {type(source).__name__}")
        if "\0" in source:
            raise ValueError("the source contains a NUL character")
        if language not in ("opencl", "cuda"):
            raise ValueError(f"language is 'opencl' or 'cuda', not {language!r}")
        arguments = source.removeprefix("\ufeff") + "\n", language, normalize(options)
        return await self._build("from_source", *arguments)

    async def load(
        self,
        binary: bytes | bytearray | memoryview | str | os.PathLike[str],
        *,
        constants: Mapping[int, float] | None = None,
        options: Iterable[str] = (),
    ) -> Module:
        """Load SPIR-V or the device's native binary, from bytes or a path.

        `constants` maps the ids of SPIR-V specialization constants to their values.
        """
        if isinstance(binary, bytearray | memoryview):
            binary = bytes(binary)
        if not isinstance(binary, bytes | str | os.PathLike):
            raise TypeError(f"the binary is bytes or a path, not {type(binary).__name__}")
        return await self._build("from_binary", binary, dict(constants or {}), normalize(options))

    async def _build(self, step: str, *arguments: Any) -> Module:
        lifetime, scheduler = self._lifetime, self._scheduler
        scheduler.poller.check_loop()
        scheduler.check_usable()

        def work() -> Module:
            from ._programs import build  # It is slow to import, and this is off the loop.

            built: Built = getattr(build, step)(lifetime.context, *arguments)
            return Module(Loaded(*built, lifetime.unload), scheduler.allocator)

        try:
            module = await lifetime.builders.run(work)
        except DeviceLostError as error:
            scheduler.engines.lose(error)
            raise
        scheduler.check_usable()
        return module

    async def settled(self, *buffers_or_arrays: Any) -> None:
        """Wait for every pending command that touches these. It raises none of their failures."""
        scheduler = self._scheduler
        scheduler.poller.check_loop()
        regions = [
            each._region if isinstance(each, Buffer) else footprint(each, scheduler.poller)[0]
            for each in buffers_or_arrays
        ]
        touched = [region.touched_by_host() for region in regions if region.nbytes]
        commands = scheduler.conflicts((), touched)
        scheduler.refuse_deadlock(commands, "settled()")
        await scheduler.poller.checkpoint()
        await wait_for_ends(commands)

    async def drain(self) -> None:
        """Wait for the commands that are pending now, on the device and on its queues.

        Then raise, in an `ExceptionGroup`, the failures that were logged because nothing saw them.
        """
        await self._wait_for_pending()
        self._scheduler.failures.flush()
        self._raise_kept()

    def _raise_kept(self) -> None:
        if kept := self._scheduler.failures.kept:
            raise failures.group("operations failed, and nothing awaited them", kept)

    async def aclose(self) -> None:
        """Refuse new commands, wait for pending ones, and release everything.

        If it is cancelled, it withdraws what has not started and waits at most a second more.
        """
        # In a `finally` block, asyncio's cancellation shows only as the exception being handled.
        handled = sys.exception()
        interrupted = (
            handled is not None
            and not isinstance(handled, Exception | GeneratorExit)
            and self._scheduler.poller.on_loop()
            and self._scheduler.poller.loop.is_ending_task(handled)
        )
        await self._close(handled if interrupted else None)

    async def _close(self, leaving: BaseException | None) -> None:
        lifetime, scheduler = self._lifetime, self._scheduler
        if not lifetime.closed:
            scheduler.poller.check_loop()
            if leaving is None:
                scheduler.refuse_deadlock(list(scheduler.pending), "closing the device")
            lifetime.begin_closing(abort=leaving is not None)
            try:
                if leaving is None or isinstance(leaving, Exception):
                    await lifetime.wait_closed()
            except BaseException as interruption:
                if isinstance(interruption, GeneratorExit):
                    lifetime.outlive_loop()
                    raise
                await self._close_in_haste()
                if leaving is None:
                    raise
            else:
                await self._close_in_haste()
        if leaving is None:
            self._raise_kept()

    async def _close_in_haste(self) -> None:
        if self._lifetime.closed:
            return
        import anyio

        try:
            self._lifetime.begin_closing(abort=True)
            with anyio.move_on_after(_GRACE, shield=True):
                await self._lifetime.wait_closed()
        finally:
            self._scheduler.failures.report_all()
            self._lifetime.outlive_loop()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, GeneratorExit) and not self._scheduler.poller.on_loop():
            self._lifetime.outlive_loop()  # The collector is closing a coroutine of a dead loop.
        else:
            await self._close(error)

    def __del__(self) -> None:
        lifetime = self._lifetime
        if self._scheduler.closing or sys.is_finalizing() or lifetime.poller.forked:
            return
        lifetime.poller.post(partial(lifetime.begin_closing, False))
        lifetime.outlive_loop()
        warnings.warn(f"{self!r} was never closed", ResourceWarning, stacklevel=1, source=self)

    def __repr__(self) -> str:
        return (
            f"<aioze.Device {self.info.id} {self.info.name!r}{' closed' * self._scheduler.closing}>"
        )


class _Opening:
    """What `open_device` returns."""

    def __init__(self, selector: Selector, make: Callable[..., Scheduler]) -> None:
        self._selector = selector
        self._make = make
        self._entered: list[Device] = []

    async def _open(self) -> Device:
        return Device(await Lifetime.open(self._selector, self._make))

    def __await__(self) -> Generator[Any, Any, Device]:
        return self._open().__await__()

    async def __aenter__(self) -> Device:
        self._entered.append(await self._open())
        return self._entered[-1]

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        await self._entered.pop().__aexit__(kind, error, trace)


def open_device(
    selector: Selector = None,
    *,
    memory_limit: int | None = None,
    max_pending: int = 1_000_000,
    profile: bool = False,
    on_error: Callable[[BaseException], object] | None = None,
) -> _Opening:
    """Open a device. Use it with `async with`, or await it and await `device.aclose()` later.

    `selector` is "gpu", "cpu", "intel", "cuda", an id, a `DeviceInfo`, or a function that scores
    one. None reads `AIOZE_DEVICE`, or else takes the best device. `memory_limit` bounds the bytes
    of all buffers, and `max_pending` the operations. `on_error` is given, on the loop, each failure
    that nothing saw. `profile` is accepted, and has no effect yet.
    """
    if on_error is not None and (not callable(on_error) or inspect.iscoroutinefunction(on_error)):
        raise TypeError("on_error is a plain function that takes an exception")
    make = partial(
        Scheduler,
        memory_limit=None if memory_limit is None else _count(memory_limit, "memory_limit", 0),
        max_pending=_count(max_pending, "max_pending", 1),
        on_error=on_error,
    )
    return _Opening(selector, make)
