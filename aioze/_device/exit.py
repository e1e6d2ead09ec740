"""What becomes of the devices that are open when the process exits. Their work is given up."""

import atexit
import threading
import time
from functools import partial

from .._discovery.drivers import exit_hooks
from .._loop import exiting
from .._loop.poller import Poller, stop_watching
from .lifetime import Lifetime, open_lifetimes

_LOOP_WAIT = 1.0
_THREAD_WAIT = 10.0

_parked: dict[Poller, threading.Event] = {}


def _report(lifetimes: list[Lifetime]) -> None:
    for lifetime in lifetimes:
        lifetime.scheduler.failures.report_all()


def report_and_park(pollers: set[Poller], parked: threading.Event) -> None:
    """Call it on their loop, which then never runs again."""
    try:
        _report([each for each in open_lifetimes() if each.poller in pollers])
    finally:
        _parked.update(dict.fromkeys(pollers, parked))
        parked.set()
        exiting.park()


def _park_running_loops() -> None:
    """A loop that still runs has a daemon thread, which would go on giving work to its devices."""
    for poller in {each.poller for each in open_lifetimes()} - _parked.keys():
        if poller.loop.is_running() and not poller.on_loop():
            _parked[poller] = threading.Event()
            poller.post(partial(report_and_park, {poller}, _parked[poller]))
    deadline = time.monotonic() + _LOOP_WAIT
    for parked in list(_parked.values()):
        parked.wait(deadline - time.monotonic())


def _leave_drivers() -> None:
    _park_running_loops()
    exiting.bar_threads()
    for hook in exit_hooks:
        hook()
    exiting.wait_for_threads(_THREAD_WAIT)
    stop_watching()
    lifetimes = open_lifetimes()
    stopped = [each for each in lifetimes if each.poller not in _parked]
    for lifetime in stopped:
        lifetime.scheduler.failures.on_error = None  # It is promised the loop.
    _report(stopped)
    for lifetime in lifetimes:
        lifetime.warn_if_open()


class _AfterExitFunctions:
    """`atexit` drops its functions once it has called them all, and so also those that were
    registered before this one, which may use a device."""

    called = False

    def __call__(self) -> None:
        self.called = True  # A child of `multiprocessing` drops them without calling them.

    def __del__(self) -> None:
        if self.called:
            _leave_drivers()


atexit.register(_AfterExitFunctions())
