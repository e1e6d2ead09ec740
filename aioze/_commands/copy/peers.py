"""Plans a copy between two devices.

An engine only ever writes its own device's memory: it pulls from a peer, or moves a chunk of its
own staging.
"""

from __future__ import annotations

from functools import partial

from ..._engine.phases import Phase, tiled
from ..._loop.adapter import Finished
from ..._memory.allocation import Allocation
from ..._memory.layout import (
    Parts,
    align,
    beats_host,
    in_fewest_axes,
    linear_boxes,
    split_stretch,
    tiles,
)
from ..._memory.region import Region
from ..._native._binding import lib
from ..._ze.library import Handle
from .. import exports
from ..runtime import Runtime
from .planner import Planner
from .sides import blocking_flag
from .within import copy_within, stays_on_device

_RELAY_TILE = 32 << 20
"""A copy that passes through the host goes in tiles of this size, through one temporary array."""


class PeerDevice:
    """An open device, as the loop's other devices and its own exported buffers see it.

    Its allocator holds it, so that code in `_memory` reaches the device without importing upwards.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._can_read: dict[Handle, bool] = {}
        self._waiting_for_answer: dict[Handle, list[Finished]] = {}

    def can_read(self, other: Runtime) -> bool | None:
        """Whether its engines reach the other's device memory; None until the driver is asked."""
        mine, theirs = self.runtime.context.hardware, other.context.hardware
        if mine.device == theirs.device or mine.driver != theirs.driver:
            return bool(mine.device == theirs.device)
        return self._can_read.get(theirs.device)

    def ask_driver(self, other: Runtime, finished: Finished) -> None:
        """Ask in a thread whether this device can read the other, and then call `finished`.

        To answer, Intel's driver tries a copy, and the CUDA bridge enables the access.
        """
        device = other.context.hardware.device
        self._waiting_for_answer.setdefault(device, []).append(finished)
        if len(self._waiting_for_answer[device]) == 1:
            ask = partial(self.runtime.context.can_access, device)
            self.runtime.threads.submit(ask, partial(self._answered, device))

    def _answered(self, device: Handle, answer: bool, error: BaseException | None) -> None:
        if error is None:
            self._can_read[device] = answer
        first, *others = self._waiting_for_answer.pop(device)
        for finished in others:  # An error belongs to one command, so the others ask again.
            self.runtime.poller.soon(partial(finished, None, None))
        first(None, error)

    def check_settled(self, region: Region, writes: bool) -> None:
        """Raise `BufferError` unless another library may use these bytes now."""
        arrival = self.runtime.arrival
        self.await_arrival()
        exports.check_settled(self.runtime.scheduler, region, writes, arrival)

    def await_arrival(self) -> None:
        self.runtime.await_arrival()

    def outlast_default_stream(self, allocation: Allocation) -> None:
        exports.outlast_default_stream(self.runtime.scheduler, allocation)


def copy_between(
    to: Runtime, origin: Runtime, dst: Region, src: Region, parts: Parts, planner: Planner
) -> None:
    """Write the phases of a copy from the device `origin` to the device `to`."""
    dst, src = in_fewest_axes(dst, src)
    assert src.allocation is not None
    can_pull = not parts and src.allocation.kind == "device" and to.allocator.peer.can_read(origin)
    if can_pull is None:
        planner.retry_after(partial(to.allocator.peer.ask_driver, origin))
    if not (can_pull and stays_on_device(dst, src) and _pull(to, origin, dst, src, planner)):
        _relay(to, origin, dst, src, parts, planner)


def _has_few_rows(dst: Region, src: Region) -> bool:
    """Whether the copy has so few contiguous rows that each may take an append of its own."""
    _, _, axes = align(dst, src)
    row_bytes, _ = split_stretch(axes, dst.dtype.itemsize)
    return beats_host(dst.nbytes // row_bytes, dst.nbytes)


def _pull(to: Runtime, origin: Runtime, dst: Region, src: Region, planner: Planner) -> bool:
    """Plan for the destination's engine to read the source, and return whether it can.

    The driver's call takes no strides, so a side with many rows is packed on its own device.
    Without room for that, nothing is planned.
    """
    sent: Region | None = src
    if not _has_few_rows(dst, src) and not src.contiguous:
        sent = planner.scratch(origin, src)
    received = dst if sent is None or _has_few_rows(dst, sent) else planner.scratch(to, src)
    if sent is None or received is None:
        return False
    if sent is not src:
        copy_within(origin, sent, src, (), planner)
    dst_start, src_start, axes = align(received, sent)
    # Intel's driver maps another card's allocation inside the first append that names it.
    crosses_cards = to.context.hardware.device != origin.context.hardware.device
    flags = lib.AIOZE_MAY_BLOCK if crosses_cards else blocking_flag(received)
    route, lender = to.engines.across.address, origin.engines.address
    phase = Phase(lib.AIOZE_DO_PULL, flags, route, dst_start, src_start, 0, lender)
    planner.phases.append(tiled(phase, linear_boxes(axes, dst.dtype.itemsize)))
    if received is not dst:
        copy_within(to, dst, received, (), planner)
    return True


def _relay(
    to: Runtime, origin: Runtime, dst: Region, src: Region, parts: Parts, planner: Planner
) -> None:
    """Plan a copy through the host: down from one device and up to the other, tile by tile."""
    itemsize = dst.dtype.itemsize
    dst_start, src_start, all_axes = align(dst, src)
    limit = max(_RELAY_TILE, itemsize)
    address = planner.host_memory(min(limit, dst.nbytes))
    for dst_offset, src_offset, axes in tiles(all_axes, itemsize, limit):
        shape, dst_strides, src_strides = zip(*axes, strict=True)
        middle = Region(address, shape, None, src.dtype)
        tile = src.derive(src_start + src_offset, shape, src_strides, src.dtype)
        copy_within(origin, middle, tile, (), planner)
        tile = dst.derive(dst_start + dst_offset, shape, dst_strides, dst.dtype)
        copy_within(to, tile, middle, parts, planner)
