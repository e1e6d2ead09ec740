"""Numbers inside a traced function: its arguments, extents, and arithmetic on those."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from .nodes import Invocation
from .refusals import refusal

PLAIN_NUMBERS = bool, int, float, np.generic


class Number:
    """The host computes it anew in each call, by Python's own rules."""

    __slots__ = ("evaluate", "sample")

    lift: Callable[..., Any]
    """Applies a ufunc to operands of which one is an array. The tracer provides it."""

    def __init__(self, evaluate: Callable[[Invocation], Any], sample: Any) -> None:
        """`sample` is its value in the traced call, and gives its type."""
        self.evaluate, self.sample = evaluate, sample

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "__call__" and ufunc.nout == 1 and not options and all(map(is_number, inputs)):
            return computed(ufunc, *inputs)
        return Number.lift(ufunc, method, inputs, options)

    def astype(self, dtype: Any) -> Any:
        return computed(lambda value: value.astype(dtype), self)

    def _is_unknown(self, *_: object, **__: object) -> NoReturn:
        raise refusal(
            "the value of a number or an extent, which differs from call to call",
            "those may be in arithmetic and in reshape, but not in an if, an axis or a slice",
        )

    __bool__ = __index__ = __int__ = __float__ = __hash__ = __array__ = _is_unknown


def is_number(value: object) -> bool:
    return isinstance(value, (Number, *PLAIN_NUMBERS))


def sample_of(value: Any) -> Any:
    return value.sample if isinstance(value, Number) else value


def computed(function: Callable[..., Any], *operands: Any) -> Any:
    """A `Number`, or the plain result if no operand is one."""
    sample = function(*map(sample_of, operands))
    if not any(isinstance(each, Number) for each in operands):
        return sample

    def evaluate(call: Invocation) -> Any:
        value = function(*[x.evaluate(call) if isinstance(x, Number) else x for x in operands])
        if type(value) is not type(sample):  # as 2 ** n is for a negative n
            raise TypeError(
                f"a number in a fused function was {type(sample).__name__} when that was traced, "
                f"and is {type(value).__name__} now"
            )
        return value

    return Number(evaluate, sample)


def _unary(function: Callable[..., Any]) -> Callable[[Number], Any]:
    return lambda number: computed(function, number)


def _binary(function: Callable[..., Any], reflected: bool) -> Callable[[Number, Any], Any]:
    def method(number: Number, other: Any) -> Any:
        if not is_number(other):
            return NotImplemented  # An array's own method calls the ufunc.
        return computed(function, other, number) if reflected else computed(function, number, other)

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift"):
    setattr(Number, f"__r{_name}__", _binary(getattr(operator, _name), True))
    setattr(Number, f"__{_name}__", _binary(getattr(operator, _name), False))
for _name in ("and", "or", "xor"):
    setattr(Number, f"__r{_name}__", _binary(getattr(operator, f"__{_name}__"), True))
for _name in ("and", "or", "xor", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Number, f"__{_name}__", _binary(getattr(operator, f"__{_name}__"), False))
for _name in ("neg", "pos", "abs", "invert"):
    setattr(Number, f"__{_name}__", _unary(getattr(operator, _name)))


def passing_range(comparison: str, number: Any, dtype: np.dtype[Any]) -> tuple[int, int]:
    """The least and the greatest integer of the dtype that compare so with a Python number.

    For "not_equal" they are those that do not. The range of none is (1, 0).
    """
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if number != number:
        return 1, 0
    number = min(max(number, low - 1), high + 1)
    floor, ceiling = math.floor(number), math.ceil(number)
    least, greatest = {
        "less": (low, ceiling - 1),
        "less_equal": (low, floor),
        "greater": (floor + 1, high),
        "greater_equal": (ceiling, high),
    }.get(comparison, (ceiling, floor))
    least, greatest = max(least, low), min(greatest, high)
    return (least, greatest) if least <= greatest else (1, 0)
