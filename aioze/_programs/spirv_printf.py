"""Makes up for two faults of `printf` in Intel's CPU runtime.

That runtime stores four components of a vector of three and reads three, so it misreads the
arguments after such a vector, unless the components are chars or shorts. It also returns a count
where OpenCL C returns 0.
"""

from array import array
from contextlib import suppress
from itertools import count

from . import spirv
from .formats import CONVERSION

# Opcodes of the SPIR-V specification.
_EXT_INST, _FUNCTION, _EXTRACT, _BITCAST, _SHIFT_SIGN = 12, 54, 81, 124, 195
_VECTOR, _ARRAY, _POINTER = 23, 28, 32
_CONSTANT, _COMPOSITE, _NULL, _CONSTANT_OPERATION, _VARIABLE = 43, 44, 46, 52, 59
_ADDRESSES = 65, 66, 67, 70, _BITCAST  # access chains and casts, whose third word is the base
_TYPES = range(19, 40)
_WITHOUT_RESULT = 5, 71  # A name or a decoration may start with a type too.

_PRINTF = 184  # an extended instruction of OpenCL
_IN_CONSTANT = 0  # a storage class
_HEADER_WORDS = 5
_ID_BOUND = 3  # the word of the header that holds the first unused id
_MOST_CASTS = 8  # between a format's variable and its use


class _Editor:
    """Makes new instructions for one module. An instruction is a list: opcode, then operands.

    A method raises `LookupError` or `ValueError` where the code is not of the form it expects.
    """

    def __init__(self, words: list[int]) -> None:
        self.header = words[:_HEADER_WORDS]
        self.instructions = [[opcode, *operands] for opcode, operands in spirv.instructions(words)]
        self.types = {each[1]: each for each in self.instructions if each[0] in _TYPES}
        self.values = {
            each[2]: each
            for each in self.instructions
            if len(each) > 2
            and each[0] not in (*_TYPES, *_WITHOUT_RESULT)
            and each[1] in self.types
        }
        self.ids = count(words[_ID_BOUND])
        self.new_globals: list[list[int]] = []

    def _add(self, to: list[list[int]], opcode: int, type_: int | None, *operands: int) -> int:
        """Append an instruction with a new result id to the list `to`, and return that id."""
        result = next(self.ids)
        to.append([opcode, *([] if type_ is None else [type_]), result, *operands])
        return result

    def _number(self, id_: int) -> int:
        constant = self.values[id_]
        if constant[0] not in (_CONSTANT, _NULL):
            raise LookupError
        return constant[3] if constant[0] == _CONSTANT else 0

    def _literal(self, pointer: int) -> list[int]:
        """Return the constant array of characters at whose start the pointer points."""
        for _ in range(_MOST_CASTS):
            opcode, _, _, *operands = self.values[pointer]
            if opcode == _VARIABLE and self.values[operands[1]][0] == _COMPOSITE:
                return self.values[operands[1]]
            if opcode == _CONSTANT_OPERATION:
                opcode, *operands = operands
            if opcode not in _ADDRESSES or any(map(self._number, operands[1:])):
                break
            pointer = operands[0]
        raise LookupError

    def _declare(self, text: bytes, like: list[int]) -> int:
        """Declare a constant that holds the text, with the types of another literal."""
        to = self.new_globals
        _, _, character, old_length = self.types[like[1]]
        _, integer, _, _, *high_word = self.values[old_length]
        length = self._add(to, _CONSTANT, integer, len(text), *high_word)
        type_ = self._add(to, _ARRAY, None, character, length)
        codes = {code: self._add(to, _CONSTANT, character, code) for code in sorted(set(text))}
        value = self._add(to, _COMPOSITE, type_, *(codes[code] for code in text))
        pointer = self._add(to, _POINTER, None, _IN_CONSTANT, type_)
        return self._add(to, _VARIABLE, pointer, _IN_CONSTANT, value)

    def split_vectors(self, call: list[int]) -> list[list[int]]:
        """Return code that ends in the call, with three scalars for each vector of three."""
        pointer, *arguments = call[5:]
        literal = self._literal(pointer)
        text = bytes(self._number(each) & 0xFF for each in literal[3:])
        code: list[list[int]] = []
        conversions = [each for each in CONVERSION.finditer(text) if each["letter"]]
        if any(b"*" in each["flags"] for each in conversions):  # OpenCL C does not allow it.
            return [call]
        for index, match in reversed(list(enumerate(conversions))):
            flags, components, length, letter = match.groups()
            if components != b"3" or length in (b"h", b"hh"):
                continue
            vector = arguments[index]
            opcode, _, component, *_ = self.types[self.values[vector][1]]
            if opcode == _VECTOR:
                scalars = [self._add(code, _EXTRACT, component, vector, at) for at in range(3)]
                arguments[index : index + 1] = scalars
                one = b"%" + flags + b"l" * (length == b"l") + letter
                text = text[: match.start()] + b",".join([one] * 3) + text[match.end() :]
        if not code:
            return [call]
        start = self._add(code, _BITCAST, self.values[pointer][1], self._declare(text, literal))
        return [*code, [*call[:5], start, *arguments]]

    def without_count(self, call: list[int]) -> list[list[int]]:
        """Return code that makes the call, and turns its result into 0, or -1 if negative."""
        opcode, integer, result, *operands = call
        code: list[list[int]] = []
        counted = self._add(code, opcode, integer, *operands)
        bits = self._add(self.new_globals, _CONSTANT, integer, 31)
        return [*code, [_SHIFT_SIGN, integer, result, counted, bits]]


def adapt(data: bytes) -> bytes:
    """Return the module with its calls of `printf` mended. It must have passed `spirv.read`."""
    editor, edited = _Editor(array("I", data).tolist()), []
    for instruction in editor.instructions:
        code = [instruction]
        if instruction[0] == _EXT_INST and instruction[4] == _PRINTF:
            with suppress(LookupError, ValueError):  # Its format is no literal, or does not fit it.
                code = editor.split_vectors(instruction)
            code += editor.without_count(code.pop())
        edited += code
    if not editor.new_globals:
        return data
    first = next((at for at, each in enumerate(edited) if each[0] == _FUNCTION), len(edited))
    edited[first:first] = editor.new_globals
    words = array("I", editor.header)
    words[_ID_BOUND] = next(editor.ids)
    for opcode, *operands in edited:
        words.extend([(len(operands) + 1) << 16 | opcode, *operands])
    return words.tobytes()
