"""A captured model's slots, and the command that replays the model in one of them.

A replay is one step of the dispatcher: it copies into the slot's buffers, runs the slot's regular
list, and copies out of the buffers. No Python takes part once the step is published.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from .._engine.dispatcher import Report
from .._engine.phases import Phase
from .._engine.resources import STRIP_COPY_LIMIT
from .._errors import Error
from .._loop.exiting import finalizer
from .._memory.buffer import Buffer
from .._memory.region import Region
from .._native._binding import lib
from .._order.command import RUNNING
from .._order.failures import Failure
from .._ze.library import as_number
from .._ze.lists import NativeList
from .copy.planner import BUS_PIECE, Planner
from .copy.sides import blocking_flag, is_own
from .copy.transfer import Transfer
from .copy.within import copy_within
from .events import EventWatch, end_of
from .native import RegularList
from .runtime import Runtime


class SlotList(RegularList):
    """A regular list that runs a model on one number of rows."""

    def __init__(self, runtime: Runtime, close: Callable[[NativeList], object]) -> None:
        """Make the list, which blocks. `close` puts the work into the empty list and closes it."""
        super().__init__(runtime)
        self._native = runtime.context.lists.begin_encoding(runtime.engines.compute.group.ordinal)
        close(self._native)
        self.address = as_number(self._native.handle)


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
        """Open the slot's lane, which blocks. `owner` keeps alive whatever else the lists touch."""
        self.inputs, self.results, self.lists, self._owner = inputs, results, lists, owner
        self.replays: dict[ModelReplay, None] = {}
        """Its published replays, oldest first. Each waits for the end of the one before it."""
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
    """Returns a `Mark` if work outside aioze, which may change the weights, is under way."""
    is_stalled: Callable[[], bool]
    """Whether `mark_weights` might now block for as long as the running kernels take."""

    def try_marking_weights(self) -> Any:
        try:
            return self.mark_weights()
        except Error:  # The context is lost, which the appends will report.
            return None

    def least_busy(self) -> Slot:
        """Return the slot with the fewest replays, among those that no early replay holds up."""
        best = self.slots[0]
        for slot in self.slots:
            if not slot.replays:
                return slot
            oldest = next(iter(slot.replays))
            if len(slot.replays) < len(best.replays) and not oldest.is_early:
                best = slot
        return best

    def idle_for_early(self) -> Slot | None:
        """Return an idle slot for an early replay, or None.

        It is never the first slot, so that what early replays wait for cannot hold up every other
        replay.
        """
        return next((slot for slot in self.slots[1:] if not slot.replays), None)


class Operands(NamedTuple):
    """The user's memory in one replay. Both counts are None for a model without batch sizes."""

    sources: Sequence[Region]
    targets: Sequence[Region]
    rows: int | None
    padded_rows: int | None


class ModelReplay(Transfer):
    """One replay of a captured model.

    It takes a slot when it is published, and gives the slot up when it ends or the dispatcher
    returns it.
    """

    __slots__ = ("_deferred_program", "_planned_for", "_slot", "is_early", "name")

    def __init__(
        self, runtime: Runtime, name: str, slots: Slots, operands: Operands, owners: object
    ) -> None:
        self.name = name
        self.is_early = False
        """Whether it was published before its dependencies had ended."""
        self._planned_for: Slot | None = slots.least_busy()
        """The slot that its program was written for. Any other slot needs a new program."""
        self._slot: Slot | None = None
        self._deferred_program: bytes | None = None
        """Its program, while it waits in Python because no slot was idle for an early replay."""
        keep_alive = slots, operands, owners
        super().__init__(runtime, "apply", (), operands.targets[0], self._write_phases, keep_alive)
        self.events_time_work = False

    # The program

    def _write_phases(self, planner: Planner) -> None:
        slots, (sources, targets, rows, padded_rows), _ = self.keep_alive
        slot = self._planned_for or slots.slots[0]
        route, phases = slot.route.address, planner.phases
        for source, buffer in zip(sources, slot.inputs, strict=True):
            in_slot = self._plan_copy(planner, route, source, buffer, is_input=True)
            if padded_rows != rows and in_slot.nbytes:
                # Zero the padding, or else the model would see the rows of earlier requests.
                size = in_slot.nbytes // rows * (padded_rows - rows)
                phases.append(Phase(lib.AIOZE_DO_FILL, 0, route, in_slot.high, 0, size, 1, b"\0"))
        phases.append(Phase(lib.AIOZE_DO_EXECUTE, 0, route, slot.lists[padded_rows].address, 0, 0))
        for target, buffer in zip(targets, slot.results, strict=True):
            self._plan_copy(planner, route, target, buffer, is_input=False)
        for at in range(1, len(phases)):
            if phases[at - 1].route == phases[at].route == route:
                phases[at] = phases[at]._replace(flags=phases[at].flags | lib.AIOZE_IN_LIST_ORDER)

    def _plan_copy(
        self, planner: Planner, route: int, operand: Region, buffer: Buffer, is_input: bool
    ) -> Region:
        """Plan the copy between an operand and a slot's buffer, and return the buffer's part in it.

        A copy that takes one append goes on the slot's own lane.
        """
        runtime, whole, nbytes = self._runtime, buffer._region, operand.nbytes
        in_slot = whole.derive(whole.address, operand.shape, None, whole.dtype)
        dst, src = (in_slot, operand) if is_input else (operand, in_slot)
        if not nbytes:
            return in_slot
        if operand.contiguous and is_own(runtime, operand) and nbytes <= BUS_PIECE:
            kind, flags = lib.AIOZE_DO_COPY, blocking_flag(operand)
        elif operand.contiguous and nbytes <= STRIP_COPY_LIMIT and not operand.slow:
            kind = lib.AIOZE_DO_SMALL_UPLOAD if is_input else lib.AIOZE_DO_SMALL_DOWNLOAD
            flags = 0
        else:
            copy_within(runtime, dst, src, (), planner)
            return in_slot
        planner.phases.append(Phase(kind, flags, route, dst.address, src.address, nbytes))
        return in_slot

    # Its slot

    def may_be_published(self) -> bool:
        slots: Slots = self.keep_alive[0]
        if slots.is_stalled():
            # It is planned again once it may run. `publish` then marks the weights in a thread.
            self._plan = self._write_phases
            return False
        others = (*self.earlier, *(self.published_needs or ()))
        if any(other.number >= 0 for other in others) and not slots.idle_for_early():
            self._deferred_program = self.program
            return False
        return True

    def begin(self) -> None:
        if self._deferred_program is None:
            super().begin()
            return
        # Its dependencies have ended, so it can now be published in any slot.
        self.wait_again()
        self.program, self._deferred_program = self._deferred_program, None
        self.advance()

    def publish(self, program: bytes, after: list[int]) -> None:
        slots: Slots = self.keep_alive[0]
        if self.state is RUNNING and slots.is_stalled():
            marked = partial(self._weights_marked, program)
            self._runtime.threads.submit(slots.try_marking_weights, marked)
        else:
            self._publish_in_slot(program, after, slots.try_marking_weights())

    def _weights_marked(self, program: bytes, mark: Any, error: BaseException | None) -> None:
        if self.scheduler.engines.interrupted:
            return  # It is ended along with the other strays.
        if error is None:
            self._publish_in_slot(program, [], mark)
        else:
            self.finish(error)

    def _publish_in_slot(self, program: bytes, after: list[int], weights_mark: Any) -> None:
        slots: Slots = self.keep_alive[0]
        self.is_early = bool(after)
        slot = (self.is_early and slots.idle_for_early()) or slots.least_busy()
        if slot is not self._planned_for:
            self._planned_for = slot
            planner = Planner(self._answers)
            self._write_phases(planner)
            self.program = program = planner.program()
        if slot.replays:
            after.append(end_of(next(reversed(slot.replays))))
        slot.replays[self] = None
        self._slot = slot
        super().publish(program, after + self._watch_mark(weights_mark))

    def _watch_mark(self, mark: Any) -> list[int]:
        """Publish a step that ends with the mark, and return it as an `after` for the replay."""
        if mark is None:
            return []
        watch = EventWatch(self.scheduler, mark.event, mark)
        return [end_of(watch)] if watch.number >= 0 else []

    def _leave_slot(self, has_succeeded: bool) -> None:
        """Give up the slot.

        Unless this replay has succeeded, the dispatcher is returning the slot's later replays.
        Those leave too, since any replay that followed them would be returned as well, again and
        again.
        """
        if (slot := self._slot) is None:
            return
        if has_succeeded:
            del slot.replays[self]
            self._slot = None
        while self._slot is not None:
            latest, _ = slot.replays.popitem()
            latest._slot = None

    def reported(self, report: Report) -> None:
        self._leave_slot(report.state == lib.AIOZE_SUCCEEDED)
        was_returned = report.state == lib.AIOZE_RETURNED and not self.scheduler.is_lost
        if was_returned and self.state is RUNNING:  # An earlier replay in its slot was withdrawn.
            self._planned_for = None  # So `publish` writes a new program.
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
