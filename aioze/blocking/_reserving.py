"""The blocking form of a reservation of memory."""

from __future__ import annotations

import threading
import weakref
from functools import partial

from .._memory import budget
from ._calls import wait_for
from ._thread import loop_thread


class Reservation:
    """The context manager behind `Device.reserve`. It ends wherever its caller is interrupted."""

    def __init__(self, inner: budget.Reservation, device: object) -> None:
        self._inner = inner
        self._device = device  # This keeps it open: a device that nothing refers to closes.
        self._post_end = partial(loop_thread().post, inner.end)

    def __enter__(self) -> None:
        was_entered = self._inner.used
        try:
            # Each blocking call is a task of its own, so the caller's thread is the owner.
            wait_for(partial(self._inner.enter, threading.current_thread()))
            budget._innermost.set(self._inner)  # The loop set it only in a copy of this context.
            # An interruption can keep a `with` from calling `__exit__`.
            self._end_if_dropped = weakref.finalize(self, self._post_end)
        except BaseException:
            # The memory may have been granted just as the caller was interrupted. But a refused
            # second entry must not end the first.
            if not was_entered:
                self._post_end()
            raise

    def __exit__(self, *exception: object) -> None:
        self._post_end()
        self._end_if_dropped.detach()
