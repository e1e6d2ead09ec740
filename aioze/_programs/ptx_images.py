"""Takes images and samplers out of NVIDIA's OpenCL output.

CUDA refuses a whole module if one kernel in it has such a parameter. No launch can fill one, so
that kernel keeps only its name and the number of its parameters, and the others still run.
"""

import re
from collections.abc import Collection

_REFERENCE = re.compile(r"(\.ptr\s{1,8})?\.(?:tex|surf|sampler)ref\b")
_SAMPLER = re.compile(r"\.global\s+\.samplerref\s+([\w$]++)\s*+(?:=\s*\{[^{}]*+\}\s*)?;")
_HEAD = re.compile(
    r"\.(entry|func)\s*+(?:\([^()]*+\)\s*+)?([\w$]++)\s*+(?:\([^()]*+\))?[^(){;]{0,200}+\{"
)
_BRACE = re.compile(r"[{}]")
_INSTRUCTION = re.compile(r"[\s;{](?:tex|tld4|txq|suld|sust|sured|suq|istypep)\.\w")


def is_reference(declaration: str) -> bool:
    return bool(_REFERENCE.search(declaration))


def without_samplers(text: str) -> str:
    """A sampler outside the kernels becomes a plain constant, since any code may name it."""
    return _SAMPLER.sub(r".const .align 8 .b8 \1[8];", text)


def _end_of_body(text: str, start: int) -> int:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()
    return len(text)


def without_code(text: str, refused: Collection[str]) -> str:
    """Empty the `refused` kernels, and the functions that use an image, which only they call."""
    pieces: list[str] = []
    position = 0
    while head := _HEAD.search(text, position):
        end = _end_of_body(text, head.end())
        body = text[head.end() : end]
        if head[1] == "entry" and head[2] in refused:
            body = "\n\tret;\n"
        elif head[1] == "func" and _INSTRUCTION.search(body):
            body = "\n\ttrap;\n"
        pieces += text[position : head.end()], body
        position = end
    # A function's parameter is either a reference, or a number that is marked as a pointer to one.
    return _REFERENCE.sub(lambda x: "" if x[1] else ".b64", "".join(pieces) + text[position:])
