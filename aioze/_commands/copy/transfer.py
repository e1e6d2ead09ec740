"""The command for a copy or a fill that a `Planner` writes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..._errors import DeviceLostError, Error
from ..._memory.allocation import Allocation
from ..._memory.region import Region
from ..._order.command import Command
from ..runtime import Runtime
from .planner import Planner, UnansweredError

_QUICK_TO_UNMAP = 2 << 20
"""Temporary arrays of more bytes than this take too long to free on the loop."""


class Transfer(Command):
    """A command whose program a `Planner` writes.

    If the plan needs temporary memory or an answer from the driver, the command has no program. It
    waits until it may run, gets those, and is planned again.
    """

    __slots__ = ("_answers", "_plan", "_runtime", "other_devices", "title")

    def __init__(
        self,
        runtime: Runtime,
        title: str,
        reads: tuple[Region, ...],
        dst: Region,
        plan: Callable[[Planner], None],
        keep_alive: object,
        other_devices: tuple[Runtime, ...] = (),
    ) -> None:
        """`other_devices` are the devices that do the work, if `runtime` does not do it alone.

        They keep their engines, staging and memory until the command is done.
        """
        super().__init__(reads, (dst,), None, keep_alive)
        self.title, self.other_devices, self._runtime = title, other_devices, runtime
        self._answers: list[Any] = []
        """The planner's answers so far: temporary allocations and arrays, or None for no room."""
        self._plan: Callable[[Planner], None] | None = None
        """The plan, if it has to be made again."""
        try:
            plan(planner := Planner(self._answers))
        except UnansweredError:
            self._plan = plan
        else:
            self.program, self.resources = planner.program(), tuple(planner.resources)
            self.prefers_begin = not self.program

    def _lost_device(self) -> Runtime | None:
        return next((each for each in self.other_devices if each.scheduler.is_lost), None)

    def may_be_published(self) -> bool:
        return self._lost_device() is None

    def loss(self) -> Error:
        device = self._lost_device()
        return super().loss() if device is None else device.scheduler.loss()

    def begin(self) -> None:
        if self.scheduler.is_lost or self._lost_device() is not None:
            self.finish(self.loss())
        elif self._plan is None:
            self.finish(None)
        else:
            self._plan_again(self._plan)

    def _plan_again(self, plan: Callable[[Planner], None]) -> None:
        try:
            try:
                plan(planner := Planner(self._answers))
            except UnansweredError as question:
                question.ask(self._answered if question.keeps_answer else self._retry)
                return
        except Exception as error:  # Memory may be short, or a launch too large for the device.
            self.finish(error.with_traceback(None))
            return
        if unready := [each for each in planner.resources if not each.is_ready]:
            unready[0].request(self._retry)
        else:
            self.publish(planner.program(), [])

    def _answered(self, answer: Any, error: BaseException | None) -> None:
        if error is None:
            self._answers.append(answer)
        self._retry(None, error)

    def _retry(self, _: None, error: BaseException | None) -> None:
        if self.scheduler.engines.interrupted:
            return  # It is ended along with the other strays.
        if error is None:
            self.begin()
        else:
            self.finish(error)

    def finish(self, error: BaseException | None) -> None:
        if isinstance(error, DeviceLostError):
            self._keep_sources()
        for answer in self._answers:
            if isinstance(answer, Allocation):
                answer.owner.take_back(answer)
        answers, self._answers, self._plan = self._answers, [], None
        if sum(each.nbytes for each in answers if isinstance(each, np.ndarray)) > _QUICK_TO_UNMAP:
            answer = None  # The thread must drop the last reference to each array.
            self._runtime.threads.submit(answers.clear, lambda *_: None)
        super().finish(error)

    def _keep_sources(self) -> None:
        """Keep a peer's memory from being freed, as a lost device may still be reading it."""
        sources = [*(each.allocation for each in self.reads), *self._answers]
        for device in self.other_devices:
            if not device.scheduler.is_lost:
                continue
            for source in sources:
                if not isinstance(source, Allocation) or source.kind != "device":
                    continue
                if source.owner is not device.allocator:
                    device.context.borrow(source.owner.context, source.block.address)
