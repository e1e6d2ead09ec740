"""Opens a device's resources, and releases them even if its loop is gone.

Closing waits for the device's own commands and for nothing else: another device's may be waiting
for something that happens only after the close. If those need this device's memory or engines, it
is closed for its user at once, and released when they are done.
"""

from __future__ import annotations

import threading
import time
import warnings
from collections.abc import Callable, Collection
from enum import IntEnum, auto
from functools import partial
from typing import Any

from .._commands.copy.peers import Peer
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
from .._programs.loaded import Home
from .._settings import Settings
from .._ze.context import Context
from .._ze.modules import NativeModule
from .strays import end_strays

_LOOP_CHECK = 0.05
_INTERRUPTED = (
    "an exception such as KeyboardInterrupt struck in the middle of aioze's bookkeeping; "
    "close the device and open it again"
)

_open: set[Lifetime] = set()


class _Vigil:
    """Calls back once some commands are done. It takes the place of a task that awaits each."""

    def __init__(
        self, poller: Poller, find: Callable[[], list[Command]], then: Callable[[], None]
    ) -> None:
        self._poller = poller
        self._find = find
        self._then = then
        self._commands: list[Command] = []
        self._woken = False

    def go_on(self) -> None:
        commands = self._commands
        while commands and commands[-1].done:
            commands.pop()
        if not commands:
            commands += (each for each in self._find() if not each.done)
        if not commands:
            self._then()
            return
        command, self._woken = commands[-1], False
        sleepers: dict[Any, None] = command.sleepers if command.sleepers is not None else {}
        sleepers[self] = None
        command.sleepers = sleepers

    def done(self) -> bool:
        return self._woken or not self._commands or not self._commands[-1].done

    def set_result(self, result: None) -> None:
        self._woken = True
        self._poller.soon(self.go_on)


class DeviceState(IntEnum):
    """OPEN --> DRAINING --> VISITED --> RELEASING --> RELEASED

    A device whose loop has closed goes to RELEASING from any state before that.
    """

    OPEN = auto()
    DRAINING = auto()
    """It refuses commands, and waits for its own."""
    VISITED = auto()
    """Its buffers are closed, and it waits for other devices' commands that involve it."""
    RELEASING = auto()
    """A thread waits until the device is still, and destroys its handles."""
    RELEASED = auto()


class Lifetime:
    """Takes one device through its phases."""

    def __init__(self, dispatcher: Dispatcher, selector: Selector, settings: Settings) -> None:
        """This blocks."""
        self.info: DeviceInfo = select(selector)
        self.poller = poller = dispatcher.poller
        self.context = Context(self.info._hardware)
        try:
            self.runtime = Runtime(self.context, dispatcher, settings)
        except BaseException:
            self.context.close()
            raise
        self.scheduler = self.runtime.scheduler
        self.runtime.allocator.peer = Peer(self.runtime)
        self.builders = Workers(poller, "aioze-build", max(2, min(8, usable_cores())))
        parts = self.context, self.runtime.allocator, self.builders
        self.runtime.home = Home(*parts, self.unload, self.scheduler.check_usable)
        self.state = DeviceState.OPEN
        self.closed = False
        """Whether its user has been told so, which need not wait for its visitors."""
        self._sleepers: Sleepers = {}
        self._keep: set[int] | None = None
        """What arrays still show, once the buffers are closed."""
        self._stilling = threading.Lock()
        self._still = False
        self._cannot_tell: Error | None = None
        self._errors: list[Exception] = []
        self._released = threading.Event()
        self._watched = False
        self.forgotten = True
        """Whether a warning is due: its user has not begun to close it, and has had none."""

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
        poller.loop.dropped, poller.loop.interrupted = _loop_has_ended, _loop_was_interrupted
        lifetime.runtime.engines.attach()
        _open.add(lifetime)
        logger().debug("opened %s, %s, with %s", lifetime.info.id, lifetime.info.name, settings)
        return lifetime

    def _discard(self) -> None:
        """The opening was cancelled."""
        in_background(self._release)

    def give_up(self) -> None:
        """A list and its commands may be out of step, so no result can be trusted any more."""
        self.scheduler.engines.interrupted = True
        self.scheduler.engines.lose(Error(_INTERRUPTED))

    def warn_if_open(self, source: object = None) -> None:
        if self.forgotten:
            self.forgotten = False
            message = f"<aioze.Device {self.info.id} {self.info.name!r}> was never closed"
            warnings.warn(message, ResourceWarning, stacklevel=1, source=source)

    @finalizer
    def unload(self, module: NativeModule) -> None:
        """Destroy a module that nothing uses. This is called by a finalizer."""
        self.poller.post(partial(self._unload, module))

    def _unload(self, module: NativeModule) -> None:
        def finished(_: object, error: BaseException | None) -> None:
            if error is not None:
                self.scheduler.failures.report_error(error)

        if not self.runtime.allocator.pool.frozen:
            self.builders.submit(partial(self.context.modules.destroy, module), finished)

    def begin_closing(self, abort: bool) -> None:
        scheduler = self.scheduler
        if not scheduler.closing:
            self.runtime.refuse_commands()
        if abort:
            scheduler.withdraw_all()
        if self.state is DeviceState.OPEN:
            self.state = DeviceState.DRAINING
            # Not until nothing is pending: a withdrawn command stays so while what it was waiting
            # for does, which may be another device's. It touches nothing any more.
            _Vigil(self.poller, lambda: list(scheduler.pending), self._drained).go_on()

    def _neighbours(self) -> list[Lifetime]:
        return [each for each in list(_open) if each.poller is self.poller]

    def _visits(self) -> list[Transfer]:
        """The unfinished commands that involve this device and another."""
        return [
            command
            for each in self._neighbours()
            for command in list(each.scheduler.pending)
            if isinstance(command, Transfer)
            and command.hosts
            and not command.done
            and (each is self or self.runtime in command.hosts)
        ]

    def _detach(self) -> set[int]:
        if self._keep is None:
            self._keep = self.runtime.allocator.detach()
        return self._keep

    def _drained(self) -> None:
        self.state = DeviceState.VISITED
        self.runtime.engines.open_no_more_lanes()
        self._detach()
        if self._visits():
            self._tell_closed()
            self.outlive_loop()
        _Vigil(self.poller, lambda: list(self._visits()), self._release_off_loop).go_on()

    def _release_off_loop(self) -> None:
        self.state = DeviceState.RELEASING
        if not in_background(self._release_and_tell):
            self._release_and_tell()  # That blocks the loop, where closing would otherwise hang.

    def _release_and_tell(self) -> None:
        try:
            self._errors += self._release(self._detach())
        except Exception as error:  # Whoever waits for the closing must hear of it all the same.
            self._errors.append(error)
        self._released.set()
        self.poller.post(self._finish)

    def _release(self, spared: Collection[int] = ()) -> list[Error]:
        self._wait_until_still()
        if self._cannot_tell is not None:  # The device may be using its memory for all we know.
            return [self._cannot_tell]
        with delaying_exit():
            return self.context.close(spared)

    def _wait_until_still(self) -> None:
        """Block until neither a thread nor the device is using anything. Nothing starts again."""
        runtime = self.runtime
        with self._stilling:
            if self._still:
                return
            for channel in list(runtime.pipes):  # The loop may have ended without closing them.
                channel.release_kernels()
            runtime.task_threads.close()  # A host task can reach memory only through arrays.
            for threads in (runtime.threads, runtime.allocator.thread, self.builders):
                threads.close()
                threads.wait()
            runtime.engines.detach()
            if not runtime.engines.stopped:
                self._cannot_tell = self.context.lists.wait()
            self._still = True

    def _tell_closed(self) -> None:
        self.closed = True
        self.scheduler.failures.report_all()
        wake(self._sleepers)

    def _finish(self) -> None:
        if self.state is DeviceState.RELEASED:
            return
        self.state = DeviceState.RELEASED
        _open.discard(self)
        scheduler = self.scheduler
        self.runtime.engines.forget()
        self.runtime.allocator.disown()
        for error in self._errors:
            scheduler.failures.report_error(error)
        self._tell_closed()
        self.poller.leave()

    async def wait_closed(self) -> None:
        if not self.closed:
            await self.poller.suspend(self._sleepers)

    def outlive_loop(self) -> None:
        """See the closing through even if the loop stops first. Any thread may call this."""
        if not self._watched and self.state is not DeviceState.RELEASED:
            self._watched = True
            in_background(self._watch_loop)

    def _watch_loop(self) -> None:
        while not self.poller.loop.is_closed():
            if self.state is DeviceState.RELEASED:
                return
            time.sleep(_LOOP_CHECK)
        # The loop will never touch the device again, so its state now belongs to this thread.
        with delaying_exit():
            self.scheduler.failures.on_error = None  # It is promised the loop; the log takes over.
            self.scheduler.failures.report_all()  # Now, because a kernel may never end.
        if self.state < DeviceState.RELEASING:
            self.state, self.scheduler.closing = DeviceState.RELEASING, True
            self.poller.polled.stop(True)
            involved = {host for visit in self._visits() for host in visit.hosts}
            for each in self._neighbours():
                if each.runtime in involved:
                    each._wait_until_still()
            self._release_and_tell()
        self._released.wait()
        with delaying_exit():
            self._finish()


def open_lifetimes() -> list[Lifetime]:
    """The lifetimes of the devices that this process has opened and not yet released."""
    return [each for each in list(_open) if not each.poller.forked]


def _loop_has_ended(loop: Loop) -> None:
    left = [each for each in open_lifetimes() if each.poller.loop is loop]
    for lifetime in left:
        lifetime.poller.polled.stop(False)
        lifetime.outlive_loop()
    for lifetime in left:
        lifetime.warn_if_open()


def _loop_was_interrupted(loop: Loop) -> None:
    here = [each for each in open_lifetimes() if each.poller.loop is loop]
    if struck := [each for each in here if each.scheduler.pending or each._visits()]:
        for lifetime in struck:
            lifetime.give_up()
        end_strays([each.runtime for each in struck])
