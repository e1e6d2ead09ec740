"""A recorded model's slots, and the command that replays one.

A replay is one step of the dispatcher: copies into a slot's buffers, its recorded list, and copies
out of them. Neither Python nor a thread of Python's takes part once it is published.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from .._engine.dispatcher import Report, Step
from .._engine.phases import Phase
from .._engine.resources import SMALL, address_of
from .._errors import Error
from .._loop.exiting import finalizer
from .._memory.buffer import Buffer
from .._memory.region import Region
from .._native._binding import lib
from .._order.command import RUNNING, WAITING
from .._order.failures import Failure
from .._ze.lists import NativeList
from .copy.planner import BUS_PIECE, Planner
from .copy.sides import blocking_flag, is_own
from .copy.transfer import Transfer
from .copy.within import copy_within
from .events import watching
from .native import RecordedList
from .runtime import Runtime


class SlotList(RecordedList):
    """A regular list that runs a model on one batch size."""

    def __init__(self, runtime: Runtime, close: Callable[[NativeList], object]) -> None:
        """This blocks. `close` is given the empty list, to put the work in it and close it."""
        super().__init__(runtime)
        self._native = runtime.context.lists.begin_recording(runtime.engines.compute.group.ordinal)
        close(self._native)
        self.address = address_of(self._native.handle)


class Slot:
    """All that one replay needs to itself: a lane, buffers, and a list for each batch size."""

    def __init__(
        self,
        runtime: Runtime,
        inputs: Sequence[Buffer],
        results: Sequence[Buffer],
        lists: Mapping[int | None, SlotList],
        owner: object,
    ) -> None:
        """This blocks. `owner` keeps whatever else the lists touch."""
        self.inputs, self.results, self.lists, self._owner = inputs, results, lists, owner
        self.users: dict[RecordedApplication, None] = {}
        """The replays that the dispatcher has. Each waits for the end of the one before it."""
        self._spare_routes = runtime.engines.spare_routes
        self.route = runtime.engines.private_route()

    @finalizer
    def __del__(self) -> None:
        if hasattr(self, "route"):
            self._spare_routes.append(self.route)


class Slots(NamedTuple):
    """A model's slots. A replay is early if it is published before its dependencies have ended."""

    slots: Sequence[Slot]
    mark_weights: Callable[[], Any]
    """It gives a `Mark` if work outside aioze, which may change the weights, is under way."""
    is_stalled: Callable[[], bool]
    """Whether `mark_weights` might now block for as long as the running kernels take."""

    def try_marking_weights(self) -> Any:
        try:
            return self.mark_weights()
        except Error:  # The context is lost, which the appends will report.
            return None

    def for_ready(self) -> Slot:
        """The least busy slot that does not wait for a command of the user's."""
        best = self.slots[0]
        for slot in self.slots:
            if not slot.users:
                return slot
            if len(slot.users) < len(best.users) and not next(iter(slot.users)).is_early:
                best = slot
        return best

    def for_early(self) -> Slot | None:
        """An idle slot for an early replay, or None. It is never the first slot, so that what an
        early replay waits for cannot hold up every unrelated replay."""
        return next((slot for slot in self.slots[1:] if not slot.users), None)


class Operands(NamedTuple):
    """The user's side of one replay. The rows are None for a model that takes no batches."""

    sources: Sequence[Region]
    targets: Sequence[Region]
    rows: int | None
    padded_rows: int | None


class _Watch(Step):
    """A step that ends with a `Mark`, for a replay to follow."""

    def __init__(self, mark: Any) -> None:
        super().__init__()
        self._mark = mark

    def succeeded(self) -> None:
        pass

    def reported(self, report: Report) -> None:
        """An error has ended the CUDA context, and the replay's own appends report that."""


class RecordedApplication(Transfer):
    """One replay of a recorded model. It takes a slot when it is published, and gives the slot up
    if the dispatcher returns it."""

    __slots__ = ("_deferred", "_planned_for", "_slot", "is_early", "name")

    def __init__(
        self, runtime: Runtime, name: str, slots: Slots, operands: Operands, keep_alive: object
    ) -> None:
        self.name = name
        self.is_early = False
        """Whether it was published before its dependencies had ended."""
        self._planned_for: Slot | None = slots.for_ready()
        self._slot: Slot | None = None
        self._deferred: bytes | None = None
        """Its program, while it waits in Python because no slot could wait with it."""
        kept = slots, operands, keep_alive
        super().__init__(runtime, "apply", (), operands.targets[0], self._write, kept)
        self.is_stamped = False

    # The program

    def _write(self, planner: Planner) -> None:
        slots, (sources, targets, rows, padded_rows), _ = self.keep_alive
        slot = self._planned_for or slots.slots[0]
        route, phases = slot.route.address, planner.phases
        for source, buffer in zip(sources, slot.inputs, strict=True):
            own = self._copy(planner, route, source, buffer, is_input=True)
            if padded_rows != rows and own.nbytes:  # Or else earlier requests' rows would be there.
                size = own.nbytes // rows * (padded_rows - rows)
                phases.append(Phase(lib.AIOZE_DO_FILL, 0, route, own.high, 0, size, 1, b"\0"))
        phases.append(Phase(lib.AIOZE_DO_EXECUTE, 0, route, slot.lists[padded_rows].address, 0, 0))
        for target, buffer in zip(targets, slot.results, strict=True):
            self._copy(planner, route, target, buffer, is_input=False)
        for at in range(1, len(phases)):
            if phases[at - 1].route == phases[at].route == route:
                phases[at] = phases[at]._replace(flags=phases[at].flags | lib.AIOZE_IN_LIST_ORDER)

    def _copy(
        self, planner: Planner, route: int, theirs: Region, buffer: Buffer, is_input: bool
    ) -> Region:
        """What one append can copy goes on the slot's lane. Return the part of the buffer."""
        runtime, whole, nbytes = self._runtime, buffer._region, theirs.nbytes
        own = whole.derive(whole.address, theirs.shape, None, whole.dtype)
        dst, src = (own, theirs) if is_input else (theirs, own)
        if not nbytes:
            return own
        if theirs.contiguous and is_own(runtime, theirs) and nbytes <= BUS_PIECE:
            kind, flags = lib.AIOZE_DO_COPY, blocking_flag(theirs)
        elif theirs.contiguous and nbytes <= SMALL and not theirs.slow:
            kind, flags = lib.AIOZE_DO_SMALL_UPLOAD if is_input else lib.AIOZE_DO_SMALL_DOWNLOAD, 0
        else:
            copy_within(runtime, dst, src, (), planner)
            return own
        planner.phases.append(Phase(kind, flags, route, dst.address, src.address, nbytes))
        return own

    # Its slot

    def may_be_published(self) -> bool:
        slots: Slots = self.keep_alive[0]
        if slots.is_stalled():  # It is planned again once it may run, and `publish` takes a thread.
            self._plan = self._write
            return False
        others = (*self.earlier, *(self.trusted or ()))
        if any(other.number >= 0 for other in others) and not slots.for_early():
            self._deferred = self.program
            return False
        return True

    def begin(self) -> None:
        if self._deferred is None:
            super().begin()
            return
        self.state, self.program, self._deferred = WAITING, self._deferred, None
        if self.times is not None:
            del self.times[1:]
        self.advance()

    def publish(self, program: bytes, after: list[int]) -> None:
        slots: Slots = self.keep_alive[0]
        if self.state is RUNNING and slots.is_stalled():
            self._runtime.threads.submit(slots.try_marking_weights, partial(self._marked, program))
        else:
            self._publish_in_slot(program, after, slots.try_marking_weights())

    def _marked(self, program: bytes, mark: Any, error: BaseException | None) -> None:
        if self.scheduler.engines.interrupted:
            return  # It is ended along with the other strays.
        if error is None:
            self._publish_in_slot(program, [], mark)
        else:
            self.finish(error)

    def _publish_in_slot(self, program: bytes, after: list[int], weights_mark: Any) -> None:
        slots: Slots = self.keep_alive[0]
        self.is_early = bool(after)
        slot = (self.is_early and slots.for_early()) or slots.for_ready()
        if slot is not self._planned_for:
            self._planned_for = slot
            self._write(planner := Planner(self._answers))
            self.program = program = planner.program()
        if slot.users:
            after.append(2 * next(reversed(slot.users)).number + 1)
        slot.users[self], self._slot = None, slot
        super().publish(program, after + self._follow(weights_mark))

    def _follow(self, mark: Any) -> list[int]:
        if mark is None:
            return []
        scheduler, watch = self.scheduler, _Watch(mark)
        scheduler.dispatcher.publish(watch, scheduler.native, watching(mark.event), [], False)
        return [2 * watch.number + 1] if watch.number >= 0 else []

    def _leave_slot(self, has_succeeded: bool) -> None:
        """Give up the slot. Unless this replay has succeeded, the dispatcher is returning the
        slot's later users. They leave too, since any replay that followed them would be returned as
        well, again and again."""
        if (slot := self._slot) is None:
            return
        if has_succeeded:
            del slot.users[self]
            self._slot = None
        while self._slot is not None:
            slot.users.popitem()[0]._slot = None

    def reported(self, report: Report) -> None:
        self._leave_slot(report.state == lib.AIOZE_SUCCEEDED)
        came_back = report.state == lib.AIOZE_RETURNED and not self.scheduler.is_lost
        if came_back and self.state is RUNNING:  # The replay before it in its slot was withdrawn.
            self._planned_for = None
            self.publish(b"", [])
        else:
            super().reported(report)

    def abort(self, failure: Failure) -> None:
        self._leave_slot(False)
        self._planned_for = self._plan = None
        super().abort(failure)

    def finish(self, error: BaseException | None) -> None:
        self._leave_slot(error is None)
        self._planned_for = None
        super().finish(error)
