"""Reads and writes the headers of `.npy` files, and finds the members of `.npz` files.

These functions block, so they run in a job's thread.
"""

import io
import struct
import zipfile
from functools import partial
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from .._memory.small_floats import NAMES, is_small_float, small_float
from ._stored import StoredArray, read_exactly

MAGIC = b"\x93NUMPY"
_MEMBER_MAGIC, _END_MAGIC = b"PK\x03\x04", b"PK\x05\x06"
ARCHIVE_MAGICS = _MEMBER_MAGIC, _END_MAGIC
"""An archive begins with its first member, or with its end if it has none."""
_LONGEST_HEADER = 1 << 18
_MOST_GROWTH = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}
"""By what factor each method can expand its bytes at most."""
_ENCRYPTED = 1
"""The flag of such a member."""
_MEMBER_HEAD = struct.Struct("<26xHH")
"""A member's local header. It has the lengths of two fields that lie between it and the data."""
_ARCHIVE_END = struct.Struct("<4s6xH10x")
"""An archive's last record: its magic, and the number of members, which `zipfile` ignores."""


def _read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Return the array's shape, whether it is in Fortran order, and its dtype.

    NumPy parses the text. It is not given the stream, because it would believe any length, and has
    no public reader for version 3.
    """
    start = read_exactly(stream, len(MAGIC) + 2, "a header")
    major, minor = npy.read_magic(io.BytesIO(start))
    if major not in (1, 2, 3) or minor:
        raise ValueError(
            f"version {major}.{minor} of the .npy format is unknown; aioze reads 1.0, 2.0 and 3.0"
        )
    length = int.from_bytes(read_exactly(stream, 2 if major == 1 else 4, "a header"), "little")
    if length > _LONGEST_HEADER:
        raise ValueError(f"a header claims {length} bytes, and the limit is {_LONGEST_HEADER}")
    text = read_exactly(stream, length, "a header")
    if major == 3:  # Version 3 is version 2 in UTF-8.
        text = text.decode().encode("latin-1", "backslashreplace")
    # np.save writes float8_e5m2 as '<f1', since it alone of the small floats has NumPy's kind "f".
    text = text.replace(b"'descr': '<f1'", b"'descr': 'float8_e5m2'")
    for name in NAMES:
        if f"'descr': '{name}'".encode() in text:
            small_float(name)  # This imports ml_dtypes, which teaches NumPy the name.
    try:
        header = io.BytesIO(struct.pack("<I", len(text)) + text)
        return npy.read_array_header_2_0(header, max_header_size=len(text))
    except Exception as error:  # It is parsed as Python, which can fail in many ways.
        raise ValueError(f"a header is damaged: {str(error)[:200]}") from None


def describe_array(stream: IO[bytes], size: int, name: str = "") -> StoredArray:
    """Read and check the header of a `.npy` file of `size` bytes, at the start of the stream."""
    shape, is_fortran, dtype = _read_header(stream)
    array = f"the array {name!r}" if name else "the array"
    if dtype.hasobject:
        raise ValueError(f"{array} holds pickled Python objects, which aioze never loads")
    if min(shape, default=0) < 0 or dtype.shape:
        raise ValueError(f"a header is damaged: {array} has shape {shape} and dtype {dtype}")
    start = stream.tell()
    orders_differ = sum(extent > 1 for extent in shape) > 1
    stored = StoredArray(name, shape, dtype, is_fortran and orders_differ, start)
    if stored.nbytes > size - start:
        raise EOFError(f"{array} should have {stored.nbytes} bytes, but {size - start} are there")
    return stored


def _open_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, header_size: int) -> IO[bytes]:
    stream = archive.open(member)
    stream.read(header_size)  # Seeking would turn the checksum off.
    return stream


def _describe_member(
    file: IO[bytes], size: int, archive: zipfile.ZipFile, member: zipfile.ZipInfo
) -> StoredArray:
    name = member.filename.removesuffix(".npy")
    growth = _MOST_GROWTH.get(member.compress_type)
    if growth is None:  # The other methods cannot be unpacked in bounded memory.
        raise ValueError(
            f"its member {member.filename!r} has a compression that NumPy never uses "
            f"(zip method {member.compress_type}); save it again with np.savez_compressed"
        )
    if member.flag_bits & _ENCRYPTED:
        raise ValueError(f"its member {member.filename!r} is encrypted; decrypt the archive first")
    if not 0 <= member.header_offset <= size - member.compress_size or (
        member.file_size > growth * member.compress_size
    ):
        raise EOFError(f"its member {member.filename!r} claims more bytes than the file holds")
    with archive.open(member) as stream:
        if stream.read(len(MAGIC)) != MAGIC:
            raise ValueError(f"its member {member.filename!r} is not a NumPy array")
    with archive.open(member) as stream:
        stored = describe_array(stream, member.file_size, name)
        header_size = stream.tell()
    offset = None
    if member.compress_type == zipfile.ZIP_STORED:
        file.seek(member.header_offset)
        lengths = _MEMBER_HEAD.unpack(read_exactly(file, _MEMBER_HEAD.size, "a header"))
        offset = file.tell() + sum(lengths) + header_size
    return stored._replace(
        offset=offset, open_member=partial(_open_member, archive, member, header_size)
    )


def describe_archive(file: IO[bytes], size: int) -> list[StoredArray]:
    try:
        archive = zipfile.ZipFile(file)
    except zipfile.BadZipFile as error:
        raise ValueError(f"it is cut short, or is no .npz archive ({error})") from None
    members = archive.infolist()
    file.seek(size - len(archive.comment) - _ARCHIVE_END.size)
    magic, count = _ARCHIVE_END.unpack(read_exactly(file, _ARCHIVE_END.size, "its directory"))
    # The count has 16 bits. A larger one is cut to those, or stands as 0xFFFF.
    if magic == _END_MAGIC and count not in (len(members) & 0xFFFF, 0xFFFF):
        raise ValueError(f"its directory is damaged: it lists {len(members)} of {count} members")
    arrays = [
        _describe_member(file, size, archive, member)
        for member in members
        if member.file_size or not member.filename.endswith("/")  # Folders are left out.
    ]
    # An archive that was added to may name a member twice, and then the later one counts.
    return list({stored.name: stored for stored in arrays}.values())


class _Escaped:
    """Gives a value an ASCII `repr`.

    NumPy's public calls write only Latin-1 headers, and a dtype's fields may have any names.
    """

    def __init__(self, value: object) -> None:
        self._value = value

    def __repr__(self) -> str:
        return ascii(self._value)


def header_for(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    # NumPy would describe a small float as raw bytes, but reads its name if ml_dtypes is imported.
    description = dtype.type.__name__ if is_small_float(dtype) else npy.dtype_to_descr(dtype)
    fields: Any = {"descr": _Escaped(description), "fortran_order": False, "shape": shape}
    header = io.BytesIO()
    try:
        npy.write_array_header_1_0(header, fields)
    except ValueError:  # The header is too long for version 1.
        npy.write_array_header_2_0(header, fields)
    return header.getvalue()
