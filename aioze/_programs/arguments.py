"""Checks a launch's arguments against the signature, and packs them for the driver."""

from __future__ import annotations

import operator
import struct
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from .._errors import outside_aioze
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

_CODES = {"b1": "?", "f2": "e", "f4": "f", "f8": "d"}
_CODES |= {"i1": "b", "i2": "h", "i4": "i", "i8": "q", "u1": "B", "u2": "H", "u4": "I", "u8": "Q"}
_COMPLEX = {"f---" * 2: "=2f", "d-------" * 2: "=2d"}
_NATIVE_KINDS = {
    "pointer": lib.AIOZE_ARGUMENT_POINTER,
    "described_image": lib.AIOZE_ARGUMENT_POINTER,
    "local": lib.AIOZE_ARGUMENT_LOCAL,
}
_INDIRECT = {
    "host": lib.ZE_KERNEL_INDIRECT_ACCESS_FLAG_HOST,
    "device": lib.ZE_KERNEL_INDIRECT_ACCESS_FLAG_DEVICE,
    "shared": lib.ZE_KERNEL_INDIRECT_ACCESS_FLAG_SHARED,
}


@dataclass(frozen=True, slots=True)
class Local:
    """The argument for a `local` pointer: that many bytes for each work-group."""

    nbytes: int
    """A positive int. Anything else raises `TypeError` or `ValueError`."""

    def __post_init__(self) -> None:
        try:
            nbytes = operator.index(self.nbytes)
        except TypeError:
            raise TypeError(f"Local takes an int, not {type(self.nbytes).__name__}") from None
        if nbytes <= 0:
            raise ValueError(f"local memory has a positive size, not {nbytes}")
        if nbytes is not self.nbytes:  # Sums of NumPy's integers would wrap.
            object.__setattr__(self, "nbytes", nbytes)


def narrow_limit(hardware: Hardware) -> int | None:
    """The largest allocation that a kernel of the usual build can address, if there is a limit."""
    if hardware.max_allocation < hardware.total_memory:
        return hardware.max_allocation
    # Intel's cards of 4 GiB or less report no limit, and pinned memory can be larger than they are.
    small = hardware.max_allocation <= 1 << 32 and hardware.spirv_version >= (1, 0)
    return 1 << 32 if small else None


def _code(parameter: Parameter) -> str:
    if parameter.kind == "number":
        return _CODES[parameter.dtypes[0].str[1:]]
    if parameter.kind == "sampler_bits":
        return "I"
    return f"{parameter.size}s" if parameter.kind == "record" else "Q"


def _element_names(parameter: Parameter) -> str:
    return " or ".join(map(str, parameter.dtypes))


def _number(parameter: Parameter, value: Any, label: str) -> float:
    """The value as the parameter's first dtype holds it."""
    first = parameter.dtypes[0]
    if isinstance(value, np.bool_):
        value = bool(value)
    if first.kind == "f" and isinstance(value, Real):
        try:
            struct.pack("=" + _code(parameter), number := float(value))
        except OverflowError:
            raise OverflowError(f"{label}: {value} does not fit {first}") from None
        return number
    if first.kind == "f" or not isinstance(value, int | np.integer):
        wanted = "a real number" if first.kind == "f" else "an integer"
        raise TypeError(f"{label} takes {wanted}, not {type(value).__name__}")
    whole = int(value)
    low, high = (0, 1) if first.kind == "b" else (np.iinfo(first).min, np.iinfo(first).max)
    if not low <= whole <= (high if len(parameter.dtypes) == 1 else 2 * high + 1):
        raise OverflowError(f"{label}: {whole} does not fit {_element_names(parameter)}")
    return whole if whole <= high else whole - (1 << 8 * first.itemsize)


def pack_number(parameter: Parameter, value: object, label: str) -> bytes:
    return struct.pack("=" + _code(parameter), _number(parameter, value, label))


def _warn(label: str, doubt: str) -> None:
    warnings.warn(f"{label} may be misread: {doubt}", RuntimeWarning, stacklevel=outside_aioze())


def _record(parameter: Parameter, value: Any, label: str) -> bytes:
    if type(value) is complex and parameter.layout in _COMPLEX:
        try:
            return struct.pack(_COMPLEX[parameter.layout], value.real, value.imag)
        except OverflowError:
            raise OverflowError(f"{label}: {value} does not fit complex64") from None
    if not isinstance(value, np.generic | np.ndarray) or value.dtype.hasobject:
        raise TypeError(
            f"{label} takes a NumPy value of {parameter.size} bytes, not {type(value).__name__}"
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


def _means_the_same(parameter: Parameter, dtype: np.dtype[Any]) -> bool:
    """Whether it is a complex number or a record that has the bytes of the parameter's vector."""
    return (
        (dtype.kind == "c" or bool(dtype.names))
        and layouts.components(dtype) <= set(parameter.dtypes)
        and layouts.difference(parameter.layout, dtype) is None
    )


class Bound:
    """One launch's arguments, as its program holds them, and the memory that they name."""

    def __init__(self) -> None:
        self.layout = self.values = b""
        self.reads: tuple[Region, ...] = ()
        self.writes: tuple[Region, ...] = ()
        self.pipes: tuple[Any, ...] = ()
        """The channels of the pipes among the arguments."""
        self.migrates = False
        self.wide = False
        """Whether some of that memory is an allocation over the device's usual limit."""


class _Check:
    """What the usual argument for one parameter must pass."""

    def __init__(self, parameter: Parameter) -> None:
        numbers = {"i": int, "u": int, "f": float}
        self.plain: Any = Buffer if parameter.kind == "pointer" else None
        """Numbers of this type go straight to `struct`, which checks their range."""
        if parameter.kind == "number":
            self.plain = numbers.get(parameter.dtypes[0].kind)
        self.pointer = parameter.kind == "pointer"
        self.dtypes = parameter.dtypes
        self.alignment = parameter.alignment
        self.reads_only = parameter.const
        is_struct = bool(parameter.layout) and not parameter.dtypes
        self.compares = is_struct or layouts.PADDING in parameter.layout
        """Whether each buffer's layout must be compared with the type's."""

    def passes(self, region: Region) -> bool:
        address = region.address
        if not region.contiguous or address % self.alignment or self.compares:
            return False
        return region.dtype in self.dtypes if self.dtypes else region.dtype.isnative


class Binder:
    """One kernel's arguments, for a signature in which every kind is known."""

    def __init__(
        self,
        kernel: str,
        parameters: Sequence[Parameter],
        prints: bool,
        allocator: Allocator,
        local_room: int,
        reads: tuple[Region, ...],
        writes: tuple[Region, ...],
    ) -> None:
        """Every launch `reads` and `writes` these, beside its arguments."""
        hardware = allocator.hardware
        self._reads, self._writes = reads, writes
        self._largest = narrow_limit(hardware) or 0
        self._capped = bool(self._largest)
        self._kernel = kernel
        self._parameters = tuple(parameters)
        self._prints = prints
        self._allocator = allocator
        self._local_room = local_room
        self._has_local = any(parameter.kind == "local" for parameter in parameters)
        self._pack = struct.Struct("=" + "".join(map(_code, parameters))).pack
        self._checks = tuple(map(_Check, parameters))
        self._image_uses = {
            index: image_arguments.use_of(allocator, parameter)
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
        return f"argument {index} {f'({declaration}) ' * bool(declaration)}of {self._kernel}"

    def _wrong_count(self, given: int) -> TypeError:
        names = ", ".join(parameter.name or "?" for parameter in self._parameters)
        return TypeError(
            f"{self._kernel}({names}) takes {len(self._parameters)} arguments, not {given}"
        )

    def bind(self, args: tuple[Any, ...]) -> Bound:
        if len(args) != len(self._checks):
            raise self._wrong_count(len(args))
        bound, values = Bound(), list(args)
        bound.reads, bound.writes = self._reads, self._writes
        for index in range(len(args)):
            check = self._checks[index]
            if type(args[index]) is not check.plain:
                values[index] = self._convert(index, args[index], bound)
            elif check.pointer:
                values[index] = self._point_at(index, args[index], check, bound)
        if self._has_local:
            self._check_local(args)
        bound.layout = self._layout
        try:
            bound.values = self._pack(*values)
        except (struct.error, OverflowError):
            for index, check in enumerate(self._checks):
                if check.plain in (int, float):
                    values[index] = self._convert(index, args[index], bound)
            bound.values = self._pack(*values)
        return bound

    def _point_at(self, index: int, buffer: Buffer, check: _Check, bound: Bound) -> int:
        region, allocation = buffer._region, buffer._allocation
        foreign = allocation.owner is not self._allocator
        if buffer._lease.claim is None or foreign or not check.passes(region):
            self._review(index, buffer)
        if not region.nbytes:
            return 0
        if check.reads_only or buffer._readonly:
            bound.reads += buffer._region_alone()
        else:
            bound.writes += buffer._region_alone()
        bound.migrates |= allocation.migrates
        if self._capped and allocation.block.size > self._largest:
            bound.wide = True
        return region.address

    def reach(self, bound: Bound, buffers: tuple[Any, ...]) -> int:
        """Add buffers that the kernel finds by stored pointers. Return their indirect flags."""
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
            bound.wide |= self._capped and allocation.block.size > self._largest
            flags |= _INDIRECT[allocation.kind]
        return flags

    def _pass_image(self, index: int, value: Any, bound: Bound) -> int:
        passed = None
        if (type(value) is Image or type(value) is Texture) and value._pixels._lease.claim:
            passed = value._passed.get(self._image_uses[index])
        if passed is None:
            facts = self._allocator, self._parameters[index], value, self._label(index)
            passed = image_arguments.pass_image(*facts)
        number, reads, writes = passed
        bound.reads += reads
        bound.writes += writes
        if self._capped and self._parameters[index].kind == "described_image":
            bound.wide |= value._pixels._allocation.block.size > self._largest
        return number

    def _convert(self, index: int, value: Any, bound: Bound) -> object:
        if index in self._image_uses:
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
                f"{self._label(index)} takes a Buffer or None, not {type(value).__name__}{advice}"
            )
        if parameter.kind == "local":
            if isinstance(value, Local):
                return value.nbytes
            raise TypeError(
                f"{self._label(index)} takes aioze.Local(nbytes), not {type(value).__name__}"
            )
        if parameter.kind in ("sampler", "sampler_bits"):
            images = self._allocator.context.images
            return image_arguments.pass_sampler(images, parameter, value, self._label(index))
        if parameter.kind == "object":
            raise image_arguments.cannot_pass(self._label(index))
        convert = _number if parameter.kind == "number" else _record
        return convert(parameter, value, self._label(index))

    def _review(self, index: int, buffer: Buffer) -> None:
        """Refuse a buffer that the quick check did not pass, warn of it, or let it through."""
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
        other = parameter.dtypes and dtype not in parameter.dtypes
        if other and not _means_the_same(parameter, dtype):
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
        total = 0
        for value in args:
            if isinstance(value, Local):
                total += -total % 128 + value.nbytes
        if total > self._local_room:
            raise ValueError(
                f"{self._kernel} is given {total} bytes of local memory, "
                f"and the device has room for {self._local_room}"
            )


class LooseBinder(Binder):
    """A binder for a signature with gaps, which each launch's own arguments fill."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._variants: dict[tuple[object, ...], Binder] = {}

    def bind(self, args: tuple[Any, ...]) -> Bound:
        if len(args) != len(self._parameters):
            raise self._wrong_count(len(args))
        key = tuple([each.nbytes if isinstance(each, _SIZED) else type(each) for each in args])
        if key not in self._variants:
            parameters = [self._guess(index, value) for index, value in enumerate(args)]
            facts = self._prints, self._allocator, self._local_room, self._reads, self._writes
            self._variants[key] = Binder(self._kernel, parameters, *facts)
        return self._variants[key].bind(args)

    def _guess(self, index: int, value: object) -> Parameter:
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
                f"{self._label(index)} takes a Buffer, None or an integer, "
                f"not {type(value).__name__}"
            )
        if isinstance(value, Local):
            return parameter._replace(kind="local")
        if isinstance(value, np.generic | np.ndarray):
            return parameter._replace(kind="record", size=value.nbytes)
        raise TypeError(
            f"the binary does not tell the type of {self._label(index)}: "
            f"pass a NumPy value such as np.int32(1), not {type(value).__name__}"
        )


_SIZED = (np.ndarray, np.void, np.character)
