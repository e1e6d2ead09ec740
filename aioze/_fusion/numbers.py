"""The numbers inside a traced function: its arguments, extents, and arithmetic on those."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .nodes import Invocation
from .refusals import refusal

PLAIN_NUMBERS = bool, int, float, np.generic


class Number:
    """Stands in for a number that may differ from call to call, though its type may not.

    The host computes it anew in each call, by Python's own rules, and passes it to the kernels.
    """

    __slots__ = ("evaluate", "sample")

    apply_to_arrays: Callable[..., Any]
    """Traces a ufunc that has an array among its operands. The tracer, a layer above, sets it."""

    def __init__(self, evaluate: Callable[[Invocation], Any], sample: Any) -> None:
        self.evaluate = evaluate
        self.sample = sample
        """Its value in the call that was traced, which gives its type."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "__call__" and ufunc.nout == 1 and not options and all(map(is_number, inputs)):
            return number_from(ufunc, *inputs)
        return Number.apply_to_arrays(ufunc, method, inputs, options)

    def astype(self, dtype: Any) -> Any:
        return number_from(lambda value: value.astype(dtype), self)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise refusal(
            "the value of a number or an extent, which differs from call to call",
            "give it only to operators, ufuncs and reshape, and write a constant in an if, an "
            "axis, a slice or any other function",
        )

    __bool__ = __index__ = __int__ = __float__ = __hash__ = __array__ = _refuse
    __round__ = __divmod__ = __rdivmod__ = _refuse


def is_number(value: object) -> bool:
    return isinstance(value, (Number, *PLAIN_NUMBERS))


def constant_axes(axes: Any, ndim: int) -> tuple[int, ...]:
    """Return an axis, or several, counted from zero. A `Number` is refused, with advice."""
    if isinstance(axes, Number):
        axes._refuse()  # NumPy would catch that refusal, and then try to iterate the number.
    return normalize_axis_tuple(axes, ndim)


def sample_of(value: Any) -> Any:
    return value.sample if isinstance(value, Number) else value


def evaluated(value: Any, invocation: Invocation) -> Any:
    return value.evaluate(invocation) if isinstance(value, Number) else value


def number_from(function: Callable[..., Any], *operands: Any) -> Any:
    """The `Number` that is `function(*operands)`, or the plain result if no operand is one."""
    sample = function(*map(sample_of, operands))
    if not any(isinstance(operand, Number) for operand in operands):
        return sample

    def evaluate(invocation: Invocation) -> Any:
        value = function(*[evaluated(operand, invocation) for operand in operands])
        if type(value) is not type(sample):  # as that of 2 ** n is for a negative n
            raise TypeError(
                f"a fused function computes the {type(value).__name__} {value} where its first "
                f"call had the {type(sample).__name__} {sample}; write it so that the type stays "
                "the same, as in 2.0 ** n"
            )
        return value

    return Number(evaluate, sample)


def _operator_method(name: str, is_reflected: bool) -> Callable[..., Any]:
    function = getattr(operator, f"__{name}__")

    def method(*operands: Any) -> Any:
        if not all(map(is_number, operands)):
            return NotImplemented  # The array's own method will call the ufunc.
        return number_from(function, *(operands[::-1] if is_reflected else operands))

    return method


_ARITHMETIC = "add sub mul truediv floordiv mod pow lshift rshift and or xor"
for _name in f"{_ARITHMETIC} eq ne lt le gt ge neg pos abs invert".split():
    setattr(Number, f"__{_name}__", _operator_method(_name, is_reflected=False))
for _name in _ARITHMETIC.split():
    setattr(Number, f"__r{_name}__", _operator_method(_name, is_reflected=True))
