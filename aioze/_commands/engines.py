"""Which lanes a device has, and its loss."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial

from .._errors import DeviceLostError, Error, UnsupportedError
from .._loop.adapter import Finished
from .._loop.poller import Poller
from .._loop.workers import Workers
from .._ze.context import Context
from .._ze.hardware import Hardware, QueueGroup
from .._ze.lists import Priority, Route
from .feeder import Feeder
from .lanes import Lane
from .settings import Settings
from .timing import Clock


def _appends_lists(hardware: Hardware) -> bool:
    listed = "ZE_experimental_immediate_command_list_append" in hardware.extensions
    return listed and hardware.api.has("zeCommandListImmediateAppendCommandListsExp")


def _after(feeder: Feeder, function: Callable[[], object]) -> object:
    feeder.wait()
    return function()


class Engines:
    """A device's lanes. Where it has no copy engine, they are all the compute lane."""

    def __init__(
        self,
        context: Context,
        poller: Poller,
        threads: Workers,
        settings: Settings,
        on_lost: Callable[[], None],
    ) -> None:
        self.context = context
        self.poller = poller
        self.threads = threads
        self.lost: DeviceLostError | None = None
        self.stopped = False
        """Whether the driver itself said that the device is lost, so that nothing runs on it."""
        self.interrupted = False
        """Whether the loss was an exception in the bookkeeping, which left something half done."""
        self._on_lost = on_lost
        hardware = context.hardware
        groups = [group for group in hardware.groups if group.engines]
        compute = next((group for group in groups if group.computes), None)
        if compute is None:
            raise UnsupportedError(f"{hardware.name} has no compute engine")
        # The copy group with one queue is the main engine; one with several holds the link engines.
        copying = [group for group in groups if group.copies and not group.computes]
        copiers = [
            (group, index)
            for group in sorted(copying, key=lambda group: group.engines > 1)
            for index in range(group.engines)
        ]
        self._compute_group = compute
        self._borrowers: deque[tuple[Callable[[], object], Finished]] = deque()
        self._batched = settings.lists == "regular" or (
            settings.lists == "auto" and not hardware.trusts_immediate_lists
        )
        self.clock = Clock(hardware, threads) if settings.profile else None
        self.lanes: list[Lane] = []
        self._computing: dict[tuple[Priority, bool], Lane] = {}
        self.compute = self.computing("normal")
        self.up, self.down, self.across = (
            self._add(*copiers[i % len(copiers)], "normal", self._batched)
            if copiers
            else self.compute
            for i in range(3)
        )
        for lane in self.lanes:
            lane.open()
            lane.opened(None, None)
        self.compute.allow_feeder()
        context.api.on_lost = self._told_of_loss

    def _told_of_loss(self, error: DeviceLostError) -> None:
        """Never at once: the caller may be half way through a lane's commands."""
        schedule = self.poller.soon if self.poller.on_loop() else self.poller.post
        schedule(partial(self.lose, error))

    def _add(self, group: QueueGroup, index: int, priority: Priority, batched: bool) -> Lane:
        route = Route(group.ordinal, index, priority, batched, self.clock is not None)
        self.lanes.append(Lane(self, group, route))
        return self.lanes[-1]

    def computing(self, priority: Priority, executes: bool = False, batched: bool = False) -> Lane:
        """The compute lane with this priority. If it `executes`, one that takes recorded lists."""
        batched |= self._batched or (executes and not _appends_lists(self.context.hardware))
        if (priority, batched) not in self._computing:
            group = self._compute_group
            lane = self._add(group, group.first_index, priority, batched)
            lane.paused = bool(self._borrowers)
            self._computing[priority, batched] = lane
            if len(self._computing) == 2 and (feeder := self.compute.feeder) is not None:
                feeder.take_no_more()  # It and the new lane would set up the same kernels.
                if not feeder.is_idle():
                    self.lend_kernels(lambda: None, lambda value, error: None)
        return self._computing[priority, batched]

    def lend_kernels(self, function: Callable[[], object], finished: Finished) -> None:
        """Call it in a thread while nothing else sets a kernel's arguments."""
        self._borrowers.append((function, finished))
        if len(self._borrowers) == 1:
            self._lend_next()

    def _lend_next(self) -> None:
        for lane in self._computing.values():
            lane.paused = bool(self._borrowers)
        if self._borrowers:
            function = self._borrowers[0][0]
            if (feeder := self.compute.feeder) is not None and not feeder.is_idle():
                feeder.send()
                function = partial(_after, feeder, function)
            self.threads.submit(function, self._given_back)

    def _given_back(self, value: object, error: BaseException | None) -> None:
        _, finished = self._borrowers.popleft()
        self._lend_next()
        finished(value, error)
        for lane in list(self._computing.values()):
            lane.refill()

    def lose(self, cause: Error) -> None:
        if self.lost is not None:
            return
        lost = isinstance(cause, DeviceLostError)
        self.stopped = type(cause) is DeviceLostError
        self.lost = DeviceLostError(str(cause) if lost else f"the device is lost: {cause}")
        self.poller.disarm()
        for lane in self.lanes:
            lane.abandon()
        self._on_lost()
        self.poller.kick()
