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


class Transfer(Command):
    """A command whose program a `Planner` writes. If the plan needs temporary memory or an answer
    from the driver, the command waits until it may run, and the loop gets those first."""

    __slots__ = ("_answers", "_plan", "_runtime", "hosts", "title")

    def __init__(
        self,
        runtime: Runtime,
        title: str,
        reads: tuple[Region, ...],
        dst: Region,
        plan: Callable[[Planner], None],
        keep_alive: object,
        hosts: tuple[Runtime, ...] = (),
    ) -> None:
        """The `hosts` are the devices that do the work, if the command was given to another. They
        keep their engines, staging and memory until it is done."""
        super().__init__(reads, (dst,), None, keep_alive)
        self.title, self.hosts, self._runtime = title, hosts, runtime
        self._answers: list[Any] = []
        self._plan: Callable[[Planner], None] | None = None
        try:
            plan(planner := Planner(self._answers))
        except UnansweredError:
            self._plan = plan
        else:
            self.program, self.resources = planner.program(), tuple(planner.resources)
            self.is_instant = not self.program

    def _lost_host(self) -> Runtime | None:
        return next((each for each in self.hosts if each.scheduler.is_lost), None)

    def may_be_published(self) -> bool:
        return self._lost_host() is None

    def loss(self) -> Error:
        host = self._lost_host()
        return super().loss() if host is None else host.scheduler.loss()

    def begin(self) -> None:
        if self.scheduler.is_lost or self._lost_host() is not None:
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
                question.ask(self._answered if question.is_kept else self._go_on)
                return
        except Exception as error:  # Memory may be short, or a launch too large for the device.
            self.finish(error.with_traceback(None))
            return
        if lacking := [each for each in planner.resources if not each.is_ready]:
            lacking[0].request(self._go_on)
        else:
            self.publish(planner.program(), [])

    def _answered(self, answer: Any, error: BaseException | None) -> None:
        if error is None:
            self._answers.append(answer)
        self._go_on(None, error)

    def _go_on(self, _: None, error: BaseException | None) -> None:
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
            answer = None  # Unmapping takes too long for the loop, so a thread drops the arrays.
            self._runtime.threads.submit(answers.clear, lambda *_: None)
        super().finish(error)

    def _keep_sources(self) -> None:
        """The engine of a lost device may still be reading a peer's memory."""
        sources = [*(each.allocation for each in self.reads), *self._answers]
        for host in self.hosts:
            for source in sources if host.scheduler.is_lost else ():
                if not isinstance(source, Allocation) or source.kind != "device":
                    continue
                if source.owner is not host.allocator:
                    host.context.borrow(source.owner.context, source.block.address)
