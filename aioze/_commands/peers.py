"""Copies and fills that need the engines of a device other than the one that they were given to.

Such a command belongs to the device that took it, and is a guest of the others. An engine only ever
writes its own device's memory: it pulls from a peer, or moves a chunk of its own staging.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from .._errors import DeviceLostError, copy_of
from .._loop.adapter import Finished
from .._memory.allocation import Allocation
from .._memory.layout import (
    Axis,
    Box,
    Parts,
    align,
    beats_host,
    boxes,
    host_plan,
    in_box_order,
    in_step,
    runs,
    split_run,
    tiles,
)
from .._memory.region import Region, packed_strides
from .._native._binding import lib
from .._ze.library import Handle
from . import transfer
from .appends import migrates
from .routes import on_host, phases, stays_on_device
from .transfer import Phase, Piece, Step, Transfer

if TYPE_CHECKING:
    from .scheduler import Scheduler


class Peer:
    """An open device, as the others of its loop and its exported buffers see it."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._answers: dict[Handle, bool] = {}
        self._asking: dict[Handle, list[Finished]] = {}

    def can_read(self, other: Scheduler, finished: Finished) -> None:
        """Call back with whether its engines reach the other's device memory, or with None if
        the caller must ask again."""
        scheduler, theirs = self.scheduler, other.allocator.hardware
        mine, device = scheduler.allocator.hardware, theirs.device
        if mine.device == device or mine.driver != theirs.driver:
            self._answers[device] = mine.device == device
        if device in self._answers:
            scheduler.poller.soon(partial(finished, self._answers[device], None))
        elif device in self._asking:
            self._asking[device].append(finished)
        else:
            # Intel's driver finds out by trying a copy, and the CUDA bridge enables the access.
            self._asking[device] = [finished]
            ask = partial(scheduler.allocator.context.can_access, device)
            scheduler.threads.submit(ask, partial(self._answered, device))

    def _answered(self, device: Handle, answer: bool, error: BaseException | None) -> None:
        if error is None:
            self._answers[device] = answer
        first, *others = self._asking.pop(device)
        for finished in others:  # An error belongs to one command, so the others ask again.
            self.scheduler.poller.soon(partial(finished, answer, None))
        first(answer, error)

    def check_settled(self, region: Region, writes: bool) -> None:
        """Raise `BufferError` unless another library may use these bytes now."""
        from . import exports

        exports.check_settled(self.scheduler, region, writes)

    def outlast_default_stream(self, allocation: Allocation) -> None:
        from . import exports

        exports.outlast_default_stream(self.scheduler, allocation)


def home_of(allocation: Allocation | None) -> Scheduler:
    assert allocation is not None
    peer: Peer = allocation.owner.peer
    return peer.scheduler


def mover(scheduler: Scheduler, region: Region) -> Scheduler | None:
    """The device whose engines must do this side of a command, or None if the host can."""
    allocation = region.allocation
    if allocation is not None and allocation.kind == "device":
        return home_of(allocation)
    return None if on_host(scheduler, region) else scheduler


class Visit(Transfer):
    __slots__ = ("hosts",)

    def __init__(
        self,
        title: str,
        dst: Region,
        src: Region,
        steps: Iterator[Phase],
        keep: object,
        hosts: tuple[Scheduler, ...],
    ) -> None:
        """The `hosts` keep their engines, staging and memory until it is done."""
        Transfer.__init__(self, title, dst, src, _unless_lost(hosts, steps), keep)
        self.hosts = hosts


def _unless_lost(hosts: tuple[Scheduler, ...], steps: Iterator[Phase]) -> Iterator[Phase]:
    """A peer reads a lost device's memory without complaint, whatever is left of it."""

    def check() -> None:
        for host in hosts:
            if host.engines.lost is not None:
                raise copy_of(host.engines.lost)

    check()
    yield from steps
    check()


def plan_visit(
    scheduler: Scheduler, dst: Region, src: Region, parts: Parts, keep: object
) -> Transfer:
    to, origin = mover(scheduler, dst), mover(scheduler, src)
    if to and origin and to is not origin:
        return Visit("memcpy", dst, src, _between(to, origin, dst, src, parts), keep, (to, origin))
    host = to or origin
    assert host is not None
    return Visit("memcpy", dst, src, phases(host, dst, src, parts), keep, (host,))


def _between(
    to: Scheduler, origin: Scheduler, dst: Region, src: Region, parts: Parts
) -> Iterator[Phase]:
    dst, src = in_step(dst, src)
    by_host = _by_host(to, origin, dst, src, parts)
    assert src.allocation is not None
    reached = None if not parts and src.allocation.kind == "device" else False
    while reached is None:
        reached = yield from transfer.answer(partial(to.allocator.peer.can_read, origin))

    def pull(dst: Region, src: Region) -> Iterator[Phase]:
        """The call takes no regions, so a side with many runs is packed on its own device."""
        run = split_run(align(dst, src)[2], dst.dtype.itemsize)[0]
        if beats_host(dst.nbytes // run, dst.nbytes):
            yield _pulls(to, origin, dst, src)
        elif not src.contiguous:
            yield from transfer.in_scratch(origin, src, partial(pack, dst), by_host)
        else:
            yield from transfer.in_scratch(to, src, partial(unpack, src), by_host)

    def pack(dst: Region, packed: Region) -> Iterator[Phase]:
        yield from phases(origin, packed, src, ())
        yield from pull(dst, packed)

    def unpack(src: Region, packed: Region) -> Iterator[Phase]:
        yield from pull(packed, src)
        yield from phases(to, dst, packed, ())

    yield from pull(dst, src) if reached and stays_on_device(dst, src) else by_host


class _Pull(Step):
    __slots__ = ("_arguments", "_borrow")

    def __init__(self, to: Scheduler, src: Allocation, box: Box, finished: Finished) -> None:
        """The box holds addresses."""
        super().__init__(to.poller, finished)
        lender = src.owner.context
        self._arguments = box.dst, lender.handle, box.src, box.width
        self._borrow = partial(to.allocator.context.borrow, lender, src.block.address)

    def append(self, ring: Handle, staging: int) -> int:
        return lib.aioze_ring_copy_from(ring, *self._arguments)

    def fired(self, error: BaseException | None) -> None:
        if isinstance(error, DeviceLostError):  # Its engine may be reading still.
            self._borrow()
        super().fired(error)


def _pulls(to: Scheduler, origin: Scheduler, dst: Region, src: Region) -> Phase:
    there, here, axes = align(dst, src)
    # Intel's driver maps another card's allocation inside the first append that names it.
    slow = to.allocator.hardware.device != origin.allocator.hardware.device

    def start(box: Box, blocks: bool, finished: Finished) -> None:
        assert src.allocation is not None
        job = _Pull(to, src.allocation, box, finished)
        job.migrates = blocks
        to.engines.across.submit(job)

    for box in runs(axes, dst.dtype.itemsize):
        placed = Box(there + box.dst, here + box.src, box.width)
        yield transfer.one_step(partial(start, placed, slow or migrates(dst)))
        slow = False


def _by_host(
    to: Scheduler, origin: Scheduler, dst: Region, src: Region, parts: Parts
) -> Iterator[Phase]:
    if dst.dtype.itemsize <= min(to.settings.staging_chunk, origin.settings.staging_chunk):
        yield _relayed(to, origin, dst, src, parts)
    elif not parts:
        yield _relayed(to, origin, dst.as_bytes(), src.as_bytes(), ())
    else:

        def through(middle: Region) -> Iterator[Phase]:
            yield from phases(origin, middle, src, ())
            yield from phases(to, dst, middle, parts)

        yield from transfer.bounced(to, src, through)


def _packed_as(axes: list[Axis], side: int, itemsize: int) -> tuple[int, list[Axis]]:
    """Lay a tile out in a chunk in the order that one side has in memory, so that an engine walks
    both forwards. Return where the first element lies in the chunk, and each axis with the strides
    of the chunk and of that side."""
    order = sorted(range(len(axes)), key=lambda at: -abs(axes[at][side]))
    strides = packed_strides(tuple(axes[at][0] for at in order), itemsize)
    first, laid = 0, axes.copy()
    for at, stride in zip(order, strides, strict=True):
        extent, step = axes[at][0], axes[at][side]
        laid[at] = extent, -stride if step < 0 else stride, step
        first += (extent - 1) * stride if step < 0 else 0
    return first, laid


def _relayed(to: Scheduler, origin: Scheduler, dst: Region, src: Region, parts: Parts) -> Phase:
    """Down into a chunk of one device's staging, over to one of the other's, and up."""
    itemsize = dst.dtype.itemsize
    there, here, all_axes = align(dst, src)

    def region(like: Region, address: int, axes: list[Axis], side: int) -> Region:
        shape, strides = (tuple(axis[each] for axis in axes) for each in (0, side))
        return like.derive(address, shape, strides, like.dtype)

    def piece(dst_offset: int, src_offset: int, axes: list[Axis]) -> Piece:
        (first_up, up), (first_down, down) = (_packed_as(axes, side, itemsize) for side in (1, 2))
        over = [(a[0], a[1], b[1]) for a, b in zip(up, down, strict=True)]
        count = math.prod(axis[0] for axis in axes)
        held: list[Callable[[], None]] = []
        try:
            # Whoever holds an upload chunk waits for no other, so this order cannot deadlock.
            low = yield origin.download_ring.take
            held.append(partial(origin.download_ring.give, low))
            low += first_down
            tile = region(src, here + src_offset, down, 2)
            yield from _moves(origin, region(src, low, down, 1), tile, upload=False)
            high = yield to.upload_ring.take
            held.insert(0, partial(to.upload_ring.give, high))
            high += first_up
            yield partial(to.copier.copy, host_plan(over, itemsize, parts), high, low, 0, count)
            held.pop()()
            tile = region(dst, there + dst_offset, up, 2)
            yield from _moves(to, tile, region(dst, high, up, 1), upload=True)
        except Exception:  # Not `finally`: the collector may close a piece, on any thread.
            for give in held:
                give()
            raise
        held.pop()()

    limit = min(transfer.chunk_size(each, dst) for each in (to, origin))
    for each in tiles(all_axes, itemsize, limit):
        yield piece(*each)


def _moves(scheduler: Scheduler, dst: Region, src: Region, upload: bool) -> Piece:
    there, here, axes = align(dst, src)
    lane = scheduler.engines.up if upload else scheduler.engines.down
    for box in boxes(in_box_order(axes, dst.dtype.itemsize), dst.dtype.itemsize):
        yield transfer.on_engine(scheduler, lane, there, here, box, migrates(dst, src))
