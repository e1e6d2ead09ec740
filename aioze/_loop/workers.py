"""Threads for calls that block.

The loop's default executor can be exhausted by a web framework, and its threads keep the process
from exiting while a host task hangs. aioze's threads are daemons, which start on demand.
"""

import _thread
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar, cast

from .adapter import Finished
from .exiting import delaying_exit
from .poller import Poller, Sleepers, wake

T = TypeVar("T")

_this_thread = threading.local()


def in_background(function: Callable[[], object]) -> bool:
    """Start a thread without taking a lock, as a finalizer must, and return whether it could.

    Python 3.12 starts none once the process has begun to exit.
    """
    if sys.is_finalizing():
        return False
    try:
        _thread.start_new_thread(function, ())
    except RuntimeError:
        return False
    return True


def holds_up_a_device() -> bool:
    """Whether this is one of a device's driver threads, which must not wait for that device."""
    return getattr(_this_thread, "holds_up_device", False)


def _deliver(outcome: list[partial[None]]) -> None:
    """Call the one callback in the list, which the worker thread then no longer keeps alive."""
    outcome.pop()()


class Workers:
    """A pool of threads that report to one loop. With a limit of one, calls run in order.

    The loop's side uses no `Condition`: Ctrl-C inside its Python code can leave its lock held.
    """

    def __init__(self, poller: Poller, name: str, limit: int) -> None:
        from queue import SimpleQueue  # Importing this with aioze would slow every start.

        self._poller = poller
        self._name = name
        self._limit = limit
        self.delays_exit = True
        """Whether the pool's calls may be inside a driver, so that an exit must wait for them."""
        self.holds_up_device = False
        """Whether a device may wait for the pool's calls, so that they must not wait for it."""
        self._lock = threading.Lock()
        self._quiet = threading.Condition(self._lock)
        self._jobs: SimpleQueue[tuple[Callable[[], object], Finished] | None] = SimpleQueue()
        """The calls that no thread has taken yet. None tells the threads to end."""
        self._unfinished = 0
        self._threads = 0
        self._closed = False

    def submit(self, function: Callable[[], object], finished: Finished) -> None:
        """Call `function` in a thread, then `finished` on the loop."""
        with self._lock:
            if self._unfinished >= self._threads and self._threads < self._limit:
                try:
                    self._start_thread()
                except RuntimeError as error:
                    if not self._threads:
                        self._poller.post(partial(finished, None, error))
                        return
            self._unfinished += 1
            self._jobs.put((function, finished))

    def _start_thread(self) -> None:
        threading.Thread(target=self._work, name=self._name, daemon=True).start()
        self._threads += 1

    def is_full(self) -> bool:
        """Whether a call that is submitted now has to wait for a thread."""
        return self._unfinished >= self._limit

    @contextmanager
    def spare_thread(self) -> Iterator[None]:
        """Allow one more thread during this block, in which a call may wait for a queued call."""
        try:
            with self._lock:
                self._limit += 1
                if self._unfinished > self._threads and self._threads < self._limit:
                    self._start_thread()
            yield
        finally:
            with self._lock:
                self._limit -= 1

    def _work(self) -> None:
        _this_thread.holds_up_device = self.holds_up_device
        while True:
            if (job := self._jobs.get()) is None:
                with self._lock:
                    last = self._jobs.empty()  # A call may have come after the closing.
                    self._jobs.put(None)
                    if last:
                        self._threads -= 1
                        return
                continue
            function, finished = job
            try:
                with delaying_exit() if self.delays_exit else nullcontext():
                    outcome = [partial(finished, function(), None)]
            except BaseException as error:
                outcome = [partial(finished, None, error)]
            # When the loop hears of the end, this thread must hold nothing of the call.
            del job, function, finished
            with self._lock:
                # Post before `wait` can return, since a post is dropped once all devices close.
                self._poller.post(partial(_deliver, outcome))
                self._unfinished -= 1
                self._quiet.notify_all()
                if self._threads > self._limit:  # A spare thread is no longer needed.
                    self._threads -= 1
                    return

    async def run(
        self, function: Callable[[], T], abandoned: Callable[[T], object] | None = None
    ) -> T:
        """Call `function` in a thread, and await its result.

        Cancelling ends only the wait. The result then goes to `abandoned`, on any thread.
        """
        sleepers: Sleepers = {}
        results: list[T] = []
        outcome: list[BaseException | None] = []
        cancelled = False

        def discard() -> None:
            try:
                result = results.pop()  # Popping is atomic, so only one of two threads gets it.
            except IndexError:
                return
            if abandoned is not None:
                abandoned(result)

        def call() -> None:
            results.append(function())
            if cancelled:
                discard()

        def finished(_: Any, error: BaseException | None) -> None:
            outcome.append(error)
            wake(sleepers)

        self.submit(call, finished)
        try:
            await self._poller.suspend(sleepers)
        except BaseException:
            cancelled = True
            discard()
            raise
        if outcome[0] is not None:  # A variable for the error would tie its traceback into a cycle.
            raise cast(BaseException, outcome.pop())
        return results.pop()

    def close(self) -> None:
        """Let the threads end once they have nothing to do."""
        with self._lock:
            if not self._closed:
                self._closed = True
                self._jobs.put(None)

    def is_idle(self) -> bool:
        """Whether the end of every call has been posted."""
        return not self._unfinished

    def wait(self) -> None:
        """Block until no call is running or queued."""
        with self._quiet:
            self._quiet.wait_for(lambda: not self._unfinished)
