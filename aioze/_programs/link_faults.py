"""Finds the names that made NVIDIA's OpenCL linker fail, since the linker leaves no log.

The *evidence* for each unit is its PTX or, if it cannot be built alone, what ptxas said. A unit
that is built alone may lose the functions that none of its kernels calls, so sources are read too.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# A name that contains one of these is defined by the driver.
_SUPPLIED = ("__spirv_", "__builtin_", "__devicelib_", "__assert", "llvm.", "vprintf")

_FUNCTION = re.compile(
    r"^(\.\w+\s+)?\.(func|entry)\s*+(?:\([^()]*\)\s*)?([\w$]++)\s*+(?:\([^()]*\))?"
    r"[^(){;]{0,200}+([{;])",
    re.M,
)
_NOT_CODE = re.compile(r'//.*|/\*(?s:.*?)(?:\*/|\Z)|"(?:\\.|[^"\\\n])*"?|^[ \t]*#(?:\\\n|.)*', re.M)


class _Names(NamedTuple):
    """The functions that one unit defines for all units, and those that it declares."""

    defined: set[str]
    declared: set[str]


def _in_ptx(text: str) -> _Names:
    names = _Names(set(), set(re.findall(r"Unresolved extern \w+ '([^'\n]+)'", text)))
    # OpenCL's output tells a function's linkage in a comment.
    public = set(re.findall(r"// \.globl\s+([\w$]+)", text))
    for linkage, kind, name, end in _FUNCTION.findall(text):
        if end == ";":
            names.declared.add(name)
        elif kind == "entry" or linkage.strip() == ".visible" or (name in public and not linkage):
            names.defined.add(name)
        else:
            names.declared.discard(name)
    return names


def _in_source(source: str) -> _Names:
    names, depth = _Names(set(), set()), 0
    for text, end in re.findall(r"([^{};]*)([{};]|\Z)", _NOT_CODE.sub(" ", source)):
        if depth == 0 and not re.search(r"=|\b(?:static|inline|typedef|overloadable)\b", text):
            text = re.sub(r"__attribute__\s*\(\((?:[^()]|\([^()]*\))*\)\)", " ", text)
            if match := re.search(r"\b(\w+)\s*\(", text):
                (names.defined if end == "{" else names.declared).add(match[1])
        depth += (end == "{") - (end == "}")
    return names


def unresolved(names: Iterable[str]) -> str | None:
    """Return a message for those of these undefined names that no driver supplies, if any."""
    missing = sorted(name for name in names if not any(part in name for part in _SUPPLIED))
    return f"the program has unresolved names: {', '.join(map(repr, missing))}" if missing else None


def explain(sources: Sequence[str], evidence: Sequence[str]) -> str | None:
    """Return a message that names what is defined twice or not at all, if anything is."""
    compiled, written = list(map(_in_ptx, evidence)), list(map(_in_source, sources))
    defined = {name for unit in compiled + written for name in unit.defined}
    for units in (compiled, written):
        counts = Counter(name for unit in units for name in unit.defined)
        if twice := sorted(name for name, count in counts.items() if count > 1):
            return f"more than one module defines {', '.join(map(repr, twice))}"
        if reason := unresolved({name for unit in units for name in unit.declared} - defined):
            return reason
    return None
