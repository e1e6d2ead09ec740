"""Operations that something outside aioze ends: the host, or other code's event or stream."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from .._engine.dispatcher import Report, Step
from .._engine.phases import pack_head
from .._errors import Error, WithdrawnError
from .._loop.exiting import finalizer
from .._loop.poller import Poller
from .._native._binding import lib
from .._order.command import Command, SchedulerState
from .._order.operation import Operation
from .._ze.library import Handle, as_number


class Outside(Command):
    """A command that waits for no other, and that something outside aioze ends."""

    __slots__ = ("outcomes",)

    title = "event"

    def __init__(self) -> None:
        super().__init__((), (), None, None)
        self.outcomes: list[Exception | None] = []
        """The first outcome that it was given, from any thread, or else empty. The loop may not
        have acted on it yet."""

    def begin(self) -> None:
        pass

    def end(self, error: BaseException | None) -> None:
        if not self.done:
            self.finish(error)

    def give_up(self, error: Error) -> None:
        """End with the outcome that it was given, or else with `error`.

        Only awaiters and dependents hear of that error. It is not reported, since no work was lost.
        """
        if self.outcomes:
            self.end(self.outcomes[0])
        elif not self.done:
            self._fail(self.scheduler.failures.add_withdrawal(error))
            self.end(None)

    def withdraw(self, reason: str) -> bool:
        was_pending = not (self.done or self.outcomes)
        self.give_up(WithdrawnError(f"the event was withdrawn{reason}"))
        return was_pending


class _EventSetter:
    """Ends an event's command, from any thread.

    Only the `Event` holds it. So its finalizer runs when the event is dropped, and fails the
    command, whose followers would otherwise wait for ever.
    """

    def __init__(self, command: Outside) -> None:
        self._command = command
        self._poller: Poller = command.scheduler.poller

    def __call__(self, error: Exception | None) -> None:
        # Appending is atomic, so all threads agree on which outcome was the first.
        self._command.outcomes.append(error)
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
        self._end: Callable[[Exception | None], None] = _EventSetter(command)

    def set(self) -> None:
        """Let it succeed. It raises nothing, even if the event has ended."""
        self._end(None)

    def fail(self, exception: Exception) -> None:
        """Let it raise the exception, and skip the commands that name it in `after`."""
        if not isinstance(exception, Exception):
            raise TypeError(f"fail takes an instance of Exception, not {exception!r}")
        self._end(exception)


def watching(event: Handle) -> bytes:
    """Return the program of a step that ends when other code's event has fired."""
    return pack_head(lib.AIOZE_DO_WATCH, 0, 0, 0, as_number(event), 0, 0, 0)


def end_of(step: Step) -> int:
    """Return the item of `publish`'s `after` that waits for a published step to have ended."""
    return 2 * step.number + 1


class EventWatch(Step):
    """A step that is no command, and ends when a CUDA event has fired. It publishes itself."""

    def __init__(
        self,
        scheduler: SchedulerState,
        event: Handle,
        owner: object,
        on_end: Callable[[], None] | None = None,
    ) -> None:
        """`owner` keeps the event from being reused."""
        super().__init__()
        self._owner, self._on_end = owner, on_end
        scheduler.dispatcher.publish(self, scheduler.native, watching(event), [], False)

    def succeeded(self) -> None:
        if self._on_end is not None:
            self._on_end()

    def reported(self, report: Report) -> None:
        # An error has ended the CUDA context, with all work in it. The next command reports that.
        self.succeeded()


class Foreign(Outside):
    """A command that ends with other code's event, which the dispatcher watches."""

    __slots__ = ("_event",)

    def __init__(self, event: Handle, owner: object = None) -> None:
        """`owner` keeps the event from being reused."""
        super().__init__()
        self._event, self.keep_alive = event, owner

    def begin(self) -> None:
        self.publish(watching(self._event), [])

    def reported(self, report: Report) -> None:
        if report.state == lib.AIOZE_RETURNED:
            self.give_up(self.scheduler.loss())
        else:
            super().reported(report)

    def give_up(self, error: Error) -> None:
        if self.number < 0 or self.scheduler.dispatcher.withdraw([self]):
            super().give_up(error)
        else:  # The event has fired, and the news of that is on its way.
            self.outcomes.append(None)

    def withdraw(self, reason: str) -> bool:
        return super().withdraw(reason) and not self.outcomes
