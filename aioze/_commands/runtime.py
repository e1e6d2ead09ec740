"""The parts of an open device."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

from .._engine.dispatcher import Dispatcher
from .._engine.engines import Engines
from .._engine.resources import Staging
from .._loop.workers import Workers
from .._memory.allocation import Allocation
from .._memory.allocator import Allocator
from .._native._binding import lib
from .._order.command import Command
from .._order.deadlocks import enclosing_tasks, wait_for_caller
from .._order.scheduler import Scheduler
from .._settings import Settings
from .._ze.context import Context
from .channel import Channel

_DRIVER_THREADS = 8
_HOST_TASK_THREADS = 256


def _stuck_bytes(allocations: Iterable[Allocation]) -> int:
    """Count the bytes that commands hold until the caller's host task has ended."""
    if not enclosing_tasks():
        return 0
    return sum(each.nbytes for each in allocations if wait_for_caller(each.pending_commands()))


class Runtime:
    """Owns the parts of one open device, and gives each just what it uses.

    Commands are planned against it. Built in a worker thread; after that only its loop uses it.
    """

    def __init__(self, context: Context, dispatcher: Dispatcher, settings: Settings) -> None:
        self.context, self.settings = context, settings
        self.poller = poller = dispatcher.poller
        self.threads = Workers(poller, "aioze-driver", _DRIVER_THREADS)
        self.threads.holds_up_device = True
        self.task_threads = Workers(poller, "aioze-host-task", _HOST_TASK_THREADS)
        self.task_threads.delays_exit = False  # A host task may never end.
        self.engines = engines = Engines(context, dispatcher, self.threads, settings)
        self.scheduler = scheduler = Scheduler(engines, settings)
        self.allocator = allocator = Allocator(
            context,
            poller,
            settings.memory_limit,
            scheduler.check_usable,
            scheduler.failures.report_error,
            _stuck_bytes,
        )
        staging_settings = (
            allocator.pool.create_staging,
            settings.staging_chunk,
            settings.staging_chunks,
        )
        self.uploads = Staging(engines.maker, *staging_settings)
        self.downloads = Staging(engines.maker, *staging_settings)
        engines.on_lost = self._note_loss
        # What every launch and small copy needs, where compiled code reads it quickly.
        self.is_like_intel, self.compute_address = engines.is_like_intel, engines.compute.address
        self.up_address, self.down_address = engines.up.address, engines.down.address
        self.arrival: Command | None = None
        """The copy of a `from_host` that has returned ahead of it, until that copy ends."""
        self.services: Any = None
        """What a module needs of the device. `_device/lifetime.py` sets it."""
        self.fusions: Any = None
        """The device's side of fused functions, once one has been applied."""
        self.guard: Any = None
        """The `Guard` that makes the device's launches, if it was opened with `guard=True`."""
        self.pipes: WeakSet[Channel] = WeakSet()

    def await_arrival(self) -> None:
        """Spin through the last microseconds of the `arrival`. Any thread may call this."""
        if self.arrival is not None and not self.poller.forked:
            lib.aioze_await_arrival(self.engines.native)

    def _note_loss(self) -> None:
        self.allocator.pool.frozen = True
        for channel in list(self.pipes):
            channel.close(self.engines.lost)
        self.scheduler.note_loss()
        self.allocator.interrupt()

    def refuse_commands(self) -> None:
        self.scheduler.refuse_commands()
        for channel in list(self.pipes):
            channel.close()
        self.allocator.interrupt()
