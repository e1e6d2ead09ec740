"""NumPy's functions on traced arrays. Most are written in terms of the others."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from . import scalars
from .numbers import computed, is_number, sample_of
from .refusals import refusal
from .scalars import Dtype
from .tracer import BOOL, FUNCTIONS, Traced, checked, mapped, promoting_as, traced

_FLOAT32 = np.dtype(np.float32)


def _register(original: Any, function: Callable[..., Any]) -> None:
    signature = inspect.signature(function)

    def call(*args: Any, **options: Any) -> Any:
        try:
            signature.bind(*args, **options)
        except TypeError as error:
            raise refusal(f"np.{original.__name__} with these arguments", str(error)) from None
        return function(*args, **options)

    FUNCTIONS[original] = call


# Element-wise


def _where(condition: Any, x: Any, y: Any) -> Traced:
    dtype = checked(np.result_type(promoting_as(x), promoting_as(y)))
    operands = traced(condition, BOOL), traced(x, dtype), traced(y, dtype)
    return mapped("{0} ? {1} : {2}", dtype, *operands)


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    a = traced(a)
    samples = (each if each is None else _zero_like(each) for each in (low, high))
    result = a.astype(np.clip(_zero_like(a), *samples).dtype)
    for bound, ufunc in (low, np.maximum), (high, np.minimum):
        if bound is None:
            continue
        if result.dtype.kind in "iu" and type(sample_of(bound)) is int:
            bound = computed(partial(_loosest_that_fits, result.dtype, ufunc is np.maximum), bound)
        result = ufunc(result, bound if is_number(bound) else traced(bound, result.dtype))
    return result


def _zero_like(value: Any) -> Any:
    kind = promoting_as(value)
    return np.zeros(1, kind) if isinstance(kind, np.dtype) else type(kind)()


def _loosest_that_fits(dtype: Dtype, is_lower: bool, bound: int) -> int:
    return max(bound, np.iinfo(dtype).min) if is_lower else min(bound, np.iinfo(dtype).max)


def _round(a: Traced, decimals: int = 0) -> Any:
    if decimals != 0:
        raise refusal("round with decimals")
    return a if a.dtype.kind in "iu" else np.rint(a)


# Layout


def _swapaxes(a: Traced, axis1: int, axis2: int) -> Traced:
    order = list(range(a.ndim))
    first, second = normalize_axis_index(axis1, a.ndim), normalize_axis_index(axis2, a.ndim)
    order[first], order[second] = second, first
    return a.transpose(order)


def _moveaxis(a: Traced, source: Any, destination: Any) -> Traced:
    # Extents that are the axes' own numbers show where NumPy puts each.
    return a.transpose(np.moveaxis(np.empty(range(a.ndim), bool), source, destination).shape)


def _expand_dims(a: Traced, axis: Any) -> Traced:
    extents = np.expand_dims(np.empty((0,) * a.ndim), axis).shape
    return a[tuple(None if extent else slice(None) for extent in extents)]


def _squeeze(a: Traced, axis: Any) -> Traced:
    axes = _axes(a, axis)
    return a.derive("squeeze", a.ndim - len(axes), None, axes)


# Reductions


def _axes(a: Traced, axis: Any) -> tuple[int, ...]:
    return tuple(range(a.ndim) if axis is None else sorted(normalize_axis_tuple(axis, a.ndim)))


def _finished(a: Traced, axes: tuple[int, ...], keepdims: bool) -> Traced:
    return a if keepdims else _squeeze(a, axes)


def _widened(a: Traced) -> Traced:
    """16-bit floats are added up in 32 bits."""
    return a.astype(_FLOAT32) if scalars.is_narrow_float(a.dtype) else a


def _reduced(reduction: str, a: Traced, axes: tuple[int, ...]) -> Traced:
    return a.derive("reduce", a.ndim, reduction, axes) if axes else a


def _result_type(original: Callable[..., Any], a: Traced, dtype: Any) -> Dtype:
    return checked(original(np.ones(1, a.dtype), dtype=dtype).dtype)


def _total(
    reduction: str, a: Traced, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
) -> Traced:
    axes, result = _axes(a, axis), _result_type(np.sum, a, dtype)
    total = _reduced(reduction, _widened(a.astype(result)), axes)
    return _finished(total.astype(result), axes, keepdims)


def _extreme(reduction: str, a: Traced, axis: Any = None, *, keepdims: bool = False) -> Traced:
    axes = _axes(a, axis)
    return _finished(_reduced(reduction, a, axes), axes, keepdims)


def _truth(reduction: str, a: Traced, axis: Any = None, *, keepdims: bool = False) -> Traced:
    return _total(reduction, a, axis, BOOL, keepdims=keepdims)


def _place(reduction: str, a: Traced, axis: Any = None, *, keepdims: bool = False) -> Traced:
    """The first place of the extreme value. If any value is NaN, that one is."""
    if reduction == "min":
        a = -a if scalars.is_float(a.dtype) else ~a
    if axis is None:
        return a.ravel().largest(1, 0)[1].reshape((1,) * (a.ndim * keepdims))
    axis = normalize_axis_index(axis, a.ndim)
    return _finished(a.largest(1, axis)[1], (axis,), keepdims)


def _average(a: Traced, axes: tuple[int, ...], ddof: Any = 0) -> Traced:
    count = a.measure(lambda shape: math.prod(shape[axis] for axis in axes))
    divisor = computed(lambda n, less: float(max(n - less, 0)), count, ddof)
    average: Traced = _reduced("sum", a, axes) / divisor
    return average


def _in_floats(a: Traced, dtype: Any) -> tuple[Traced, Dtype]:
    """What a mean adds up, and the dtype of the result."""
    result = _result_type(np.mean, a, dtype)
    if not scalars.is_float(result):
        raise refusal(f"a mean or a variance with the dtype {result}")
    return _widened(a.astype(result)), result


def _mean(a: Traced, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Traced:
    axes, (values, result) = _axes(a, axis), _in_floats(a, dtype)
    return _finished(_average(values, axes).astype(result), axes, keepdims)


def _spread(
    root: bool,
    a: Traced,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    keepdims: bool = False,
) -> Traced:
    axes, (values, result) = _axes(a, axis), _in_floats(a, dtype)
    spread: Any = _average((values - _average(values, axes)) ** 2, axes, ddof)
    return _finished((np.sqrt(spread) if root else spread).astype(result), axes, keepdims)


def _cumsum(a: Traced, axis: int | None = None, dtype: Any = None) -> Traced:
    result = _result_type(np.cumsum, a, dtype)
    values = _widened((a.ravel() if axis is None or not a.ndim else a).astype(result))
    axes = (normalize_axis_index(0 if axis is None else axis, values.ndim),)
    return values.derive("scan", values.ndim, None, axes).astype(result)


_STAND_INS: dict[Any, Callable[..., Any]] = {
    np.where: _where,
    np.clip: _clip,
    np.round: _round,
    np.astype: Traced.astype,
    np.ndim: lambda a: a.ndim,
    np.shape: lambda a: a.shape,
    np.transpose: lambda a, axes=None: a.transpose(axes),
    np.reshape: lambda a, shape: a.reshape(shape),
    np.ravel: Traced.ravel,
    np.swapaxes: _swapaxes,
    np.moveaxis: _moveaxis,
    np.expand_dims: _expand_dims,
    np.squeeze: _squeeze,
    np.sum: partial(_total, "sum"),
    np.prod: partial(_total, "prod"),
    np.any: partial(_truth, "sum"),
    np.all: partial(_truth, "prod"),
    **dict.fromkeys((np.min, np.amin), partial(_extreme, "min")),
    **dict.fromkeys((np.max, np.amax), partial(_extreme, "max")),
    np.argmin: partial(_place, "min"),
    np.argmax: partial(_place, "max"),
    np.mean: _mean,
    np.var: partial(_spread, False),
    np.std: partial(_spread, True),
    np.cumsum: _cumsum,
}
for _original, _function in _STAND_INS.items():
    _register(_original, _function)
