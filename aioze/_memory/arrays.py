"""NumPy arrays over a buffer's memory."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .allocation import Claim
from .region import Region


class ArrayBase:
    """The `base` of a NumPy array over a buffer's memory. Its claim keeps the memory alive."""

    def __init__(self, claim: Claim, readonly: bool) -> None:
        self._claim = claim
        self.__array_interface__: dict[str, Any] = {
            "version": 3,
            "data": (claim.allocation.block.address, readonly),
            "shape": (claim.allocation.nbytes,),
            "typestr": "|u1",
        }


def array_over(base: ArrayBase, region: Region) -> NDArray[Any]:
    """An array of the region's elements, which lie in the base's allocation."""
    address, readonly = base.__array_interface__["data"]
    if region.nbytes:
        memory, offset = np.asarray(base), region.address - address
        return np.ndarray(region.shape, region.dtype, memory, offset, region.strides)
    array = np.empty(region.shape, region.dtype)
    array.flags.writeable = not readonly
    return array
