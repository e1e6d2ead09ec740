"""Shuts down the devices that are still open when the process exits.

Their pending work is given up. Their unseen failures are reported, and every thread is kept out of
the drivers, which are about to unload.
"""

import atexit
import threading
import time
from functools import partial

from .._discovery.drivers import exit_hooks
from .._loop import exiting
from .._loop.poller import Poller, stop_watching
from .lifetime import Lifetime, open_lifetimes

_LOOP_WAIT_SECONDS = 1.0
_THREAD_WAIT_SECONDS = 10.0

_parked: dict[Poller, threading.Event] = {}
"""The loops that have been told to stop for good, and the event that each sets when it has."""


def _report_failures(lifetimes: list[Lifetime]) -> None:
    for lifetime in lifetimes:
        lifetime.scheduler.failures.report_all()


def report_and_park(pollers: set[Poller], parked: threading.Event) -> None:
    """Report the failures of these pollers' devices, set `parked`, and sleep until the exit.

    Call it on their loop, which then never runs again.
    """
    try:
        _report_failures([each for each in open_lifetimes() if each.poller in pollers])
    finally:
        _parked.update(dict.fromkeys(pollers, parked))
        parked.set()
        exiting.park()


def _park_running_loops() -> None:
    """Stop the loops that still run in daemon threads, and would go on giving work to devices."""
    for poller in {each.poller for each in open_lifetimes()} - _parked.keys():
        if poller.loop.is_running() and not poller.on_loop():
            _parked[poller] = threading.Event()
            poller.post(partial(report_and_park, {poller}, _parked[poller]))
    deadline = time.monotonic() + _LOOP_WAIT_SECONDS
    for parked in list(_parked.values()):
        parked.wait(deadline - time.monotonic())


def _leave_drivers() -> None:
    _park_running_loops()
    exiting.bar_threads()
    for hook in exit_hooks:
        hook()
    exiting.wait_for_threads(_THREAD_WAIT_SECONDS)
    stop_watching()
    lifetimes = open_lifetimes()
    stopped = [each for each in lifetimes if each.poller not in _parked]
    for lifetime in stopped:
        # `on_error` runs only on the loop, so the log takes its place.
        lifetime.scheduler.failures.on_error = None
    _report_failures(stopped)
    for lifetime in lifetimes:
        lifetime.warn_if_open()


class _AfterExitFunctions:
    """Leaves the drivers after every other exit function has run.

    Those that were registered earlier run later, and may use a device. But `atexit` drops its
    functions only once it has called them all, so the work is done in the finalizer.
    """

    called = False

    def __call__(self) -> None:
        self.called = True  # A child of `multiprocessing` drops them without calling them.

    def __del__(self) -> None:
        if self.called:
            _leave_drivers()


atexit.register(_AfterExitFunctions())
