from __future__ import annotations

import threading
import weakref
from functools import partial

from .._memory import budget
from ._calls import wait_for
from ._thread import loop_thread


class Reservation:
    """The context manager behind `Device.reserve`."""

    def __init__(self, inner: budget.Reservation, device: object) -> None:
        self._inner = inner
        self._device = device  # A device that nothing refers to closes itself.
        self._end = partial(loop_thread().post, inner.end)

    def __enter__(self) -> None:
        used = self._inner.used
        try:
            # Each blocking call is a task of its own, so the caller's thread is the owner.
            wait_for(partial(self._inner.enter, threading.current_thread()))
            budget._innermost.set(self._inner)  # The loop set it in a copy of this context.
            # An interruption can keep a `with` from calling `__exit__`.
            self._backstop = weakref.finalize(self, self._end)
        except BaseException:
            if not used:  # It may have been granted just as the caller was interrupted.
                self._end()
            raise

    def __exit__(self, *exception: object) -> None:
        self._end()
        self._backstop.detach()
