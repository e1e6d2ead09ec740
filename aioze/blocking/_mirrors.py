"""Derives a blocking call from the awaitable one, with its parameters, types and docstring."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Iterator
from functools import partial, update_wrapper
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, cast

from ._calls import Reporter, on_loop, wait_for

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")
F = TypeVar("F", bound=Callable[..., Any])


class Wrapper(Generic[T]):
    """Wraps an object of the async API. `bind` passes that object in the wrapper's place."""

    __slots__ = ()

    _inner: T

    def __repr__(self) -> str:
        return repr(self._inner).replace("<aioze.", "<aioze.blocking.", 1)


class Proxy(Wrapper[T]):
    """The wrapper of a device, a queue or a graph, each of which has a `_scheduler`."""

    __slots__ = ("__weakref__", "_inner")

    def __init__(self, inner: T) -> None:
        self._inner = inner


def recast(kind: type[T]) -> Callable[[Any], T]:
    """Return a function that changes an object's class, in place, to the blocking subclass `kind`.

    Unlike a wrapper, such an object needs no unwrapping when a command takes it as an argument.
    """

    def change_class(value: Any) -> T:
        value.__class__ = kind
        return cast(T, value)

    return change_class


def documented_as(original: Callable[..., Any]) -> Callable[[F], F]:
    """Return a decorator that gives a function the docstring of its awaitable form."""

    def document(function: F) -> F:
        function.__doc__ = original.__doc__
        return function

    return document


def _unwrapped(value: object) -> object:
    return value._inner if isinstance(value, Wrapper) else value


def bind(method: Callable[..., T], this: Any, /, *args: Any, **options: Any) -> Callable[[], T]:
    """Return the method with these arguments bound and unwrapped, for the loop to call.

    Positional arguments after the first stay wrapped, since they may be meant for a host task. An
    iterator among the options is read here, since it is the caller's code and may block.
    """
    for name, value in options.items():
        options[name] = list(value) if isinstance(value, Iterator) else _unwrapped(value)
    return partial(method, _unwrapped(this), *map(_unwrapped, args[:1]), *args[1:], **options)


def reporter_of(this: object) -> Reporter:
    """Return the reporter of a proxy's device. An operation needs none: it keeps its failure."""
    return this._inner._scheduler.failures.report_error if isinstance(this, Proxy) else None


def mirror(original: Callable[..., Any], function: F) -> F:
    """Give the function the name, the docstring and the parameters of `original`, and return it."""
    update_wrapper(function, original, ("__name__", "__doc__"), ())
    function.__qualname__ = function.__name__
    signature = inspect.signature(original).replace(return_annotation=inspect.Signature.empty)
    vars(function)["__signature__"] = signature
    return function


def waits(
    method: Callable[Concatenate[Any, P], Awaitable[T]],
) -> Callable[Concatenate[Any, P], T]:
    """Mirror a command or a coroutine as a method that waits, and returns the result."""
    return waits_then(method, lambda result: result)


def waits_then(
    method: Callable[Concatenate[Any, P], Awaitable[T]], convert: Callable[[T], U]
) -> Callable[Concatenate[Any, P], U]:
    """As `waits`, but the result goes through `convert`."""

    def blocking(self: Any, /, *args: P.args, **options: P.kwargs) -> U:
        return convert(wait_for(bind(method, self, *args, **options), reporter_of(self)))

    return mirror(method, blocking)


def runs(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], T]:
    """Mirror a plain method that must run on the loop as one that any thread may call."""
    return runs_then(method, lambda result: result)


def runs_then(
    method: Callable[Concatenate[Any, P], T], convert: Callable[[T], U]
) -> Callable[Concatenate[Any, P], U]:
    """As `runs`, but the result goes through `convert`."""

    def blocking(self: Any, /, *args: P.args, **options: P.kwargs) -> U:
        return convert(on_loop(bind(method, self, *args, **options)))

    return mirror(method, blocking)
