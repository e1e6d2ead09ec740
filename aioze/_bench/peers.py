"""Other libraries, each joined to asyncio in every way that it offers."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeAlias, cast

import numpy as np

from .contender import Channel, Role, Words

Wait: TypeAlias = Callable[[Any], Awaitable[object]]
Waits: TypeAlias = dict[str, tuple[Role, Wait | None]]

_STAGED = 1 << 20
"""Up to here a peer copies on the loop. A larger pageable copy needs a thread, not to block it."""


class Library(Protocol):
    """A library's own calls. Those that submit work return without waiting, if the library can."""

    name: str
    runs_long: bool
    stages_downloads: bool
    """Whether a download to pageable memory blocks, so that it must pass through pinned memory."""

    def stream(self) -> Any: ...
    def zeros(self, nbytes: int) -> Any: ...
    def pinned(self, nbytes: int) -> Words: ...
    def empty(self, stream: Any) -> None: ...
    def work(self, stream: Any, buffer: Any, rounds: int) -> None: ...
    def upload(self, stream: Any, buffer: Any, array: Words) -> None: ...
    def download(self, stream: Any, array: Words, buffer: Any) -> None: ...
    def synchronize(self, stream: Any) -> None: ...

    def waits(self) -> Waits:
        """The ways to await a stream, by name. None stands for `to_thread`."""


class JobLibrary(Library, Protocol):
    def own_stream(self) -> Any:
        """A stream that shares its queue with no other."""

    def chain(self, stream: Any, buffer: Any, source: Words, target: Words, rounds: int) -> None:
        """Submit an upload, `work` and a download, so that they run with no further call."""

    def request(self, data: Words) -> Words:
        """A whole request, as the library's users write it. It blocks, on any thread."""


class PeerRequester:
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
    loop = asyncio.get_running_loop()
    future = loop.create_future()

    def resolve(*_: object) -> None:
        loop.call_soon_threadsafe(future.set_result, None)

    register(resolve)
    return future


class Peer:
    def __init__(self, library: Library, how: str, role: Role, wait: Wait | None) -> None:
        self.name = f"{library.name}, {how}"
        self.role = role
        self.polls = "poll" in how
        self.runs_long = library.runs_long
        threaded = wait is None or role == "blocking" or not library.stages_downloads
        self.max_pageable = 1 << 62 if threaded else _STAGED
        self.library = library
        self.wait = wait

    def channel(self, apart: bool = False) -> Channel:
        library = self.library
        return _Channel(self, cast(JobLibrary, library).own_stream() if apart else library.stream())

    async def zeros(self, nbytes: int) -> Any:
        return self.library.zeros(nbytes)

    async def pinned(self, nbytes: int) -> Words:
        return self.library.pinned(nbytes)


class _Channel:
    def __init__(self, peer: Peer, stream: Any) -> None:
        self._peer = peer
        self._library = peer.library
        self._stream = stream
        self._wait = peer.wait or self._in_thread
        self._staging: Words = np.empty(0, np.uint32)

    def _in_thread(self, stream: Any) -> Awaitable[object]:
        return asyncio.to_thread(self._library.synchronize, stream)

    def empty(self) -> Awaitable[object]:
        self._library.empty(self._stream)
        return self._wait(self._stream)

    def work(self, buffer: Any, rounds: int) -> Awaitable[object]:
        self._library.work(self._stream, buffer, rounds)
        return self._wait(self._stream)

    def work_often(self, buffer: Any, count: int) -> Awaitable[object]:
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

    def chain(self, buffer: Any, source: Words, target: Words, rounds: int) -> Awaitable[object]:
        cast(JobLibrary, self._library).chain(self._stream, buffer, source, target, rounds)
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
        if pinned or self._peer.max_pageable > _STAGED:
            return self._copy(self._library.download, array, buffer)
        return self._download_through_staging(array, buffer)

    async def _download_through_staging(self, array: Words, buffer: Any) -> None:
        if self._staging.size != array.size:
            self._staging = self._library.pinned(array.nbytes)
        await self._copy(self._library.download, self._staging, buffer)
        array[:] = self._staging
