"""What NumPy's functions do with traced arrays. Most are written in terms of the others."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from . import scalars
from .numbers import constant_axes, is_number, number_from, sample_of
from .refusals import refusal
from .scalars import BOOL, Dtype
from .tracer import STAND_INS, Traced, as_traced, is_weak, map_expression, supported_dtype

_FLOAT32 = np.dtype(np.float32)


def _register(original: Any, function: Callable[..., Any]) -> None:
    """Make `function` the stand-in for NumPy's `original`, and refuse arguments that it lacks."""
    signature = inspect.signature(function)

    def stand_in(*args: Any, **options: Any) -> Any:
        try:
            signature.bind(*args, **options)
        except TypeError as error:
            raise refusal(f"np.{original.__name__} with these arguments", str(error)) from None
        return function(*args, **options)

    STAND_INS[original] = stand_in


# Element-wise


def _example_of(value: Any) -> Any:
    """A zero that NumPy promotes as it would the value."""
    return type(sample_of(value))() if is_weak(value) else np.zeros(1, as_traced(value).dtype)


def _where(condition: Any, x: Any, y: Any) -> Traced:
    dtype = supported_dtype(np.result_type(_example_of(x), _example_of(y)))
    operands = as_traced(condition, BOOL), as_traced(x, dtype), as_traced(y, dtype)
    return map_expression("{0} ? {1} : {2}", dtype, *operands)


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low = min if a_min is None else a_min
    high = max if a_max is None else a_max
    a = as_traced(a)
    examples = (None if bound is None else _example_of(bound) for bound in (low, high))
    result = a.astype(np.clip(_example_of(a), *examples).dtype)
    for bound, ufunc in (low, np.maximum), (high, np.minimum):
        if bound is None:
            continue
        if result.dtype.kind in "iu" and type(sample_of(bound)) is int:
            # NumPy's clip ignores a bound that the dtype cannot pass, where its ufuncs raise.
            bound = number_from(partial(_clamp_bound, result.dtype, ufunc is np.maximum), bound)
        result = ufunc(result, bound if is_number(bound) else as_traced(bound, result.dtype))
    return result


def _clamp_bound(dtype: Dtype, is_lower: bool, bound: int) -> int:
    return max(bound, np.iinfo(dtype).min) if is_lower else min(bound, np.iinfo(dtype).max)


def _round(a: Traced, decimals: int = 0) -> Any:
    if decimals != 0:
        raise refusal(f"round with decimals={decimals}", "scale, round and scale back")
    return a if a.dtype.kind in "iu" else np.rint(a)


# Layout


def _swapaxes(a: Traced, axis1: int, axis2: int) -> Traced:
    order = list(range(a.ndim))
    first, second = normalize_axis_index(axis1, a.ndim), normalize_axis_index(axis2, a.ndim)
    order[first], order[second] = second, first
    return a.transpose(order)


def _moveaxis(a: Traced, source: Any, destination: Any) -> Traced:
    # In an empty array whose extents are the numbers of its axes, the new shape is the new order.
    return a.transpose(np.moveaxis(np.empty(range(a.ndim), bool), source, destination).shape)


def _expand_dims(a: Traced, axis: Any) -> Traced:
    # In an array whose extents are all zero, the new axes are those of extent one.
    extents = np.expand_dims(np.empty((0,) * a.ndim), axis).shape
    return a[tuple(None if extent else slice(None) for extent in extents)]


def _squeeze(a: Traced, axis: Any) -> Traced:
    axes = _axes(a, axis)
    return a.derive("squeeze", a.ndim - len(axes), None, axes)


# Reductions


def _axes(a: Traced, axis: Any) -> tuple[int, ...]:
    return tuple(range(a.ndim) if axis is None else sorted(constant_axes(axis, a.ndim)))


def _drop_axes(a: Traced, axes: tuple[int, ...], keepdims: bool) -> Traced:
    return a if keepdims else _squeeze(a, axes)


def _widened(a: Traced) -> Traced:
    """Convert 16-bit floats to 32 bits, in which they are added up."""
    return a.astype(_FLOAT32) if scalars.is_narrow_float(a.dtype) else a


def _reduced(reduction: str, a: Traced, axes: tuple[int, ...]) -> Traced:
    return a.derive("reduce", a.ndim, reduction, axes) if axes else a


def _result_type(original: Callable[..., Any], a: Traced, dtype: Any) -> Dtype:
    """The dtype that NumPy's own function would return."""
    return supported_dtype(original(np.ones(1, a.dtype), dtype=dtype).dtype)


def _sum_or_prod(
    reduction: str, a: Traced, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
) -> Traced:
    axes = _axes(a, axis)
    result = _result_type(np.sum, a, dtype)
    total = _reduced(reduction, _widened(a.astype(result)), axes)
    return _drop_axes(total.astype(result), axes, keepdims)


def _min_or_max(reduction: str, a: Traced, axis: Any = None, *, keepdims: bool = False) -> Traced:
    axes = _axes(a, axis)
    return _drop_axes(_reduced(reduction, a, axes), axes, keepdims)


def _any_or_all(reduction: str, a: Traced, axis: Any = None, *, keepdims: bool = False) -> Traced:
    return _sum_or_prod(reduction, a, axis, BOOL, keepdims=keepdims)


def _arg_extreme(reduction: str, a: Traced, axis: Any = None, *, keepdims: bool = False) -> Traced:
    """The index of the first smallest or largest value, or of the first NaN if there is one."""
    if reduction == "min":  # Reverse the order. Unlike -, ~ cannot overflow.
        a = -a if scalars.is_float(a.dtype) else ~a
    if axis is None:
        _, index = a.ravel().largest(1, axis=0)
        return index.reshape((1,) * a.ndim if keepdims else ())
    axis = normalize_axis_index(axis, a.ndim)
    _, indices = a.largest(1, axis)
    return _drop_axes(indices, (axis,), keepdims)


def _average(a: Traced, axes: tuple[int, ...], ddof: Any = 0) -> Traced:
    count = a.measure(lambda shape: math.prod(shape[axis] for axis in axes))
    divisor = number_from(lambda n, less: float(max(n - less, 0)), count, ddof)
    average: Traced = _reduced("sum", a, axes) / divisor
    return average


def _in_floats(a: Traced, dtype: Any) -> tuple[Traced, Dtype]:
    """Return the values as the floats that a mean adds up, and the dtype of its result."""
    result = _result_type(np.mean, a, dtype)
    if not scalars.is_float(result):
        raise refusal(f"a mean or a variance with the dtype {result}", "give a float dtype")
    return _widened(a.astype(result)), result


def _mean(a: Traced, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Traced:
    axes = _axes(a, axis)
    values, result = _in_floats(a, dtype)
    return _drop_axes(_average(values, axes).astype(result), axes, keepdims)


def _var_or_std(
    takes_root: bool,
    a: Traced,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    keepdims: bool = False,
) -> Traced:
    axes = _axes(a, axis)
    values, result = _in_floats(a, dtype)
    variance: Any = _average((values - _average(values, axes)) ** 2, axes, ddof)
    spread = np.sqrt(variance) if takes_root else variance
    return _drop_axes(spread.astype(result), axes, keepdims)


def _cumsum(a: Traced, axis: int | None = None, dtype: Any = None) -> Traced:
    result = _result_type(np.cumsum, a, dtype)
    values = _widened((a.ravel() if axis is None or not a.ndim else a).astype(result))
    axes = (normalize_axis_index(0 if axis is None else axis, values.ndim),)
    return values.derive("scan", values.ndim, None, axes).astype(result)


_BY_ORIGINAL: dict[Any, Callable[..., Any]] = {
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
    np.sum: partial(_sum_or_prod, "sum"),
    np.prod: partial(_sum_or_prod, "prod"),
    np.any: partial(_any_or_all, "sum"),
    np.all: partial(_any_or_all, "prod"),
    **dict.fromkeys((np.min, np.amin), partial(_min_or_max, "min")),
    **dict.fromkeys((np.max, np.amax), partial(_min_or_max, "max")),
    np.argmin: partial(_arg_extreme, "min"),
    np.argmax: partial(_arg_extreme, "max"),
    np.mean: _mean,
    np.var: partial(_var_or_std, False),
    np.std: partial(_var_or_std, True),
    np.cumsum: _cumsum,
}
for _original, _function in _BY_ORIGINAL.items():
    _register(_original, _function)
