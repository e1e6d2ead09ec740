"""Which searches are let in, and how fast. Other routes share the loop, so its turns stay short."""

import asyncio
import itertools
from collections.abc import Callable

from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

SEARCH = "/search"
RETRY = {"Retry-After": "1"}
OVERLOADED = JSONResponse({"detail": "the service is overloaded"}, 503, RETRY)
REFUSALS_PER_SEARCH = 8
"""About as many refusals cost the loop what one search does."""


class Turnstile:
    """Lets a few tasks through in each turn of the loop.

    A burst of searches then makes many short turns and not one long one, which every other request
    would have to wait for.
    """

    PLACES = 2

    def __init__(self) -> None:
        self.waiting = 0
        self._places = asyncio.Semaphore(self.PLACES)
        self._extra = 0

    def let_one_more(self) -> None:
        if self.waiting > self.PLACES + self._extra:
            self._extra += 1
            self._places.release()

    async def enter(self) -> None:
        self.waiting += 1
        try:
            await self._places.acquire()
            try:
                await asyncio.sleep(0)
            finally:
                if self._extra:
                    self._extra -= 1
                else:
                    self._places.release()
        finally:
            self.waiting -= 1


class Admission:
    def __init__(
        self, burst: int, room: Callable[[], int], count_refusal: Callable[[], object]
    ) -> None:
        """The device can have `burst` searches in flight, and `room()` more may wait for it."""
        self._burst, self._room, self._count_refusal = burst, room, count_refusal
        self._entrance, self._exit = Turnstile(), Turnstile()
        self._searches = 0
        self._refusals = itertools.count(1)

    def refuse_if_full(self) -> bool:
        """If it returns true, the caller answers with `OVERLOADED`."""
        if self._entrance.waiting < self._room():
            return False
        self._count_refusal()
        # Nothing bounds a turn's refusals, so at a fixed pace they would starve searches.
        if not next(self._refusals) % REFUSALS_PER_SEARCH:
            self._entrance.let_one_more()
            self._exit.let_one_more()
        return True

    async def pace_answer(self) -> None:
        await self._pace(self._exit)

    async def _pace(self, turnstile: Turnstile) -> None:
        """Bursts are cheaper to serve, so it waits only when the device could not take them all."""
        if turnstile.waiting or self._searches > self._burst:
            await turnstile.enter()

    def middleware(self, app: ASGIApp) -> ASGIApp:
        """Refuse a search before routing and parsing, which cost the loop more than all else."""

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            if scope.get("path") != SEARCH:
                await app(scope, receive, send)
            elif self.refuse_if_full():
                await OVERLOADED(scope, receive, send)
            else:
                self._searches += 1
                try:
                    await self._pace(self._entrance)
                    await app(scope, receive, send)
                finally:
                    self._searches -= 1

        return guarded
