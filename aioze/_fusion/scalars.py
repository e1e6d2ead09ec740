"""NumPy's element types and ufuncs, in OpenCL C.

A bool is a `uchar` of 0 or 1. A 16-bit float is stored as a `ushort`, computed as a `float`, and
rounded after each operation, as in NumPy. NumPy's integers wrap, and signed overflow is undefined
in C, so their arithmetic is unsigned. The functions here take and return C expressions.
"""

from __future__ import annotations

import math
import re
from typing import Any, TypeAlias

import numpy as np

Dtype: TypeAlias = np.dtype[Any]
BOOL, INT64 = np.dtype(np.bool_), np.dtype(np.int64)

_TYPES = {"bool": "uchar", "int8": "char", "int16": "short", "int32": "int", "int64": "long"}
_TYPES |= {"uint8": "uchar", "uint16": "ushort", "uint32": "uint", "uint64": "ulong"}
_TYPES |= {"float16": "float", "bfloat16": "float", "float32": "float", "float64": "double"}

# By name. A source includes those that its kernels call.
C_FUNCTIONS = {
    "from_float16": """float from_float16(ushort bits) {
    return vload_half(0, (private half *)&bits);
}""",
    "to_float16": """ushort to_float16(float x) {
    ushort bits;
    vstore_half_rte(x, 0, (private half *)&bits);
    return bits;
}""",
    "to_odd": """/* Rounds to odd, so that rounding on to 16 bits adds no second error. */
float to_odd(double x) {
    float cut = convert_float_rtz(x);
    return as_float(as_uint(cut) | (uint)((double)cut != x));
}""",
    "from_bfloat16": "float from_bfloat16(ushort bits) { return as_float((uint)bits << 16); }",
    "to_bfloat16": """ushort to_bfloat16(float x) {
    uint bits = as_uint(x);
    return isnan(x) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}""",
    "whole_power": """ulong whole_power(ulong base, ulong exponent) {
    ulong result = 1;
    for (; exponent; exponent >>= 1, base *= base)
        if (exponent & 1) result *= base;
    return result;
}""",
}
for _type, _whole in ("float", "int"), ("double", "long"):
    C_FUNCTIONS[f"{_type}_key"] = f"""/* Sorts as x does, with NaN largest and -0 equal to 0. */
{_whole} {_type}_key({_type} x) {{
    {_whole} bits = as_{_whole}(x);
    return x != x ? {_whole.upper()}_MAX : bits < 0 ? {_whole.upper()}_MIN - bits : bits;
}}"""
    C_FUNCTIONS[f"{_type}_remainder"] = f"""{_type} {_type}_remainder({_type} a, {_type} b) {{
    {_type} rest = fmod(a, b);
    if (rest == 0) return copysign(rest, b);
    return (rest < 0) != (b < 0) ? rest + b : rest;
}}"""
    C_FUNCTIONS[f"{_type}_quotient"] = f"""{_type} {_type}_quotient({_type} a, {_type} b) {{
    if (b == 0) return a / b;
    {_type} rest = fmod(a, b), quotient = (a - rest) / b;
    if (rest != 0 && (rest < 0) != (b < 0)) quotient -= 1;
    if (quotient == 0) return copysign(quotient, a / b);
    {_type} whole = floor(quotient);
    return quotient - whole > 0.5f ? whole + 1 : whole;
}}"""

# The expression for each ufunc, by the kind of its operands. {0} and {1} are the operands, T is
# their type, and U is an unsigned type that is wide enough.
COMPARISONS = {
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "greater": "{0} > {1}",
    "greater_equal": "{0} >= {1}",
}
_ANY = {
    **COMPARISONS,
    "logical_and": "({0} != 0) & ({1} != 0)",
    "logical_or": "({0} != 0) | ({1} != 0)",
    "logical_xor": "({0} != 0) ^ ({1} != 0)",
    "logical_not": "{0} == 0",
    "positive": "{0}",
    "conjugate": "{0}",
}
_BOOL_OR_INTEGER = {
    **_ANY,
    **dict.fromkeys(("maximum", "fmax"), "{0} > {1} ? {0} : {1}"),
    **dict.fromkeys(("minimum", "fmin"), "{0} < {1} ? {0} : {1}"),
    **dict.fromkeys(("floor", "ceil", "trunc", "absolute"), "{0}"),
    **dict.fromkeys(("isnan", "isinf"), "0"),
    "isfinite": "1",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
}
_BOOL = _BOOL_OR_INTEGER | {"add": "{0} | {1}", "multiply": "{0} & {1}", "invert": "{0} == 0"}
_UNSIGNED = {
    **_BOOL_OR_INTEGER,
    "add": "({U}){0} + ({U}){1}",
    "subtract": "({U}){0} - ({U}){1}",
    "multiply": "({U}){0} * ({U}){1}",
    "square": "({U}){0} * ({U}){0}",
    "negative": "0 - ({U}){0}",
    "invert": "~{0}",
    "sign": "{0} != 0",
    "power": "whole_power({0}, {1})",
    "floor_divide": "{1} == 0 ? 0 : {0} / {1}",
    "remainder": "{1} == 0 ? 0 : {0} % {1}",
    "fmod": "{1} == 0 ? 0 : {0} % {1}",
    "left_shift": "({U}){1} < 8 * sizeof({T}) ? ({U}){0} << {1} : 0",
    "right_shift": "({U}){1} < 8 * sizeof({T}) ? {0} >> {1} : 0",
}
# C rounds a quotient towards zero, and NumPy rounds it down. This is 1 where the two differ.
_ROUNDS_DOWN = "({0} % {1} != 0 && ({0} < 0) != ({1} < 0))"
_SIGNED = _UNSIGNED | {
    "absolute": "{0} < 0 ? 0 - ({U}){0} : ({U}){0}",
    "sign": "({0} > 0) - ({0} < 0)",
    # The smallest integer divided by -1 would trap.
    "floor_divide": "{1} == 0 ? 0 : {1} == -1 ? ({T})(0 - ({U}){0}) : {0} / {1} - " + _ROUNDS_DOWN,
    "remainder": "{1} == 0 || {1} == -1 ? 0 : {0} % {1} + " + _ROUNDS_DOWN + " * {1}",
    "fmod": "{1} == 0 || {1} == -1 ? 0 : {0} % {1}",
    "right_shift": "({U}){1} < 8 * sizeof({T}) ? {0} >> {1} : -({0} < 0)",
}
_SAME_NAME = (
    "sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh floor ceil trunc "
    "rint fabs isnan isinf isfinite signbit"
)
_FLOAT = {
    **_ANY,
    **{name: name + "({0})" for name in _SAME_NAME.split()},
    **{"arc" + name: f"a{name}({{0}})" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: name + "({0}, {1})" for name in ("hypot", "fmod", "fmin", "fmax", "copysign")},
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "square": "{0} * {0}",
    "negative": "-{0}",
    "reciprocal": "1 / {0}",
    "absolute": "fabs({0})",
    "sign": "isnan({0}) ? {0} : ({T})(({0} > 0) - ({0} < 0))",
    "power": "pow({0}, {1})",
    "arctan2": "atan2({0}, {1})",
    "maximum": "({0} > {1}) | ({0} != {0}) ? {0} : {1}",
    "minimum": "({0} < {1}) | ({0} != {0}) ? {0} : {1}",
    "floor_divide": "{T}_quotient({0}, {1})",
    "remainder": "{T}_remainder({0}, {1})",
    "logaddexp": "{0} == {1} ? {0} + log(({T})2) : fmax({0}, {1}) + log1p(exp(-fabs({0} - {1})))",
    **dict.fromkeys(("deg2rad", "radians"), "radians({0})"),
    **dict.fromkeys(("rad2deg", "degrees"), "degrees({0})"),
}


def is_supported(dtype: Dtype) -> bool:
    return dtype.name in _TYPES


def is_float(dtype: Dtype) -> bool:
    return dtype.kind not in "biu"


def is_narrow_float(dtype: Dtype) -> bool:
    return is_float(dtype) and dtype.itemsize == 2


def value_type(dtype: Dtype) -> str:
    return _TYPES[dtype.name]


def stored_type(dtype: Dtype) -> str:
    return "ushort" if is_narrow_float(dtype) else value_type(dtype)


def from_stored(dtype: Dtype, stored: str) -> str:
    if dtype.kind == "b":
        return f"{stored} != 0"
    return f"from_{dtype.name}({stored})" if is_narrow_float(dtype) else stored


def to_stored(dtype: Dtype, value: str) -> str:
    return f"to_{dtype.name}({value})" if is_narrow_float(dtype) else value


def rounded(dtype: Dtype, value: str) -> str:
    """The value as an array of the dtype would hold it, but in the type that is computed in."""
    if is_narrow_float(dtype):
        return from_stored(dtype, to_stored(dtype, value))
    return f"({value}) != 0" if dtype.kind == "b" else f"({value_type(dtype)})({value})"


def bits_of(value: Any, dtype: Dtype) -> int:
    """The stored bits of a number. As in NumPy, an int that does not fit raises `OverflowError`."""
    return int.from_bytes(np.array(value, dtype).tobytes(), "little")


def from_bits(dtype: Dtype, bits: str) -> str:
    unsigned = _TYPES[f"uint{8 * dtype.itemsize}"]
    return from_stored(dtype, f"as_{stored_type(dtype)}(({unsigned}){bits})")


def ufunc_expression(ufunc: str, dtypes: tuple[Dtype, ...]) -> str | None:
    """The ufunc on the operands {0} and {1} of these dtypes, or None if it is not supported."""
    first = dtypes[0]
    if ufunc in COMPARISONS and first != dtypes[1]:  # Only int64 meets uint64 unconverted.
        compare = COMPARISONS[ufunc].format
        signed = "{0}" if first.kind == "i" else "{1}"
        if_negative = compare("-1", "0") if first.kind == "i" else compare("0", "-1")
        return f"{signed} < 0 ? {if_negative} : {compare('(ulong){0}', '(ulong){1}')}"
    table = {"b": _BOOL, "u": _UNSIGNED, "i": _SIGNED}.get(first.kind, _FLOAT)
    if ufunc not in table:
        return None
    unsigned = "ulong" if first.itemsize == 8 else "uint"
    return table[ufunc].format("{0}", "{1}", T=value_type(first), U=unsigned)


def may_branch(expression: str) -> bool:
    """Whether the expression, or one of `C_FUNCTIONS` that it calls, chooses between values."""
    called = [code for name, code in C_FUNCTIONS.items() if f"{name}(" in expression]
    return any("?" in code or "if (" in code for code in (expression, *called))


def may_call(expression: str, dtypes: list[Dtype]) -> bool:
    """Whether a CPU may need its math library for an expression that involves these dtypes.

    That is so for a function, for a division, and for a cast between integers and floats.
    """
    casts = any(map(is_float, dtypes)) and any(dtype.kind in "iu" for dtype in dtypes)
    return casts or bool(re.search(r"\w\(|[/%]", expression))


def conversion(source: Dtype, target: Dtype) -> str:
    """The part of `astype` on the operand {0} that `rounded` does not do afterwards."""
    if is_float(source) and target.kind in "iu":
        # As on x86-64, a narrow integer wraps. C leaves a negative float's ulong undefined.
        return "(long)({0} < 0x1p63f ? {0} : {0} - 0x1p64f)" if target == np.uint64 else "(long){0}"
    if source == np.float64 and target == np.float16:
        return "to_odd({0})"
    return "(float){0}" if is_narrow_float(target) else "{0}"


def identity(reduction: str, dtype: Dtype) -> str:
    """The value that a reduction starts from."""
    if reduction in ("sum", "prod"):
        return "0" if reduction == "sum" else "1"
    if is_float(dtype):
        return "-INFINITY" if reduction == "max" else "INFINITY"
    if dtype.kind == "b":
        return "0" if reduction == "max" else "1"
    limits = np.iinfo(dtype)
    return from_bits(dtype, f"{bits_of(limits.min if reduction == 'max' else limits.max, dtype)}ul")


def combine(reduction: str, dtype: Dtype, left: str, right: str) -> str:
    """The reduction of two values."""
    ufunc = {"sum": "add", "prod": "multiply", "min": "minimum", "max": "maximum"}[reduction]
    expression = ufunc_expression(ufunc, (dtype, dtype))
    assert expression is not None
    return expression.format(left, right)


def sort_key(dtype: Dtype, value: str) -> str:
    """An integer that sorts as the value does."""
    return f"{value_type(dtype)}_key({value})" if is_float(dtype) else value


def sort_key_type(dtype: Dtype) -> tuple[str, str]:
    """The C type of the dtype's sort keys, and the lowest value of that type."""
    integer = np.dtype(f"i{max(dtype.itemsize, 4)}") if is_float(dtype) else dtype
    return value_type(integer), identity("max", integer)


def passing_range(comparison: str, number: float, dtype: Dtype) -> tuple[int, int]:
    """The least and the greatest integer of the dtype that pass a comparison with the number.

    For "not_equal" they bound the integers that fail it. An empty range is (1, 0).
    """
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if number != number:  # NaN
        return 1, 0
    number = min(max(number, low - 1), high + 1)  # An infinity has no floor.
    floor, ceiling = math.floor(number), math.ceil(number)
    least, greatest = {
        "less": (low, ceiling - 1),
        "less_equal": (low, floor),
        "greater": (floor + 1, high),
        "greater_equal": (ceiling, high),
    }.get(comparison, (ceiling, floor))
    least, greatest = max(least, low), min(greatest, high)
    return (least, greatest) if least <= greatest else (1, 0)
