"""File descriptors that aioze owns."""

from __future__ import annotations

import os
from collections.abc import Callable
from sys import is_finalizing


def file_behind(number: int) -> tuple[int, int] | None:
    """What tells one open file from another, or None if the descriptor is not open."""
    try:
        status = os.fstat(number)
    except OSError:
        return None
    return status.st_dev, status.st_ino


class Descriptor:
    """A file descriptor that is closed when the last reference to it goes. Programs that the
    process starts do not inherit it. Any thread may use it."""

    __slots__ = ("__weakref__", "file", "number")

    def __init__(self, number: int) -> None:
        """It takes the descriptor over."""
        self.number, self.file = number, file_behind(number)

    @classmethod
    def copy_of(cls, number: int) -> Descriptor:
        return cls(os.dup(number))

    def is_intact(self) -> bool:
        """Whether other code, which may have been shown the number, has left it open."""
        return self.file is not None and file_behind(self.number) == self.file

    def close(self) -> None:
        """Close it without waiting for the last reference to go. Only its sole user may do that."""
        if self.is_intact():
            self.file = None
            os.close(self.number)

    def __del__(self, is_finalizing: Callable[[], bool] = is_finalizing) -> None:
        if not is_finalizing():  # By then the module's names may be gone.
            self.close()
