"""Runs a function on stand-ins for its arrays, and keeps what it does to them as nodes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

from .._memory.host import address_of
from .._memory.region import Region, Shape
from . import scalars
from .nodes import ArrayNode, Invocation
from .numbers import Number, constant_axes, is_number, number_from, sample_of
from .plain import MOST_K
from .refusals import leftover_refusal, refusal
from .scalars import BOOL, INT64, Dtype

_MOST_DIMENSIONS = 8
_MOST_DEPTH = 200  # The later stages recurse along a chain of operations.
_MIRRORED = {"less": "greater", "less_equal": "greater_equal"}
_MIRRORED |= {after: before for before, after in _MIRRORED.items()}
"""The comparison that gives the same answer with its operands swapped."""

STAND_INS: dict[Callable[..., Any], Callable[..., Any]] = {}
"""What is called in place of each of NumPy's functions. `stand_ins.py` fills it."""

_tracing: ContextVar[FunctionTrace] = ContextVar("the trace that is being made")


class FunctionTrace:
    """What a function computes from arguments of given dtypes and ranks. It never changes."""

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        """Run the function. Each argument is a number, or a `Region` that describes an array."""
        self.key = object()
        """Tells this trace's stand-ins for numbers from those of any other trace."""
        self.inputs: list[ArrayNode] = []
        """The arrays among the arguments, and then the constants."""
        self._constants: list[NDArray[Any]] = []
        """Copies of the arrays that the function read from outside its arguments."""
        self.lengths: dict[ArrayNode, int] = {}
        """What `len` returned. That has to be a plain int, so the trace holds only for these."""
        # These three exist only while the function runs.
        self._sample = Invocation(self.key, arguments, {})
        self._depths: dict[ArrayNode, int] = {}
        """For every node so far, the longest chain of operations that ends in it."""
        self._constants_by_content: dict[object, Traced] = {}
        token = _tracing.set(self)
        try:
            returned = function(*map(self._stand_in, range(len(arguments)), arguments))
            self.gives_tuple = isinstance(returned, tuple)
            results = returned if self.gives_tuple and returned else [returned]
            self.results = [self._result_node(result) for result in results]
        finally:
            _tracing.reset(token)
        self.is_element_wise = all(node.kind in ("input", "number", "map") for node in self._depths)
        self.numbers_decide_shapes = any(
            node.kind == "reshape" and Number in map(type, node.detail) for node in self._depths
        )
        del self._sample, self._depths, self._constants_by_content

    def constant_regions(self) -> list[Region]:
        return [Region(address_of(x), x.shape, None, x.dtype) for x in self._constants]

    def input_regions(self, arguments: Sequence[Any]) -> list[Region]:
        return [*(x for x in arguments if type(x) is Region), *self.constant_regions()]

    def invocation(self, arguments: Sequence[Any]) -> Invocation:
        shapes = (region.shape for region in self.input_regions(arguments))
        return Invocation(self.key, arguments, dict(zip(self.inputs, shapes, strict=True)))

    def holds_for(self, arguments: Sequence[Any]) -> bool:
        """Whether `len` would return with these arguments what it did when it was traced."""
        invocation = self.invocation(arguments)
        return all(invocation.shape(node)[0] == length for node, length in self.lengths.items())

    # While the function runs

    def _stand_in(self, position: int, argument: Any) -> Any:
        if is_number(argument):
            key = self.key
            return Number(lambda invocation: invocation.argument(key, position), argument)
        return self._add_input(argument)

    def _add_input(self, array: Region | NDArray[Any]) -> Traced:
        node = ArrayNode("input", (), supported_dtype(array.dtype), len(array.shape))
        self.inputs.append(node)
        self._sample.shapes[node] = array.shape
        return Traced(node)

    def add_constant(self, value: Any) -> Traced:
        array = np.array(value, order="C")
        # Its identity would not do, as the function may change an array between two uses.
        content = array.dtype, array.shape, array.tobytes()
        if content not in self._constants_by_content:
            self._constants_by_content[content] = self._add_input(array)
            self._constants.append(array)
        return self._constants_by_content[content]

    def add_node(self, node: ArrayNode) -> None:
        depth = 1 + max(map(self._depth_of, node.operands), default=0)
        if depth > _MOST_DEPTH:
            raise refusal(f"more than {_MOST_DEPTH} operations in a row", "split the function")
        if node.ndim > _MOST_DIMENSIONS:
            raise refusal(
                f"an array of {node.ndim} dimensions",
                f"reshape it to at most {_MOST_DIMENSIONS}",
            )
        self._depths[node] = depth

    def _depth_of(self, node: ArrayNode) -> int:
        if node not in self._depths:
            raise leftover_refusal()
        return self._depths[node]

    def sample_shape(self, node: ArrayNode) -> Shape:
        """The node's shape in the call that is being traced."""
        return self._sample.shape(node)

    def _result_node(self, result: Any) -> ArrayNode:
        if isinstance(result, list | tuple):  # A sequence of plain numbers is a constant array.
            is_array = result != () and not any(isinstance(x, Traced | Number) for x in result)
        else:
            is_array = isinstance(result, Traced | np.ndarray) or is_number(result)
        if not is_array:
            wrong = repr(result) if result is None or result == () else type(result).__name__
            raise TypeError(
                f"a fused function returns an array or one flat tuple of arrays, not {wrong}"
            )
        node = as_traced(result).node
        self._depth_of(node)  # This refuses a node of another trace.
        return node


def _current_trace() -> FunctionTrace:
    trace = _tracing.get(None)
    if trace is None:
        raise leftover_refusal()
    return trace


def supported_dtype(dtype: Any) -> Dtype:
    """Return the dtype in native byte order, or refuse it if kernels cannot compute in it."""
    element: Dtype = np.dtype(dtype)
    if not scalars.is_supported(element):
        raise refusal(f"the dtype {element}", "it takes bool, integers and floats of 16 to 64 bits")
    return element if element.isnative else element.newbyteorder("=")


def as_traced(value: Any, dtype: Dtype | None = None) -> Traced:
    """Convert any operand to a traced array, and to the dtype if one is given."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if isinstance(value, Traced):
        array = value
    elif is_number(value):
        array = _trace_number(value, dtype)
    elif isinstance(value, np.ndarray | list | tuple):
        array = _current_trace().add_constant(value)
    else:
        raise refusal(
            f"a value of type {type(value).__name__} as an operand",
            "use a real number or a NumPy array, and pass a buffer to apply as an input",
        )
    return array if dtype is None else array.astype(dtype)


def _trace_number(number: Any, dtype: Dtype | None) -> Traced:
    """A node for the number. The host converts a Python number to the dtype, if one is given."""
    sample = sample_of(number)
    if dtype is None or isinstance(sample, np.generic):
        dtype = np.asarray(sample).dtype
    dtype = supported_dtype(dtype)
    detail = number if isinstance(number, Number) else np.array(number, dtype)
    return Traced(ArrayNode("number", (), dtype, 0, detail))


def map_expression(expression: str, dtype: Dtype, *operands: Traced) -> Traced:
    """Apply a C expression to each element. In it, {0}, {1} and so on are the operands."""
    nodes = tuple(operand.node for operand in operands)
    return Traced(ArrayNode("map", nodes, dtype, max(node.ndim for node in nodes), expression))


def is_weak(value: Any) -> bool:
    """Whether it is a Python int or float, which NumPy adapts to the other operands' dtype."""
    return type(sample_of(value)) in (int, float)


def _compare_with_number(comparison: str, integers: Traced, number: Any) -> Traced:
    """Compare integers with a Python number, which need not fit their dtype.

    The host finds the range of the integers that pass, so the kernel needs no doubles.
    """
    dtype = integers.dtype
    least = number_from(lambda n: scalars.passing_range(comparison, n, dtype)[0], number)
    greatest = number_from(lambda n: scalars.passing_range(comparison, n, dtype)[1], number)
    within = "({0} >= {1}) & ({0} <= {2})"
    expression = f"!({within})" if comparison == "not_equal" else within
    bounds = as_traced(least, dtype), as_traced(greatest, dtype)
    return map_expression(expression, BOOL, integers, *bounds)


def _checked_exponent(number: Any) -> Any:
    if number < 0:
        raise ValueError(
            f"integers to negative integer powers are not allowed, and this power is {number}; "
            "convert them to floats first"
        )
    return number


def _trace_ufunc(
    ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: dict[str, Any]
) -> Any:
    name = ufunc.__name__
    if method != "__call__":
        raise refusal(f"np.{name}.{method}", "it has sum, prod, min, max, any, all and cumsum")
    if "out" in options:
        raise refusal(f"np.{name} in place", "write y = y + x, not y += x or out=y")
    if options:
        raise refusal(f"np.{name} with {'=, '.join(options)}=", "use astype or np.where instead")
    if ufunc is np.divmod:
        return np.floor_divide(*inputs), np.remainder(*inputs)
    if ufunc.signature or ufunc.nout != 1:
        raise refusal(f"np.{name}", "give that work to another library, through enqueue")
    inputs = [x if is_weak(x) else as_traced(x) for x in inputs]
    if name in scalars.COMPARISONS:
        left, right = inputs
        if is_weak(left):
            left, right = right, left
        if is_weak(right) and not is_weak(left) and not scalars.is_float(left.dtype):
            comparison = name if left is inputs[0] else _MIRRORED.get(name, name)
            return _compare_with_number(comparison, left, right)
    input_types = [type(sample_of(x)) if is_weak(x) else x.dtype for x in inputs]
    *dtypes, result = map(supported_dtype, ufunc.resolve_dtypes((*input_types, None)))
    expression = scalars.ufunc_expression(name, tuple(dtypes))
    if expression is None:
        raise refusal(f"np.{name} on {dtypes[0]}")
    if name == "power" and result.kind == "i" and is_number(inputs[1]):
        inputs = [inputs[0], number_from(_checked_exponent, inputs[1])]
    return map_expression(expression, result, *map(as_traced, inputs, dtypes))


Number.apply_to_arrays = staticmethod(_trace_ufunc)


def _method(function: Any) -> Callable[..., Any]:
    """Wrap a function of NumPy's so that it binds `self`, as a method does."""
    return lambda *args, **options: function(*args, **options)


class Traced(NDArrayOperatorsMixin):
    """Stands in for an array while a function is traced. Each operation on it adds a node."""

    __slots__ = ("node",)

    def __init__(self, node: ArrayNode) -> None:
        _current_trace().add_node(node)
        self.node = node

    def derive(
        self, kind: str, ndim: int, detail: Any = None, axes: tuple[int, ...] = ()
    ) -> Traced:
        """An array of the same dtype, whose node has this one as its operand."""
        return Traced(ArrayNode(kind, (self.node,), self.dtype, ndim, detail, axes))

    @property
    def dtype(self) -> Dtype:
        return self.node.dtype

    @property
    def ndim(self) -> int:
        return self.node.ndim

    def measure(self, of_shape: Callable[[Shape], int]) -> Number:
        """The number that a function gives for the array's shape."""
        node = self.node
        sample = of_shape(_current_trace().sample_shape(node))
        return Number(lambda invocation: of_shape(invocation.shape(node)), sample)

    @property
    def shape(self) -> tuple[Number, ...]:
        return tuple(self.measure(operator.itemgetter(axis)) for axis in range(self.ndim))

    @property
    def size(self) -> Number:
        return self.measure(math.prod)

    def __len__(self) -> int:
        if not self.ndim:
            raise refusal("len() of an array with no dimensions", "its size is 1")
        trace = _current_trace()
        length = trace.lengths[self.node] = trace.sample_shape(self.node)[0]
        return length

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return _trace_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function is np.bincount:
            raise refusal("np.bincount", "use aioze.bincount")
        if function not in STAND_INS:
            raise refusal(f"{function.__module__.replace('numpy', 'np')}.{function.__name__}")
        return STAND_INS[function](*args, **options)

    def __pow__(self, exponent: Any) -> Any:
        # NumPy's arrays take the same short cuts.
        if type(exponent) is int and exponent == 2:
            return np.square(self)
        if type(exponent) is float and exponent == 0.5 and self.dtype.kind == "f":
            return np.sqrt(self)
        return np.power(self, exponent)

    def astype(self, dtype: Any, *, copy: bool = True, **options: Any) -> Traced:
        if options:
            raise refusal(f"astype with {'=, '.join(options)}=", "give only the dtype")
        target = supported_dtype(dtype)
        if target == self.dtype:
            return self
        return map_expression(scalars.conversion(self.dtype, target), target, self)

    def copy(self) -> Traced:
        return self

    def transpose(self, *axes: Any) -> Traced:
        given = axes[0] if len(axes) == 1 else axes or None
        order = range(self.ndim)[::-1] if given is None else constant_axes(given, self.ndim)
        if len(order) != self.ndim:
            raise ValueError(f"transpose takes each of the {self.ndim} axes once, not {given}")
        return self.derive("transpose", self.ndim, tuple(order))

    @property
    def T(self) -> Traced:
        return self.transpose()

    def reshape(self, *shape: Any, order: str = "C") -> Traced:
        if order != "C":
            raise refusal(f"order={order!r}", "transpose the array first")
        given = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
        for extent in given:
            operator.index(sample_of(extent))  # This refuses a `Number` that is no integer.
        extents = tuple(n if isinstance(n, Number) else operator.index(n) for n in given)
        return self.derive("reshape", len(extents), extents)

    def ravel(self, order: str = "C") -> Traced:
        return self.reshape(-1, order=order)

    flatten = ravel

    def __getitem__(self, index: Any) -> Traced:
        keys = tuple(map(_basic_key, index if isinstance(index, tuple) else (index,)))
        indexed = sum(key is not None and key is not ... for key in keys)
        if indexed > self.ndim:
            raise IndexError(f"too many indices for an array of {self.ndim} dimensions")
        ndim = self.ndim + keys.count(None) - sum(isinstance(key, int) for key in keys)
        return self.derive("index", ndim, keys)

    def _top_k(self, k: int) -> tuple[Traced, Traced]:
        """What `aioze.top_k` does with a traced array."""
        if k > MOST_K:
            raise refusal(f"top_k with k={k}", f"above {MOST_K}, sort with another library")
        return self.largest(k, self.ndim - 1)

    def largest(self, k: int, axis: int) -> tuple[Traced, Traced]:
        """The `k` largest values along the axis, and their indices."""
        top = self.derive("top", self.ndim, k, (axis,))
        return top, Traced(ArrayNode("indices", (top.node,), INT64, self.ndim))

    def _bincount(self, length: int) -> Traced:
        """What `aioze.bincount` does with a traced array."""
        axes = tuple(range(self.ndim))
        return Traced(ArrayNode("bincount", (self.node,), INT64, 1, length, axes))

    sum, prod, mean, var, std = map(_method, (np.sum, np.prod, np.mean, np.var, np.std))
    min, max, argmin, argmax = map(_method, (np.min, np.max, np.argmin, np.argmax))
    any, all, cumsum, round = map(_method, (np.any, np.all, np.cumsum, np.round))
    swapaxes, squeeze = map(_method, (np.swapaxes, np.squeeze))

    def clip(self, min: Any = None, max: Any = None) -> Any:
        return np.clip(self, min, max)

    def __bool__(self) -> NoReturn:
        raise refusal("the truth of an array, as in an if", "choose with np.where")

    def _refuse_values(self, *args: object, **options: object) -> NoReturn:
        raise refusal(
            "the values of an array in Python, which has none until the kernels have run",
            "leave out np.array and float, use np.exp for math.exp, or return the array",
        )

    __array__ = __float__ = __int__ = __index__ = __contains__ = _refuse_values

    def __round__(self, digits: object = None) -> NoReturn:
        raise refusal("Python's round", "use np.round")

    def __iter__(self) -> NoReturn:
        raise refusal("iteration over an array", "take its parts by index")

    def __setitem__(self, index: object, value: object) -> NoReturn:
        raise refusal("assignment to elements", "choose with np.where")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an array has no attribute {name!r}")
        raise refusal(f"ndarray.{name}")


def _basic_key(key: Any) -> Any:
    """One part of an index, with plain ints in it. Only NumPy's basic indexing is supported."""
    if key is None or key is ...:
        return key
    if isinstance(key, slice):
        bounds = key.start, key.stop, key.step
        return slice(*(None if bound is None else operator.index(bound) for bound in bounds))
    if isinstance(key, Traced | np.ndarray | list | bool | np.bool_):
        raise refusal("indexing by an array or a mask", "use slices, or choose with np.where")
    return operator.index(key)
