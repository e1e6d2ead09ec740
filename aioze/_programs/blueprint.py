"""What a module is built from, kept so that it can be linked, saved and built again."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

from .._errors import UnsupportedError
from .._ze.hardware import Hardware
from .arguments import pack_number
from .binary import Binary
from .signature import Declared

WIDE = "-ze-opt-greater-than-4GB-buffer-required"

Source: TypeAlias = tuple[str, tuple[str, ...]]
"""OpenCL C, and its options."""


class Unit(NamedTuple):
    """The output of one compiler run, or one binary that was loaded."""

    data: bytes
    """Empty where a compiler gives nothing until it links."""
    flags: tuple[str, ...]
    constants: Mapping[int, bytes]
    sources: tuple[Source, ...] = ()
    log: str = ""
    """The compiler's warnings."""
    types: Mapping[str, Declared] = MappingProxyType({})
    """What the typedefs and structs of its kernels' parameters are."""


class Blueprint(NamedTuple):
    units: tuple[Unit, ...]
    facts: Binary
    """Those of all the units, without their data."""
    wide: bool = False
    """Whether it was built for buffers over the device's usual limit."""
    offsets: bool = False
    """Whether it was built to heed a global offset."""


def pack_constants(
    facts: Binary, constants: Mapping[int, object], hardware: Hardware
) -> dict[int, bytes]:
    if constants and hardware.spirv_version < (1, 0):
        raise UnsupportedError(
            f"specialization constants need the capability 'spirv', which {hardware.name} lacks"
        )
    packed = {}
    for key, value in constants.items():
        if key not in facts.constants or not hasattr(key, "__index__"):
            raise ValueError(
                f"the module has no specialization constant {key!r}; "
                f"its ids are {sorted(facts.constants)}"
            )
        label = f"specialization constant {key}"
        packed[int(key)] = pack_number(facts.constants[key], value, label)
    return packed
