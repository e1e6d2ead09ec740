"""What a binary tells about its kernels."""

import re
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

Kind: TypeAlias = Literal["pointer", "local", "number", "record", "word", "unknown"]
"""A record is a vector or a struct, passed by value. A word is a pointer or a 64-bit integer."""

_SCALARS = {
    "char": "i1",
    "uchar": "u1",
    "short": "i2",
    "ushort": "u2",
    "int": "i4",
    "uint": "u4",
    "long": "i8",
    "ulong": "u8",
    "half": "f2",
    "float": "f4",
    "double": "f8",
}


class Parameter(NamedTuple):
    name: str
    kind: Kind
    type_name: str = ""
    dtypes: tuple[np.dtype[Any], ...] = ()
    """The element types that fit: two if an integer's sign is unknown, none if any will do."""
    size: int = 8
    alignment: int = 1
    """What a pointer's address must be a multiple of."""
    const: bool = False


class Signature(NamedTuple):
    parameters: tuple[Parameter, ...]
    required_group: tuple[int, int, int] | None = None


def integers(size: int) -> tuple[np.dtype[Any], ...]:
    return np.dtype(f"i{size}"), np.dtype(f"u{size}")


def vector_size(dtype: np.dtype[Any], count: int) -> int:
    return dtype.itemsize * (4 if count == 3 else count)


def with_source_type(parameter: Parameter, type_name: str, qualifiers: str) -> Parameter:
    """Add what the OpenCL C declaration says, which compilers keep as text beside the code."""
    type_name = type_name.strip()
    const = parameter.kind == "pointer" and (parameter.const or "const" in qualifiers.split())
    parameter = parameter._replace(type_name=type_name, const=const)
    spelled = type_name.removesuffix("*").strip().replace("unsigned ", "u")
    spelled = re.sub(r" __attribute__\(\(ext_vector_type\((\d+)\)\)\)", r"\1", spelled)
    match = re.fullmatch(r"([a-z]+)(2|3|4|8|16)?", spelled)
    if parameter.kind == "local" or match is None or match[1] not in _SCALARS:
        return parameter  # A typedef or a struct: the binary's own types are all there is.
    dtype, count = np.dtype(_SCALARS[match[1]]), int(match[2] or 1)
    size = vector_size(dtype, count)
    if parameter.kind != "pointer":
        kind: Kind = "number" if count == 1 else "record"
        return parameter._replace(kind=kind, dtypes=(dtype,), size=size)
    dtypes = {"char": (), "uchar": (dtype, np.dtype(bool))}.get(spelled, (dtype,))
    return parameter._replace(dtypes=dtypes, alignment=size)


def from_declaration(name: str, type_name: str, space: str, qualifiers: str) -> Parameter:
    """A parameter that is known only by its OpenCL C declaration."""
    kinds: dict[str, Kind] = {"global": "pointer", "constant": "pointer", "local": "local"}
    bare = Parameter(name, kinds.get(space, "unknown"), const=space == "constant")
    return with_source_type(bare, type_name, qualifiers)


def is_users(symbol: str) -> bool:
    """Whether a global is the program's own, and not a literal or table that a compiler made."""
    return symbol.isidentifier() and not symbol.startswith(("__", "_ZT", "_ZZ"))
