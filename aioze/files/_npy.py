"""The headers of `.npy` files, and the members of `.npz` files. All of this blocks."""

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
ARCHIVE_MAGICS = b"PK\x03\x04", b"PK\x05\x06"
_LONGEST_HEADER = 1 << 18
_MOST_GROWTH = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}
_MEMBER_HEAD = struct.Struct("<26xHH")
"""The lengths of the name and of the extra field, which come between it and a member's bytes."""
_ARCHIVE_END = struct.Struct("<4s6xH10x")
"""Its magic, and the number of members, which `zipfile` does not check."""


def _read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """NumPy parses it, but would believe any length, and has no public reader for version 3."""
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
    if major == 3:
        text = text.decode().encode("latin-1", "backslashreplace")
    # So np.save writes float8_e5m2, which alone of the small floats claims NumPy's kind "f".
    text = text.replace(b"'descr': '<f1'", b"'descr': 'float8_e5m2'")
    for name in NAMES:
        if f"'descr': '{name}'".encode() in text:
            small_float(name)  # That teaches NumPy the name.
    try:
        header = io.BytesIO(struct.pack("<I", len(text)) + text)
        return npy.read_array_header_2_0(header, max_header_size=len(text))
    except Exception as error:  # It is parsed as Python, which can fail in many ways.
        raise ValueError(f"a header is damaged: {str(error)[:200]}") from None


def read_entry(stream: IO[bytes], size: int, name: str = "") -> StoredArray:
    """The entry of the `.npy` file of `size` bytes that the stream begins with."""
    shape, fortran, dtype = _read_header(stream)
    array = f"the array {name!r}" if name else "the array"
    if dtype.hasobject:
        raise ValueError(f"{array} holds pickled Python objects, which aioze never loads")
    if min(shape, default=0) < 0 or dtype.shape:
        raise ValueError(f"a header is damaged: {array} has shape {shape} and dtype {dtype}")
    start = stream.tell()
    entry = StoredArray(name, shape, dtype, fortran and sum(n > 1 for n in shape) > 1, start)
    if entry.nbytes > size - start:
        raise EOFError(f"{array} should have {entry.nbytes} bytes, but {size - start} are there")
    return entry


def _open_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, skipped: int) -> IO[bytes]:
    stream = archive.open(member)
    stream.read(skipped)  # Seeking would turn the checksum off.
    return stream


def _member_entry(
    file: IO[bytes], size: int, archive: zipfile.ZipFile, member: zipfile.ZipInfo
) -> StoredArray:
    name = member.filename.removesuffix(".npy")
    growth = _MOST_GROWTH.get(member.compress_type)
    if growth is None:  # The other methods cannot be unpacked in bounded memory.
        raise ValueError(
            f"its member {member.filename!r} has a compression that NumPy never uses "
            f"(zip method {member.compress_type}); save it again with np.savez_compressed"
        )
    if member.flag_bits & 1:
        raise ValueError(f"its member {member.filename!r} is encrypted; decrypt the archive first")
    if not 0 <= member.header_offset <= size - member.compress_size or (
        member.file_size > growth * member.compress_size
    ):
        raise EOFError(f"its member {member.filename!r} claims more bytes than the file holds")
    with archive.open(member) as stream:
        if stream.read(len(MAGIC)) != MAGIC:
            raise ValueError(f"its member {member.filename!r} is not a NumPy array")
    with archive.open(member) as stream:
        entry = read_entry(stream, member.file_size, name)
        skipped = stream.tell()
    offset = None
    if member.compress_type == zipfile.ZIP_STORED:
        file.seek(member.header_offset)
        lengths = _MEMBER_HEAD.unpack(read_exactly(file, _MEMBER_HEAD.size, "a header"))
        offset = file.tell() + sum(lengths) + skipped
    return entry._replace(offset=offset, member=partial(_open_member, archive, member, skipped))


def read_archive(file: IO[bytes], size: int) -> list[StoredArray]:
    try:
        archive = zipfile.ZipFile(file)
    except zipfile.BadZipFile as error:
        raise ValueError(f"it is cut short, or is no .npz archive ({error})") from None
    members = archive.infolist()
    file.seek(size - len(archive.comment) - _ARCHIVE_END.size)
    magic, count = _ARCHIVE_END.unpack(read_exactly(file, _ARCHIVE_END.size, "its directory"))
    if magic == ARCHIVE_MAGICS[1] and count not in (len(members) & 0xFFFF, 0xFFFF):
        raise ValueError(f"its directory is damaged: it lists {len(members)} of {count} members")
    arrays = (each for each in members if each.file_size or not each.filename.endswith("/"))
    entries = (_member_entry(file, size, archive, member) for member in arrays)
    # An archive that was added to may name a member twice, and then the later one counts.
    return list({entry.name: entry for entry in entries}.values())


class _Escaped:
    """A value whose `repr` is ASCII, so that a field of any name fits a header that NumPy's public
    calls write."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __repr__(self) -> str:
        return ascii(self._value)


def header_for(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    # NumPy would write a small float as mere bytes. It reads the name once ml_dtypes is imported.
    description = dtype.type.__name__ if is_small_float(dtype) else npy.dtype_to_descr(dtype)
    fields: Any = {"descr": _Escaped(description), "fortran_order": False, "shape": shape}
    header = io.BytesIO()
    try:
        npy.write_array_header_1_0(header, fields)
    except ValueError:  # It is too long for that version.
        npy.write_array_header_2_0(header, fields)
    return header.getvalue()
