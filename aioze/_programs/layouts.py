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
LARGEST = 1 << 16
"""The layout of a larger type is not kept."""

_BY_TYPE = {name: code for code, name in CODES.items()}


class _Field(NamedTuple):
    name: str
    offset: int
    element: DType
    layout: str


def of_number(dtype: DType, count: int = 1) -> str:
    """The layout of a scalar, or of a vector with that many components."""
    kind = "i" if dtype.kind in "bumM" else dtype.kind
    code, size = _BY_TYPE.get(f"{kind}{dtype.itemsize}"), dtype.itemsize
    return (code.ljust(size, "-") if code else ANY * size) * count


def of_vector(dtype: DType, count: int) -> str:
    return of_number(dtype, count) + PADDING * dtype.itemsize * (count == 3)


def _fields(dtype: DType, name: str = "", offset: int = 0) -> Iterator[_Field]:
    """The numbers and the arrays of numbers in it, at any depth."""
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
    """The types of its numbers. A complex number is two real ones."""
    return frozenset(field.element for field in _fields(dtype))


def _misplaced(layout: str, dtype: DType) -> str | None:
    """The first field that lies on no member like it. A field may also stand for padding."""
    in_padding, unfilled = None, list(layout)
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
    """Bytes on either side agree with anything, since they often stand for padding."""
    loose = ANY + PADDING + "b"
    return all(a == b or a in loose or b in loose for a, b in zip(given, declared, strict=True))


def _offsets(layout: str) -> str:
    places = [f"{np.dtype(CODES[x])} at {at}" for at, x in enumerate(layout) if x in CODES]
    return ", ".join(places[:12]) + ", ..." * (len(places) > 12)


@lru_cache(maxsize=256)
def difference(layout: str, dtype: DType) -> str | None:
    """How a record or a complex number differs from the type that has this layout."""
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
    """Why a kernel that points at this layout would misread such a buffer."""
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
