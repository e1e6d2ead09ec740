"""The options of an open device, and the checks of arguments that several layers share."""

import inspect
import math
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple, SupportsIndex, TypeAlias, TypeVar

from ._errors import name_given

T = TypeVar("T")
ErrorHandler: TypeAlias = Callable[[BaseException], object] | None


class Settings(NamedTuple):
    """The options of `open_device`, checked, and with the environment's defaults filled in."""

    memory_limit: int | None
    max_pending: int
    on_error: ErrorHandler
    profile: bool
    lists: str
    serial: bool
    guard: bool
    concurrent_kernels: int | None
    staging_chunk: int
    staging_chunks: int


def count(value: SupportsIndex, name: str, least: int, most: float = math.inf) -> int:
    """Return the argument called `name` as an int, or raise if it is none or is out of range."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is an int, not {name_given(value)}") from None
    if number < least:
        raise ValueError(f"{name} is at least {least}, not {number}")
    if number > most:
        raise ValueError(f"{name} is at most {most}, not {number}")
    return number


def all_of(kind: type[T], values: Iterable[object], rule: str) -> tuple[T, ...]:
    """Return the values as a tuple, or raise `TypeError` with `rule` if one is not of this kind.

    Each value is checked as it is read, since a wrong iterable may be too long to hold in memory.
    """
    checked = []
    for value in values:
        if not isinstance(value, kind):
            raise TypeError(f"{rule}, not {name_given(value)}")
        checked.append(value)
    return tuple(checked)


def error_handler(on_error: ErrorHandler) -> ErrorHandler:
    """Return `on_error`, or raise `TypeError` unless it is None or a plain function."""
    if on_error is not None and (not callable(on_error) or inspect.iscoroutinefunction(on_error)):
        what = "an async one" if callable(on_error) else type(on_error).__name__
        raise TypeError(f"on_error is a plain function that takes an exception, not {what}")
    return on_error
