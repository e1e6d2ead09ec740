"""`Actors`, a set of Ray actors that each have a device.

Ray's own restarts and retries keep a call on its actor, where it waits until the cluster has room
for that actor again. Here a call moves to another actor, while the dead one is replaced.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Generic, Self, TypeVar

import ray
from ray import exceptions

from .._device.device import Device
from .._errors import ClosedError, DeviceLostError
from .._log import logger
from .._loop.poller import Sleepers, wake
from .._settings import count as checked
from ._ray_worker import ActorLostError, DeviceActor, check_connected
from ._tasks import Tasks

Item = TypeVar("Item")
Result = TypeVar("Result")

_DEATH_ERRORS = exceptions.RayActorError, exceptions.ObjectLostError, exceptions.OutOfMemoryError
_REFUSED_OPTIONS = (
    "get_if_exists",
    "lifetime",
    "max_concurrency",
    "max_restarts",
    "max_task_retries",
    "name",
)


class _Actor:
    """The client's side of one actor. Its methods call Ray, so they run in `Actors._thread`."""

    def __init__(self, handle: Future[Any]) -> None:
        self.handle = handle
        """The future of Ray's handle. The same thread creates the actor, so it finds this done."""
        self.node = ""
        """The id of its node. It is empty until the actor has run `setup`."""
        self.calls = 0
        self.reserved = False
        """Whether it is kept for an item's last attempt, and so takes no other item."""

    def send(self, method: str, *args: object) -> Any:
        return getattr(self.handle.result(), method).remote(*args)

    def kill(self) -> None:
        if self.handle.exception() is None:
            ray.kill(self.handle.result())


def _cancel_request(sent: Future[Any]) -> None:
    if not sent.cancelled() and sent.exception() is None:
        ray.cancel(sent.result())


class Actors(Generic[Item, Result]):
    """`count` Ray actors, each with the device that Ray gave it. Use it with `async with`.

    Each runs `await setup(device)` once, which returns an async function of one item. A call of
    this object runs that function on the actor with the fewest calls. If the actor dies or loses
    its device, it is replaced, and the call is repeated up to `retries` times. `options` are Ray's
    for an actor, with `num_gpus=1` by default.

    Entering needs `ray.init` first. It waits until every actor has run `setup`, and raises a
    failure of that. Options for names, lifetimes, concurrency, restarts and retries are refused.
    Ray pickles items and results, so arrays arrive read-only and buffers cannot travel.

    A failure of the function is raised as itself, and is not retried. An item that has lost
    `retries + 1` actors raises `DeviceLostError`. Its last retry runs alone, so it takes no other
    item with it. Calls wait while no actor is ready, and cancelling one cancels the actor's call.
    Leaving the block kills the actors, and running calls raise `ClosedError`.
    """

    def __init__(
        self,
        setup: Callable[[Device], Awaitable[Callable[[Item], Awaitable[Result]]]],
        count: int,
        *,
        retries: int = 3,
        **options: Any,
    ) -> None:
        if not callable(setup):
            raise TypeError(f"setup is an async function, not {type(setup).__name__}")
        if refused := [name for name in _REFUSED_OPTIONS if name in options]:
            raise TypeError(f"Actors runs and replaces its own actors, so takes no {refused[0]}")
        self._setup = setup
        self._count = checked(count, "count", 1)
        self._retries = checked(retries, "retries", 0)
        self._remote_class = ray.remote(**{"num_gpus": 1, **options})(DeviceActor)
        self._ready: dict[_Actor, None] = {}
        """The actors that take calls. The one chosen longest ago is first, and wins ties."""
        self._live_keepers = self._count
        """A keeper is a task that runs `_keep_one_actor`."""
        self._keeper_failure: BaseException | None = None
        self._sleepers: Sleepers = {}
        self._entered = self._has_started = self._closed = False

    async def __call__(self, item: Item) -> Result:
        """The item's result, from one of its attempts. Cancelling this cancels the actor's call."""
        if not self._entered:
            raise RuntimeError("these Actors were never entered; call them inside `async with`")
        self._tasks.check_loop()
        failed_nodes: list[str] = []
        while True:
            is_last_attempt = len(failed_nodes) == self._retries
            # An item that kills its actors must not use up the attempts of those beside it.
            alone = is_last_attempt and bool(failed_nodes)
            actor = await self._choose(failed_nodes, alone)
            actor.calls += 1
            try:
                return await self._ask(actor, "call", item)  # type: ignore[no-any-return]
            except ActorLostError as error:
                self._retire(actor, error)
                if is_last_attempt:
                    raise DeviceLostError(str(error)) from error.__cause__
            finally:
                actor.calls -= 1
                if actor.reserved:  # Either by this call, or by one that waits for this to end.
                    actor.reserved = not alone
                    wake(self._sleepers)
            failed_nodes.append(actor.node)

    async def _choose(self, failed_nodes: list[str], alone: bool) -> _Actor:
        """Wait for the ready actor with the fewest calls. With `alone`, also reserve it."""
        ready = self._ready
        while True:
            self._check_not_closed()
            if not self._live_keepers:
                message = "no actor is left, and none could start"
                raise DeviceLostError(message) from self._keeper_failure
            free = (actor for actor in ready if not actor.reserved)
            # Avoid a node that has failed the item: its other actors may be dead too, unnoticed.
            actor = min(free, key=lambda a: (a.node in failed_nodes, a.calls), default=None)
            if actor is None:
                await self._tasks.sleep(self._sleepers)
            elif not alone or await self._reserve(actor):
                ready[actor] = ready.pop(actor)
                return actor

    async def _reserve(self, actor: _Actor) -> bool:
        """Keep new calls off the actor, and wait for its running ones. Return whether it lives."""
        actor.reserved = True
        try:
            while actor.calls and actor in self._ready:
                await self._tasks.sleep(self._sleepers)
        except BaseException:
            actor.reserved = False
            wake(self._sleepers)
            raise
        self._check_not_closed()
        return actor in self._ready

    def _check_not_closed(self) -> None:
        if self._closed:
            raise ClosedError("the actors are closed; call them inside `async with`") from None

    async def _ask(self, actor: _Actor, method: str, *args: object) -> Any:
        """Return the result of one of the actor's methods.

        The method's own failure is raised as itself, and the actor's death as `ActorLostError`.
        """
        sent = self._thread.submit(actor.send, method, *args)
        try:
            return await (await asyncio.wrap_future(sent))
        except asyncio.CancelledError:
            if not self._closed:
                self._run_in_thread(partial(_cancel_request, sent))
            raise
        except exceptions.RayTaskError as error:
            # This clause precedes the next because the error also has the class of its cause.
            failure = error.cause
            failure.add_note(f"In the actor:\n{error}")
        except _DEATH_ERRORS as error:
            self._check_not_closed()
            raise ActorLostError(f"an actor died: {error}") from error
        raise failure

    def _run_in_thread(self, function: Callable[[], object]) -> None:
        """Queue a kill or a cancellation for the thread. Nobody awaits it, so log its failure."""

        def run() -> None:
            try:
                function()
            except Exception:
                logger().exception("Ray did not end an actor or its call")

        self._thread.submit(run)

    def _retire(self, actor: _Actor, reason: ActorLostError) -> None:
        if actor in self._ready and not self._closed:
            logger().warning("replacing an actor: %s", reason)
            del self._ready[actor]
            self._run_in_thread(actor.kill)

    async def _keep_one_actor(self) -> None:
        """Start an actor, and replace it whenever it dies, until a new one fails to start."""
        failed_starts = 0
        while True:
            actor = _Actor(self._thread.submit(self._remote_class.remote))
            try:
                actor.node = await self._ask(actor, "start", self._setup)
                failed_starts = 0
                self._ready[actor] = None
                wake(self._sleepers)
                await self._ask(actor, "wait_for_death")
            except ActorLostError as error:
                if not actor.node and (failed_starts := failed_starts + 1) > self._retries:
                    raise DeviceLostError(str(error)) from error.__cause__
                self._retire(actor, error)
            finally:
                self._ready.pop(actor, None)
                self._run_in_thread(actor.kill)

    def _keeper_ended(self, _: None, error: BaseException | None) -> None:
        self._live_keepers -= 1
        self._keeper_failure = error
        if self._has_started and not self._closed:
            logger().error("an actor could not be replaced", exc_info=error)
        wake(self._sleepers)

    async def __aenter__(self) -> Self:
        """Wait until every actor has run `setup`, and so until the cluster has room for them."""
        if self._entered:
            raise RuntimeError("Actors can be entered only once; make a new one")
        check_connected()
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            raise RuntimeError("Actors needs asyncio, as Ray does") from None
        self._tasks = Tasks("set of actors")
        # Ray's calls pickle, copy into the object store and wait for the cluster. One thread keeps
        # them in order: a creation before its kill, and a call before its cancellation.
        self._thread = ThreadPoolExecutor(1, "aioze-ray")
        self._entered = True
        try:
            for _ in range(self._count):
                self._tasks.start(self._keep_one_actor(), self._keeper_ended)
            while len(self._ready) < self._count and self._keeper_failure is None:
                await self._tasks.sleep(self._sleepers)
            if self._keeper_failure is not None:
                raise self._tasks.safe_to_raise(self._keeper_failure)
        except BaseException:
            await self.__aexit__(None, None, None)
            raise
        self._has_started = True
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Kill the actors. Calls that are still running raise `ClosedError`."""
        if self._tasks.is_being_collected(error):
            return
        self._tasks.check_loop()
        self._closed = True
        try:
            await self._tasks.cancel()
            await asyncio.wrap_future(self._thread.submit(lambda: None))  # Wait for the kills.
        finally:
            self._thread.shutdown(wait=False)

    def __repr__(self) -> str:
        state = "closed" if self._closed else f"{len(self._ready)} of {self._count} ready"
        return f"<aioze.serving.ray.Actors {state}>"
