"""The poller: one for each event loop, serving all of that loop's devices.

Just after a submission or a completion, the poller polls once in each of the loop's turns. Then it
hands over to the dispatcher's watcher thread, which wakes the loop through an eventfd.
"""

import os
import threading
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import TypeAlias, TypeVar, cast

from .._discovery.drivers import FORKED
from .adapter import Loop, Wakeup
from .running import running_loop

T = TypeVar("T")
Sleepers: TypeAlias = dict[Wakeup, None]
"""The tasks that wait for one thing, in the order in which they began to."""

_SPIN = 150e-6  # how long the loop polls after the latest activity
_SLICE = 100e-6  # how long a run of awaits that need not suspend keeps the loop
_LONE_SLICE = 300e-6  # the same, while the loop is known to have no other callback ready
_CALLBACK_SLICE = 300e-6  # how long one turn works through callbacks


class Polled:
    """The work that a poller polls. This base has none, and the dispatcher overrides it."""

    def __init__(self) -> None:
        self.unfinished = 0

    def poll(self, patience: int) -> bool:
        """Deal with what has ended, and say whether anything had."""
        return False

    def hand_over(self) -> bool:
        """Go on without the loop, and write to the poller's eventfd when there is news.

        Return False, and hand nothing over, if the loop should go on polling.
        """
        return True

    def stop(self, waits: bool) -> None:
        """Start nothing more, from any thread. With `waits`, block until no thread is at work."""

    def close(self) -> None:
        """End the threads."""


class Poller:
    """Runs aioze's callbacks and polls its devices, in turns that the event loop gives it.

    Other threads may call only `post`, `shared`, `leave` and the methods that check the loop.
    """

    def __init__(self, loop: Loop) -> None:
        self.fd = -1
        self._close = os.close  # At exit, `__del__` may find the module's names gone.
        self.loop = loop
        self.always_yields = loop.always_yields
        self._wakeup = loop.wakeup
        self.identity = loop.identity
        self.current = loop.current
        self._pid = os.getpid()
        self._thread = threading.get_ident()
        self.ready: deque[Callable[[], object]] = deque()
        """Callbacks for the loop. Whoever adds one outside a turn calls `kick`."""
        self.polled = Polled()
        self.sleeping = 0
        """How many tasks are suspended in aioze."""
        self._inbox: deque[Callable[[], object]] = deque()
        """The callbacks from `post`, which the next turn moves to `ready`."""
        self._shared: dict[type, object] = {}
        self._users = 0
        self._turn_due = False
        self._has_new_work = False
        self._spin_until = 0.0
        self._resumed_at = 0.0
        """When a task last came back from a sleep in aioze."""
        self.fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        loop.start(self.fd, self._readable, self._requested_turn)

    def __del__(self) -> None:
        # The eventfd stays open until now, since a finalizer in any thread may write to it.
        if self.fd >= 0:
            self._close(self.fd)

    def shared(self, kind: type[T]) -> T:
        """Return the one instance of a class for this loop, for state that its devices share."""
        if kind not in self._shared:
            self._shared.setdefault(kind, kind())  # Two devices may be opening in two threads.
        return cast(T, self._shared[kind])

    @property
    def forked(self) -> bool:
        """Whether this is a copy in a child process, which must leave the driver alone."""
        return self._pid != os.getpid()

    def on_loop(self) -> bool:
        return self.current() is self.identity

    def check_loop(self) -> None:
        if self.current() is not self.identity:
            raise RuntimeError(self._why_not_here())

    def _why_not_here(self) -> str:
        if self.forked:
            return FORKED
        if self.current() is None and threading.get_ident() == self._thread:
            return (
                "this device belongs to the event loop that opened it, which is not running now; "
                "make the call inside that loop (in IPython, in a cell that has an await)"
            )
        return (
            "this device belongs to the event loop that opened it; open the device again "
            "in this loop, or hand the call to that one (asyncio.run_coroutine_threadsafe)"
        )

    def post(self, callback: Callable[[], object]) -> None:
        """Run the callback on the loop. Posting takes no lock, so even a finalizer may post."""
        if self._users and self.identity is not _FORKED:
            self._inbox.append(callback)
            if self.on_loop() and (self._turn_due or self.loop.is_inside_task()):
                self.kick()  # Asking for a turn costs far less than writing to the eventfd.
            else:
                os.eventfd_write(self.fd, 1)

    def kick(self) -> None:
        """Ask the loop for a turn, unless one is due already."""
        if not self._turn_due:
            self._turn_due = True
            try:
                self.loop.request_turn()
            except (KeyboardInterrupt, SystemExit):
                # The request may not have been made. A second does no harm, and a lost one hangs.
                self.loop.request_turn()
                raise

    def soon(self, callback: Callable[[], object]) -> None:
        """Run the callback in a later turn. Only the loop may call this."""
        self.ready.append(callback)
        self.kick()

    def watch(self) -> None:
        """Note that there is new work, so that the next turns poll."""
        self._has_new_work = True
        self.kick()

    def _readable(self) -> None:
        if self.identity is _FORKED:  # Reading would take the wake-up from the parent.
            return
        try:
            os.eventfd_read(self.fd)
        except BlockingIOError:
            pass
        self._turn()

    def _requested_turn(self) -> None:
        self._turn_due = False
        if self.identity is not _FORKED:
            self._turn()

    def _turn(self) -> None:
        """Poll once and run the ready callbacks. Then ask for another turn, or hand over."""
        due = self._turn_due
        self._turn_due = True  # Until this turn is over, `kick` need not ask for another.
        again = True
        completed = False
        try:
            while self._inbox:
                self.ready.append(self._inbox.popleft())
            polled = self.polled
            is_active, self._has_new_work = self._has_new_work, False
            if (polled.unfinished and polled.poll(0)) or is_active:
                self._spin_until = perf_counter() + _SPIN
            if self.ready:
                self.run_ready()
            again = bool(self.ready or (polled.unfinished and perf_counter() < self._spin_until))
            if polled.unfinished and not again and not due:
                again = not polled.hand_over()
            completed = True
        finally:
            self._turn_due = due
            if not completed:
                self.loop.interrupted(self.loop)
            if again or self._inbox:
                self.kick()

    def run_ready(self) -> None:
        """Run callbacks for a bounded time. Outside a turn, the caller then calls `kick`."""
        ready, deadline = self.ready, perf_counter() + _CALLBACK_SLICE
        while ready:
            ready.popleft()()
            if perf_counter() > deadline:
                break

    def fall_asleep(self, sleepers: Sleepers) -> Wakeup:
        """Return what to await until `wake(sleepers)`. However that ends, `get_up` must follow."""
        wakeup = self._wakeup()
        sleepers[wakeup] = None
        self.sleeping += 1
        return wakeup

    def get_up(self, sleepers: Sleepers, wakeup: Wakeup) -> None:
        self.sleeping -= 1
        del sleepers[wakeup]
        self._resumed_at = perf_counter()

    async def suspend(self, sleepers: Sleepers) -> None:
        """Sleep until `wake(sleepers)`."""
        wakeup = self.fall_asleep(sleepers)
        try:
            await wakeup
        finally:
            self.get_up(sleepers, wakeup)

    def is_idle(self) -> bool:
        """Whether no callback is waiting."""
        return not (self.ready or self._inbox)

    def is_crowded(self) -> bool:
        """Whether the loop is known to have callbacks ready that are not the poller's."""
        return len(self.loop.runnable) > self._turn_due

    def must_yield(self) -> bool:
        """Whether an await that has nothing to wait for should let other tasks run."""
        if self.always_yields:
            return True
        elapsed = perf_counter() - self._resumed_at
        return elapsed > _SLICE and (
            elapsed > _LONE_SLICE or not self.loop.tells_runnable or self.is_crowded()
        )

    async def checkpoint(self) -> None:
        """Let other tasks run, if this one has had the loop for long enough."""
        if not self.must_yield():
            return
        self.sleeping += 1
        try:
            await self.loop.checkpoint()
        finally:
            self.sleeping -= 1
            self._resumed_at = perf_counter()

    def leave(self) -> None:
        """Undo one `join`. Call it on the loop, or anywhere once the loop is closed."""
        with _lock:
            self._users -= 1
            if self._users:
                return
            del _pollers[self.loop.identity]
        self.loop.stop()
        self.ready.clear()
        self._inbox.clear()
        self.polled.close()


def wake(sleepers: Sleepers) -> None:
    """Wake every task that sleeps in `sleepers`."""
    for wakeup in sleepers:
        if not wakeup.done():
            wakeup.set_result(None)


_FORKED = object()
"""The `identity` of every poller in a forked child, which no running loop matches."""
_lock = threading.RLock()
_pollers: dict[object, Poller] = {}


def join() -> Poller:
    """Return the running loop's poller, started if this is its first user."""
    loop = running_loop()
    with _lock:
        if loop.identity not in _pollers:
            _pollers[loop.identity] = Poller(loop)
        poller = _pollers[loop.identity]
        poller._users += 1
    return poller


def _disown_after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    for poller in _pollers.values():
        poller.identity = _FORKED
    _pollers.clear()


def stop_watching() -> None:
    """Stop every dispatcher at exit. A thread that called a driver as it unloads could crash."""
    with _lock:
        for poller in _pollers.values():
            poller.polled.stop(True)


os.register_at_fork(after_in_child=_disown_after_fork)
