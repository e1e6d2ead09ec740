"""File descriptors that aioze owns."""

from __future__ import annotations

import os
from collections.abc import Callable
from sys import is_finalizing


def file_behind(number: int) -> tuple[int, int] | None:
    """Return the device and inode that identify a descriptor's file, or None if it is not open."""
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
        """Take the descriptor over, so that this object closes it."""
        self.number = number
        self.file = file_behind(number)

    @classmethod
    def copy_of(cls, number: int) -> Descriptor:
        return cls(os.dup(number))

    def is_intact(self) -> bool:
        """Whether the number still stands for the same file. Other code that was given the number
        may have closed it."""
        return self.file is not None and file_behind(self.number) == self.file

    def close(self) -> None:
        """Close the descriptor now. The caller must be the only one that still uses this object."""
        if self.is_intact():
            self.file = None
            os.close(self.number)

    def __del__(self, is_finalizing: Callable[[], bool] = is_finalizing) -> None:
        if not is_finalizing():  # While Python exits, the module's globals may be gone.
            self.close()
