"""Operations that something outside aioze ends: the host, or other code's event or stream."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from .._errors import DeviceLostError, Error, WithdrawnError
from .._loop.exiting import finalizer
from .._loop.poller import Poller
from .._native._binding import lib
from .._ze.library import Handle
from .command import Command
from .lanes import ring_error
from .operation import Operation


class Outside(Command):
    __slots__ = ("outcomes",)

    title = "event"

    def __init__(self) -> None:
        super().__init__((), (), None, None)
        self.outcomes: list[Exception | None] = []
        """What the host has set it to, on any thread. The loop may not have heard yet."""

    def begin(self) -> None:
        pass

    def end(self, error: BaseException | None) -> None:
        if not self.done:
            self.fired(error)

    def give_up(self, error: Error) -> None:
        """End with an error that only awaiters and dependents hear of: no work was lost."""
        if self.outcomes:
            self.end(self.outcomes[0])
        elif not self.done:
            self._fail(self.scheduler.failures.add_withdrawal(error))
            self.end(None)

    def withdraw(self, reason: str) -> bool:
        pending = not (self.done or self.outcomes)
        self.give_up(WithdrawnError(f"the event was withdrawn{reason}"))
        return pending


class _Setter:
    """Only its `Event` holds it. Without that, what waits for the event would wait for ever."""

    def __init__(self, command: Outside) -> None:
        self._command = command
        self._poller: Poller = command.scheduler.poller

    def __call__(self, error: Exception | None) -> None:
        self._command.outcomes.append(error)  # Atomic, so all threads agree on the first.
        del self._command.outcomes[1:]
        end = partial(self._command.end, self._command.outcomes[0])
        if self._poller.on_loop():
            end()
        else:
            self._poller.post(end)

    @finalizer
    def __del__(self) -> None:
        if not self._command.outcomes and not self._command.done:
            error = Error("the event was dropped without being set")
            self._poller.post(partial(self._command.give_up, error))


class Event(Operation[None]):
    """An operation that the host ends, from `Device.event`. Only the first `set` or `fail` counts.

    Both may be called from any thread.
    """

    __slots__ = ("_end",)

    def __init__(self, command: Outside) -> None:
        super().__init__(command)
        self._end: Callable[[Exception | None], None] = _Setter(command)

    def set(self) -> None:
        """Let it succeed."""
        self._end(None)

    def fail(self, exception: Exception) -> None:
        """Let it raise the exception, and skip the commands that name it in `after`."""
        if not isinstance(exception, Exception):
            raise TypeError(f"fail takes an instance of Exception, not {exception!r}")
        self._end(exception)


class Foreign(Outside):
    """The poller watches it as a list with one command."""

    __slots__ = ("_owner", "ring")

    def __init__(self, ring: Handle, owner: object = None) -> None:
        """`owner` keeps the ring's event from being reused."""
        super().__init__()
        self.ring = ring
        self._owner = owner

    def begin(self) -> None:
        lib.aioze_ring_expect(self.ring)
        self.scheduler.poller.watch(self)

    def retire(self) -> bool:
        count = 0 if self.done else lib.aioze_ring_retire(self.ring, 1, 0)
        if count:
            engines = self.scheduler.engines
            error = None if count > 0 else ring_error(engines.context.api, self.ring)
            self.end(error)
            if isinstance(error, DeviceLostError):
                engines.lose(error)
        return bool(count)

    def end(self, error: BaseException | None) -> None:
        poller = self.scheduler.poller
        poller.disarm()
        poller.busy.pop(self, None)
        poller.kick()
        self._owner = None
        super().end(error)
