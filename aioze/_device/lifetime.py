"""Opens a device's resources, and releases them even if its loop is gone.

Closing waits for the device's own commands and for nothing else, since another device's may be
waiting for something that happens only after the close. A command of another device that needs this
one's memory or engines is a *visit*. While there are visits, the device is closed for its user, and
it is released when they are done.
"""

from __future__ import annotations

import threading
import time
import warnings
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from enum import IntEnum, auto
from functools import partial
from importlib import import_module
from typing import Any

from .._commands.copy.peers import PeerDevice
from .._commands.copy.transfer import Transfer
from .._commands.runtime import Runtime
from .._cores import usable_cores
from .._discovery.info import DeviceInfo
from .._discovery.selectors import Selector, select
from .._engine.dispatcher import Dispatcher, dispatcher_of
from .._errors import Error
from .._log import logger
from .._loop import poller as pollers
from .._loop.adapter import Loop
from .._loop.exiting import delaying_exit, finalizer
from .._loop.poller import Poller, Sleepers, wake
from .._loop.workers import Workers, in_background
from .._order.command import Command
from .._programs.loaded import DeviceServices
from .._settings import Settings
from .._ze.context import Context
from .._ze.modules import NativeModule
from .strays import end_strays

_LOOP_CHECK_SECONDS = 0.05
_INTERRUPTED = (
    "an exception such as KeyboardInterrupt struck in the middle of aioze's bookkeeping; "
    "close the device and open it again"
)

_open: set[Lifetime] = set()
"""The devices that have been opened and not yet released, on every loop."""


def _load_anyio(library: str) -> None:
    """Import anyio's code for the loop's library ahead of its first use. This blocks.

    A hasty close or a cancelled load needs that code, and importing it then would hold up the loop
    for 30 ms. The module's name is private to anyio, so a failure here is left for them to meet.
    """
    with suppress(ImportError):
        import_module(f"anyio._backends._{library}")


class _WhenDone:
    """Calls `then` on the loop once `find_commands` finds no command that is not done.

    It needs no task. Instead it joins the sleepers of one command at a time, where `done` and
    `set_result` let it pass for a future.
    """

    def __init__(
        self,
        poller: Poller,
        find_commands: Callable[[], Iterable[Command]],
        then: Callable[[], None],
    ) -> None:
        self._poller = poller
        self._find_commands = find_commands
        self._then = then
        self._commands: list[Command] = []
        self._woken = False

    def check(self) -> None:
        """Call `then` if every command is done, or else sleep on the last one that is not."""
        commands = self._commands
        while commands and commands[-1].done:
            commands.pop()
        if not commands:
            commands += (each for each in self._find_commands() if not each.done)
        if not commands:
            self._then()
            return
        command = commands[-1]
        self._woken = False
        sleepers: dict[Any, None] = command.sleepers if command.sleepers is not None else {}
        sleepers[self] = None
        command.sleepers = sleepers

    def done(self) -> bool:
        """Whether to ignore a wake-up: it has had one, or its command is not done yet."""
        return self._woken or not self._commands or not self._commands[-1].done

    def set_result(self, result: None) -> None:
        self._woken = True
        self._poller.soon(self.check)


class LifetimeState(IntEnum):
    """How far the closing of a device has come.

    OPEN --> DRAINING --> VISITED --> RELEASING --> RELEASED

    A device whose loop has closed goes to RELEASING from any state before that.
    """

    OPEN = auto()
    DRAINING = auto()
    """It refuses commands, and waits for its own."""
    VISITED = auto()
    """Its buffers are closed, and it waits for the visits of other devices."""
    RELEASING = auto()
    """A thread waits until nothing uses the device, and destroys its handles."""
    RELEASED = auto()


class Lifetime:
    """Owns all that one open device has, and takes it through the states of `LifetimeState`.

    It is separate from the `Device`, so that the closing can go on after the user has dropped that.
    """

    def __init__(self, dispatcher: Dispatcher, selector: Selector, settings: Settings) -> None:
        """Open the device in its driver. This blocks, so `open` calls it in a thread."""
        self.info: DeviceInfo = select(selector)
        self.poller = poller = dispatcher.poller
        _load_anyio(poller.loop.library)
        self.context = Context(self.info._hardware)
        try:
            self.runtime = Runtime(self.context, dispatcher, settings)
        except BaseException:
            self.context.close()
            raise
        self.scheduler = self.runtime.scheduler
        self.runtime.allocator.peer = PeerDevice(self.runtime)
        self.builders = Workers(poller, "aioze-build", max(2, min(8, usable_cores())))
        self.runtime.services = DeviceServices(
            self.context,
            self.runtime.allocator,
            self.builders,
            self.unload,
            self.scheduler.check_usable,
        )
        self.state = LifetimeState.OPEN
        self.closed = False
        """Whether the device is closed for its user. That does not wait for visits."""
        self._sleepers: Sleepers = {}
        """The tasks that wait for `closed`."""
        self._kept_by_arrays: set[int] | None = None
        """Once the buffers are closed, the addresses of the blocks that arrays keep alive."""
        self._stilling = threading.Lock()
        """Held in `_wait_until_still`, which the releasing threads of several devices may call."""
        self._is_still = False
        self._wait_error: Error | None = None
        """Why the driver could not say whether the device's work has ended."""
        self._errors: list[Exception] = []
        self._released = threading.Event()
        self._is_watching_loop = False
        self.warns_if_dropped = True
        """Whether a `ResourceWarning` is due: the user has not begun to close it, nor had one."""

    @classmethod
    async def open(cls, selector: Selector, settings: Settings) -> Lifetime:
        poller = pollers.join()
        thread = Workers(poller, "aioze-open", 1)
        try:
            opening = partial(cls, dispatcher_of(poller), selector, settings)
            lifetime = await thread.run(opening, cls._discard)
        except BaseException:
            poller.leave()
            raise
        finally:
            thread.close()
        poller.loop.dropped = _loop_has_ended
        poller.loop.interrupted = _loop_was_interrupted
        lifetime.runtime.engines.attach()
        _open.add(lifetime)
        logger().debug("opened %s, %s, with %s", lifetime.info.id, lifetime.info.name, settings)
        return lifetime

    def _discard(self) -> None:
        """Release a device whose opening was cancelled before it had finished."""
        in_background(self._release)

    def lose_to_interruption(self) -> None:
        """Treat the device as lost, because an exception has struck inside aioze's bookkeeping.

        A lane and its commands may now be out of step, so no result can be trusted any more.
        """
        self.scheduler.engines.interrupted = True
        self.scheduler.engines.lose(Error(_INTERRUPTED))

    def warn_if_open(self, source: object = None) -> None:
        if self.warns_if_dropped:
            self.warns_if_dropped = False
            message = f"<aioze.Device {self.info.id} {self.info.name!r}> was never closed"
            warnings.warn(message, ResourceWarning, stacklevel=1, source=source)

    @finalizer
    def unload(self, module: NativeModule) -> None:
        """Destroy a module that nothing uses. A finalizer calls this, on any thread."""
        self.poller.post(partial(self._unload, module))

    def _unload(self, module: NativeModule) -> None:
        def finished(_: object, error: BaseException | None) -> None:
            if error is not None:
                self.scheduler.failures.report_error(error)

        if not self.runtime.allocator.pool.frozen:
            self.builders.submit(partial(self.context.modules.destroy, module), finished)

    def begin_closing(self, abort: bool) -> None:
        """Refuse new commands, and go on closing once the pending ones are done.

        With `abort`, those that have not started are withdrawn. Calling this again does no harm.
        """
        scheduler = self.scheduler
        if not scheduler.closing:
            self.runtime.refuse_commands()
        if abort:
            scheduler.withdraw_all()
        if self.state is LifetimeState.OPEN:
            self.state = LifetimeState.DRAINING
            # Wait until each command is done, and not until `pending` is empty. A withdrawn command
            # touches nothing any more, but it stays in `pending` until what it was waiting for has
            # ended, which may be a command of another device.
            _WhenDone(self.poller, lambda: list(scheduler.pending), self._drained).check()

    def on_same_loop(self) -> list[Lifetime]:
        """The lifetimes of this loop's devices that are not released yet, including this one."""
        return [each for each in list(_open) if each.poller is self.poller]

    def _visits(self) -> list[Transfer]:
        """The unfinished copies that involve both this device and another."""
        return [
            command
            for each in self.on_same_loop()
            for command in list(each.scheduler.pending)
            if isinstance(command, Transfer)
            and command.other_devices
            and not command.done
            and (each is self or self.runtime in command.other_devices)
        ]

    def _detach(self) -> set[int]:
        """Close the buffers if they are still open. Return the addresses that arrays keep alive."""
        if self._kept_by_arrays is None:
            self._kept_by_arrays = self.runtime.allocator.detach()
        return self._kept_by_arrays

    def _drained(self) -> None:
        """Go on closing, now that the device's own commands are done."""
        self.state = LifetimeState.VISITED
        self.runtime.engines.open_no_more_lanes()
        self._detach()
        if self._visits():
            self._announce_closed()
            self.outlive_loop()
        _WhenDone(self.poller, self._visits, self._release_off_loop).check()

    def _release_off_loop(self) -> None:
        self.state = LifetimeState.RELEASING
        if not in_background(self._release_and_finish):
            # No thread can be started. Blocking the loop is better than never closing.
            self._release_and_finish()

    def _release_and_finish(self) -> None:
        """Release the device, which blocks, and then have the loop finish the closing."""
        try:
            self._errors += self._release(self._detach())
        except Exception as error:  # Whoever waits for the closing must hear of it all the same.
            self._errors.append(error)
        self._released.set()
        self.poller.post(self._finish)

    def _release(self, spared: Collection[int] = ()) -> list[Error]:
        """Block until nothing uses the device, and destroy all but the memory at `spared`. Return
        what went wrong."""
        self._wait_until_still()
        if self._wait_error is not None:  # The device may still be using its memory.
            return [self._wait_error]
        with delaying_exit():
            return self.context.close(spared)

    def _wait_until_still(self) -> None:
        """Block until neither a thread nor an engine is at work for the device. After this, nothing
        starts on it again."""
        runtime = self.runtime
        with self._stilling:
            if self._is_still:
                return
            for channel in list(runtime.pipes):  # The loop may have ended without closing them.
                channel.release_kernels()
            # Host tasks are not waited for. They reach memory only through arrays, which keep it
            # alive.
            runtime.task_threads.close()
            for threads in (runtime.threads, runtime.allocator.threads, self.builders):
                threads.close()
                threads.wait()
            runtime.engines.detach()
            if not runtime.engines.stopped:
                self._wait_error = self.context.lists.wait()
            self._is_still = True

    def _announce_closed(self) -> None:
        """Report the failures that nothing has seen, and end the waits for the closing."""
        self.closed = True
        self.scheduler.failures.report_all()
        wake(self._sleepers)

    def _finish(self) -> None:
        """The last part of closing, after the release: leave the loop's dispatcher and poller."""
        if self.state is LifetimeState.RELEASED:
            return
        self.state = LifetimeState.RELEASED
        _open.discard(self)
        scheduler = self.scheduler
        self.runtime.engines.forget()
        self.runtime.allocator.disown()
        for error in self._errors:
            scheduler.failures.report_error(error)
        self._announce_closed()
        self.poller.leave()

    async def wait_closed(self) -> None:
        if not self.closed:
            await self.poller.suspend(self._sleepers)

    def outlive_loop(self) -> None:
        """See the closing through even if the loop stops first. Any thread may call this."""
        if not self._is_watching_loop and self.state is not LifetimeState.RELEASED:
            self._is_watching_loop = True
            in_background(self._watch_loop)

    def _watch_loop(self) -> None:
        """In a thread of its own, wait until the loop closes, and then do the rest of the closing.

        It returns early if the loop has released the device by itself.
        """
        while not self.poller.loop.is_closed():
            if self.state is LifetimeState.RELEASED:
                return
            time.sleep(_LOOP_CHECK_SECONDS)
        # The loop will never touch the device again, so its state now belongs to this thread.
        with delaying_exit():
            # `on_error` runs only on the loop, so the log takes its place.
            self.scheduler.failures.on_error = None
            # Report them before the wait below, because a kernel may never end.
            self.scheduler.failures.report_all()
        if self.state < LifetimeState.RELEASING:
            self.state = LifetimeState.RELEASING
            self.scheduler.closing = True
            self.poller.polled.stop(True)
            involved = {other for visit in self._visits() for other in visit.other_devices}
            for each in self.on_same_loop():
                if each.runtime in involved:
                    each._wait_until_still()
            self._release_and_finish()
        self._released.wait()
        with delaying_exit():
            self._finish()


def open_lifetimes() -> list[Lifetime]:
    """The lifetimes of the devices that this process has opened and not yet released."""
    return [each for each in list(_open) if not each.poller.forked]


def _loop_has_ended(loop: Loop) -> None:
    """Release the devices that were left open on a loop that has ended, and warn of each."""
    left_open = [each for each in open_lifetimes() if each.poller.loop is loop]
    for lifetime in left_open:
        lifetime.poller.polled.stop(False)
        lifetime.outlive_loop()
    for lifetime in left_open:
        lifetime.warn_if_open()


def _loop_was_interrupted(loop: Loop) -> None:
    """Give up the loop's busy devices, after an exception has struck inside aioze's bookkeeping."""
    on_loop = [each for each in open_lifetimes() if each.poller.loop is loop]
    if busy := [each for each in on_loop if each.scheduler.pending or each._visits()]:
        for lifetime in busy:
            lifetime.lose_to_interruption()
        end_strays([each.runtime for each in busy])
