"""What a binary tells about its kernels."""

import re
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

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


@dataclass(frozen=True, slots=True)
class Parameter:
    name: str
    kind: Kind
    type_name: str = ""
    dtypes: tuple[np.dtype[Any], ...] = ()
    """The element types that fit: two if an integer's sign is unknown, none if any will do."""
    size: int = 8
    alignment: int = 1
    """What a pointer's address must be a multiple of."""
    const: bool = False


@dataclass(frozen=True, slots=True)
class Signature:
    parameters: tuple[Parameter, ...]
    required_group: tuple[int, int, int] | None = None


@dataclass(slots=True)
class Binary:
    """A program as the driver takes it."""

    data: bytes
    spirv: bool = False
    signatures: dict[str, Signature] = field(default_factory=dict)
    constants: dict[int, Parameter] = field(default_factory=dict)
    prints: bool = False
    """Whether it may print, or fail an assertion."""
    needs_fp64: bool = False
    variables: dict[str, bool] = field(default_factory=dict)
    """Its named globals, and whether kernels may write each."""
    stateful: bool = False
    """Whether it may have globals, named or not, which a second build of it would not share."""
    imports: frozenset[str] = frozenset()
    exports: frozenset[str] = frozenset()
    offsets: Literal["always", "on request", "never"] = "always"
    """When its kernels heed a global offset."""
    opaque: bool = False
    """Whether it is machine code, which can be neither linked nor built again."""


def integers(size: int) -> tuple[np.dtype[Any], ...]:
    return np.dtype(f"i{size}"), np.dtype(f"u{size}")


def vector_size(dtype: np.dtype[Any], count: int) -> int:
    return dtype.itemsize * (4 if count == 3 else count)


def with_source_type(parameter: Parameter, type_name: str, qualifiers: str) -> Parameter:
    """Add what the OpenCL C declaration says, which compilers keep as text beside the code."""
    type_name = type_name.strip()
    const = parameter.kind == "pointer" and (parameter.const or "const" in qualifiers.split())
    parameter = replace(parameter, type_name=type_name, const=const)
    spelled = type_name.removesuffix("*").strip().replace("unsigned ", "u")
    spelled = re.sub(r" __attribute__\(\(ext_vector_type\((\d+)\)\)\)", r"\1", spelled)
    match = re.fullmatch(r"([a-z]+)(2|3|4|8|16)?", spelled)
    if parameter.kind == "local" or match is None or match[1] not in _SCALARS:
        return parameter  # A typedef or a struct: the binary's own types are all there is.
    dtype, count = np.dtype(_SCALARS[match[1]]), int(match[2] or 1)
    size = vector_size(dtype, count)
    if parameter.kind != "pointer":
        kind: Kind = "number" if count == 1 else "record"
        return replace(parameter, kind=kind, dtypes=(dtype,), size=size)
    dtypes = {"char": (), "uchar": (dtype, np.dtype(bool))}.get(spelled, (dtype,))
    return replace(parameter, dtypes=dtypes, alignment=size)


def from_declaration(name: str, type_name: str, space: str, qualifiers: str) -> Parameter:
    """A parameter that is known only by its OpenCL C declaration."""
    kinds: dict[str, Kind] = {"global": "pointer", "constant": "pointer", "local": "local"}
    bare = Parameter(name, kinds.get(space, "unknown"), const=space == "constant")
    return with_source_type(bare, type_name, qualifiers)


def is_users(symbol: str) -> bool:
    """Whether a global is the program's own, and not a literal or table that a compiler made."""
    return symbol.isidentifier() and not symbol.startswith(("__", "_ZT", "_ZZ"))
