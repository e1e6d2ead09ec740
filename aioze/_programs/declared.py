"""Asks the compiler what the typedefs and structs in a kernel's signature are.

Its output names them and tells little more: PTX has only their alignment, and in SPIR-V the type
behind a pointer is a guess from how the kernel uses it. So the source is compiled once more, with a
probe for each of those types after it.
"""

import re
from collections.abc import Iterable, Mapping

import numpy as np

from . import layouts, ptx, spirv
from .signature import Declared, Signature, is_named_type, with_declared_type

_PROBE = re.compile(r"aioze_type_(\d+)_")
# A probe for PTX sets every number of a type to -3, whose bytes tell the number's type.
_VALUES = 2048
_MINUS_THREE = {np.array(-3, name).tobytes(): code for code, name in layouts.CODES.items()}
_NUMBER = re.compile(b"|".join(map(re.escape, sorted(_MINUS_THREE, key=len, reverse=True))))


def wanted(binary: bytes) -> dict[str, list[str]]:
    """The types to ask about, each with the kernels that take it."""
    is_spirv = binary.startswith(spirv.MAGICS)
    found: dict[str, list[str]] = {}
    for kernel, signature in (spirv if is_spirv else ptx).read(binary).signatures.items():
        for parameter in signature.parameters:
            name = parameter.type_name.removesuffix("*").strip()
            hidden = parameter.kind == "pointer" or (parameter.kind == "record" and not is_spirv)
            if hidden and is_named_type(name):
                found.setdefault(name, []).append(kernel)
    return found


def probes(names: Iterable[tuple[int, str]], for_ptx: bool) -> str:
    """Source for these numbered types."""
    lines = ["", ""]
    for number, name in names:
        probe = f"aioze_type_{number}_"
        if for_ptx:
            lines.append(f"typedef struct {{ {name} aioze; char aioze_end; }} {probe}holder;")
            lines.append(f"__constant {probe}holder {probe}[1] = {{{'-3, ' * _VALUES}}};")
            lines.append(
                f"__kernel void {probe}use(__global ulong *aioze) {{ *aioze = (ulong){probe}; }}"
            )
        else:
            lines.append(f"typedef struct {{ {name} aioze; }} {probe}holder;")
            lines.append(f"void {probe}({probe}holder aioze) {{}}")
    return "\n".join(lines) + "\n"


def _from_values(constant: ptx.Array) -> Declared:
    """The probe's last member tells whether the bytes before it can be trusted. It is missing if
    the values ran out, and early if the compiler left out the padding of a vector of three."""
    size, alignment = constant.size - constant.alignment, constant.alignment
    data = (constant.data or b"").rstrip(b"\0")
    layout = [layouts.ANY if byte else layouts.PADDING for byte in data[:-1]]
    codes = []
    for number in _NUMBER.finditer(data[:-1]):
        codes.append(_MINUS_THREE[number[0]])
        layout[number.start() : number.end()] = codes[-1].ljust(len(number[0]), "-")
    is_vector = len(set(codes)) == 1 and alignment == size
    if len(layout) != size and not (is_vector and len(codes) == 3):
        return Declared(layouts.ANY * size, alignment, "")
    padded = "".join(layout).ljust(size, layouts.PADDING)
    return Declared(padded, alignment, codes[0] if is_vector else "")


def read(binary: bytes, names: list[str], unions: bool) -> dict[str, Declared]:
    """From the output for source with probes. A probe for PTX sees one member of a union alone, so
    it tells only sizes if the source may have `unions`."""
    if binary.startswith(spirv.MAGICS):
        found = spirv.held_types(binary, _PROBE)
    else:
        arrays = ptx.arrays(binary.decode(errors="replace"))
        found = {
            each.name: _from_values(each)
            for each in arrays
            if _PROBE.fullmatch(each.name) and each.size > each.alignment
        }
        if unions:
            found = {
                symbol: each._replace(layout=layouts.ANY * len(each.layout), element="")
                for symbol, each in found.items()
            }
    numbers = ((_PROBE.search(symbol), each) for symbol, each in found.items())
    return {names[int(match[1])]: each for match, each in numbers if match}


def apply(
    signatures: Mapping[str, Signature], types: Mapping[str, Declared]
) -> dict[str, Signature]:
    return {
        kernel: signature._replace(
            parameters=tuple(
                with_declared_type(each, types.get(each.type_name.removesuffix("*").strip()))
                for each in signature.parameters
            )
        )
        for kernel, signature in signatures.items()
    }
