"""Converts a value to one element of a dtype. What NumPy would silently cut or wrap is refused."""

import math
import warnings
from datetime import timedelta
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._errors import outside_aioze
from .region import BufferBase

_REGISTERED = 2  # `dtype.isbuiltin` of another library's type, such as bfloat16 or int4
# NumPy converts a timedelta to microseconds, which wrap soon after this many days.
_MOST_DAYS = 10**8


def as_element(value: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """The value as an array with no dimensions. Only a floating-point type rounds silently."""
    element = np.zeros((), dtype)
    if isinstance(value, np.ndarray | np.generic) and not value.ndim:
        if value.dtype == dtype:
            element[()] = value
            return element
        if _is_numeric(value.dtype):
            value = value.item()
    if _is_numeric(dtype):
        _store_number(element, value)
    elif dtype.kind in "mM":
        if isinstance(value, timedelta) and abs(value.days) > _MOST_DAYS:
            value = np.timedelta64(value // timedelta(milliseconds=1), "ms")
        try:
            element[()] = value
            _check_time(element, value)
        except OverflowError:  # A newer NumPy notices some of these itself, and names no value.
            raise OverflowError(f"{value} does not fit {dtype}") from None
    elif dtype.names is not None:
        _check_fields(value, dtype)
        _store(element, value)
    else:
        _store_text(element, value)
    return element


def _is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" or (
        dtype.isbuiltin == _REGISTERED and hasattr(dtype.type, "__float__")
    )


def _store(element: NDArray[Any], value: Any) -> None:
    """Assign as NumPy does, but raise `OverflowError` where a float would become infinite."""
    try:
        with np.errstate(over="raise"):
            element[()] = value
    except FloatingPointError:
        raise OverflowError(f"{value} does not fit {element.dtype}") from None


def _warn_of_change(value: Any, element: NDArray[Any]) -> None:
    message = f"{value} becomes {element} as {element.dtype}"
    warnings.warn(message, RuntimeWarning, stacklevel=outside_aioze())


def _store_number(element: NDArray[Any], value: Any) -> None:
    """Assign to a numeric element. Refuse a sequence, and a fraction for an integer type."""
    dtype = element.dtype
    if type(value) not in (int, float):
        has_axes = getattr(value, "ndim", None) and not isinstance(value, BufferBase)
        if isinstance(value, list | tuple | range) or has_axes:
            raise ValueError("fill takes one value, not a sequence; memcpy copies many")
        if not hasattr(value, "__float__") and not isinstance(value, complex):
            raise TypeError(f"cannot fill {dtype} with {type(value).__name__}")
    is_registered = dtype.isbuiltin == _REGISTERED
    is_integral = isinstance(element.item(), int) if is_registered else dtype.kind in "iu"
    if is_integral and not isinstance(value, complex) and value % 1 != 0:
        raise TypeError(f"cannot fill {dtype} with {value}, which is not a whole number")
    _store(element, value)
    if is_registered:  # NumPy does not check the range of another library's type.
        fits = element.item() == value if is_integral else _is_rounded(element, value)
        if not fits:
            raise OverflowError(f"{value} does not fit {dtype}")
    if dtype.kind == "b" and value not in (0, 1):
        _warn_of_change(value, element)


def _is_rounded(element: NDArray[Any], value: Any) -> bool:
    """Whether a small floating-point type holds the value, but for rounding.

    Such a type may lack infinity and NaN, and then gives its largest number for what is beyond it.
    """
    stored, wanted = complex(element.item()), complex(value)
    for got, asked in (stored.real, wanted.real), (stored.imag, wanted.imag):
        if math.isnan(asked) != math.isnan(got) or math.isinf(asked) != math.isinf(got):
            return False
    if element.itemsize > 1 or not math.isfinite(stored.real):
        return True
    with np.errstate(invalid="ignore"):
        all_values = np.arange(256, dtype=np.uint8).view(element.dtype).astype(np.float64)
    second_largest, largest = np.unique(all_values[np.isfinite(all_values)])[-2:]
    return bool(abs(wanted.real) <= largest + (largest - second_largest) / 2)


def _check_time(element: NDArray[Any], value: Any) -> None:
    """Check a date or a duration that has been stored in the element.

    A finer unit has a shorter range, so a value may not fit, which raises. A coarser unit drops a
    part of the value, which warns.
    """
    kind = element.dtype.kind
    if isinstance(value, int) or (kind == "m" and isinstance(value, str | bytes)):
        return  # The value is a count in the element's own unit.
    if np.isnat(element):
        has_unit = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "mM"
        if np.isnat(np.array(value, None if has_unit else f"{kind}8[s]")):
            return
        raise OverflowError(f"{value} does not fit {element.dtype}")
    # Text and Python's own types may already wrap in the unit that NumPy picks for them.
    units = [""] if isinstance(value, np.ndarray | np.generic) else ["[s]", ""]
    for unit in units:
        given = np.array(value, f"{kind}8{unit}")
        is_finer = np.can_cast(given.dtype, element.dtype, "safe")
        if element.astype(given.dtype).astype(np.int64) == given.astype(np.int64):
            continue
        if is_finer:
            raise OverflowError(f"{value} does not fit {element.dtype}")
        _warn_of_change(value, element)
        return


def _store_text(element: NDArray[Any], value: Any) -> None:
    """Assign to an element of text or raw bytes, and refuse a value that would be cut."""
    dtype = element.dtype
    if isinstance(value, np.ndarray | np.void) and not value.ndim and value.dtype.names is None:
        value = value.item()
    if dtype.kind in "SU" and not isinstance(value, str | bytes):
        raise TypeError(f"cannot fill {dtype} with {type(value).__name__}")
    _store(element, value)
    room = dtype.itemsize // (4 if dtype.kind == "U" else 1)
    if isinstance(value, str | bytes | bytearray) and len(value) > room:
        raise ValueError(f"{value!r} does not fit {dtype}")


def _check_fields(value: Any, dtype: np.dtype[Any]) -> None:
    """Check the value of each field of a record as `as_element` does.

    A tuple or a record has a value for each field, and a single number goes to every field. NumPy
    judges anything else when it is stored.
    """
    fields = [dtype[name] for name in dtype.names or ()]
    if isinstance(value, np.ndarray | np.void) and not value.ndim and value.dtype.names:
        value = tuple(value[name] for name in value.dtype.names)
    values = (value,) * len(fields) if isinstance(value, int | float) else value
    if not isinstance(values, tuple) or len(values) != len(fields):
        return
    for given, field in zip(values, fields, strict=True):
        if isinstance(given, int | float):
            if field.base.kind not in "SU":
                as_element(given, field.base)
        elif not field.shape:
            as_element(given, field)
        elif _is_numeric(field.base) and (array := np.asarray(given)).dtype != field.base:
            for each in np.unique(array) if _is_numeric(array.dtype) else ():
                as_element(each, field.base)
