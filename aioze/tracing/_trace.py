from __future__ import annotations

import json
import operator
import os
from pathlib import Path
from typing import Self

from .._commands.copy.choose import SmallDownload
from .._commands.files import FileCopy
from .._commands.host_task import HostTask
from .._commands.labels import label, printable
from .._commands.slots import RecordedApplication
from .._device.device import Device
from .._order.command import Command
from .._settings import count
from . import _perfetto, _svg
from ._spans import Span


def _host_track(command: Command) -> str:
    """The track of a command that is not one append."""
    if isinstance(command, HostTask):
        return "host tasks"
    if isinstance(command, RecordedApplication):
        return "models"
    if isinstance(command, FileCopy):
        return command.track
    if isinstance(command, SmallDownload):
        return "staged downloads"
    if command.title not in ("memcpy", "fill") or not command.writes:
        return "waits"
    sides = [*command.writes, *command.reads]
    dst, *src = (each.allocation is None or each.allocation.host_side for each in sides)
    if not src or src == [dst]:
        return "host copies" if dst else "staged device copies"
    return "staged downloads" if dst else "staged uploads"


class _Observer:
    def __init__(self, trace: Trace, device: str) -> None:
        self._trace = trace
        self._device = device
        self.open: dict[int, Span] = {}

    def submitted(self, command: Command) -> None:
        trace = self._trace
        if len(trace._spans) + len(self.open) >= trace._limit:
            trace.dropped += 1
            return
        assert command.times is not None
        others = {each.serial for each in (*command.earlier, *(command.needs or ()))}
        self.open[command.serial] = Span(
            command.serial,
            label(command),
            self._device,
            printable(command.scheduler.poller.loop.task_name()),
            printable(command.place()),
            tuple(sorted(others)),
            _host_track(command),
            command.times[0],
        )

    def finished(self, command: Command) -> None:
        span = self.open.pop(command.serial, None)
        if span is None:
            return
        assert command.times is not None
        span.started, span.ended = command.times[min(1, len(command.times) - 1)], command.times[-1]
        if (lane := command.lane) is not None:
            kind = "compute" if lane.computes else "copy"
            span.track = f"{kind} engine {lane.ordinal}.{lane.queue_index}"
        if command.failure is not None:
            span.error = type(command.failure.error).__name__
        self._trace._spans.append(span)


class Trace:
    """Records the operations that are submitted and done inside its `with` block.

    The devices need `profile=True`. Past `limit` operations it only counts, in `dropped`.
    It raises `ValueError` for a device without that option, and `TypeError` if it is given none.
    """

    def __init__(self, *devices: Device, limit: int = 1_000_000) -> None:
        if not devices:
            raise TypeError("a Trace takes one device or more")
        for device in devices:
            if not isinstance(device, Device):
                raise TypeError(f"a Trace takes open devices, not {type(device).__name__}")
            if not device._runtime.settings.profile:
                raise ValueError(f"open {device.info.id} with profile=True to trace it")
        self.dropped = 0
        """The number of operations past `limit`, which were not recorded."""
        self._limit = count(limit, "limit", 1)
        self._spans: list[Span] = []
        self._observers = {
            device._scheduler: _Observer(self, f"{device.info.id} {printable(device.info.name)}")
            for device in devices
        }

    def __enter__(self) -> Self:
        for scheduler, observer in self._observers.items():
            scheduler.poller.check_loop()
            if observer in scheduler.observers:
                raise RuntimeError("this trace is already recording; make another one to nest")
        for scheduler, observer in self._observers.items():
            scheduler.poller.loop.protect(_Observer)
            scheduler.observers.append(observer)
        return self

    def __exit__(self, *exception: object) -> None:
        for scheduler, observer in self._observers.items():
            scheduler.observers.remove(observer)
            observer.open.clear()

    def _snapshot(self) -> list[Span]:
        return sorted(self._spans.copy(), key=operator.attrgetter("serial"))

    def save_perfetto(self, path: str | os.PathLike[str]) -> None:
        """Write the JSON that Perfetto opens. This blocks; any thread may call it.

        It raises `OSError` if the file cannot be written.
        """
        events = _perfetto.events(self._snapshot())
        Path(path).write_text(json.dumps({"traceEvents": events}), encoding="utf-8")

    def save_svg(self, path: str | os.PathLike[str]) -> None:
        """Draw the timeline. This blocks; any thread may call it.

        It raises `OSError` if the file cannot be written.
        """
        Path(path).write_text(_svg.draw(self._snapshot()), encoding="utf-8")

    def __repr__(self) -> str:
        return f"<aioze.tracing.Trace of {len(self._spans)} operations>"
