"""Ends the commands that an interruption has cut off from whatever was to end them."""

from functools import partial

from .._commands.scheduler import Scheduler
from .._loop.workers import in_background


def end_strays(schedulers: list[Scheduler]) -> None:
    """Once no thread or callback is at work for these devices, which are lost and start nothing."""
    in_background(partial(_wait, schedulers))


def _wait(schedulers: list[Scheduler]) -> None:
    for each in schedulers:
        each.threads.wait()
        each.allocator.thread.wait()
        each.copier.wait()
    schedulers[0].poller.post(partial(_end, schedulers))


def _end(schedulers: list[Scheduler]) -> None:
    idle = all(each.threads.is_idle() and each.allocator.thread.is_idle() for each in schedulers)
    if not (idle and schedulers[0].poller.is_idle()):
        end_strays(schedulers)
        return
    for each in schedulers:
        each.copier.forget()
        for command in list(each.pending):
            command.end_stray()
