"""The copies and fills that take one append, or no more than a moment of the loop."""

from __future__ import annotations

from .._memory.layout import Box
from .._memory.region import Region
from .._native._binding import lib
from .._ze.library import Handle
from .command import Command
from .lanes import Lane

SHORT = 64 << 10
"""A copy or fill up to this size may run on the lane of the command that it follows."""


def migrates(*regions: Region) -> bool:
    return any(region.allocation is not None and region.allocation.migrates for region in regions)


def append_box(ring: Handle, dst: int, src: int, box: Box) -> int:
    if box.height == box.depth == 1:
        return lib.aioze_ring_copy(ring, dst + box.dst, src + box.src, box.width)
    return lib.aioze_ring_copy_region(ring, dst + box.dst, src + box.src, *box[2:])


class _Copy(Command):
    __slots__ = ()

    title = "memcpy"

    def suits(self, lane: Lane) -> bool:
        return self.writes[0].nbytes <= SHORT


class _Direct(_Copy):
    __slots__ = ("_box", "_on_any_engine")

    def __init__(
        self, dst: Region, src: Region, box: Box, lane: Lane, on_any_engine: bool = True
    ) -> None:
        """The box holds addresses."""
        Command.__init__(self, (src,), (dst,), lane, None)
        self._box = box
        self._on_any_engine = on_any_engine
        self.migrates = migrates(dst, src)

    def suits(self, lane: Lane) -> bool:
        return self.writes[0].nbytes <= SHORT and (self._on_any_engine or lane.computes)

    def append(self, ring: Handle, staging: int) -> int:
        return append_box(ring, 0, 0, self._box)


class EngineCopy(_Direct):
    """Both sides are the device's own memory, of any kind."""

    __slots__ = ()


class PinnedCopy(_Direct):
    """A side is an array that is pinned now. It may not stay so, so no graph records this."""

    __slots__ = ()


class _Staged(_Copy):
    """Between contiguous device memory and a small host array, through the lane's staging.

    `plan` is for a host side that needs packing, and is None for a plain run of bytes.
    """

    __slots__ = ("_plan", "_staging")

    def __init__(
        self, dst: Region, src: Region, plan: bytes | None, lane: Lane, keep: object
    ) -> None:
        Command.__init__(self, (src,), (dst,), lane, keep)
        self._plan = plan
        self.staged = dst.nbytes
        self.migrates = migrates(dst, src)


class SmallUpload(_Staged):
    __slots__ = ()

    def may_follow(self, earlier: Command) -> bool:
        # The host reads the source at the append, so what writes it must have ended by then.
        return self.home is not None and not earlier.writes_to(self.reads[0])

    def append(self, ring: Handle, staging: int) -> int:
        dst, src = self.writes[0], self.reads[0]
        if self._plan is None:
            return lib.aioze_ring_upload(ring, dst.address, staging, src.address, self.staged)
        lib.aioze_copy(self._plan, staging, src.address, 0, self.staged // src.dtype.itemsize)
        return lib.aioze_ring_copy(ring, dst.address, staging, self.staged)


class SmallDownload(_Staged):
    """The array gets its data when the event has fired, whether or not anything awaits it.

    The array is pageable, so nothing on the device can touch it, and commits keep the lane's order.
    """

    __slots__ = ()

    def append(self, ring: Handle, staging: int) -> int:
        self._staging = staging
        return lib.aioze_ring_copy(ring, staging, self.reads[0].address, self.staged)

    def fired(self, error: BaseException | None) -> None:
        if error is None:
            dst = self.writes[0]
            if self._plan is None:
                lib.aioze_memcpy(dst.address, self._staging, self.staged)
            else:
                count = self.staged // dst.dtype.itemsize
                lib.aioze_copy(self._plan, dst.address, self._staging, 0, count)
        Command.fired(self, error)


class SmallHostCopy(Command):
    __slots__ = ("_arguments", "title")

    def __init__(
        self, title: str, dst: Region, src: Region, plan: bytes | None, keep: object
    ) -> None:
        Command.__init__(self, (src,) if title == "memcpy" else (), (dst,), None, keep)
        self.title = title
        self._arguments = plan, dst.address, src.address

    def begin(self) -> None:
        (plan, dst, src), region = self._arguments, self.writes[0]
        if plan is None:
            lib.aioze_memcpy(dst, src, region.nbytes)
        else:
            lib.aioze_copy(plan, dst, src, 0, region.nbytes // region.dtype.itemsize)
        self.fired(None)


class EngineFill(Command):
    __slots__ = ("_pattern",)

    title = "fill"

    def __init__(self, dst: Region, pattern: bytes, lane: Lane) -> None:
        Command.__init__(self, (), (dst,), lane, None)
        self._pattern = pattern
        self.patterned = True
        self.migrates = migrates(dst)

    def suits(self, lane: Lane) -> bool:
        return self.writes[0].nbytes <= SHORT and len(self._pattern) <= lane.max_pattern

    def append(self, ring: Handle, staging: int) -> int:
        dst, pattern = self.writes[0], self._pattern
        return lib.aioze_ring_fill(ring, dst.low, pattern, len(pattern), dst.nbytes)
