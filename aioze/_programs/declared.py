"""Asks the compiler what the typedefs and structs in a kernel's signature are.

A compiler's output names those types and tells little more: PTX has only their alignment, and in
SPIR-V the type behind a pointer is a guess from how the kernel uses it. So the source is compiled
once more, with a *probe* for each type after it. A probe for SPIR-V is a function that takes the
type by value. A probe for PTX is a constant of the type, whose bytes show the layout.
"""

import re
from collections.abc import Iterable, Mapping

import numpy as np

from . import layouts, ptx, spirv
from .signature import Declared, Signature, is_named_type, with_declared_type, without_star

_PROBE = re.compile(r"aioze_type_(\d+)_")
# A probe for PTX sets every number of a type to -3, whose bytes tell the number's type.
_PROBE_VALUES = 2048
_MINUS_THREE = {np.array(-3, name).tobytes(): code for code, name in layouts.CODES.items()}
_NUMBER = re.compile(b"|".join(map(re.escape, sorted(_MINUS_THREE, key=len, reverse=True))))


def types_to_probe(binary: bytes) -> dict[str, list[str]]:
    """Return the types that the binary names and does not explain, each with its kernels."""
    is_spirv = binary.startswith(spirv.MAGICS)
    found: dict[str, list[str]] = {}
    for kernel, signature in (spirv if is_spirv else ptx).read(binary).signatures.items():
        for parameter in signature.parameters:
            name = without_star(parameter.type_name)
            hidden = parameter.kind == "pointer" or (parameter.kind == "record" and not is_spirv)
            if hidden and is_named_type(name):
                found.setdefault(name, []).append(kernel)
    return found


def probes(names: Iterable[tuple[int, str]], for_ptx: bool) -> str:
    """Return the source of a probe for each of these numbered types."""
    lines = ["", ""]
    for number, name in names:
        probe = f"aioze_type_{number}_"
        if for_ptx:
            lines.append(f"typedef struct {{ {name} aioze; char aioze_end; }} {probe}holder;")
            lines.append(f"__constant {probe}holder {probe}[1] = {{{'-3, ' * _PROBE_VALUES}}};")
            lines.append(
                f"__kernel void {probe}use(__global ulong *aioze) {{ *aioze = (ulong){probe}; }}"
            )
        else:
            lines.append(f"typedef struct {{ {name} aioze; }} {probe}holder;")
            lines.append(f"void {probe}({probe}holder aioze) {{}}")
    return "\n".join(lines) + "\n"


def _from_probe(constant: ptx.Array) -> Declared:
    """Work out a type's layout from the bytes of its probe for PTX.

    The probe's last member, `aioze_end`, tells whether the bytes before it can be trusted. It is
    missing if the values ran out, and early if the compiler left out the padding of a vector of
    three.
    """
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
    """Return the layouts of the named types, from the binary of a source with their probes.

    A probe for PTX sees only one member of a union. So if the source may have `unions`, only sizes
    and alignments are taken from it.
    """
    if binary.startswith(spirv.MAGICS):
        found = spirv.probed_types(binary, _PROBE)
    else:
        arrays = ptx.arrays(binary.decode(errors="replace"))
        found = {
            array.name: _from_probe(array)
            for array in arrays
            if _PROBE.fullmatch(array.name) and array.size > array.alignment
        }
        if unions:
            found = {
                symbol: type_._replace(layout=layouts.ANY * len(type_.layout), element="")
                for symbol, type_ in found.items()
            }
    return {
        names[int(match[1])]: type_
        for symbol, type_ in found.items()
        if (match := _PROBE.search(symbol))
    }


def apply(
    signatures: Mapping[str, Signature], types: Mapping[str, Declared]
) -> dict[str, Signature]:
    """Return the signatures, with the layouts of these types added to their parameters."""
    return {
        kernel: signature._replace(
            parameters=tuple(
                with_declared_type(parameter, types.get(without_star(parameter.type_name)))
                for parameter in signature.parameters
            )
        )
        for kernel, signature in signatures.items()
    }
