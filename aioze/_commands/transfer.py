"""Copies that take many steps: large, strided, file-backed or overlapping ones.

A transfer is a series of phases, and a phase is a stream of pieces that may run together. A piece
is a generator: it yields a function that starts one step, and is resumed when that step has ended.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from .._loop.adapter import Finished
from .._loop.poller import Poller
from .._memory.layout import Axis, Box, Parts, align, boxes, host_plan, in_box_order, merge
from .._memory.region import Region, packed_strides
from .._ze.library import Handle
from .appends import append_box, migrates
from .boxes import lane_for_box
from .command import Command
from .lanes import Job, Lane

if TYPE_CHECKING:
    from .scheduler import Scheduler

Piece: TypeAlias = Generator[Callable[[Finished], None], Any, None]
Phase: TypeAlias = Iterator[Piece]

_SMALLEST_CHUNK = 256 << 10
_QUICK_TO_UNMAP = 2 << 20
_PAST_THE_CACHE = 32 << 20


class _AbandonedError(Exception):
    """Thrown into the phases of a failed transfer, so that they give back what they hold."""


class Transfer(Command):
    __slots__ = ("_active", "_error", "_pieces", "title")

    def __init__(
        self, title: str, dst: Region, src: Region, phases: Iterator[Phase], keep: object
    ) -> None:
        reads = (src,) if title == "memcpy" else ()
        Command.__init__(self, reads, (dst,), None, (keep, phases))
        self.title = title
        self._pieces: Phase = iter(())
        self._active = 0
        self._error: BaseException | None = None

    def begin(self) -> None:
        """Start pieces until enough are running, or end the command when none is left."""
        phases = self.keep[1]
        try:
            while self._error is None and self._active < self.scheduler.settings.staging_chunks:
                if (piece := next(self._pieces, None)) is not None:
                    self._active += 1
                    self._step(piece, None, None)
                elif not self._active and (phase := next(phases, None)) is not None:
                    self._pieces = phase
                else:
                    break
        except Exception as error:  # such as no memory for a temporary array
            self._error = error
        if not self._active:
            failure, self._error, self._pieces = self._error, None, iter(())
            if failure is not None:
                with suppress(_AbandonedError):
                    phases.throw(_AbandonedError())
            self.fired(failure and failure.with_traceback(None))

    def _step(self, piece: Piece, value: Any, error: BaseException | None) -> bool:
        try:
            start = piece.send(value) if error is None else piece.throw(error)
        except StopIteration:
            pass
        except Exception as failure:
            self._error = self._error or failure
        else:
            start(partial(self._resume, piece))
            return True
        self._active -= 1
        return False

    def _resume(self, piece: Piece, value: Any, error: BaseException | None) -> None:
        if not (self.scheduler.engines.interrupted or self._step(piece, value, error)):
            self.begin()


class Step(Job):
    """One append of a piece."""

    __slots__ = ("_finished", "_poller")

    def __init__(self, poller: Poller, finished: Finished) -> None:
        super().__init__()
        self._poller = poller
        self._finished = finished

    def fired(self, error: BaseException | None) -> None:
        self._poller.soon(partial(self._finished, None, error))


class _BoxCopy(Step):
    __slots__ = ("_arguments",)

    def __init__(
        self, arguments: tuple[int, int, Box], migrating: bool, poller: Poller, finished: Finished
    ) -> None:
        super().__init__(poller, finished)
        self._arguments = arguments
        self.migrates = migrating

    def append(self, ring: Handle, staging: int) -> int:
        return append_box(ring, *self._arguments)


def on_engine(
    scheduler: Scheduler, lane: Lane, dst: int, src: int, box: Box, migrating: bool
) -> Callable[[Finished], None]:
    lane = lane_for_box(scheduler.engines, lane, dst, src, box)
    return lambda done: lane.submit(_BoxCopy((dst, src, box), migrating, scheduler.poller, done))


def one_step(start: Callable[[Finished], None]) -> Piece:
    yield start


def answer(start: Callable[[Finished], None]) -> Generator[Phase, None, Any]:
    """A phase of one step, for `yield from`, which gives that step's value."""
    values = []

    def piece() -> Piece:
        values.append((yield start))

    yield iter([piece()])
    return values.pop()


def chunk_size(scheduler: Scheduler, region: Region) -> int:
    """Small enough that the host's copies and the engine's overlap, even in a short transfer."""
    most = scheduler.settings.staging_chunk
    return max(region.dtype.itemsize, min(most, max(_SMALLEST_CHUNK, region.nbytes // 8)))


def _against_packed(axes: list[Axis], itemsize: int) -> tuple[list[Axis], list[Axis]]:
    """Split a copy in two, with packed memory in the middle: into it, and out of it."""
    packed = packed_strides(tuple(axis[0] for axis in axes), itemsize)
    return (
        [(extent, stride, src) for (extent, _, src), stride in zip(axes, packed, strict=True)],
        [(extent, dst, stride) for (extent, dst, _), stride in zip(axes, packed, strict=True)],
    )


def on_host(scheduler: Scheduler, dst: Region, src: Region, parts: Parts) -> Phase:
    itemsize = dst.dtype.itemsize
    to, origin, axes = align(dst, src)
    plan = host_plan(axes, itemsize, parts)
    total, step = dst.nbytes // itemsize, chunk_size(scheduler, dst) // itemsize
    for first in range(0, total, step):
        count = min(step, total - first)
        yield one_step(partial(scheduler.copier.copy, plan, to, origin, first, count))


def on_device(scheduler: Scheduler, dst: Region, src: Region, lane: Lane) -> Phase:
    to, origin, axes = align(dst, src)
    reversed_first = sorted(merge(axes), key=lambda axis: axis[2] > 0)
    for box in boxes(in_box_order(reversed_first, dst.dtype.itemsize), dst.dtype.itemsize):
        yield one_step(on_engine(scheduler, lane, to, origin, box, migrates(dst, src)))


def staged(scheduler: Scheduler, dst: Region, src: Region, parts: Parts, upload: bool) -> Phase:
    """Between host and device, in chunks. An element is at most one chunk long."""
    itemsize = dst.dtype.itemsize
    to, origin, axes = align(dst, src, by_source=not upload)
    axes = in_box_order(merge(axes), itemsize, (1, 1) if upload else (2, 2))
    packing, unpacking = _against_packed(axes, itemsize)
    # An engine across the bus reads memory faster than it reads another core's cache.
    across = scheduler.engines.context.hardware.discrete
    uncached = across if upload else dst.nbytes >= _PAST_THE_CACHE
    plan = host_plan(packing if upload else unpacking, itemsize, parts, uncached)
    ring = scheduler.upload_ring if upload else scheduler.download_ring
    lane = scheduler.engines.up if upload else scheduler.engines.down
    migrating, copy = migrates(dst if upload else src), scheduler.copier.copy

    def piece(box: Box) -> Piece:
        offset = box.src if upload else box.dst
        items = offset // itemsize, math.prod(box[2:5]) // itemsize
        chunk = yield ring.take
        packed = chunk - offset  # where the packed whole would begin
        try:
            if upload:
                yield partial(copy, plan, packed, origin, *items)
                yield on_engine(scheduler, lane, to, packed, box, migrating)
            else:
                yield on_engine(scheduler, lane, packed, origin, box, migrating)
                yield partial(copy, plan, to, packed, *items)
        except Exception:  # Not `finally`: the collector may close a piece, on any thread.
            ring.give(chunk)
            raise
        ring.give(chunk)

    yield from map(
        piece, boxes(unpacking if upload else packing, itemsize, chunk_size(scheduler, dst))
    )


def in_scratch(
    scheduler: Scheduler,
    like: Region,
    phases: Callable[[Region], Iterator[Phase]],
    without_room: Iterator[Phase],
) -> Iterator[Phase]:
    """Run phases around temporary device memory with the shape and type of `like`."""
    allocator = scheduler.allocator
    scratch = yield from answer(partial(allocator.take_scratch, like.nbytes))
    if scratch is None:
        yield from without_room
        return
    try:
        yield from phases(Region(scratch.block.address, like.shape, None, like.dtype, scratch))
    except Exception:  # Not `finally`, as in `staged`.
        allocator.take_back(scratch)
        raise
    allocator.take_back(scratch)


def bounced(
    scheduler: Scheduler,
    like: Region,
    phases: Callable[[Region], Iterator[Phase]],
) -> Iterator[Phase]:
    """Run phases around a temporary host array with the shape and type of `like`."""
    holder = [np.empty(like.nbytes, np.uint8)]
    yield from phases(Region(holder[0].ctypes.data, like.shape, None, like.dtype))
    if like.nbytes > _QUICK_TO_UNMAP:  # Unmapping it takes too long for the loop.
        scheduler.threads.submit(holder.clear, lambda *_: None)
