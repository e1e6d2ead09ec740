"""What comes from an ASGI client: its body, and the news that it has left."""

import asyncio
from collections.abc import Awaitable, Mapping
from inspect import isawaitable, iscoroutine
from typing import Any, TypeVar

import anyio

from .._errors import Error
from .._log import logger
from .._settings import count
from ._asgi import Message, Receive, Scope
from ._tasks import Tasks

Result = TypeVar("Result")

_RECEIVE = "receive is ASGI's async function, such as request.receive"
_DISCONNECTIONS = "http.disconnect", "websocket.disconnect"


class DisconnectedError(Error):
    """The client left before it had its answer."""


class BodyTooLargeError(Error):
    """A request's body is longer than the limit."""


def _check_receive(receive: Receive) -> None:
    if not callable(receive):
        raise TypeError(f"{_RECEIVE}, not {type(receive).__name__}")


async def _next_message(receive: Receive) -> Message:
    pending = receive()
    if not isawaitable(pending):
        raise TypeError(f"{_RECEIVE}, not one that returns {type(pending).__name__}")
    message = await pending
    if not isinstance(message, Mapping) or "type" not in message:
        raise TypeError(f"{_RECEIVE}, but the {type(message).__name__} that it gave is no message")
    return message


async def read_body(scope: Scope, receive: Receive, *, max_bytes: int) -> bytes:
    """The body of an HTTP request, of which nothing has been read yet.

    Past `max_bytes` it raises `BodyTooLargeError`, and reads no further. If the client leaves
    first, it raises `DisconnectedError`. Cancelling drops what has been read.
    """
    max_bytes = count(max_bytes, "max_bytes", 0)
    _check_receive(receive)
    if not isinstance(scope, Mapping):
        raise TypeError(f"scope is ASGI's dict, such as request.scope, not {type(scope).__name__}")
    if scope.get("type") != "http":
        raise ValueError(f"only a scope of type 'http' has a body, not {scope.get('type')!r}")
    declared = dict(scope.get("headers", ())).get(b"content-length", b"").strip()
    # float takes any number of digits, which int does not.
    if not (declared.isdigit() and float(declared) > max_bytes):
        size, chunks = 0, []
        while size <= max_bytes:  # A chunked body declares no length.
            message = await _next_message(receive)
            if message["type"] in _DISCONNECTIONS:
                raise DisconnectedError("the client left before it had sent its body")
            chunks.append(message.get("body", b""))
            size += len(chunks[-1])
            if size <= max_bytes and not message.get("more_body"):
                return b"".join(chunks)
    raise BodyTooLargeError(f"the body is larger than {max_bytes} bytes")


class _CancelOnce:
    """A cancel scope in asyncio's manner. anyio's would cancel each await of a cleanup too."""

    def __init__(self, task: asyncio.Task[Any]) -> None:
        self._task, self._earlier, self._called = task, task.cancelling(), False

    def cancel(self) -> None:
        self._called = True
        self._task.cancel()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        alone = self._called and self._task.uncancel() <= self._earlier
        return alone and isinstance(error, asyncio.CancelledError)


class _Watch:
    """Cancels its scope when the client leaves, or when `receive` fails."""

    def __init__(self, receive: Receive) -> None:
        self._tasks = Tasks("client")
        task = self._tasks.loop.current_task()
        self.scope = _CancelOnce(task) if isinstance(task, asyncio.Task) else anyio.CancelScope()
        self._watching, self._stopped = True, False
        self._failure: BaseException | None = None
        self._tasks.start(self._listen(receive), self._ended)

    async def _listen(self, receive: Receive) -> None:
        while self._watching and (await _next_message(receive))["type"] not in _DISCONNECTIONS:
            await self._tasks.loop.checkpoint()  # `receive` need not yield if it has a message.
        self._interrupt()  # `_ended` comes a turn later, when a batch may have taken the item.

    def _interrupt(self) -> None:
        if self._watching:
            self._watching = False
            self.scope.cancel()

    def _ended(self, _: None, error: BaseException | None) -> None:
        if error is not None and (self._watching or not self._tasks.loop.is_cancellation(error)):
            self._failure = self._tasks.raisable(error)
            self._interrupt()
            if self._stopped:
                self._log_failure()

    def take_cause(self) -> BaseException:
        """Why the scope was cancelled."""
        failure, self._failure = self._failure, None
        return DisconnectedError("the client left") if failure is None else failure

    def _log_failure(self) -> None:
        if self._failure is not None:
            logger().error("receive failed as a request's work ended", exc_info=self._failure)

    def stop(self) -> None:
        """It does not wait for the task: answers that come turns later make for smaller batches."""
        self._watching, self._stopped = False, True
        self._log_failure()
        if self._tasks.on_loop():  # Otherwise the collector is closing a dead loop's coroutine.
            self._tasks.request_cancel()


async def while_connected(receive: Receive, awaitable: Awaitable[Result]) -> Result:
    """The awaitable's result. If the client leaves, cancel it and raise `DisconnectedError`.

    `receive` is the request's ASGI function. Read the body first: this takes every message that
    comes meanwhile, and discards it.

    Call it before the answer is sent, since a server reports a disconnection after that. The
    awaitable runs in the calling task, so cancelling the caller cancels it. A failure of `receive`
    cancels it too, and is raised as itself.
    """
    if not isawaitable(awaitable):
        raise TypeError(
            f"awaitable is what can be awaited, such as f(x), not {type(awaitable).__name__}"
        )
    try:
        _check_receive(receive)
    except TypeError:
        if iscoroutine(awaitable):
            awaitable.close()  # Python would also warn that it was never awaited.
        raise
    watch = _Watch(receive)
    try:
        with watch.scope:
            return await awaitable
        raise watch.take_cause()
    finally:
        watch.stop()
