"""Checks that a native ELF binary is whole, and lists its globals."""

import struct

from .._errors import BuildError
from .signature import is_users

MAGIC = b"\x7fELF"

_SYMBOL_TABLE, _WRITABLE, _CUDA = 2, 1, 190
_OBJECTS = 1, 13  # the standard type of symbol, and NVIDIA's own


def read_variables(data: bytes) -> dict[str, bool]:
    """NVIDIA's driver is not told the length of a binary, and would read past a short one."""
    try:
        (machine,) = struct.unpack_from("<H", data, 18)
        programs, table = struct.unpack_from("<QQ", data, 32)
        program_size, program_count, size, count = struct.unpack_from("<4H", data, 54)
        sections = [struct.unpack_from("<IQQQQI", data, table + i * size + 4) for i in range(count)]
        ends = [programs + program_size * program_count, table + size * count]
        # The kinds up to 4 are the standard ones that have content.
        ends += [offset + length for kind, _, _, offset, length, _ in sections if kind <= 4]
        if max(ends) <= len(data):
            return _variables(data, sections, machine == _CUDA)
    except (struct.error, OverflowError, LookupError, ValueError):
        pass
    raise BuildError("the ELF binary is cut off")


def _variables(data: bytes, sections: list[tuple[int, ...]], constants: bool) -> dict[str, bool]:
    found = {}
    for kind, _, _, offset, length, strings in sections:
        symbols = data[offset : offset + length] if kind == _SYMBOL_TABLE else b""
        for at, info, _, section, _, size in struct.iter_unpack("<IBBHQQ", symbols):
            if info & 0xF in _OBJECTS and size and 0 < section < len(sections):
                start = sections[strings][3] + at
                name = data[start : data.index(0, start)].decode(errors="replace")
                writable = bool(sections[section][1] & _WRITABLE)
                if is_users(name) and (writable or constants):
                    found[name] = writable
    return found
