"""What steps need and a thread has to make first: a route's lanes, and staging."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from .._log import logger
from .._loop.adapter import Finished
from .._loop.workers import Workers
from .._native._binding import lib
from .._ze.context import Context
from .._ze.hardware import QueueGroup
from .._ze.library import Handle, as_number
from .._ze.lists import PRIORITIES, ListKind, Priority

STRIP_COPY_LIMIT = 256 << 10
"""The largest copy that passes through a lane's own strip of pinned memory."""


class _LaneSize(NamedTuple):
    """How many appends a lane holds, and the bytes of its strip."""

    depth: int
    strip: int


# CUDA blocks an append at about 1,000 commands on a list, and Intel's driver grows without bound.
_FIRST_LANE = _LaneSize(256, 4 * STRIP_COPY_LIMIT)
_FURTHER_LANE = _LaneSize(64, 2 * STRIP_COPY_LIMIT)
_SPARE_EVENTS = 4
_lane_numbers = itertools.count()


def allocated(handle: Handle) -> Handle:
    """Return what one of the dispatcher's constructors made. Null means that memory is short."""
    if not handle:
        raise MemoryError
    return handle


class Resource:
    """Something that a thread makes when a step first needs it, and again if that failed."""

    def __init__(self) -> None:
        self.is_ready = False
        self._waiting: list[Finished] = []

    def request(self, finished: Finished) -> None:
        """Have the resource made, and call `finished` on the loop afterwards."""
        self._waiting.append(finished)
        if len(self._waiting) == 1:
            self._make()

    def _make(self) -> None:
        """Start making the resource. `_answer` must follow."""
        raise NotImplementedError

    def _answer(self, error: BaseException | None, soon: Callable[[partial[None]], None]) -> None:
        self.is_ready = error is None
        waiting, self._waiting = self._waiting, []
        for finished in waiting:
            soon(partial(finished, None, error))


class Lane(NamedTuple):
    """One command list, as a trace names it."""

    computes: bool
    ordinal: int
    queue_index: int


class LaneMaker(NamedTuple):
    """What all of a device's routes open their lanes with."""

    device: Handle
    context: Context
    threads: Workers
    soon: Callable[[Callable[[], object]], None]
    timed: bool
    lanes: dict[int, Lane]
    """The device's lanes, by the number that the dispatcher's reports give."""


class Route(Resource):
    """Lanes that can stand in for each other. Each is on a queue of its own, of one group."""

    def __init__(
        self,
        maker: LaneMaker,
        group: QueueGroup,
        indices: range,
        priority: Priority,
        batches: bool,
    ) -> None:
        super().__init__()
        self.group, self.priority, self.batches = group, priority, batches
        self.computes, self.max_pattern = group.computes, group.max_pattern
        self.indices = indices
        self.lane_count = 0
        self._maker = maker
        self._is_growing = False
        self._may_grow = True
        self._native = allocated(
            lib.aioze_route_new(maker.device, group.computes, PRIORITIES[priority], len(indices))
        )
        self.address = as_number(self._native)

    def open_lane(self) -> None:
        """Create one more list with its strip, and give it to the dispatcher. This blocks."""
        maker = self._maker
        index = self.indices[self.lane_count]
        depth, strip_size = _FURTHER_LANE if self.lane_count else _FIRST_LANE
        strip = maker.context.allocate("host", strip_size)
        kind = ListKind(self.group.ordinal, index, self.priority, self.batches, maker.timed)
        ring = maker.context.lists.create(kind, depth + _SPARE_EVENTS).ring
        number = next(_lane_numbers)
        maker.lanes[number] = Lane(self.computes, self.group.ordinal, index)
        allocated(lib.aioze_route_add_lane(self._native, ring, depth, strip, strip_size, number))
        self.lane_count += 1

    def _make(self) -> None:
        self._maker.threads.submit(self.open_lane, self._opened)

    def _opened(self, _: None, error: BaseException | None) -> None:
        self._answer(error, self._maker.soon)

    def grow_if_wanted(self) -> None:
        """Open one more lane in a thread, if a step in the dispatcher waits for one."""
        if self._may_grow and not self._is_growing and lib.aioze_route_wants_lane(self._native):
            self._is_growing = True
            self._maker.threads.submit(self.open_lane, self._grown)

    def stop_growing(self) -> None:
        self._may_grow = False
        lib.aioze_route_stop_growing(self._native)

    def _grown(self, _: None, error: BaseException | None) -> None:
        self._is_growing = False
        if error is None:
            self.grow_if_wanted()
            return
        # No command fails for this: each can wait for one of the lanes that there are.
        self.stop_growing()
        logger().warning("at most %d kernels will run at once: %s", self.lane_count, error)


class Staging(Resource):
    """One direction's chunks of pinned memory, which large pageable copies pass through."""

    def __init__(
        self,
        maker: LaneMaker,
        allocate: Callable[[int, Finished], None],
        chunk_size: int,
        chunks: int,
    ) -> None:
        super().__init__()
        self.chunk_size, self.nbytes = chunk_size, chunk_size * chunks
        self._allocate = allocate
        self._soon = maker.soon
        self._native = allocated(lib.aioze_staging_new(maker.device, chunks))
        self.address = as_number(self._native)

    def _make(self) -> None:
        self._allocate(self.nbytes, self._allocated)

    def _allocated(self, address: int, error: BaseException | None) -> None:
        if error is None:
            lib.aioze_staging_fill(self._native, address, self.chunk_size)
        self._answer(error, self._soon)
