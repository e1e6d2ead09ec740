"""Runs a function on stand-ins for its arrays, and keeps what it does to them as nodes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

from . import scalars
from .nodes import Invocation, Node
from .numbers import Number, computed, is_number, passing_range, sample_of
from .plain import MOST_K
from .refusals import refusal
from .scalars import Dtype

MOST_DIMENSIONS = 8
MOST_DEPTH = 200
BOOL, INT64 = np.dtype(np.bool_), np.dtype(np.int64)
_MIRRORED = {"less": "greater", "less_equal": "greater_equal"}
_MIRRORED |= {after: before for before, after in _MIRRORED.items()}

FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}
"""What stands in for each of NumPy's functions. `functions.py` fills it."""

_tracing: ContextVar[Trace] = ContextVar("the trace that is being made")


class Trace:
    """A function as it ran for one combination of dtypes and ranks."""

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        """An argument is a number, or else has a `shape` and a `dtype`."""
        self.inputs: list[Node] = []
        """The arrays among the arguments, and then the `constants`."""
        self.constants: list[NDArray[Any]] = []
        """Copies of the arrays that the function read from outside its arguments."""
        self.lengths: dict[Node, int] = {}
        """What `len` gave. That has to be a plain int, so the trace holds only for these."""
        self.has_reshape = self.has_views = False
        self.call = Invocation(arguments, {})
        self.depths: dict[Node, int] = {}
        self._copied: dict[object, Traced] = {}
        token = _tracing.set(self)
        try:
            result = function(*map(self._stand_in, range(len(arguments)), arguments))
            self.gives_tuple = isinstance(result, tuple)
            if result is None or (self.gives_tuple and not result):
                raise TypeError(f"a fused function returns one or more arrays, not {result}")
            self.results = [
                traced(each).node for each in (result if self.gives_tuple else [result])
            ]
        finally:
            _tracing.reset(token)
            del self.call, self.depths, self._copied

    def _stand_in(self, at: int, argument: Any) -> Any:
        if is_number(argument):
            return Number(lambda call: call.arguments[at], argument)
        return self._input(argument)

    def _input(self, array: Any) -> Traced:
        node = Node("input", (), checked(array.dtype), len(array.shape), len(self.inputs))
        self.inputs.append(node)
        self.call.shapes[node] = array.shape
        return Traced(node)

    def constant(self, value: Any) -> Traced:
        array = np.array(value, order="C")
        key = array.dtype, array.shape, array.tobytes()  # The function may change it in between.
        if key not in self._copied:
            self._copied[key] = self._input(array)
            self.constants.append(array)
        return self._copied[key]


def _current() -> Trace:
    trace = _tracing.get(None)
    if trace is None:
        raise refusal("its arrays after it has returned")
    return trace


def checked(dtype: Any) -> Dtype:
    element: Dtype = np.dtype(dtype)
    if not scalars.is_supported(element):
        raise refusal(f"the dtype {element}", "it takes bool, integers and floats of 16 to 64 bits")
    return element if element.isnative else element.newbyteorder("=")


def traced(value: Any, dtype: Dtype | None = None) -> Traced:
    """Anything that may be an operand, as an array of the dtype."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if is_number(value):
        sample = sample_of(value)
        own = dtype if dtype is not None and not isinstance(sample, np.generic) else None
        own = checked(np.asarray(sample).dtype if own is None else own)
        detail = value if isinstance(value, Number) else np.array(value, own)
        value = Traced(Node("number", (), own, 0, detail))
    elif isinstance(value, np.ndarray | list | tuple):
        value = _current().constant(value)
    elif not isinstance(value, Traced):
        raise refusal(f"a {type(value).__name__} as an array")
    array: Traced = value
    return array if dtype is None else array.astype(dtype)


def mapped(expression: str, dtype: Dtype, *operands: Traced) -> Traced:
    nodes = tuple(each.node for each in operands)
    return Traced(Node("map", nodes, dtype, max(each.ndim for each in nodes), expression))


def promoting_as(value: Any) -> Any:
    """A dtype, or a Python number, which adapts to the other operands."""
    return sample_of(value) if _is_weak(value) else traced(value).dtype


def _is_weak(value: Any) -> bool:
    return type(sample_of(value)) in (int, float)


def _compared(comparison: str, array: Traced, number: Any) -> Traced:
    """Integers against a Python number, which need not fit them. This takes no doubles."""

    def end(which: int) -> Traced:
        bound = computed(lambda n: passing_range(comparison, n, array.dtype)[which], number)
        return traced(bound, array.dtype)

    within = "({0} >= {1}) & ({0} <= {2})"
    expression = f"!({within})" if comparison == "not_equal" else within
    return mapped(expression, BOOL, array, end(0), end(1))


def _exponent(number: Any) -> Any:
    if number < 0:
        raise ValueError("integers to negative integer powers are not allowed")
    return number


def apply_ufunc(
    ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: dict[str, Any]
) -> Any:
    name = ufunc.__name__
    if method != "__call__":
        raise refusal(f"np.{name}.{method}")
    if "out" in options:
        raise refusal(f"{name} in place", "write y = y + x, not y += x")
    if options:
        raise refusal(f"np.{name} with {', '.join(options)}=")
    if ufunc is np.divmod:
        return np.floor_divide(*inputs), np.remainder(*inputs)
    if ufunc.signature or ufunc.nout != 1:
        raise refusal(f"np.{name}", "give that work to another library, through enqueue")
    inputs = [each if _is_weak(each) else traced(each) for each in inputs]
    if name in scalars.COMPARISONS:
        for comparison, (array, number) in (
            (name, inputs),
            (_MIRRORED.get(name, name), inputs[::-1]),
        ):
            if _is_weak(number) and not _is_weak(array) and not scalars.is_float(array.dtype):
                return _compared(comparison, array, number)
    kinds = [type(sample_of(each)) if _is_weak(each) else each.dtype for each in inputs]
    *dtypes, result = map(checked, ufunc.resolve_dtypes((*kinds, None)))
    expression = scalars.expression(name, tuple(dtypes))
    if expression is None:
        raise refusal(f"np.{name} on {dtypes[0]}")
    if name == "power" and result.kind == "i" and is_number(inputs[1]):
        inputs = [inputs[0], computed(_exponent, inputs[1])]
    return mapped(expression, result, *map(traced, inputs, dtypes))


Number.lift = staticmethod(apply_ufunc)


def _method(function: Any) -> Callable[..., Any]:
    return lambda *args, **options: function(*args, **options)


class Traced(NDArrayOperatorsMixin):
    """An array inside a function that is being traced."""

    __slots__ = ("node",)

    def __init__(self, node: Node) -> None:
        depths = _current().depths
        if any(each not in depths for each in node.operands):
            raise refusal("an array that another call of a fused function left behind")
        depths[node] = 1 + max((depths[each] for each in node.operands), default=0)
        if depths[node] > MOST_DEPTH:
            raise refusal(f"more than {MOST_DEPTH} operations in a row")
        if node.ndim > MOST_DIMENSIONS:
            raise refusal(f"more than {MOST_DIMENSIONS} dimensions")
        self.node = node

    def derive(
        self, kind: str, ndim: int, detail: Any = None, axes: tuple[int, ...] = ()
    ) -> Traced:
        """A node of the same dtype, with this one as its operand."""
        trace = _current()
        trace.has_views = True
        trace.has_reshape |= kind == "reshape" and any(type(n) is Number for n in detail)
        return Traced(Node(kind, (self.node,), self.dtype, ndim, detail, axes))

    @property
    def dtype(self) -> Dtype:
        return self.node.dtype

    @property
    def ndim(self) -> int:
        return self.node.ndim

    def measure(self, of_shape: Callable[[tuple[int, ...]], int]) -> Number:
        node = self.node
        return Number(
            lambda call: of_shape(call.shape(node)), of_shape(_current().call.shape(node))
        )

    @property
    def shape(self) -> tuple[Number, ...]:
        return tuple(self.measure(operator.itemgetter(axis)) for axis in range(self.ndim))

    @property
    def size(self) -> Number:
        return self.measure(math.prod)

    def __len__(self) -> int:
        if not self.ndim:
            raise refusal("len() of an array with no dimensions")
        trace = _current()
        length = trace.lengths[self.node] = trace.call.shape(self.node)[0]
        return length

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return apply_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function not in FUNCTIONS:
            raise refusal(
                f"np.{function.__name__}", "use aioze.bincount" * (function is np.bincount)
            )
        return FUNCTIONS[function](*args, **options)

    def __pow__(self, exponent: Any) -> Any:
        # NumPy's arrays take the same short cuts.
        if type(exponent) is int and exponent == 2:
            return np.square(self)
        if type(exponent) is float and exponent == 0.5 and self.dtype.kind == "f":
            return np.sqrt(self)
        return np.power(self, exponent)

    def astype(self, dtype: Any, *, copy: bool = True) -> Traced:
        target = checked(dtype)
        if target == self.dtype:
            return self
        return mapped(scalars.conversion(self.dtype, target), target, self)

    def copy(self) -> Traced:
        return self

    def transpose(self, *axes: Any) -> Traced:
        given = axes[0] if len(axes) == 1 else axes or None
        order = range(self.ndim)[::-1] if given is None else normalize_axis_tuple(given, self.ndim)
        if len(order) != self.ndim:
            raise ValueError(f"the axes {given} do not match an array of {self.ndim} dimensions")
        return self.derive("transpose", self.ndim, tuple(order))

    @property
    def T(self) -> Traced:
        return self.transpose()

    def reshape(self, *shape: Any, order: str = "C") -> Traced:
        if order != "C":
            raise refusal(f"reshape with order={order!r}")
        given = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
        for each in given:
            operator.index(sample_of(each))
        extents = tuple(n if isinstance(n, Number) else operator.index(n) for n in given)
        return self.derive("reshape", len(extents), extents)

    def ravel(self) -> Traced:
        return self.reshape(-1)

    flatten = ravel

    def __getitem__(self, index: Any) -> Traced:
        keys = tuple(map(_basic_key, index if isinstance(index, tuple) else (index,)))
        taken = sum(key is not None and key is not ... for key in keys)
        if taken > self.ndim:
            raise IndexError(f"too many indices for an array of {self.ndim} dimensions")
        ndim = self.ndim + keys.count(None) - sum(isinstance(key, int) for key in keys)
        return self.derive("index", ndim, keys)

    def _top_k(self, k: int) -> tuple[Traced, Traced]:
        if k > MOST_K:
            raise refusal(f"top_k with a k over {MOST_K}", "sort with another library")
        return self.largest(k, self.ndim - 1)

    def largest(self, k: int, axis: int) -> tuple[Traced, Traced]:
        top = self.derive("top", self.ndim, k, (axis,))
        return top, Traced(Node("places", (top.node,), INT64, self.ndim))

    def _bincount(self, length: int) -> Traced:
        _current().has_views = True
        return Traced(Node("bincount", (self.node,), INT64, 1, length, tuple(range(self.ndim))))

    sum, prod, mean, var, std = map(_method, (np.sum, np.prod, np.mean, np.var, np.std))
    min, max, argmin, argmax = map(_method, (np.min, np.max, np.argmin, np.argmax))
    any, all, cumsum, round = map(_method, (np.any, np.all, np.cumsum, np.round))
    swapaxes, squeeze = map(_method, (np.swapaxes, np.squeeze))

    def clip(self, min: Any = None, max: Any = None) -> Any:
        return np.clip(self, min, max)

    def __bool__(self) -> NoReturn:
        raise refusal("the truth of an array, as in an if", "np.where chooses for each element")

    def _has_no_values(self, *args: object, **options: object) -> NoReturn:
        raise refusal("the values of an array in Python or in plain NumPy")

    __array__ = __float__ = __int__ = __index__ = __contains__ = _has_no_values

    def __iter__(self) -> NoReturn:
        raise refusal("iteration over an array", "take its parts by index")

    def __setitem__(self, index: object, value: object) -> NoReturn:
        raise refusal("assignment to elements", "np.where chooses for each element")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an array has no attribute {name!r}")
        raise refusal(f"the method or attribute {name}")


def _basic_key(key: Any) -> Any:
    if key is None or key is ...:
        return key
    if isinstance(key, slice):
        bounds = key.start, key.stop, key.step
        return slice(*(each if each is None else operator.index(each) for each in bounds))
    if isinstance(key, Traced | np.ndarray | list | bool | np.bool_):
        raise refusal("indexing by an array or a mask")
    return operator.index(key)
