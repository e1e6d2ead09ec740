"""Compares the bytes of an OpenCL C type with those of a NumPy dtype.

A layout is text with a character for each byte. A number is its code from `CODES` and then a dash
for each further byte, padding is `PADDING`, and a byte that may hold anything is `ANY`. So a
`float3` is "f---f---f---....".
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]

PADDING, ANY = ".", "?"
CODES = {"b": "i1", "h": "i2", "i": "i4", "q": "i8", "e": "f2", "f": "f4", "d": "f8"}
"""The dtype of each code. A layout does not tell an integer's sign."""
LARGEST = 1 << 16
"""The bytes of the largest type whose layout is kept."""

_BY_TYPE = {name: code for code, name in CODES.items()}
_MOST_LISTED = 12  # the members of a type that a message lists


class _Field(NamedTuple):
    """One number, or one array of numbers, within a dtype."""

    name: str
    offset: int
    element: DType
    layout: str


def of_number(dtype: DType, count: int = 1) -> str:
    """Return the layout of `count` numbers in a row."""
    kind = "i" if dtype.kind in "bumM" else dtype.kind
    code, size = _BY_TYPE.get(f"{kind}{dtype.itemsize}"), dtype.itemsize
    return (code.ljust(size, "-") if code else ANY * size) * count


def of_vector(dtype: DType, count: int) -> str:
    """Return the layout of an OpenCL C scalar or vector. One of three is padded to four."""
    return of_number(dtype, count) + PADDING * dtype.itemsize * (count == 3)


def _fields(dtype: DType, name: str = "", offset: int = 0) -> Iterator[_Field]:
    """Yield the numbers and the arrays of numbers in a dtype, at any depth."""
    base = dtype.base
    if base.fields is None:
        element = np.dtype(f"{base.byteorder}f{base.itemsize // 2}") if base.kind == "c" else base
        count = dtype.itemsize // (element.itemsize or 1)
        yield _Field(name, offset, element, of_number(element, count))
        return
    for start in range(offset, offset + dtype.itemsize, base.itemsize or 1):
        for key in base.names or ():
            inner, at = base.fields[key][:2]
            yield from _fields(inner, f"{name}.{key}".lstrip("."), start + at)


@lru_cache(maxsize=256)
def components(dtype: DType) -> frozenset[DType]:
    """Return the types of a dtype's numbers. A complex number counts as two real ones."""
    return frozenset(field.element for field in _fields(dtype))


def _misplaced(layout: str, dtype: DType) -> str | None:
    """Describe the first field of the dtype that lies on no like member of the layout, if any.

    A field may lie on padding, unless that leaves a member of more than one byte without a field.
    """
    in_padding = None
    unfilled = list(layout)
    for field in _fields(dtype):
        end = field.offset + len(field.layout)
        members = layout[field.offset : end]
        unfilled[field.offset : end] = PADDING * len(members)
        if not members.strip(PADDING):
            in_padding = in_padding or field
        elif members[0] == PADDING or not _agree(field.layout, members):
            return f"its field {field.name!r} at byte {field.offset}"
    if in_padding and not CODES.keys().isdisjoint(set(unfilled) - {"b"}):
        return f"its field {in_padding.name!r} at byte {in_padding.offset}"
    return None


def _agree(given: str, declared: str) -> bool:
    """Whether two layouts match. A one-byte integer matches anything: it is often padding."""
    loose = ANY + PADDING + "b"
    return all(a == b or a in loose or b in loose for a, b in zip(given, declared, strict=True))


def _offsets(layout: str) -> str:
    members = [
        f"{np.dtype(CODES[code])} at {at}" for at, code in enumerate(layout) if code in CODES
    ]
    return ", ".join(members[:_MOST_LISTED]) + ", ..." * (len(members) > _MOST_LISTED)


@lru_cache(maxsize=256)
def difference(layout: str, dtype: DType) -> str | None:
    """Say how a record or complex dtype differs from this layout, or return None if it does not."""
    if dtype.itemsize != len(layout):
        fault = f"{dtype} has {dtype.itemsize} bytes"
    elif field := _misplaced(layout, dtype):
        fault = f"{dtype} has {field if dtype.names else 'other numbers'}"
    else:
        return None
    return (
        f"{fault}, but OpenCL C's type has {len(layout)} bytes, with {_offsets(layout)}; "
        "give the dtype those offsets and that itemsize"
    )


@lru_cache(maxsize=1024)
def doubt(layout: str, dtype: DType, shape: tuple[int, ...]) -> str | None:
    """Say why a kernel that points at this layout would misread such a buffer, or return None."""
    if dtype.names or dtype.kind == "c":
        return difference(layout, dtype)
    if dtype.kind == "f" and of_number(dtype) not in layout and ANY not in layout:
        return f"it holds {dtype}, but OpenCL C's type has {_offsets(layout)}"
    size, packed = len(layout), len(layout) - layout.count(PADDING)
    row = dtype.itemsize * (shape[-1] if shape else 1)
    if 0 < packed < size and (row == packed if len(shape) > 1 else row % size and not row % packed):
        return (
            f"its items seem to be {packed} bytes apart, but OpenCL C pads each to {size}; "
            "pad them too, or take a pointer to scalars and use vload3 for vectors of three"
        )
    return None
