"""The threads on which a device's memory is allocated and freed."""

from collections.abc import Callable

from .._loop.adapter import Finished
from .._loop.poller import Poller
from .._loop.workers import Workers


class MemoryThreads:
    """One thread allocates and another frees, each in the order given.

    NVIDIA's free may wait for every running kernel, and an allocation must not wait behind it.
    """

    def __init__(self, poller: Poller) -> None:
        self._allocating = Workers(poller, "aioze-memory", 1)
        self._freeing = Workers(poller, "aioze-free", 1)

    def submit(self, function: Callable[[], object], finished: Finished) -> None:
        """Call `function` on the allocating thread, and then `finished` on the loop."""
        self._allocating.submit(function, finished)

    def submit_after_frees(self, function: Callable[[], object], finished: Finished) -> None:
        """The same on the freeing thread: for a free, or for an allocation that needs the room
        which the earlier frees make."""
        self._freeing.submit(function, finished)

    def close(self) -> None:
        self._allocating.close()
        self._freeing.close()

    def is_idle(self) -> bool:
        return self._allocating.is_idle() and self._freeing.is_idle()

    def wait(self) -> None:
        """Block until neither thread has a call."""
        self._allocating.wait()
        self._freeing.wait()
