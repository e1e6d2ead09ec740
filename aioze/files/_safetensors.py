"""Reads and writes the headers of safetensors files.

These functions block, so they run in a job's thread.
"""

import json
import struct
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from .._errors import UnsupportedError
from .._memory.buffer import Buffer
from .._memory.small_floats import NAMES, small_float
from ._stored import StoredArray, read_exactly

_LENGTH = struct.Struct("<Q")
"""The start of a file: the length of the JSON header that follows."""
_DTYPES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "C64": "complex64",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_CODES = {name: code for code, name in _DTYPES.items()}


def _library() -> Any:
    try:
        import safetensors
    except ImportError:
        pass
    else:
        if tuple(map(int, safetensors.__version__.split(".")[:2])) >= (0, 8):
            return safetensors
    raise UnsupportedError(
        "loading safetensors needs their library: pip install 'safetensors>=0.8'"
    )


def _dtype_of(code: str, tensor: str) -> np.dtype[Any]:
    if code not in _DTYPES:
        raise ValueError(f"the tensor {tensor!r} has the type {code}, for which NumPy has no dtype")
    name = _DTYPES[code]
    return small_float(name) if name in NAMES else np.dtype(name)


def describe_tensors(file: IO[bytes], size: int) -> list[StoredArray]:
    """Read the header, and return the tensors in the file's order.

    The library gives no offsets, but checks that the tensors fill the rest of the file with no gap.
    """
    offset = _LENGTH.size + _LENGTH.unpack(read_exactly(file, _LENGTH.size, "its header"))[0]
    if offset > size:
        raise EOFError(f"its header should end at byte {offset}, but the file has {size}")
    library = _library()
    arrays = []
    # The library gets the open file, as the path may name another by now. It must not map the file,
    # as one that shrinks would then end the process.
    try:
        with library.safe_open(
            f"/proc/self/fd/{file.fileno()}", "numpy", backend="pread"
        ) as header:
            for name in header.offset_keys():
                tensor = header.get_slice(name)
                dtype = _dtype_of(tensor.get_dtype(), name)
                arrays.append(StoredArray(name, tuple(tensor.get_shape()), dtype, False, offset))
                offset += arrays[-1].nbytes
    except library.SafetensorError as error:
        if "not fully covered" in str(error):
            raise EOFError(f"its {size} bytes are not as many as its header claims") from None
        raise ValueError(f"its header is damaged ({error})") from None
    return arrays


def lay_out(buffers: Mapping[str, Buffer]) -> tuple[bytes, list[Buffer]]:
    """Return the header for these buffers, and the buffers in the file's order.

    The widest dtypes come first, so that all tensors are aligned. The library cannot help here, as
    it writes a header only together with data that is in host memory.
    """
    ordered = sorted(buffers.items(), key=lambda item: -item[1].dtype.itemsize)
    tensors, offset = {}, 0
    for name, buffer in ordered:
        if name == "__metadata__":
            raise ValueError(f"safetensors keeps the name {name!r} for itself; choose another")
        if (code := _CODES.get(buffer.dtype.name)) is None:
            raise TypeError(
                f"safetensors has no type for {name!r}, which is {buffer.dtype}; save a .npz file"
            )
        span = offset, offset + buffer.nbytes
        offset += buffer.nbytes
        tensors[name] = {"dtype": code, "shape": buffer.shape, "data_offsets": span}
    text = json.dumps(tensors, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    return _LENGTH.pack(len(text)) + text, [buffer for _, buffer in ordered]
