"""Plans a copy between two devices.

An engine only ever writes its own device's memory: it pulls from a peer, or moves a chunk of its
own staging.
"""

from __future__ import annotations

from functools import partial

from ..._engine.phases import Phase, tiled
from ..._loop.adapter import Finished
from ..._memory.allocation import Allocation
from ..._memory.layout import Parts, align, beats_host, in_step, runs, split_run, tiles
from ..._memory.region import Region
from ..._native._binding import lib
from ..._ze.library import Handle
from .. import exports
from ..runtime import Runtime
from .planner import Planner
from .sides import blocking_flag
from .within import copy_within, stays_on_device

_RELAY = 32 << 20
"""A copy that passes through the host goes in tiles of this size, through one temporary array."""


class Peer:
    """An open device, as the others of its loop and its exported buffers see it."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._answers: dict[Handle, bool] = {}
        self._asking: dict[Handle, list[Finished]] = {}

    def can_read(self, other: Runtime) -> bool | None:
        """Whether its engines reach the other's device memory, or None if the driver must say."""
        mine, theirs = self.runtime.context.hardware, other.context.hardware
        if mine.device == theirs.device or mine.driver != theirs.driver:
            return bool(mine.device == theirs.device)
        return self._answers.get(theirs.device)

    def find_out(self, other: Runtime, finished: Finished) -> None:
        """Intel's driver finds out by trying a copy, and the CUDA bridge enables the access."""
        device = other.context.hardware.device
        self._asking.setdefault(device, []).append(finished)
        if len(self._asking[device]) == 1:
            ask = partial(self.runtime.context.can_access, device)
            self.runtime.threads.submit(ask, partial(self._answered, device))

    def _answered(self, device: Handle, answer: bool, error: BaseException | None) -> None:
        if error is None:
            self._answers[device] = answer
        first, *others = self._asking.pop(device)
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
    dst, src = in_step(dst, src)
    assert src.allocation is not None
    reaches = not parts and src.allocation.kind == "device" and to.allocator.peer.can_read(origin)
    if reaches is None:
        planner.learn(partial(to.allocator.peer.find_out, origin))
    if not (reaches and stays_on_device(dst, src) and _pull(to, origin, dst, src, planner)):
        _relay(to, origin, dst, src, parts, planner)


def _has_few_runs(dst: Region, src: Region) -> bool:
    return beats_host(
        dst.nbytes // split_run(align(dst, src)[2], dst.dtype.itemsize)[0], dst.nbytes
    )


def _pull(to: Runtime, origin: Runtime, dst: Region, src: Region, planner: Planner) -> bool:
    """The call takes no regions, so a side with many runs is packed on its own device. Without room
    for that, plan nothing and return False."""
    sent: Region | None = src
    if not _has_few_runs(dst, src) and not src.contiguous:
        sent = planner.scratch(origin, src)
    received = dst if sent is None or _has_few_runs(dst, sent) else planner.scratch(to, src)
    if sent is None or received is None:
        return False
    if sent is not src:
        copy_within(origin, sent, src, (), planner)
    there, here, axes = align(received, sent)
    # Intel's driver maps another card's allocation inside the first append that names it.
    maps = to.context.hardware.device != origin.context.hardware.device
    flags = lib.AIOZE_MAY_BLOCK if maps else blocking_flag(received)
    route, lender = to.engines.across.address, origin.engines.address
    phase = Phase(lib.AIOZE_DO_PULL, flags, route, there, here, 0, lender)
    planner.phases.append(tiled(phase, runs(axes, dst.dtype.itemsize)))
    if received is not dst:
        copy_within(to, dst, received, (), planner)
    return True


def _relay(
    to: Runtime, origin: Runtime, dst: Region, src: Region, parts: Parts, planner: Planner
) -> None:
    """Down from one device and up to the other, tile by tile."""
    itemsize = dst.dtype.itemsize
    there, here, all_axes = align(dst, src)
    limit = max(_RELAY, itemsize)
    address = planner.host_memory(min(limit, dst.nbytes))
    for dst_offset, src_offset, axes in tiles(all_axes, itemsize, limit):
        shape, dst_strides, src_strides = zip(*axes, strict=True)
        middle = Region(address, shape, None, src.dtype)
        tile = src.derive(here + src_offset, shape, src_strides, src.dtype)
        copy_within(origin, middle, tile, (), planner)
        tile = dst.derive(there + dst_offset, shape, dst_strides, dst.dtype)
        copy_within(to, tile, middle, parts, planner)
