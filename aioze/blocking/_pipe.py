"""The blocking `Pipe`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NoReturn, Self

import numpy as np

from .._commands import pipe
from .._memory.pipe_slots import PipeArgument
from ._calls import wait_for
from ._mirrors import Wrapper, documented_as, waits

_END = object()


class Pipe(PipeArgument, Wrapper[pipe.Pipe]):
    """A stream of items between the host and kernels, from `Device.pipe`.

    Any number of threads may use it. `for` receives until it is closed and empty, and leaving
    `with` closes it. A blocking launch returns at the kernel's end, so to stream, launch on a queue
    with `discard=True`, or in another thread. Ctrl-C may lose what a call has just received.
    """

    __slots__ = ("__weakref__", "_inner")

    send = waits(pipe.Pipe.send)
    receive = waits(pipe.Pipe.receive)
    receive_many = waits(pipe.Pipe.receive_many)

    def __init__(self, inner: pipe.Pipe) -> None:
        self._inner = inner

    def _bind(self, parameter: Any, allocator: object, label: str) -> tuple[int, Any]:
        return self._inner._bind(parameter, allocator, label)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of its items."""
        return self._inner.dtype

    @property
    def capacity(self) -> int:
        """The most items that it holds."""
        return self._inner.capacity

    @documented_as(pipe.Pipe.send_many)
    def send_many(self, items: Iterable[Any]) -> None:
        if isinstance(items, np.ndarray):
            wait_for(partial(self._inner.send_many, items))
        else:  # A generator is the caller's code and may block, so the loop must not read it.
            for item in items:
                self.send(item)

    @documented_as(pipe.Pipe.aclose)
    def close(self) -> None:
        wait_for(self._inner.aclose)

    def __iter__(self) -> Iterator[Any]:
        """Receive until it is closed and empty. Any other failure of `receive` is raised."""
        while (item := wait_for(partial(anext, self._inner, _END))) is not _END:
            yield item

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            self.close()
        else:  # This waits for nothing, so that Ctrl-C is not held up.
            channel = self._inner._channel
            channel.poller.post(channel.close)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Pipe cannot be pickled or copied")
