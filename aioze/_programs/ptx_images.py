"""Finds and rewrites the uses of images in PTX.

PTX has two forms of them. An *object* is a texture or a surface as a plain 64-bit value, which is
what CUDA C and `images.cl` use.

OpenCL C that is built without `images.cl` has *references* for its images and samplers, and CUDA
refuses a whole module if one kernel in it has such a parameter. No launch can pass a reference. So
that kernel keeps only its name and the number of its parameters, and the other kernels still run.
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
    """Give a type to each "word" parameter that the kernel uses as a texture or as a surface.

    The kernel's body opens at `start`.
    """
    body = text[start : _end_of_body(text, start + 1)]
    loaded_from = dict(_LOAD.findall(body))
    types = {
        loaded_from.get(register): SURFACE if instruction.startswith("su") else TEXTURE
        for instruction, register in _OBJECT.findall(body)
    }
    return [
        parameter._replace(type_name=types.get(declaration.split()[-1], ""))
        if parameter.kind == "word"
        else parameter
        for parameter, declaration in zip(parameters, declarations, strict=True)
    ]


def to_unified_mode(text: str) -> str:
    """Turn the output for `images.cl` to CUDA's mode, where a texture has its own sampler."""
    text = re.sub(r",\s*texmode_independent", "", text, count=1)
    return re.sub(r"\[(%\w+),\1,\{", r"[\1,{", text)


def has_reference(text: str) -> bool:
    return bool(_REFERENCE.search(text))


def without_samplers(text: str) -> str:
    """Turn each global sampler into a plain constant. It must stay, as any code may name it."""
    return _SAMPLER.sub(r".const .align 8 .b8 \1[8];", text)


def _end_of_body(text: str, start: int) -> int:
    """Return the position of the brace that closes the one before `start`."""
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()
    return len(text)


def without_code(text: str, refused: Collection[str], had_references: bool) -> str:
    """Empty the `refused` kernels, and the functions that use a reference.

    Only refused kernels can call such a function.
    """
    parts: list[str] = []
    position = 0
    while head := _HEAD.search(text, position):
        end = _end_of_body(text, head.end())
        body = text[head.end() : end]
        if head[1] == "entry" and head[2] in refused:
            body = "\n\tret;\n"
        elif head[1] == "func" and had_references and _INSTRUCTION.search(body):
            body = "\n\ttrap;\n"
        parts += text[position : head.end()], body
        position = end
    # A function's parameter is either a reference, or a number that is marked as a pointer to one.
    # The first becomes a number, and the second loses the attribute.
    text = "".join(parts) + text[position:]
    return _REFERENCE.sub(lambda match: "" if match[1] else ".b64", text)
