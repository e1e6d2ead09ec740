"""Checks a SPIR-V module's structure, and reads its kernels' signatures.

Some runtimes crash on a module that is cut short, so nothing reaches a driver unchecked.
"""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._errors import BuildError
from . import layouts
from .binary import Binary
from .signature import Declared, Kind, Parameter, Signature, integers, vector_size, with_source_type

MAGICS = (b"\x03\x02\x23\x07", b"\x07\x23\x02\x03")
"""The first word of a module, in little-endian and in big-endian order."""

# The numbers are those of the SPIR-V specification. First the opcodes.
_NAME, _STRING, _EXT_INST, _DECORATE = 5, 7, 12, 71
_MEMORY_MODEL, _ENTRY_POINT, _EXECUTION_MODE, _CAPABILITY = 14, 15, 16, 17
_BOOL, _INT, _FLOAT, _VECTOR = 20, 21, 22, 23
_IMAGE, _SAMPLER, _ARRAY, _STRUCT, _POINTER = 25, 26, 28, 30, 32
_OBJECTS = _IMAGE, 27, 34, 35, 36, 37, 38  # the types of images, events, queues and pipes
_CONSTANT, _SPEC_TRUE, _SPEC_FALSE, _SPEC_CONSTANT = 43, 48, 49, 50
_FUNCTION, _PARAMETER, _FUNCTION_END, _CALL, _VARIABLE = 54, 55, 56, 57, 59
# Decorations.
_SPEC_ID, _PACKED, _BUILT_IN, _VOLATILE, _READ_ONLY = 1, 10, 11, 21, 22
_PARAMETER_ATTRIBUTE, _LINKAGE = 38, 41
# Storage classes.
_IN_CONSTANT, _IN_WORKGROUP, _IN_GLOBAL, _IN_FUNCTION = 0, 4, 5, 7
# Other operands.
_IMPORT = 1  # a kind of linkage
_NO_WRITE = 6  # an attribute of a parameter
_FLOAT64 = 10  # a capability
_LOCAL_SIZE = 17  # an execution mode
_PRINTF = 184  # an extended instruction of OpenCL
_OPENCL_64 = [2, 2]  # the memory model of OpenCL with 64-bit addresses

_HEADER_WORDS = 5


class _Type(NamedTuple):
    """What a launch needs to know of a type. The size of an unknown or absurd type is 0."""

    size: int = 0
    alignment: int = 1
    dtypes: tuple[np.dtype[Any], ...] = ()
    scalar: bool = False
    layout: str = ""
    """Empty if the type is larger than `layouts.LARGEST`."""


def _invalid(reason: str) -> BuildError:
    return BuildError(f"the SPIR-V module is invalid: {reason}")


def _string(words: list[int]) -> str:
    return array("I", words).tobytes().partition(b"\0")[0].decode(errors="replace")


def instructions(words: list[int]) -> Iterator[tuple[int, list[int]]]:
    """Yield the opcode and the operands of each instruction of a module."""
    at = _HEADER_WORDS
    while at < len(words):
        end = at + (words[at] >> 16)
        if not at < end <= len(words):
            raise _invalid("an instruction is cut off")
        yield words[at] & 0xFFFF, words[at + 1 : end]
        at = end


class _ParsedModule:
    """The declarations of a SPIR-V module, indexed by their ids.

    An instruction with the wrong operands raises `LookupError` or `ValueError`, in any method.
    """

    def __init__(self, words: list[int]) -> None:
        self.by_opcode: defaultdict[int, list[list[int]]] = defaultdict(list)
        """The operands of each instruction."""
        self.parameters: dict[int, list[list[int]]] = {}
        """For each function, the type and the id of each of its parameters."""
        type_declarations = []
        function = None
        for opcode, operands in instructions(words):
            if opcode > _DECORATE:  # Later opcodes declare nothing that is read here.
                continue
            self.by_opcode[opcode].append(operands)
            if opcode == _FUNCTION:
                function = self.parameters[operands[1]] = []
            elif opcode == _FUNCTION_END:
                function = None
            elif opcode == _PARAMETER and function is not None:
                function.append(operands)
            elif _BOOL <= opcode <= _POINTER:
                type_declarations.append((opcode, operands))
        if function is not None:
            raise _invalid("a function is cut off")
        self._check()
        self.names = {target: _string(rest) for target, *rest in self.by_opcode[_NAME]}
        self.decorations = {tuple(operands) for operands in self.by_opcode[_DECORATE]}
        self.numbers = {operands[1]: operands[2] for operands in self.by_opcode[_CONSTANT]}
        self.pointers = {id_: (space, target) for id_, space, target in self.by_opcode[_POINTER]}
        self.objects = {each[0] for opcode in _OBJECTS for each in self.by_opcode[opcode]}
        self.images = {id_: operands for id_, *operands in self.by_opcode[_IMAGE]}
        self.types: defaultdict[int, _Type] = defaultdict(_Type)
        for opcode, (id_, *operands) in type_declarations:
            facts = self._read_type(opcode, id_, operands)
            self.types[id_] = facts if facts.size < 1 << 32 else _Type(0, facts.alignment)

    def _check(self) -> None:
        if self.by_opcode[_MEMORY_MODEL] != [_OPENCL_64]:
            raise _invalid("it is not for OpenCL with 64-bit addresses, or it is cut off")
        wanted = {operands[1] for operands in self.by_opcode[_ENTRY_POINT]}
        wanted |= {operands[2] for operands in self.by_opcode[_CALL]}
        if not wanted <= self.parameters.keys():
            raise _invalid("it names a function that it does not hold")

    def _read_type(self, opcode: int, id_: int, operands: list[int]) -> _Type:
        if opcode == _BOOL:
            return _Type(1, 1, (np.dtype(bool),), True, "b")
        if opcode in (_INT, _FLOAT):
            size = operands[0] // 8
            if size not in ((1, 2, 4, 8) if opcode == _INT else (2, 4, 8)):
                return _Type()
            dtypes = integers(size) if opcode == _INT else (np.dtype(f"f{size}"),)
            return _Type(size, size, dtypes, True, layouts.of_number(dtypes[0]))
        if opcode == _VECTOR and (element := self.types[operands[0]]).dtypes:
            size = vector_size(element.dtypes[0], operands[1])
            layout = layouts.of_vector(element.dtypes[0], operands[1]) if size <= 128 else ""
            return _Type(size, size or 1, element.dtypes, layout=layout)
        if opcode == _ARRAY:
            element, count = self.types[operands[0]], self.numbers.get(operands[1], 0)
            # Compilers write some padding as an array of bytes.
            item = layouts.ANY if element.size == 1 else element.layout
            size = element.size * count
            layout = item * count if size <= layouts.LARGEST else ""
            return _Type(size, element.alignment, layout=layout)
        if opcode == _STRUCT:
            return self._read_struct(id_, [self.types[member] for member in operands])
        return _Type(8, 8, layout="q-------") if opcode == _POINTER else _Type()

    def _read_struct(self, id_: int, members: list[_Type]) -> _Type:
        packed = (id_, _PACKED) in self.decorations
        size, widest, layout = 0, 1, ""
        for member in members:
            alignment = 1 if packed else member.alignment
            size += -size % alignment + member.size
            widest = max(widest, alignment)
            if size <= layouts.LARGEST:
                layout = layout.ljust(size - member.size, layouts.PADDING) + member.layout
        size += -size % widest
        if size > layouts.LARGEST:
            return _Type(size, widest)
        if self.names.get(id_, "").startswith("union."):  # SPIR-V has only its largest member.
            return _Type(size, widest, layout=layouts.ANY * size)
        return _Type(size, widest, layout=layout.ljust(size, layouts.PADDING))

    def value(self, name: str, type_id: int) -> Parameter:
        """Return a parameter that is passed by value."""
        facts = self.types[type_id]
        if not facts.size:
            return Parameter(name, "unknown")
        kind: Kind = "number" if facts.scalar else "record"
        return Parameter(name, kind, dtypes=facts.dtypes, size=facts.size, layout=facts.layout)

    def parameter(self, type_id: int, id_: int) -> Parameter:
        """Return what a parameter's SPIR-V type alone tells of it."""
        name = self.names.get(id_, "")
        if [type_id] in self.by_opcode[_SAMPLER]:
            return Parameter(name, "sampler", "sampler_t")
        if type_id in self.images:
            _, dimension, is_depth, is_array, is_multisampled, _, _, *access = self.images[type_id]
            if dimension <= 2 and not (is_depth or is_array or is_multisampled):
                return Parameter(name, "image", f"image{dimension + 1}d_t", const=access == [0])
        if type_id in self.objects:
            return Parameter(name, "object")
        if type_id not in self.pointers:
            return self.value(name, type_id)
        space, target = self.pointers[type_id]
        if space == _IN_FUNCTION:  # how compilers pass a struct by value
            return self.value(name, target)
        if space == _IN_WORKGROUP:
            return Parameter(name, "local")
        element = self.types[target]
        untyped = element.size == 1  # void and char are both bytes here
        return Parameter(
            name,
            "pointer",
            dtypes=() if untyped else element.dtypes,
            alignment=element.alignment,
            const=space == _IN_CONSTANT,
            layout="" if untyped else element.layout,
        )

    def signatures(self) -> dict[str, Signature]:
        # The LLVM translator keeps source types as "kind.kernel.type,type,".
        strings = (_string(rest).split(".", 2) for _, *rest in self.by_opcode[_STRING])
        notes = {(each[0], each[1]): each[2] for each in strings if len(each) == 3}
        groups = {
            operands[0]: (operands[2], operands[3], operands[4])
            for operands in self.by_opcode[_EXECUTION_MODE]
            if operands[1] == _LOCAL_SIZE
        }
        found = {}
        for _, function, *rest in self.by_opcode[_ENTRY_POINT]:
            kernel, declared = _string(rest), self.parameters[function]
            parameters = [self.parameter(type_id, id_) for type_id, id_ in declared]
            types = _items(notes.get(("kernel_arg_type", kernel)), len(declared))
            qualifiers = _items(notes.get(("kernel_arg_type_qual", kernel)), len(declared))
            for i, (_, id_) in enumerate(declared):
                if types:
                    qualifier = qualifiers[i] if qualifiers else ""
                    qualifier += " volatile" * ((id_, _VOLATILE) in self.decorations)
                    parameters[i] = with_source_type(parameters[i], types[i], qualifier)
                unwritten = (id_, _PARAMETER_ATTRIBUTE, _NO_WRITE) in self.decorations
                if not qualifiers and unwritten and parameters[i].kind == "pointer":
                    parameters[i] = parameters[i]._replace(const=True)
            found[kernel] = Signature(tuple(parameters), groups.get(function))
        return found

    def symbols(self, imported: bool) -> dict[int, str]:
        """Return the names of the imported symbols, or else of the exported ones, by their ids."""
        return {
            operands[0]: _string(operands[2:-1])
            for operands in self.by_opcode[_DECORATE]
            if operands[1] == _LINKAGE and (operands[-1] == _IMPORT) == imported
        }

    def variables(self) -> list[int]:
        """Return the ids of the globals that kernels may write."""
        fixed = {each[0] for each in self.decorations if each[1] in (_BUILT_IN, _READ_ONLY)}
        return [
            id_
            for _, id_, space, *_ in self.by_opcode[_VARIABLE]
            if space == _IN_GLOBAL and id_ not in fixed
        ]

    def constants(self) -> dict[int, Parameter]:
        """Return the types of the specialization constants, by the ids that the user gives."""
        types = {
            operands[1]: operands[0]
            for opcode in (_SPEC_TRUE, _SPEC_FALSE, _SPEC_CONSTANT)
            for operands in self.by_opcode[opcode]
        }
        return {
            decoration[2]: self.value("", types[decoration[0]])
            for decoration in self.decorations
            if decoration[1] == _SPEC_ID
        }


def _items(note: str | None, count: int) -> list[str] | None:
    """Split a note that has an item and a comma for each of `count` parameters."""
    return note.split(",") if note is not None and note.count(",") == count else None


def probed_types(data: bytes, pattern: re.Pattern[str]) -> dict[str, Declared]:
    """Return the type that each probe asks about, by the probe's name.

    A probe is an exported function whose name matches. It takes a struct, whose only member has
    that type.
    """
    module, found = _ParsedModule(array("I", data).tolist()), {}
    members = {id_: operands for id_, *operands in module.by_opcode[_STRUCT]}
    for function, name in module.symbols(imported=False).items():
        if pattern.search(name) and function in module.parameters:
            passed = module.parameters[function][0][0]
            holder = module.pointers[passed][1] if passed in module.pointers else passed
            if holder in members and (facts := module.types[holder]).layout:
                element = facts.layout[0] if module.types[members[holder][0]].dtypes else ""
                found[name] = Declared(facts.layout, facts.alignment, element)
    return found


def read(data: bytes) -> Binary:
    """Check a module of either byte order, and return it in the host's, with its facts."""
    if len(data) % 4 or len(data) <= 4 * _HEADER_WORDS:
        raise _invalid("it is cut off")
    words = array("I", data)
    if data.startswith(MAGICS[1]):
        words.byteswap()
    try:
        module = _ParsedModule(words.tolist())
        imports = module.symbols(imported=True).values()
        exports = module.symbols(imported=False)
        variables = module.variables()
        prints = any(operands[3] == _PRINTF for operands in module.by_opcode[_EXT_INST])
        return Binary(
            words.tobytes(),
            spirv=True,
            signatures=module.signatures(),
            constants=module.constants(),
            prints=prints or any("assert_fail" in name for name in imports),
            needs_fp64=[_FLOAT64] in module.by_opcode[_CAPABILITY],
            variables={exports[id_]: True for id_ in variables if id_ in exports},
            has_globals=bool(variables),
            shares_state=bool(variables),
            imports=frozenset(imports),
            exports=frozenset(exports.values()),
        )
    except (LookupError, ValueError):
        raise _invalid("an instruction has the wrong operands") from None
