"""bfloat16 and the float8 types. NumPy has them only once the optional ml_dtypes is imported."""

from typing import Any

import numpy as np

from .._errors import UnsupportedError

FLOAT8 = tuple(
    f"float8_{form}"
    for form in ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
)
"""In the order of DLPack's type codes."""
NAMES = ("bfloat16", *FLOAT8)


def small_float(name: str) -> np.dtype[Any]:
    """The dtype with one of the `NAMES`."""
    try:
        import ml_dtypes

        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    except (ImportError, AttributeError):
        raise UnsupportedError(
            f"NumPy has no dtype for {name}; pip install 'ml-dtypes>=0.5'"
        ) from None
    return dtype


def is_small_float(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ in NAMES and dtype.isnative


def bits_of(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The unsigned integer that stands for a small float where its own type is unknown."""
    return np.dtype(f"u{dtype.itemsize}")
