"""What a header says of one array."""

import math
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import numpy as np


class StoredArray(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    """In the file's byte order."""
    fortran: bool
    offset: int | None
    """Where its bytes begin in the file, or None if they are compressed."""
    member: Callable[[], IO[bytes]] | None = None
    """In an archive, this opens a stream at its first element. Reading all verifies a checksum."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_exactly(stream: IO[bytes], nbytes: int, what: str) -> bytes:
    data = stream.read(nbytes)
    if len(data) < nbytes:
        raise EOFError(f"it ends in the middle of {what}")
    return data
