"""`Trace`, and the recorder that turns a device's commands into its spans."""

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
from .._commands.slots import ModelReplay
from .._device.device import Device
from .._errors import name_given
from .._order.command import Command
from .._settings import count
from . import _perfetto, _svg
from ._spans import Span


def _track_off_lanes(command: Command) -> str:
    """Return the track that a command gets unless it turns out to run on a single lane."""
    if isinstance(command, HostTask):
        return "host tasks"
    if isinstance(command, ModelReplay):
        return "models"
    if isinstance(command, FileCopy):
        return command.track
    if isinstance(command, SmallDownload):
        return "staged downloads"
    if command.title not in ("memcpy", "fill") or not command.writes:
        return "waits"
    regions = [*command.writes, *command.reads]
    to_host, *from_host = (each.allocation is None or each.allocation.host_side for each in regions)
    if not from_host or from_host == [to_host]:  # It is a fill, or a copy that stays on one side.
        return "host copies" if to_host else "staged device copies"
    return "staged downloads" if to_host else "staged uploads"


class _SpanRecorder:
    """Observes one device's scheduler, on its loop, and adds finished commands to the trace."""

    def __init__(self, trace: Trace, device: str) -> None:
        self._trace = trace
        self._device = device
        self.unfinished: dict[int, Span] = {}

    def submitted(self, command: Command) -> None:
        trace = self._trace
        if len(trace._spans) + len(self.unfinished) >= trace._limit:
            trace.dropped += 1
            return
        assert command.times is not None
        waited_for = {each.sequence for each in (*command.earlier, *(command.needs or ()))}
        self.unfinished[command.sequence] = Span(
            sequence=command.sequence,
            name=label(command),
            device=self._device,
            task=printable(command.scheduler.poller.loop.task_name()),
            place=printable(command.call_site()),
            waited_for=tuple(sorted(waited_for)),
            track=_track_off_lanes(command),
            submitted=command.times[0],
        )

    def finished(self, command: Command) -> None:
        span = self.unfinished.pop(command.sequence, None)
        if span is None:
            return
        assert command.times is not None
        _, *later_times = command.times  # A command that never started has only its end here.
        span.started, span.ended = later_times[0], later_times[-1]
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
                raise TypeError(f"a Trace takes open devices, not {name_given(device)}")
            if not device._runtime.settings.profile:
                raise ValueError(f"open {device.info.id} with profile=True to trace it")
        self.dropped = 0
        """The number of operations past `limit`, which were not recorded."""
        self._limit = count(limit, "limit", 1)
        self._spans: list[Span] = []
        self._observers = {
            device._scheduler: _SpanRecorder(
                self, f"{device.info.id} {printable(device.info.name)}"
            )
            for device in devices
        }

    def __enter__(self) -> Self:
        for scheduler, observer in self._observers.items():
            scheduler.poller.check_loop()
            if observer in scheduler.observers:
                raise RuntimeError("this trace is already recording; make another one to nest")
        for scheduler, observer in self._observers.items():
            scheduler.poller.loop.protect(_SpanRecorder)
            scheduler.observers.append(observer)
        return self

    def __exit__(self, *exception: object) -> None:
        for scheduler, observer in self._observers.items():
            scheduler.observers.remove(observer)
            observer.unfinished.clear()

    def _spans_in_order(self) -> list[Span]:
        # The loop may be adding to the list while another thread saves it, hence the copy.
        return sorted(self._spans.copy(), key=operator.attrgetter("sequence"))

    def save_perfetto(self, path: str | os.PathLike[str]) -> None:
        """Write the JSON that Perfetto opens. This blocks; any thread may call it.

        It raises `OSError` if the file cannot be written.
        """
        events = _perfetto.events(self._spans_in_order())
        Path(path).write_text(json.dumps({"traceEvents": events}), encoding="utf-8")

    def save_svg(self, path: str | os.PathLike[str]) -> None:
        """Draw the timeline. This blocks; any thread may call it.

        It raises `OSError` if the file cannot be written.
        """
        Path(path).write_text(_svg.draw(self._spans_in_order()), encoding="utf-8")

    def __repr__(self) -> str:
        return f"<aioze.tracing.Trace of {len(self._spans)} operations>"
