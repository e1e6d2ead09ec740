"""Ends *strays*: commands that would stay pending for ever, because an exception such as
`KeyboardInterrupt` has cut off whatever was to end them."""

from functools import partial

from .._commands.runtime import Runtime
from .._loop.workers import in_background


def end_strays(runtimes: list[Runtime]) -> None:
    """End the pending commands of these lost devices, once no thread or callback works for them."""
    in_background(partial(_wait_for_threads, runtimes))


def _wait_for_threads(runtimes: list[Runtime]) -> None:
    """In a background thread, wait for the devices' threads and for the dispatcher."""
    for each in runtimes:
        each.threads.wait()
        each.allocator.threads.wait()
        each.engines.detach()
    runtimes[0].poller.post(partial(_end_if_idle, runtimes))


def _end_if_idle(runtimes: list[Runtime]) -> None:
    """On the loop, end the strays. If a callback has begun more work meanwhile, wait again."""
    idle = all(each.threads.is_idle() and each.allocator.threads.is_idle() for each in runtimes)
    if not (idle and runtimes[0].poller.is_idle()):
        end_strays(runtimes)
        return
    for each in runtimes:
        for command in list(each.scheduler.pending):
            command.end_stray()
