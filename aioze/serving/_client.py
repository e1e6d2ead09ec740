"""What comes from an ASGI client: its body, and the message that it has left."""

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

_RECEIVE_RULE = "receive is ASGI's async function, such as request.receive"
_DISCONNECTIONS = "http.disconnect", "websocket.disconnect"


class DisconnectedError(Error):
    """The client left before it had its answer."""


class BodyTooLargeError(Error):
    """A request's body is longer than the limit."""


def _check_receive(receive: Receive) -> None:
    if not callable(receive):
        raise TypeError(f"{_RECEIVE_RULE}, not {type(receive).__name__}")


async def _next_message(receive: Receive) -> Message:
    pending = receive()
    if not isawaitable(pending):
        raise TypeError(f"{_RECEIVE_RULE}, not one that returns {type(pending).__name__}")
    message = await pending
    if not isinstance(message, Mapping) or "type" not in message:
        kind = type(message).__name__
        raise TypeError(f"{_RECEIVE_RULE}, but the {kind} that it gave is no message")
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
    # `int` refuses a text of thousands of digits, which a client may send. `float` takes it.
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
    """A cancel scope that cancels its asyncio task once, as `asyncio.timeout` does.

    anyio's scope would go on to cancel each await of the work's cleanup too.
    """

    def __init__(self, task: asyncio.Task[Any]) -> None:
        self._task = task
        self._earlier_requests = task.cancelling()
        self._has_cancelled = False

    def cancel(self) -> None:
        self._has_cancelled = True
        self._task.cancel()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        """Swallow the cancellation, unless something else has also cancelled the task."""
        is_own = self._has_cancelled and self._task.uncancel() <= self._earlier_requests
        return is_own and isinstance(error, asyncio.CancelledError)


class _DisconnectionListener:
    """Reads `receive` in a task, and cancels `scope` if the client leaves or `receive` fails.

    A failure of `receive` is never dropped: either `take_cause` returns it, or it is logged.
    """

    def __init__(self, receive: Receive) -> None:
        self._tasks = Tasks("client")
        task = self._tasks.loop.current_task()
        self.scope = _CancelOnce(task) if isinstance(task, asyncio.Task) else anyio.CancelScope()
        self._may_cancel = True
        self._stopped = False
        self._failure: BaseException | None = None
        self._tasks.start(self._listen(receive), self._listening_ended)

    async def _listen(self, receive: Receive) -> None:
        while self._may_cancel and (await _next_message(receive))["type"] not in _DISCONNECTIONS:
            await self._tasks.loop.checkpoint()  # `receive` need not yield if it has a message.
        # `_listening_ended` comes a turn later, and by then a batch may have taken the work's item.
        self._cancel_scope()

    def _cancel_scope(self) -> None:
        if self._may_cancel:
            self._may_cancel = False
            self.scope.cancel()

    def _listening_ended(self, _: None, error: BaseException | None) -> None:
        if error is not None and (self._may_cancel or not self._tasks.loop.is_cancellation(error)):
            self._failure = self._tasks.safe_to_raise(error)
            self._cancel_scope()
            if self._stopped:
                self._log_failure()

    def take_cause(self) -> BaseException:
        """Return the exception that says why the scope was cancelled."""
        failure, self._failure = self._failure, None
        return DisconnectedError("the client left") if failure is None else failure

    def _log_failure(self) -> None:
        if self._failure is not None:
            logger().error("receive failed as a request's work ended", exc_info=self._failure)

    def stop(self) -> None:
        """Cancel the listening task, without waiting for it.

        Waiting would delay each answer by some turns of the loop, which makes batches smaller.
        """
        self._may_cancel = False
        self._stopped = True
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
            f"awaitable is something to await, such as f(x), not {type(awaitable).__name__}"
        )
    try:
        _check_receive(receive)
    except TypeError:
        if iscoroutine(awaitable):
            awaitable.close()  # Python would also warn that it was never awaited.
        raise
    listener = _DisconnectionListener(receive)
    try:
        with listener.scope:
            return await awaitable
        raise listener.take_cause()  # The scope has swallowed its own cancellation.
    finally:
        listener.stop()
