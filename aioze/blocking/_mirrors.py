"""Derives a blocking call from the awaitable one, with its parameters, types and docstring."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Iterator
from functools import partial, update_wrapper
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, cast

from ._calls import on_loop, wait_for

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")
F = TypeVar("F", bound=Callable[..., Any])


class Wrapper(Generic[T]):
    """Calls are made on, and given, the object that it wraps."""

    __slots__ = ()

    _inner: T


class Proxy(Wrapper[T]):
    """Stands for a device, a queue or a graph."""

    __slots__ = ("__weakref__", "_inner")

    def __init__(self, inner: T) -> None:
        self._inner = inner

    def __repr__(self) -> str:
        return repr(self._inner).replace("<aioze.", "<aioze.blocking.", 1)


def recast(kind: type[T]) -> Callable[[Any], T]:
    """Turns an object into its blocking subclass, which commands still take as an argument."""

    def turn(value: Any) -> T:
        value.__class__ = kind
        return cast(T, value)

    return turn


def like(original: Callable[..., Any]) -> Callable[[F], F]:
    """Gives a function that is written by hand the docstring of the awaitable one."""

    def document(function: F) -> F:
        function.__doc__ = original.__doc__
        return function

    return document


def _unwrapped(value: object) -> object:
    return value._inner if isinstance(value, Wrapper) else value


def bind(method: Callable[..., T], this: Any, /, *args: Any, **options: Any) -> Callable[[], T]:
    """Positional arguments after the first stay as they are: they may be a host task's."""
    for name, value in options.items():  # A generator is the caller's code, and may block.
        options[name] = list(value) if isinstance(value, Iterator) else _unwrapped(value)
    return partial(method, _unwrapped(this), *map(_unwrapped, args[:1]), *args[1:], **options)


def reporter(this: object) -> Callable[[BaseException], None] | None:
    """What takes a failure that an interrupted caller never got. An operation keeps its own."""
    return this._inner._scheduler.failures.report_error if isinstance(this, Proxy) else None


def mirror(original: Callable[..., Any], function: F) -> F:
    update_wrapper(function, original, ("__name__", "__doc__"), ())
    function.__qualname__ = function.__name__
    signature = inspect.signature(original).replace(return_annotation=inspect.Signature.empty)
    vars(function)["__signature__"] = signature
    return function


def waits(
    method: Callable[Concatenate[Any, P], Awaitable[T]],
) -> Callable[Concatenate[Any, P], T]:
    """For a command or a coroutine: return its result when it is done."""
    return waits_then(method, lambda result: result)


def waits_then(
    method: Callable[Concatenate[Any, P], Awaitable[T]], convert: Callable[[T], U]
) -> Callable[Concatenate[Any, P], U]:
    def call(self: Any, /, *args: P.args, **options: P.kwargs) -> U:
        return convert(wait_for(bind(method, self, *args, **options), reporter(self)))

    return mirror(method, call)


def runs(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], T]:
    """For a plain method that must be called on the loop."""
    return runs_then(method, lambda result: result)


def runs_then(
    method: Callable[Concatenate[Any, P], T], convert: Callable[[T], U]
) -> Callable[Concatenate[Any, P], U]:
    def call(self: Any, /, *args: P.args, **options: P.kwargs) -> U:
        return convert(on_loop(bind(method, self, *args, **options)))

    return mirror(method, call)
