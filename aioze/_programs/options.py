"""Compiler options, as users write them."""

import os
import re
import shlex
import warnings
from collections.abc import Iterable, Sequence

from .._errors import name_given, outside_aioze

_TAKES_VALUE = ("-D", "-U", "-I")
# The flags that act when a driver turns SPIR-V or PTX into machine code.
_BACK_END = re.compile(
    r"-ze-.*|-cl-intel-.*|-cl-std=CL\d.*|-cl-(?:opt-disable|mad-enable|no-signed-zeros"
    r"|denorms-are-zero|finite-math-only|unsafe-math-optimizations|fast-relaxed-math"
    r"|fp32-correctly-rounded-divide-sqrt|uniform-work-group-size|no-subgroup-ifp)"
    r"|-cl-nv-(?:maxrregcount|opt-level)=\d+|--?maxrregcount=\d+"
)


def _split(text: str) -> list[str]:
    """Split the text as a shell would, or at every space if its quotes do not match."""
    try:
        return shlex.split(text)
    except ValueError:
        return text.split()


def normalize(options: Iterable[str]) -> list[str]:
    """Return one item for each flag, with the value of a `-D`, `-U` or `-I` attached to it."""
    if isinstance(options, str | bytes):
        advice = f"{_split(os.fsdecode(options))!r}"
        raise TypeError(f"options is a sequence of flags, such as {advice}, not one string")
    flags: list[str] = []
    for option in options:
        text = os.fspath(option) if isinstance(option, os.PathLike) else option
        if not isinstance(text, str):
            raise TypeError(f"a compiler option is a string, not {name_given(option)}")
        if "\0" in text:
            raise ValueError(f"the compiler option {text!r} contains a NUL character")
        if flags and flags[-1] in _TAKES_VALUE:
            flags[-1] += text
        elif text.startswith(_TAKES_VALUE):
            if re.search(r"\s-(?:[DUI]\s*[A-Za-z_./]|cl-)", text):
                message = f"the option {text!r} is taken as one flag; for several, pass "
                warnings.warn(f"{message}{_split(text)!r}", RuntimeWarning, outside_aioze())
            flags.append(text[:2] + text[2:].lstrip())
        else:
            for word in text.split():
                if flags and flags[-1] in _TAKES_VALUE:
                    flags[-1] += word
                else:
                    flags.append(word)
    return flags


def move_macros(source: str, flags: list[str], always: bool = False) -> tuple[str, list[str]]:
    """Turn `-D` and `-U` flags into lines at the top of the source, if needed or if `always`.

    OpenCL takes its options as one string, and no two compilers unquote that alike. So all macros
    move if one has a space, a quote or a backslash. Returns the source and the remaining flags.
    """
    macros = [flag for flag in flags if flag[:2] in ("-D", "-U")]
    if not (always or any(re.search(r"""[\s"'\\]""", flag) for flag in macros)):
        return source, flags
    lines = []
    for flag in macros:
        name, equals, value = " ".join(re.split(r"[\r\n]", flag[2:])).partition("=")
        lines.append(f"#undef {name.partition('(')[0]}\n")
        if flag[1] == "D":  # The comment keeps a last backslash from joining the next line.
            lines.append(f"#define {name} {value if equals else 1} /**/\n")
    return f"{''.join(lines)}#line 1\n{source}", [flag for flag in flags if flag not in macros]


def with_standard(flags: Sequence[str]) -> list[str]:
    """Return the flags, with OpenCL C 2.0 as the standard unless they choose one."""
    chosen = any(flag.startswith("-cl-std=") for flag in flags)
    return [*flags] if chosen else [*flags, "-cl-std=CL2.0"]


def for_front_end(flags: Iterable[str]) -> list[str]:
    """Return the flags without those that only a driver or a linker takes."""
    others = "-ze-", "-create-library", "-enable-link-options"
    return [flag for flag in flags if not flag.startswith(others)]


def for_back_end(flags: Iterable[str]) -> tuple[str, ...]:
    return tuple(filter(_BACK_END.fullmatch, flags))
