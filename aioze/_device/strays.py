"""Ends the commands that an interruption has cut off from whatever was to end them."""

from functools import partial

from .._commands.runtime import Runtime
from .._loop.workers import in_background


def end_strays(runtimes: list[Runtime]) -> None:
    """Once no thread or callback is at work for these devices, which are lost and start nothing."""
    in_background(partial(_wait, runtimes))


def _wait(runtimes: list[Runtime]) -> None:
    for each in runtimes:
        each.threads.wait()
        each.allocator.thread.wait()
        each.engines.detach()
    runtimes[0].poller.post(partial(_end, runtimes))


def _end(runtimes: list[Runtime]) -> None:
    idle = all(each.threads.is_idle() and each.allocator.thread.is_idle() for each in runtimes)
    if not (idle and runtimes[0].poller.is_idle()):
        end_strays(runtimes)
        return
    for each in runtimes:
        for command in list(each.scheduler.pending):
            command.end_stray()
