"""`Admission`."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from inspect import iscoroutinefunction
from typing import Any

import anyio
from anyio.lowlevel import checkpoint

from .._settings import all_of
from ._asgi import Application, Receive, Scope, Send
from ._batcher import Batcher

_REFUSAL = b'{"detail":"the service is overloaded"}'
_REFUSAL_HEADERS = (
    (b"retry-after", b"1"),
    (b"content-length", b"%d" % len(_REFUSAL)),
    (b"content-type", b"application/json"),
)
_REFUSALS_PER_REQUEST = 8
"""About as many refusals cost the loop what one admitted request does."""


class _Turnstile:
    """Lets a few tasks through in each turn of the loop, in the order of their coming.

    A burst of requests then makes many short turns and not one long one, which every other route
    would have to wait for.
    """

    PLACES = 2

    def __init__(self) -> None:
        self.waiting = 0
        self._free = self.PLACES
        self._extra = 0
        """Places that serve one task each, and then go."""
        self._line: OrderedDict[anyio.Event, None] = OrderedDict()

    def let_one_more(self) -> None:
        if self.waiting > self.PLACES + self._extra:
            self._extra += 1
            self._offer_place()

    def _offer_place(self) -> None:
        if self._line:
            self._line.popitem(last=False)[0].set()
        else:
            self._free += 1

    async def enter(self) -> None:
        called = None
        self.waiting += 1
        try:
            if self._free:
                self._free -= 1
            else:
                called = anyio.Event()
                self._line[called] = None
                await called.wait()
            await checkpoint()
        finally:
            self.waiting -= 1
            if called is not None and not called.is_set():
                del self._line[called]
            elif self._extra:
                self._extra -= 1
            else:
                self._offer_place()


class Admission:
    """Keeps an ASGI service responsive when more requests come than its batcher can take.

    Requests for `paths` get 503 while the batcher is full, and pass a few at a time while there are
    more than it can have in flight. `on_refusal()` is called for each refusal.

    A path must match exactly. Beyond what the batcher can have in flight, two requests pass in each
    turn of the loop, and one more for every eighth refusal, so that retries cannot starve them. A
    refusal has `Retry-After: 1`, and its body is not read. A request between the middleware and the
    batcher holds no place, so a route must still handle `OverloadedError`.
    """

    def __init__(
        self,
        batcher: Batcher[Any, Any],
        *,
        paths: Iterable[str],
        on_refusal: Callable[[], object] | None = None,
    ) -> None:
        if not isinstance(batcher, Batcher):
            raise TypeError(f"batcher is a Batcher, not {type(batcher).__name__}")
        if isinstance(paths, str) or not isinstance(paths, Iterable):
            raise TypeError(f"paths is a list, such as ['/search'], not {type(paths).__name__}")
        self._paths = frozenset(all_of(str, paths, "paths holds strings"))
        if not self._paths:
            raise ValueError("paths needs at least one path, such as ['/search']")
        for path in self._paths:
            if not path.startswith("/"):
                raise ValueError(f"a path begins with '/', and {path!r} does not")
        if on_refusal is not None and (not callable(on_refusal) or iscoroutinefunction(on_refusal)):
            what = "an async one" if callable(on_refusal) else type(on_refusal).__name__
            raise TypeError(f"on_refusal is a plain function that takes no arguments, not {what}")
        self._batcher, self._on_refusal = batcher, on_refusal
        self._entrance, self._exit = _Turnstile(), _Turnstile()
        self._admitted = self._refusals = 0

    def middleware(self, app: Application) -> Application:
        """`app` behind this. It refuses before routing and parsing, which cost the loop most.

        It raises `TypeError` if `app` cannot be called.
        """
        if not callable(app):
            raise TypeError(f"app is an ASGI application, not {type(app).__name__}")

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http" or scope["path"] not in self._paths:
                await app(scope, receive, send)
            elif self.refuse_if_full():
                headers = list(_REFUSAL_HEADERS)  # Other middleware may add to the list.
                await send({"type": "http.response.start", "status": 503, "headers": headers})
                await send({"type": "http.response.body", "body": _REFUSAL})
            else:
                self._admitted += 1
                try:
                    await self._pace(self._entrance)
                    await app(scope, receive, send)
                finally:
                    self._admitted -= 1

        return guarded

    def refuse_if_full(self) -> bool:
        """For refusing ahead of the middleware. If it returns true, the caller answers with 503.

        It raises only what `on_refusal` does.
        """
        if self._entrance.waiting + self._batcher.pending < self._batcher._max_pending:
            return False
        self._refusals += 1
        # Nothing bounds a turn's refusals, so at a fixed pace they would starve admitted requests.
        if not self._refusals % _REFUSALS_PER_REQUEST:
            self._entrance.let_one_more()
            self._exit.let_one_more()
        if self._on_refusal is not None:
            self._on_refusal()
        return True

    async def pace_answer(self) -> None:
        """Await it before making an answer, so that a batch's answers spread over several turns.

        It raises nothing. Cancelling ends only the wait.
        """
        await self._pace(self._exit)

    async def _pace(self, turnstile: _Turnstile) -> None:
        """Bursts are cheaper to serve, so it waits only if the batcher could not run them all."""
        if turnstile.waiting or self._admitted > self._batcher._burst:
            await turnstile.enter()

    def __repr__(self) -> str:
        return f"<aioze.serving.Admission {self._admitted} inside, {self._refusals} refused>"
