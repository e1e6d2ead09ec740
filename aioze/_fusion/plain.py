"""`top_k` and `bincount`, which fused functions have beside NumPy's own functions.

This is their specification on NumPy arrays. They know a traced array by its method of the same
name, so that importing aioze does not import the tracer.
"""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from .._errors import name_given

MOST_K = 4096
"""The largest `k` in a fused function. A CPU's kernel keeps that many values on its stack."""


def _as_count(value: Any, name: str) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} is an int, not {name_given(value)}")
    number = operator.index(value)
    if number < 0:
        raise ValueError(f"{name} cannot be negative: {number}")
    return number


def top_k(x: Any, k: int) -> tuple[Any, Any]:
    """The `k` largest values along the last axis, largest first, and their `int64` indices.

    NaN ranks largest, and ties come in index order. It takes a NumPy array, or an array inside a
    fused function. It raises `ValueError` if the axis has fewer than `k` values.

        values, indices = aioze.top_k(scores, 5)
    """
    k = _as_count(k, "k")
    if np.ndim(x) == 0:
        raise ValueError("top_k takes an array with at least one dimension, not a single value")
    if hasattr(type(x), "_top_k"):
        traced: tuple[Any, Any] = x._top_k(k)
        return traced
    x = np.asarray(x)
    if k > x.shape[-1]:
        raise ValueError(f"k is {k}, and the last axis has {x.shape[-1]} values")
    keys = x.astype(np.float32) if x.dtype.kind == "V" else x  # ml_dtypes does not sort NaN last.
    # A stable sort of the reversed row, read backwards, puts the first of equal values first.
    order = np.argsort(keys[..., ::-1], axis=-1, kind="stable")[..., ::-1][..., :k]
    indices = (x.shape[-1] - 1 - order).astype(np.int64, order="C")
    return np.take_along_axis(x, indices, axis=-1), indices


def bincount(x: Any, length: int) -> Any:
    """How often each value of `range(length)` occurs in an array of integers, as `int64`.

    Other values are ignored. It takes a NumPy array of any shape, or an array inside a fused
    function. It raises `TypeError` for a dtype that is neither an integer nor bool.
    """
    length = _as_count(length, "length")
    is_traced = hasattr(type(x), "_bincount")
    x = x if is_traced else np.asarray(x)
    if x.dtype.kind not in "biu":
        raise TypeError(f"bincount takes integers, not {x.dtype}; convert them with astype")
    if is_traced:
        return x._bincount(length)
    counted = x[(x >= 0) & (x < length)].astype(np.int64)
    return np.bincount(counted, minlength=length).astype(np.int64)
