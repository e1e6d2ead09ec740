"""The exports of a function that `enqueue` has called while its dependencies are still running.

Only aioze's stream waits for those. A library that uses any other stream must be made to wait too.
"""

from __future__ import annotations

from contextvars import ContextVar

from .._ze.hardware import Hardware
from .cuda import DEFAULT_STREAM, gpu_of

_NO_WAIT = -1
"""With this as its stream, a DLPack consumer says that it sees to the order itself."""

waiting_stream: ContextVar[tuple[Hardware, int] | None] = ContextVar("aioze stream", default=None)
"""Inside such a function: its GPU, and the stream that waits."""


def stream_to_follow(hardware: Hardware) -> int | None:
    """The stream in whose order the caller may use that device's memory, unless any will do."""
    waiting = waiting_stream.get()
    return waiting[1] if waiting is not None and waiting[0] is hardware else None


def order_consumer(hardware: Hardware, stream: int | None) -> None:
    """Make the stream that a consumer gave to `__dlpack__` wait, if it has to."""
    own = stream_to_follow(hardware)
    if own is not None and stream not in (own, _NO_WAIT):
        gpu = gpu_of(hardware)
        assert gpu is not None
        mark = gpu.mark(own)
        gpu.follow(stream or DEFAULT_STREAM, mark.event)
