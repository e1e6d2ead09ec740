"""The exceptions of aioze. Wrong arguments raise Python's own."""

import reprlib
import sys
from copy import copy
from typing import TypeVar

E = TypeVar("E", bound=BaseException)


def outside_aioze() -> int:
    """Return the `stacklevel` that points the caller's warning at the user's code."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("aioze."):
        level, frame = level + 1, frame.f_back
    return level


def name_given(value: object) -> str:
    """Name a value of the wrong type, for the end of a message such as "takes an int, not ..."."""
    kind = type(value)
    if kind is str or kind is float:
        return f"{kind.__name__} {reprlib.repr(value)}"
    if hasattr(kind, "__await__"):
        return f"{kind.__name__} (is an `await` missing?)"
    return kind.__name__


def copy_of(error: E) -> E:
    """Return a copy of an error, with its cause.

    Commands that fail for one reason each get a copy, because each adds a note that says where it
    was submitted.
    """
    duplicate = copy(error)
    duplicate.__cause__ = error.__cause__
    return duplicate


class Error(Exception):
    """The base of aioze's exceptions."""


class DriverError(Error):
    """A Level Zero call failed. `call` names it, and `result` names its result code."""

    def __init__(self, message: str, call: str = "", result: str = "") -> None:
        super().__init__(message)
        self.call = call
        """The name of the Level Zero function."""
        self.result = result
        """The name of its result code, such as "ZE_RESULT_ERROR_UNKNOWN"."""


class DeviceLostError(Error):
    """The device hung, was reset or was removed. It takes no more work, and must be closed."""


class DeviceNotFoundError(Error):
    """No device matches the selector."""


class OutOfMemoryError(Error, MemoryError):
    """The device, or the `memory_limit`, has no room for an allocation."""


class OverloadedError(Error):
    """The device already has `max_pending` operations."""


class BuildError(Error):
    """A program did not compile or load. `log` holds the compiler's messages."""

    def __init__(self, message: str, log: str = "") -> None:
        self.log = log.strip()
        """The compiler's messages."""
        super().__init__(f"{message}:\n{self.log}" if self.log else message)


class DependencyError(Error):
    """A command was skipped because of an earlier failure, which is its `__cause__`."""


class WithdrawnError(Error):
    """A command was withdrawn before it could finish."""


class ClosedError(Error):
    """The device is closed, or the buffer was freed."""


class UnsupportedError(Error):
    """The device, or the software installed for it, lacks a capability."""
