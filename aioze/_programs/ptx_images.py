"""Images in PTX.

Texture and surface objects are plain 64-bit values, in CUDA C and in `images.cl`.

OpenCL C that is built without that header has references for its images and samplers, and CUDA
refuses a whole module if one kernel in it has such a parameter. No launch can fill one, so that
kernel keeps only its name and the number of its parameters, and the others still run.
"""

import re
from collections.abc import Collection

from .signature import SURFACE, TEXTURE, Parameter

_REFERENCE = re.compile(r"(\.ptr\s{1,8})?\.(?:tex|surf|sampler)ref\b")
_SAMPLER = re.compile(r"\.global\s+\.samplerref\s+([\w$]++)\s*+(?:=\s*\{[^{}]*+\}\s*)?;")
_HEAD = re.compile(
    r"\.(entry|func)\s*+(?:\([^()]*+\)\s*+)?([\w$]++)\s*+(?:\([^()]*+\))?[^(){;]{0,200}+\{"
)
_BRACE = re.compile(r"[{}]")
_INSTRUCTION = re.compile(r"[\s;{](?:tex|tld4|txq|suld|sust|sured|suq|istypep)\.\w")
_OBJECT = re.compile(r"[\s;{](tex|tld4|txq|suld|sust|sured|suq)\.[^;\[]{0,200}+\[\s*(%\w+)")
_LOAD = re.compile(r"ld\.param\.[ub]64\s+(%\w+),\s*\[([\w$]+)\]")


def uses_objects(text: str) -> bool:
    return bool(_INSTRUCTION.search(text))


def name_objects(
    parameters: list[Parameter], declarations: list[str], text: str, start: int
) -> list[Parameter]:
    """Give a type to each word that the body after `start` uses as a texture or as a surface."""
    body = text[start : _end_of_body(text, start + 1)]
    origins = dict(_LOAD.findall(body))
    types = {
        origins.get(register): SURFACE if instruction.startswith("su") else TEXTURE
        for instruction, register in _OBJECT.findall(body)
    }
    return [
        each._replace(type_name=types.get(name.split()[-1], "")) if each.kind == "word" else each
        for each, name in zip(parameters, declarations, strict=True)
    ]


def unify(text: str) -> str:
    """Turn the output for `images.cl` to CUDA's mode, where a texture has its own sampler."""
    text = re.sub(r",\s*texmode_independent", "", text, count=1)
    return re.sub(r"\[(%\w+),\1,\{", r"[\1,{", text)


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


def without_code(text: str, refused: Collection[str], had_references: bool) -> str:
    """Empty the `refused` kernels, and the functions that use a reference: only they call those."""
    pieces: list[str] = []
    position = 0
    while head := _HEAD.search(text, position):
        end = _end_of_body(text, head.end())
        body = text[head.end() : end]
        if head[1] == "entry" and head[2] in refused:
            body = "\n\tret;\n"
        elif head[1] == "func" and had_references and _INSTRUCTION.search(body):
            body = "\n\ttrap;\n"
        pieces += text[position : head.end()], body
        position = end
    # A function's parameter is either a reference, or a number that is marked as a pointer to one.
    return _REFERENCE.sub(lambda x: "" if x[1] else ".b64", "".join(pieces) + text[position:])
