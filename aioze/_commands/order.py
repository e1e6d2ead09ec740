"""The state that orders commands: for each loop, for each device and for each queue."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Protocol

from .._loop.poller import Poller
from .failures import Failure, FailureLog
from .hazards import Ledger
from .settings import ErrorHandler, Settings

if TYPE_CHECKING:
    from .command import Command
    from .lanes import Lane


class Domain:
    """What the devices of one loop share."""

    def __init__(self) -> None:
        self.host: Ledger = Ledger()
        self.serial = 0
        self.host_tasks = 0
        """How many host tasks are running."""
        self.wary = False
        """Whether a buffer was ever spoiled, or a closing cut short. Until then nothing checks."""


class Observer(Protocol):
    def submitted(self, command: Command) -> None:
        """It has its place in the order, and has not been started."""

    def finished(self, command: Command) -> None: ...


class DeviceState:
    """The part of a scheduler that its commands keep up to date."""

    def __init__(self, poller: Poller, settings: Settings) -> None:
        self.poller = poller
        self.domain = poller.shared(Domain)
        self.failures = FailureLog(poller, self.domain, settings.on_error)
        self.pending: dict[Command, None] = {}
        """In the order of submission, with the empty nodes that aborted commands leave."""
        self.unfinished = 0
        self.closing = self.withdrawing = False
        self.observers: list[Observer] = []
        """They hear only of commands that are profiled."""
        self.serial = settings.serial
        self.series: Command | None = None
        """In serial mode, the command that the next one waits for."""


class QueueState:
    def __init__(self, ordered: bool, drains_failures: bool = True) -> None:
        self.ordered = ordered
        self.drains_failures = drains_failures
        self.on_error: ErrorHandler = None
        self.lane: Lane | None = None
        """Where its kernels run, if not on the usual compute lane."""
        self.pending: dict[Command, None] = {}
        self.last: Command | None = None
        """What the next command follows: the latest one if ordered, else the latest barrier."""
        self.unseen: dict[Failure, None] = {}
        self.draining = 0
        self.halt: Failure | None = None
        """The failure that makes an ordered queue skip its commands."""
        self.latest_skip: Failure | None = None

    def halted_for(self, serial: int) -> tuple[Failure, ...]:
        """The failures that skip the command with this serial number."""
        halt, latest = self.halt, self.latest_skip
        if halt is None or halt.seen_at < serial:
            self.halt = self.latest_skip = None
            return ()
        return (halt,) if latest is None else (halt, latest)

    def forget_seen_halt(self) -> None:
        """A seen failure's traceback holds the user's frames, and with them their buffers."""
        if self.halt is not None and self.halt.seen_at != math.inf and not self.pending:
            self.halt = self.latest_skip = None

    def note_failure(self, failure: Failure, serial: int) -> None:
        if self.halted_for(serial):
            self.latest_skip = failure
        else:
            self.halt = failure
