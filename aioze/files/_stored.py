"""What the readers of all formats share."""

import math
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import numpy as np


class StoredArray(NamedTuple):
    """What a file's header says of one array."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    """In the file's byte order."""
    is_fortran: bool
    offset: int | None
    """Where its bytes begin in the file, or None if they are compressed."""
    open_member: Callable[[], IO[bytes]] | None = None
    """For an array in an archive, this opens a stream at the first element. Reading that stream to
    its end verifies the checksum."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_exactly(stream: IO[bytes], nbytes: int, what: str) -> bytes:
    """Read that many bytes, or raise an `EOFError` that `load` puts the file's name before."""
    data = stream.read(nbytes)
    if len(data) < nbytes:
        raise EOFError(f"it ends in the middle of {what}")
    return data
