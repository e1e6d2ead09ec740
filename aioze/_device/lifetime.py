"""Opens a device's resources, and releases them even if its loop is gone."""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Collection
from functools import partial

from .._commands.scheduler import Scheduler
from .._commands.settings import Settings
from .._discovery.info import DeviceInfo
from .._discovery.selectors import Selector, select
from .._errors import Error
from .._loop import poller as pollers
from .._loop.poller import Poller, Sleepers, wake
from .._loop.workers import Workers, in_background
from .._ze.context import Context
from .._ze.modules import NativeModule

_LOOP_CHECK = 0.05
_EXIT_WAIT = 10.0

_open: set[Lifetime] = set()


class Lifetime:
    def __init__(self, poller: Poller, selector: Selector, settings: Settings) -> None:
        """This blocks."""
        self.info: DeviceInfo = select(selector)
        self.poller = poller
        self.context = Context(self.info._hardware)
        try:
            self.scheduler = Scheduler(self.context, poller, settings)
        except BaseException:
            self.context.close()
            raise
        self.builders = Workers(poller, "aioze-build", max(2, min(8, os.cpu_count() or 1)))
        self.closed = False
        self._sleepers: Sleepers = {}
        self._releasing = False
        self._errors: list[Exception] = []
        self._released = threading.Event()
        self._watched = False
        _open.add(self)

    @classmethod
    async def open(cls, selector: Selector, settings: Settings) -> Lifetime:
        poller = pollers.join()
        thread = Workers(poller, "aioze-open", 1)
        try:
            lifetime = await thread.run(partial(cls, poller, selector, settings), cls._discard)
        except BaseException:
            poller.leave()
            raise
        finally:
            thread.close()
        poller.listeners.append(lifetime.scheduler.copier.collect)
        return lifetime

    def _discard(self) -> None:
        """The opening was cancelled."""
        _open.discard(self)
        in_background(self._release)

    def unload(self, module: NativeModule) -> None:
        """Destroy a module that nothing uses. This is called by a finalizer."""
        self.poller.post(partial(self._unload, module))

    def _unload(self, module: NativeModule) -> None:
        def finished(_: object, error: BaseException | None) -> None:
            if error is not None:
                self.scheduler.failures.report_error(error)

        if not self.scheduler.allocator.pool.frozen:
            self.builders.submit(partial(self.context.modules.destroy, module), finished)

    def begin_closing(self, abort: bool) -> None:
        scheduler = self.scheduler
        if not scheduler.closing:
            scheduler.refuse_commands()
            scheduler.on_idle = self._release_off_loop
        if abort:
            scheduler.withdraw_all()
        if not scheduler.pending:
            self._release_off_loop()

    def _release_off_loop(self) -> None:
        if not self._releasing:
            self._releasing = True
            in_background(partial(self._release_and_tell, self.scheduler.allocator.detach()))

    def _release_and_tell(self, keep: set[int]) -> None:
        try:
            self._errors += self._release(keep)
        except Exception as error:  # Whoever waits for the closing must hear of it all the same.
            self._errors.append(error)
        self._released.set()
        self.poller.post(self._finish)

    def _release(self, keep: Collection[int] = ()) -> list[Error]:
        """Wait until neither a thread nor the device is using anything, then destroy it all."""
        scheduler = self.scheduler
        allocator = scheduler.allocator
        scheduler.task_threads.close()  # A host task can reach memory only through arrays.
        for threads in (scheduler.threads, allocator.thread, self.builders):
            threads.close()
            threads.wait()
        scheduler.copier.close()
        if not scheduler.engines.stopped:
            self.context.lists.wait()
        return self.context.close(keep)

    def _finish(self) -> None:
        if self.closed:
            return
        self.closed = True
        _open.discard(self)
        scheduler = self.scheduler
        self.poller.listeners.remove(scheduler.copier.collect)
        for error in self._errors:
            scheduler.failures.report_error(error)
        scheduler.failures.report_all()
        wake(self._sleepers)
        self.poller.leave()

    async def wait_closed(self) -> None:
        if not self.closed:
            await self.poller.suspend(self._sleepers)

    def outlive_loop(self) -> None:
        """See the closing through even if the loop stops first. Any thread may call this."""
        if not self._watched and not self.closed:
            self._watched = True
            in_background(self._watch_loop)

    def _watch_loop(self) -> None:
        while not self.poller.loop.is_closed():
            if self.closed:
                return
            time.sleep(_LOOP_CHECK)
        # The loop will never touch the device again, so its state now belongs to this thread.
        self.scheduler.failures.on_error = None  # It is promised the loop; the log takes over.
        if not self._releasing:
            self.scheduler.closing = True
            self.poller.abandon()
            self._release_and_tell(self.scheduler.allocator.detach())
        self._released.wait()
        self._finish()


@atexit.register
def _let_threads_finish() -> None:
    """A daemon thread that is inside a driver while that unloads can crash the process."""
    for lifetime in list(_open):
        if not lifetime.poller.forked:
            scheduler = lifetime.scheduler
            for threads in (scheduler.threads, scheduler.allocator.thread, lifetime.builders):
                threads.wait(_EXIT_WAIT)
            scheduler.copier.wait()
