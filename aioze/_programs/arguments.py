"""Checks a launch's arguments against the signature, and packs them for the driver."""

from __future__ import annotations

import operator
import struct
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from .._errors import name_given, outside_aioze
from .._memory.allocator import Allocator
from .._memory.buffer import Buffer
from .._memory.image import Image, Texture
from .._memory.pipe_slots import PipeArgument
from .._memory.region import Region
from .._memory.small_floats import bits_of, is_small_float
from .._native._binding import lib
from .._ze.hardware import Hardware
from . import image_arguments, layouts
from .signature import Parameter, integers

# The codes of `struct`: by a dtype's kind and size, and by the layout of a float2 or a double2.
_CODES = {"b1": "?", "f2": "e", "f4": "f", "f8": "d"}
_CODES |= {"i1": "b", "i2": "h", "i4": "i", "i8": "q", "u1": "B", "u2": "H", "u4": "I", "u8": "Q"}
_COMPLEX_CODES = {"f---" * 2: "=2f", "d-------" * 2: "=2d"}
_NATIVE_KINDS = {
    "pointer": lib.AIOZE_ARGUMENT_POINTER,
    "described_image": lib.AIOZE_ARGUMENT_POINTER,
    "local": lib.AIOZE_ARGUMENT_LOCAL,
}
_INDIRECT_FLAGS = {
    "host": lib.ZE_KERNEL_INDIRECT_ACCESS_FLAG_HOST,
    "device": lib.ZE_KERNEL_INDIRECT_ACCESS_FLAG_DEVICE,
    "shared": lib.ZE_KERNEL_INDIRECT_ACCESS_FLAG_SHARED,
}
_LOCAL_ALIGNMENT = 128
_SIZED_BY_VALUE = (np.ndarray, np.void, np.character)
"""The NumPy types whose instances differ in size."""


@dataclass(frozen=True, slots=True)
class Local:
    """The argument for a `local` pointer: that many bytes for each work-group."""

    nbytes: int
    """A positive int. Anything else raises `TypeError` or `ValueError`."""

    def __post_init__(self) -> None:
        try:
            nbytes = operator.index(self.nbytes)
        except TypeError:
            raise TypeError(f"Local takes an int, not {name_given(self.nbytes)}") from None
        if nbytes <= 0:
            raise ValueError(f"local memory has a positive size, not {nbytes}")
        if nbytes is not self.nbytes:  # Sums of NumPy's integers would wrap.
            object.__setattr__(self, "nbytes", nbytes)


def local_bytes(args: Iterable[object]) -> int:
    """Return the local memory that the `Local` arguments take together, with their padding."""
    total = 0
    for value in args:
        if isinstance(value, Local):
            total += -total % _LOCAL_ALIGNMENT + value.nbytes
    return total


def narrow_limit(hardware: Hardware) -> int | None:
    """Return the largest allocation that a kernel can address, or None if there is no limit.

    A launch with a larger allocation needs a *wide* build of its module, which has 64-bit offsets.
    """
    if hardware.max_allocation < hardware.total_memory:
        return hardware.max_allocation
    # Intel's cards of 4 GiB or less report no limit, and pinned memory can be larger than they are.
    is_small_card = hardware.max_allocation <= 1 << 32 and hardware.spirv_version >= (1, 0)
    return 1 << 32 if is_small_card else None


def _struct_code(parameter: Parameter) -> str:
    if parameter.kind == "number":
        return _CODES[parameter.dtypes[0].str[1:]]
    if parameter.kind == "sampler_bits":
        return "I"
    return f"{parameter.size}s" if parameter.kind == "record" else "Q"


def _element_names(parameter: Parameter) -> str:
    return " or ".join(map(str, parameter.dtypes))


def _convert_number(parameter: Parameter, value: Any, label: str) -> float:
    """Check a number, and return it as the parameter's first dtype holds it.

    An integer whose sign the binary does not tell has two dtypes, and takes the range of both.
    """
    dtype = parameter.dtypes[0]
    if isinstance(value, np.bool_):
        value = bool(value)
    if dtype.kind == "f" and isinstance(value, Real):
        try:
            struct.pack("=" + _struct_code(parameter), number := float(value))
        except OverflowError:
            raise OverflowError(f"{label}: {value} does not fit {dtype}") from None
        return number
    if dtype.kind == "f" or not isinstance(value, int | np.integer):
        wanted = "a real number" if dtype.kind == "f" else "an integer"
        raise TypeError(f"{label} takes {wanted}, not {name_given(value)}")
    integer = int(value)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if not low <= integer <= (high if len(parameter.dtypes) == 1 else 2 * high + 1):
        raise OverflowError(f"{label}: {integer} does not fit {_element_names(parameter)}")
    return integer if integer <= high else integer - (1 << 8 * dtype.itemsize)


def pack_number(parameter: Parameter, value: object, label: str) -> bytes:
    return struct.pack("=" + _struct_code(parameter), _convert_number(parameter, value, label))


def _warn(label: str, doubt: str) -> None:
    warnings.warn(f"{label} may be misread: {doubt}", RuntimeWarning, stacklevel=outside_aioze())


def _convert_record(parameter: Parameter, value: Any, label: str) -> bytes:
    """Check a vector or a struct that is passed by value, and return its bytes."""
    if type(value) is complex and parameter.layout in _COMPLEX_CODES:
        try:
            return struct.pack(_COMPLEX_CODES[parameter.layout], value.real, value.imag)
        except OverflowError:
            raise OverflowError(f"{label}: {value} does not fit complex64") from None
    if not isinstance(value, np.generic | np.ndarray) or value.dtype.hasobject:
        raise TypeError(
            f"{label} takes a NumPy value of {parameter.size} bytes, not {name_given(value)}"
        )
    # A vector may also come as complex numbers, or as a record with a field for each component.
    element = layouts.components(value.dtype)
    if not value.dtype.isnative or (parameter.dtypes and not element <= set(parameter.dtypes)):
        wanted = _element_names(parameter) or "native byte order"
        raise TypeError(f"{label} takes {wanted}, not {value.dtype}")
    data: bytes = value.tobytes()
    width = parameter.dtypes[0].itemsize if parameter.dtypes else 0
    is_three_vector = len(data) == 3 * width and parameter.size == 4 * width
    if len(data) != parameter.size and not is_three_vector:
        unpadded = bool(value.dtype.names) and not value.dtype.isalignedstruct
        advice = "; a dtype made with align=True has the padding of a C struct" * unpadded
        if parameter.layout and value.dtype.names and not advice:
            advice = f": {layouts.difference(parameter.layout, value.dtype)}"
        raise ValueError(f"{label} takes {parameter.size} bytes, not {len(data)}{advice}")
    is_one_record = value.dtype.names and value.dtype.itemsize == len(parameter.layout)
    if is_one_record and (doubt := layouts.difference(parameter.layout, value.dtype)):
        _warn(label, doubt)
    return data


def _is_same_vector(parameter: Parameter, dtype: np.dtype[Any]) -> bool:
    """Whether the dtype is complex or a record, and is laid out as the parameter's vector."""
    return (
        (dtype.kind == "c" or bool(dtype.names))
        and layouts.components(dtype) <= set(parameter.dtypes)
        and layouts.difference(parameter.layout, dtype) is None
    )


class Bound:
    """One launch's arguments, packed for its program, and the memory that they name."""

    def __init__(self) -> None:
        self.layout = b""
        """Tells the dispatcher whether the kernel prints, and each argument's kind and size."""
        self.values = b""
        self.reads: tuple[Region, ...] = ()
        self.writes: tuple[Region, ...] = ()
        self.pipes: tuple[Any, ...] = ()
        """The channels of the pipes among the arguments."""
        self.migrates = False
        """Whether some of the memory moves between host and device, so that an append may block."""
        self.wide = False
        """Whether some of the memory is an allocation over the device's `narrow_limit`."""


class _Check:
    """The quick check of one parameter's usual argument: a buffer, or a Python number.

    An argument that fails it is not yet refused. `Binder` then examines it in full.
    """

    def __init__(self, parameter: Parameter) -> None:
        self.is_pointer = parameter.kind == "pointer"
        self.fast_type: Any = Buffer if self.is_pointer else None
        """The exact type that needs no conversion. `struct` checks the range of such a number."""
        if parameter.kind == "number":
            self.fast_type = {"i": int, "u": int, "f": float}.get(parameter.dtypes[0].kind)
        self.dtypes = parameter.dtypes
        self.alignment = parameter.alignment
        self.is_const = parameter.const
        is_struct = bool(parameter.layout) and not parameter.dtypes
        self.compares_layout = is_struct or layouts.PADDING in parameter.layout
        """Whether each buffer's layout must be compared with that of the type pointed at."""

    def passes(self, region: Region) -> bool:
        address = region.address
        if not region.contiguous or address % self.alignment or self.compares_layout:
            return False
        return region.dtype in self.dtypes if self.dtypes else region.dtype.isnative


class Binder:
    """Checks and packs the arguments of one kernel. The kind of every parameter must be known."""

    def __init__(
        self,
        kernel: str,
        parameters: Sequence[Parameter],
        prints: bool,
        allocator: Allocator,
        local_room: int,
        global_reads: tuple[Region, ...],
        global_writes: tuple[Region, ...],
    ) -> None:
        """Beside its arguments, every launch reads and writes these globals of the module."""
        self._global_reads, self._global_writes = global_reads, global_writes
        self._narrow_limit = narrow_limit(allocator.hardware) or 0
        self._has_narrow_limit = bool(self._narrow_limit)
        self._kernel = kernel
        self._parameters = tuple(parameters)
        self._prints = prints
        self._allocator = allocator
        self._local_room = local_room
        self._has_local = any(parameter.kind == "local" for parameter in parameters)
        self._pack = struct.Struct("=" + "".join(map(_struct_code, parameters))).pack
        self._checks = tuple(map(_Check, parameters))
        self._image_keys = {
            index: image_arguments.cache_key(allocator, parameter)
            for index, parameter in enumerate(parameters)
            if parameter.kind in image_arguments.KINDS
        }
        words = [prints, len(parameters)]
        for parameter in parameters:
            words += _NATIVE_KINDS.get(parameter.kind, lib.AIOZE_ARGUMENT_VALUE), parameter.size
        self._layout = struct.pack(f"={len(words)}I", *words)

    def _label(self, index: int) -> str:
        parameter = self._parameters[index]
        declaration = f"{parameter.type_name} {parameter.name}".strip()
        detail = f" ({declaration})" if declaration else ""
        return f"argument {index}{detail} of {self._kernel}"

    def _wrong_count(self, given: int) -> TypeError:
        names = ", ".join(parameter.name or "?" for parameter in self._parameters)
        return TypeError(
            f"{self._kernel}({names}) takes {len(self._parameters)} arguments, not {given}"
        )

    def bind(self, args: tuple[Any, ...]) -> Bound:
        if len(args) != len(self._checks):
            raise self._wrong_count(len(args))
        bound, values = Bound(), list(args)
        bound.reads, bound.writes = self._global_reads, self._global_writes
        for index in range(len(args)):
            check = self._checks[index]
            if type(args[index]) is not check.fast_type:
                values[index] = self._convert(index, args[index], bound)
            elif check.is_pointer:
                values[index] = self._point_at(index, args[index], check, bound)
        if self._has_local:
            self._check_local(args)
        bound.layout = self._layout
        try:
            bound.values = self._pack(*values)
        except (struct.error, OverflowError):
            # A number is out of range. The full conversion names it, or wraps an unsigned value.
            for index, check in enumerate(self._checks):
                if check.fast_type in (int, float):
                    values[index] = self._convert(index, args[index], bound)
            bound.values = self._pack(*values)
        return bound

    def _point_at(self, index: int, buffer: Buffer, check: _Check, bound: Bound) -> int:
        """Add a buffer argument to the launch's regions, and return its address."""
        region, allocation = buffer._region, buffer._allocation
        foreign = allocation.owner is not self._allocator
        if buffer._lease.claim is None or foreign or not check.passes(region):
            self._examine_buffer(index, buffer)
        if not region.nbytes:
            return 0
        if check.is_const or buffer._readonly:
            bound.reads += buffer._region_alone()
        else:
            bound.writes += buffer._region_alone()
        bound.migrates |= allocation.migrates
        if self._has_narrow_limit and allocation.block.size > self._narrow_limit:
            bound.wide = True
        return region.address

    def reach(self, bound: Bound, buffers: tuple[Any, ...]) -> int:
        """Add buffers that the kernel finds through stored pointers to the launch's regions.

        Returns the flags of indirect access that the kernel's handle needs for them.
        """
        flags = 0
        for buffer in buffers:
            region, allocation = buffer._open_region(), buffer._allocation
            if allocation.owner is not self._allocator:
                raise ValueError("reaches names a buffer of another device; memcpy it to this one")
            if not region.nbytes:
                continue
            if buffer._readonly:
                bound.reads += (region,)
            else:
                bound.writes += (region,)
            bound.migrates |= allocation.migrates
            bound.wide |= self._has_narrow_limit and allocation.block.size > self._narrow_limit
            flags |= _INDIRECT_FLAGS[allocation.kind]
        return flags

    def _pass_image(self, index: int, value: Any, bound: Bound) -> int:
        """Add an image or a texture to the launch's regions, and return its handle or address."""
        passed = None
        if (type(value) is Image or type(value) is Texture) and value._pixels._lease.claim:
            passed = value._passed.get(self._image_keys[index])
        if passed is None:
            passed = image_arguments.pass_image(
                self._allocator, self._parameters[index], value, self._label(index)
            )
        argument, reads, writes = passed
        bound.reads += reads
        bound.writes += writes
        if self._has_narrow_limit and self._parameters[index].kind == "described_image":
            bound.wide |= value._pixels._allocation.block.size > self._narrow_limit
        return argument

    def _convert(self, index: int, value: Any, bound: Bound) -> object:
        """Check an argument that is not of its parameter's `fast_type`, and return what to pack."""
        if index in self._image_keys:
            return self._pass_image(index, value, bound)
        parameter = self._parameters[index]
        if parameter.kind == "pointer":
            if value is None:
                return 0
            if isinstance(value, PipeArgument):
                address, channel = value._bind(parameter, self._allocator, self._label(index))
                bound.pipes += (channel,)
                return address
            advice = "; upload it with device.from_host()" * isinstance(value, np.ndarray)
            raise TypeError(
                f"{self._label(index)} takes a Buffer or None, not {name_given(value)}{advice}"
            )
        if parameter.kind == "local":
            if isinstance(value, Local):
                return value.nbytes
            raise TypeError(
                f"{self._label(index)} takes aioze.Local(nbytes), not {name_given(value)}"
            )
        if parameter.kind in ("sampler", "sampler_bits"):
            images = self._allocator.context.images
            return image_arguments.pass_sampler(images, parameter, value, self._label(index))
        if parameter.kind == "object":
            raise image_arguments.cannot_pass(self._label(index))
        convert = _convert_number if parameter.kind == "number" else _convert_record
        return convert(parameter, value, self._label(index))

    def _examine_buffer(self, index: int, buffer: Buffer) -> None:
        """Check in full a buffer that failed the quick check. It may raise, warn or do neither."""
        parameter, region = self._parameters[index], buffer._region
        dtype = region.dtype
        if PipeArgument._C_TYPE.match(parameter.type_name):
            raise TypeError(f"{self._label(index)} takes a Pipe, not a Buffer")
        if buffer._lease.claim is None:
            error = buffer._closed()
            raise type(error)(f"{self._label(index)}: {error}")
        if buffer._allocation.owner is not self._allocator:
            raise ValueError(
                f"{self._label(index)} is a buffer of another device; memcpy it to this one"
            )
        if not dtype.isnative:
            raise TypeError(f"{self._label(index)} takes native byte order, not {dtype}")
        if is_small_float(dtype) and bits_of(dtype) in parameter.dtypes:
            dtype = bits_of(dtype)  # OpenCL C has no such type, so kernels take its bits.
        doubt = layouts.doubt(parameter.layout, dtype, region.shape) if parameter.layout else None
        is_other_type = parameter.dtypes and dtype not in parameter.dtypes
        if is_other_type and not _is_same_vector(parameter, dtype):
            mismatch = f"takes {_element_names(parameter)}, not {dtype}"
            if parameter.strict:
                advice = f": {doubt}" if doubt and dtype.names else ""
                raise TypeError(f"{self._label(index)} {mismatch}{advice}")
            if dtype.itemsize > 1:
                doubt = doubt or f"it {mismatch}"
        if not region.contiguous:
            raise ValueError(
                f"{self._label(index)} must be C-contiguous, and this view is strided; "
                "memcpy it into a buffer from empty_like(), or pass its whole buffer"
            )
        if region.address % parameter.alignment:
            raise ValueError(
                f"{self._label(index)} must start at a multiple of {parameter.alignment} bytes, "
                f"and this view starts {region.address % parameter.alignment} past one"
            )
        if doubt and region.nbytes:
            _warn(self._label(index), doubt)

    def _check_local(self, args: tuple[Any, ...]) -> None:
        if (total := local_bytes(args)) > self._local_room:
            raise ValueError(
                f"{self._kernel} is given {total} bytes of local memory, "
                f"and the device has room for {self._local_room}"
            )


class LooseBinder(Binder):
    """A binder for a kernel whose binary does not tell the kind of every parameter.

    It guesses those kinds from each launch's arguments, and keeps a `Binder` for each guess.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._binders: dict[tuple[object, ...], Binder] = {}

    def bind(self, args: tuple[Any, ...]) -> Bound:
        if len(args) != len(self._parameters):
            raise self._wrong_count(len(args))
        key = tuple([arg.nbytes if isinstance(arg, _SIZED_BY_VALUE) else type(arg) for arg in args])
        if key not in self._binders:
            self._binders[key] = Binder(
                self._kernel,
                [self._guess(index, value) for index, value in enumerate(args)],
                self._prints,
                self._allocator,
                self._local_room,
                self._global_reads,
                self._global_writes,
            )
        return self._binders[key].bind(args)

    def _guess(self, index: int, value: object) -> Parameter:
        """Return the parameter, with the kind that this argument implies if it had none."""
        parameter = self._parameters[index]
        if parameter.kind not in ("word", "unknown"):
            return parameter
        if value is None or isinstance(value, Buffer | PipeArgument):
            return parameter._replace(kind="pointer")
        if kind := image_arguments.guess_kind(self._allocator.context.images, value):
            return parameter._replace(kind=kind)
        if parameter.kind == "word":
            if isinstance(value, int | np.integer):
                return parameter._replace(kind="number", dtypes=integers(8))
            raise TypeError(
                f"{self._label(index)} takes a Buffer, None or an integer, not {name_given(value)}"
            )
        if isinstance(value, Local):
            return parameter._replace(kind="local")
        if isinstance(value, np.generic | np.ndarray):
            return parameter._replace(kind="record", size=value.nbytes)
        raise TypeError(
            f"the binary does not tell the type of {self._label(index)}: "
            f"pass a NumPy value such as np.int32(1), not {name_given(value)}"
        )
