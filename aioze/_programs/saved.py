"""Saved modules: the driver's native binary, then `_MARK`, a checksum, and the program as JSON.

Machine code tells little about its kernels, and cannot be linked or specialized. The program that
it came from, without any source, makes up for that.
"""

import base64
import hashlib
import json
from contextlib import suppress
from typing import NamedTuple

from .._errors import BuildError
from . import layouts
from .blueprint import Blueprint, Unit
from .signature import Declared

_MARK = b"\0aioze program\0"
# What follows a cubin in the CUDA bridge's binary. Without `_MARK`, that text may be cut anywhere.
_BRIDGE_MARK = b"\0aioze PTX\n"
_VERSION = 2
_WITHOUT_TYPES = 1


class Saved(NamedTuple):
    native: bytes
    units: tuple[Unit, ...]
    wide: bool
    offsets: bool


def pack(native: bytes, program: Blueprint) -> bytes:
    if program.facts.opaque:
        return native
    units = [
        [
            base64.b64encode(unit.data).decode(),
            unit.flags,
            [[key, value.hex()] for key, value in unit.constants.items()],
            dict(unit.types),
        ]
        for unit in program.units
    ]
    text = json.dumps([_VERSION, units, program.wide, program.offsets]).encode()
    return native + _MARK + hashlib.sha256(native + text).hexdigest().encode() + text


def unpack(data: bytes) -> Saved | None:
    """None if `pack` did not make it."""
    native, mark, rest = data.rpartition(_MARK)
    if not mark and _BRIDGE_MARK not in data:
        return None
    digest, text = rest[:64], rest[64:]
    if hashlib.sha256(native + text).hexdigest().encode() == digest:
        with suppress(TypeError, ValueError, RecursionError):
            return _parse(native, text)
    raise BuildError("the saved binary is cut off or damaged")


def _declared(layout: object, alignment: object, element: object) -> Declared:
    if not (type(layout) is str and type(alignment) is int and type(element) is str):
        raise TypeError
    if not layout or alignment < 1 or element not in ("", *layouts.CODES):
        raise ValueError
    return Declared(layout, alignment, element)


def _parse(native: bytes, text: bytes) -> Saved:
    version, *fields = json.loads(text)
    if version not in (_VERSION, _WITHOUT_TYPES):
        raise BuildError(
            "the binary was saved by an incompatible version of aioze; compile its source again"
        )
    listed, wide, offsets = fields
    if version == _WITHOUT_TYPES:
        listed = [[*unit, {}] for unit in listed]
    units = tuple(
        Unit(
            base64.b64decode(code),
            tuple(flags),
            {key: bytes.fromhex(x) for key, x in constants},
            types={name: _declared(*each) for name, each in dict(types).items()},
        )
        for code, flags, constants, types in listed
    )
    flags = [flag for unit in units for flag in unit.flags]
    ids = [key for unit in units for key in unit.constants]
    if not (native and units and all(unit.data for unit in units)):
        raise ValueError
    if not all(type(flag) is str for flag in flags) or not all(type(key) is int for key in ids):
        raise TypeError
    return Saved(native, units, bool(wide), bool(offsets))
