"""The format of `Module.native_binary()`.

It is the driver's machine code, then `_SEPARATOR`, a checksum, and the module's blueprint as JSON.
Machine code tells little about its kernels, and cannot be linked or specialized. The blueprint,
saved without its `sources`, makes up for that.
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

_SEPARATOR = b"\0aioze program\0"
# The CUDA bridge's machine code is a cubin, this, and PTX. Nothing but our checksum can show that
# the PTX is whole, so data that has this and no `_SEPARATOR` counts as cut off.
_BRIDGE_SEPARATOR = b"\0aioze PTX\n"
_DIGEST_LENGTH = 64
_VERSION = 2
_VERSION_WITHOUT_TYPES = 1


class Saved(NamedTuple):
    """The contents of a saved module: its machine code, and the fields of its blueprint."""

    native: bytes
    units: tuple[Unit, ...]
    wide: bool
    offsets: bool


def _digest(native: bytes, text: bytes) -> bytes:
    return hashlib.sha256(native + text).hexdigest().encode()


def pack(native: bytes, blueprint: Blueprint) -> bytes:
    if blueprint.facts.is_machine_code:
        return native
    units = [
        [
            base64.b64encode(unit.data).decode(),
            unit.flags,
            [[key, value.hex()] for key, value in unit.constants.items()],
            dict(unit.types),
        ]
        for unit in blueprint.units
    ]
    text = json.dumps([_VERSION, units, blueprint.wide, blueprint.offsets]).encode()
    return native + _SEPARATOR + _digest(native, text) + text


def unpack(data: bytes) -> Saved | None:
    """Read what `pack` made. Return None for any other kind of binary."""
    native, separator, rest = data.rpartition(_SEPARATOR)
    if not separator and _BRIDGE_SEPARATOR not in data:
        return None
    digest, text = rest[:_DIGEST_LENGTH], rest[_DIGEST_LENGTH:]
    if _digest(native, text) == digest:
        with suppress(TypeError, ValueError, RecursionError):
            return _parse(native, text)
    raise BuildError("the saved binary is cut off or damaged; compile its source again")


def _declared(layout: object, alignment: object, element: object) -> Declared:
    if not (type(layout) is str and type(alignment) is int and type(element) is str):
        raise TypeError
    if not layout or alignment < 1 or element not in ("", *layouts.CODES):
        raise ValueError
    return Declared(layout, alignment, element)


def _parse(native: bytes, text: bytes) -> Saved:
    """Parse the JSON. Any part of the wrong form raises `TypeError` or `ValueError`."""
    version, *fields = json.loads(text)
    if version not in (_VERSION, _VERSION_WITHOUT_TYPES):
        raise BuildError(
            "the binary was saved by an incompatible version of aioze; compile its source again"
        )
    listed, wide, offsets = fields
    if version == _VERSION_WITHOUT_TYPES:
        listed = [[*unit, {}] for unit in listed]
    units = tuple(
        Unit(
            base64.b64decode(code),
            tuple(flags),
            {key: bytes.fromhex(value) for key, value in constants},
            types={name: _declared(*fields) for name, fields in dict(types).items()},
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
