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
"""The flag of a *wide* build, whose kernels can address allocations over `narrow_limit`."""

Source: TypeAlias = tuple[str, tuple[str, ...]]
"""OpenCL C, and its options."""


class Unit(NamedTuple):
    """The output of one compilation, or one binary that was loaded."""

    data: bytes
    """Empty for a partial build by a compiler that gives no output until it links."""
    flags: tuple[str, ...] = ()
    """The options for the driver, which turns the data into machine code."""
    constants: Mapping[int, bytes] = MappingProxyType({})
    """The packed values of specialization constants, by their ids."""
    sources: tuple[Source, ...] = ()
    """The OpenCL C that it came from, which a link may have to compile again."""
    log: str = ""
    """The compiler's warnings."""
    types: Mapping[str, Declared] = MappingProxyType({})
    """The layouts of the typedefs and structs among its kernels' parameters, by their names."""


class Blueprint(NamedTuple):
    """All that is needed to build a module again. It holds no handle of a driver."""

    units: tuple[Unit, ...]
    facts: Binary
    """The facts of all the units, merged. Its `data` is empty."""
    wide: bool = False
    """Whether the module was built for allocations over the device's `narrow_limit`."""
    offsets: bool = False
    """Whether the module was built to honour a global offset."""


def pack_constants(
    facts: Binary, constants: Mapping[int, object], hardware: Hardware
) -> dict[int, bytes]:
    """Check the values of specialization constants against their types, and pack each."""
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
