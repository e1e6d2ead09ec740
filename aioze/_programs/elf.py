"""Checks that a native ELF binary is whole, and lists its globals."""

import struct
from typing import NamedTuple

from .._errors import BuildError
from .signature import is_user_global

MAGIC = b"\x7fELF"

_SYMBOL_TABLE = 2  # a kind of section
_LAST_STORED_KIND = 4  # The standard kinds of section up to this one have bytes in the file.
_WRITABLE = 1  # a flag of a section
_CUDA = 190  # a machine
_VARIABLES = 1, 13  # the standard type of a variable's symbol, and NVIDIA's own


class _Section(NamedTuple):
    """The start of a section's header."""

    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    """For a table of symbols, the index of the section that holds their names."""


def read_variables(data: bytes) -> dict[str, bool]:
    """Return the user's globals, and whether kernels may write each.

    It raises `BuildError` if the binary is cut off. NVIDIA's driver is not told the length of a
    binary, and would read past the end of a short one.
    """
    try:
        (machine,) = struct.unpack_from("<H", data, 18)
        segments_at, sections_at = struct.unpack_from("<QQ", data, 32)
        segment_size, segment_count, section_size, count = struct.unpack_from("<4H", data, 54)
        sections = [
            _Section(*struct.unpack_from("<IIQQQQI", data, sections_at + index * section_size))
            for index in range(count)
        ]
        ends = [segments_at + segment_size * segment_count, sections_at + section_size * count]
        ends += [each.offset + each.size for each in sections if each.kind <= _LAST_STORED_KIND]
        if max(ends) <= len(data):
            return _variables(data, sections, with_constants=machine == _CUDA)
    except (struct.error, OverflowError, LookupError, ValueError):
        pass
    raise BuildError("the ELF binary is cut off")


def _variables(data: bytes, sections: list[_Section], with_constants: bool) -> dict[str, bool]:
    found = {}
    for table in sections:
        if table.kind != _SYMBOL_TABLE:
            continue
        symbols = data[table.offset : table.offset + table.size]
        for name_at, info, _, section, _, size in struct.iter_unpack("<IBBHQQ", symbols):
            if info & 0xF in _VARIABLES and size and 0 < section < len(sections):
                start = sections[table.link].offset + name_at
                name = data[start : data.index(0, start)].decode(errors="replace")
                writable = bool(sections[section].flags & _WRITABLE)
                if is_user_global(name) and (writable or with_constants):
                    found[name] = writable
    return found
