"""`Admission`, the ASGI middleware that refuses and paces requests ahead of a batcher."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from inspect import iscoroutinefunction
from typing import Any

import anyio
from anyio.lowlevel import checkpoint

from .._errors import name_given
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
"""This many refusals take about as much of the loop's time as one admitted request."""


class _Turnstile:
    """Lets a few tasks through in each turn of the loop, in the order of their coming.

    A task holds one of the places for one turn. A burst of requests then makes many short turns,
    and not one long one that every other route would have to wait for.
    """

    PLACES = 2

    def __init__(self) -> None:
        self.waiting = 0
        self._free_places = self.PLACES
        self._single_use_places = 0
        self._line: OrderedDict[anyio.Event, None] = OrderedDict()

    def let_one_more(self) -> None:
        """Add a place that serves a single task, if any task is waiting for a place."""
        if self.waiting > self.PLACES + self._single_use_places:
            self._single_use_places += 1
            self._hand_on_place()

    def _hand_on_place(self) -> None:
        if self._line:
            first, _ = self._line.popitem(last=False)
            first.set()
        else:
            self._free_places += 1

    async def pass_through(self) -> None:
        wakeup = None
        self.waiting += 1
        try:
            if self._free_places:
                self._free_places -= 1
            else:
                wakeup = anyio.Event()
                self._line[wakeup] = None
                await wakeup.wait()
            await checkpoint()
        finally:
            self.waiting -= 1
            if wakeup is not None and not wakeup.is_set():  # It was cancelled without a place.
                del self._line[wakeup]
            elif self._single_use_places:
                self._single_use_places -= 1
            else:
                self._hand_on_place()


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
            raise TypeError(f"batcher is a Batcher, not {name_given(batcher)}")
        if isinstance(paths, str) or not isinstance(paths, Iterable):
            raise TypeError(f"paths is a list, such as ['/search'], not {name_given(paths)}")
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
        self._admitted = 0
        """The number of requests that have been let in and have not ended."""
        self._refusals = 0

    def middleware(self, app: Application) -> Application:
        """Return `app` wrapped in this admission control.

        The wrapper refuses before routing and parsing, which cost the loop most. This method raises
        `TypeError` if `app` cannot be called.
        """
        if not callable(app):
            raise TypeError(f"app is an ASGI application, not {name_given(app)}")

        async def guarded_app(scope: Scope, receive: Receive, send: Send) -> None:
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

        return guarded_app

    def refuse_if_full(self) -> bool:
        """Return whether the batcher is full, and if so count a refusal.

        It is for code that runs ahead of the middleware, and that code then answers with 503. It
        raises only what `on_refusal` does.
        """
        if self._entrance.waiting + self._batcher.pending < self._batcher._max_pending:
            return False
        self._refusals += 1
        # A turn may hold any number of refusals. If the turnstiles did not speed up with them,
        # refusals would take most of the loop and starve the admitted requests.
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
        """Pass the turnstile if others wait there, or if the batcher cannot run all requests now.

        Otherwise go straight on, since requests are cheaper to serve in bursts.
        """
        if turnstile.waiting or self._admitted > self._batcher._most_running_items:
            await turnstile.pass_through()

    def __repr__(self) -> str:
        return f"<aioze.serving.Admission {self._admitted} inside, {self._refusals} refused>"
