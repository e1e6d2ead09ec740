"""Other libraries, each joined to asyncio in every way that it offers."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeAlias, cast

import numpy as np

from .contender import NO_LIMIT, Client, Role, Words

StreamWait: TypeAlias = Callable[[Any], Awaitable[object]]
WaysToWait: TypeAlias = dict[str, tuple[Role, StreamWait | None]]

_MAX_COPY_ON_LOOP = 1 << 20
"""The largest pageable copy that a peer makes on the loop. A larger one would block the loop for
too long, and so needs a thread."""


class PeerLibrary(Protocol):
    """A library's own calls. Those that submit work return without waiting, if the library can."""

    name: str
    takes_iterations: bool
    stages_downloads: bool
    """Whether a download to pageable memory blocks, so that it must pass through pinned memory."""

    def stream(self) -> Any: ...
    def zeros(self, nbytes: int) -> Any: ...
    def pinned(self, nbytes: int) -> Words: ...
    def empty(self, stream: Any) -> None: ...
    def work(self, stream: Any, buffer: Any, iterations: int) -> None: ...
    def upload(self, stream: Any, buffer: Any, array: Words) -> None: ...
    def download(self, stream: Any, array: Words, buffer: Any) -> None: ...
    def synchronize(self, stream: Any) -> None: ...

    def waits(self) -> WaysToWait:
        """Return the role and the function of each way to await a stream, by the way's name.

        A function of None stands for `synchronize` in `asyncio.to_thread`.
        """


class JobLibrary(PeerLibrary, Protocol):
    """A library that can also take part in the whole jobs."""

    def own_stream(self) -> Any:
        """Return a stream that shares its queue with no other."""

    def chain(
        self, stream: Any, buffer: Any, source: Words, target: Words, iterations: int
    ) -> None:
        """Submit an upload, `work` and a download, so that they run with no further call."""

    def request(self, data: Words) -> Words:
        """Serve a whole request, as the library's users would. It blocks, on any thread."""


class PeerRequester:
    """A peer as a `Requester`, which blocks either a worker thread or the loop."""

    def __init__(self, library: JobLibrary, threaded: bool) -> None:
        self.name = f"{library.name}, {'to_thread' if threaded else 'blocking'}"
        self.role: Role = "peer" if threaded else "blocking"
        self._request = library.request
        self._threaded = threaded

    async def request(self, data: Words) -> Words:
        if self._threaded:
            return await asyncio.to_thread(self._request, data)
        return self._request(data)


def from_callback(register: Callable[[Callable[..., None]], object]) -> Awaitable[object]:
    """Return a future, and give `register` the callback that resolves it from any thread."""
    loop = asyncio.get_running_loop()
    future = loop.create_future()

    def resolve(*_: object) -> None:
        loop.call_soon_threadsafe(future.set_result, None)

    register(resolve)
    return future


class PeerContender:
    """A peer as a `Contender`: a library with one of its ways to wait."""

    def __init__(self, library: PeerLibrary, way: str, role: Role, wait: StreamWait | None) -> None:
        self.name = f"{library.name}, {way}"
        self.role = role
        self.polls = "poll" in way
        self.takes_iterations = library.takes_iterations
        copies_any_size = wait is None or role == "blocking" or not library.stages_downloads
        self.max_pageable = NO_LIMIT if copies_any_size else _MAX_COPY_ON_LOOP
        self.library = library
        self.wait = wait

    def client(self, own_queue: bool = False) -> Client:
        stream = cast(JobLibrary, self.library).own_stream() if own_queue else self.library.stream()
        return _PeerClient(self, stream)

    async def zeros(self, nbytes: int) -> Any:
        return self.library.zeros(nbytes)

    async def pinned(self, nbytes: int) -> Words:
        return self.library.pinned(nbytes)


class _PeerClient:
    """A peer as a `Client`, with one stream."""

    def __init__(self, peer: PeerContender, stream: Any) -> None:
        self._peer = peer
        self._library = peer.library
        self._stream = stream
        self._wait = peer.wait or self._in_thread
        self._pinned_copy: Words = np.empty(0, np.uint32)

    def _in_thread(self, stream: Any) -> Awaitable[object]:
        return asyncio.to_thread(self._library.synchronize, stream)

    def empty(self) -> Awaitable[object]:
        self._library.empty(self._stream)
        return self._wait(self._stream)

    def work(self, buffer: Any, iterations: int) -> Awaitable[object]:
        self._library.work(self._stream, buffer, iterations)
        return self._wait(self._stream)

    def work_many(self, buffer: Any, count: int) -> Awaitable[object]:
        work, stream = self._library.work, self._stream
        for _ in range(count):
            work(stream, buffer, 0)
        return self._wait(stream)

    def graph(self, buffer: Any, count: int) -> Callable[[], Awaitable[object]] | None:
        capture = getattr(self._library, "capture", None)
        if capture is None:
            return None
        launch = capture(self._stream, buffer, count)

        def replay() -> Awaitable[object]:
            launch(self._stream)
            return self._wait(self._stream)

        return replay

    def chain(
        self, buffer: Any, source: Words, target: Words, iterations: int
    ) -> Awaitable[object]:
        cast(JobLibrary, self._library).chain(self._stream, buffer, source, target, iterations)
        return self._wait(self._stream)

    def _copy(self, copy: Callable[[Any, Any, Any], None], dst: Any, src: Any) -> Awaitable[object]:
        def blocking() -> None:
            copy(self._stream, dst, src)
            self._library.synchronize(self._stream)

        if self._peer.wait is None:
            return asyncio.to_thread(blocking)
        copy(self._stream, dst, src)
        return self._wait(self._stream)

    def upload(self, buffer: Any, array: Words, pinned: bool) -> Awaitable[object]:
        return self._copy(self._library.upload, buffer, array)

    def download(self, array: Words, buffer: Any, pinned: bool) -> Awaitable[object]:
        if pinned or self._peer.max_pageable > _MAX_COPY_ON_LOOP:
            return self._copy(self._library.download, array, buffer)
        return self._download_through_pinned(array, buffer)

    async def _download_through_pinned(self, array: Words, buffer: Any) -> None:
        if self._pinned_copy.size != array.size:
            self._pinned_copy = self._library.pinned(array.nbytes)
        await self._copy(self._library.download, self._pinned_copy, buffer)
        array[:] = self._pinned_copy
