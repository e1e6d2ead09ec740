"""Puts OpenCL C's `printf` on top of CUDA's.

NVIDIA's OpenCL compiler passes the format as it was written, and packs each vector whole at its own
alignment. CUDA's `vprintf` knows neither vectors nor `h` and `hh`, so it would lose its place among
the arguments and follow a wrong pointer for a `%s`.

Every call therefore goes to a function of ours. That compares the format's address with those of
the literals that CUDA cannot read, and for these passes another format with the arguments repacked.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .formats import CONVERSION

_MOST_ARGUMENTS = 32  # CUDA ignores any more in one call.
_BITS = {b"hh": 8, b"h": 16, b"hl": 32, b"l": 64, b"ll": 64, None: 32}
_DECLARATION = re.compile(r"^(?:\.extern\s+)?\.func\s+\([^()]*\)\s*vprintf\s*\([^()]*\)\s*;", re.M)
_CALL = re.compile(r"\b(call(?:\.uni)?\s+(?:\([^()]*\)\s*,\s*)?)vprintf\b")
_HEAD = ".func (.param .b32 aioze_result) {}(.param .b64 aioze_format, .param .b64 aioze_values)"


class _Value(NamedTuple):
    """One number to print."""

    offset: int
    """Where it lies among the arguments, as OpenCL packs them."""
    type: str
    """Its type as PTX names it, such as "s32"."""


class _Fragment(NamedTuple):
    """A part of a format for CUDA, and the values that it prints."""

    text: bytes
    values: tuple[_Value, ...] = ()


def _fragments(text: bytes) -> Iterator[_Fragment]:
    """Translate an OpenCL C format: yield its plain text, and a conversion for each component."""
    offset = position = 0

    def take(size: int) -> int:
        """Return the offset of the next argument, which is aligned to its size."""
        nonlocal offset
        offset += -offset % size + size
        return offset - size

    for match in CONVERSION.finditer(text):
        yield _Fragment(text[position : match.start()])
        position = match.end()
        flags, components, length, letter = match.groups()
        if letter is None:
            yield _Fragment(match[0])
            continue
        stars = tuple(_Value(take(4), "s32") for _ in range(flags.count(b"*")))
        bits, count = _BITS[length], int(components or 1)
        kind = "f" if letter in b"aAeEfFgG" else "s" if letter in b"di" else "u"
        if letter in b"sp" or (kind == "f" and not components):
            bits = 64
        elif kind == "f":
            bits = max(bits, 16)
        size = bits // 8
        # A small scalar arrives as an int, whose low bytes are the value to print.
        start = take(size * (count + (count == 3)) if components else max(size, 4))
        long = b"ll" if bits == 64 and letter in b"diouxX" else b""
        conversion = b"%" + flags + long + letter.replace(b"F", b"f")
        for index in range(count):
            value = _Value(start + index * size, f"{kind}{bits}")
            yield _Fragment(b"," * (index > 0) + conversion, (*stars, value))
    yield _Fragment(text[position:])


def _calls(text: bytes) -> list[_Fragment]:
    """Return the calls of `vprintf` that print this format; none if CUDA can take it as it is."""
    calls = [_Fragment(b"")]
    for fragment in _fragments(text):
        last = calls[-1]
        if len(last.values) + len(fragment.values) > _MOST_ARGUMENTS:
            calls.append(fragment)
        else:
            calls[-1] = _Fragment(last.text + fragment.text, last.values + fragment.values)
    is_opencl_only = any(
        match["components"] or b"h" in (match["length"] or b"") or match["letter"] == b"F"
        for match in CONVERSION.finditer(text)
    )
    return calls if is_opencl_only or len(calls) > 1 else []


def _repack(values: tuple[_Value, ...]) -> Iterator[str]:
    """Yield PTX that copies the values to `aioze_packed` in CUDA's form.

    CUDA takes an int, a long or a double for each value, at its own alignment.
    """
    at = 0
    for offset, type_ in values:
        size = 8 if type_[0] == "f" or type_.endswith("64") else 4
        at += -at % size
        if type_ == "f16":
            yield f"ld.b16 %half, [%from+{offset}]; cvt.f32.f16 %float, %half;"
        elif type_ == "f32":
            yield f"ld.f32 %float, [%from+{offset}];"
        if type_ in ("f16", "f32"):
            yield f"cvt.f64.f32 %double, %float; st.local.f64 [aioze_packed+{at}], %double;"
        elif size == 8:
            yield f"ld.b64 %long, [%from+{offset}]; st.local.b64 [aioze_packed+{at}], %long;"
        else:
            yield f"ld.{type_} %int, [%from+{offset}]; st.local.b32 [aioze_packed+{at}], %int;"
        at += size


def _print(values: str) -> str:
    """Return PTX that calls `vprintf`, and notes a failure in `%failed`.

    CUDA returns a count, or a negative number if it fails. OpenCL C returns 0 or -1.
    """
    return (
        "{ .param .b64 format; .param .b64 values; .param .b32 count;\n"
        f"st.param.b64 [format], %format; st.param.b64 [values], {values};\n"
        "call (count), vprintf, (format, values); ld.param.b32 %int, [count]; }\n"
        "shr.s32 %int, %int, 31; or.b32 %failed, %failed, %int;"
    )


def adapt(text: str, literals: Mapping[str, bytes]) -> str:
    """Return the PTX with every call of `vprintf` sent to `aioze_printf`, which is appended.

    `literals` has the bytes of each array that may be a format. All must be in global memory.
    """
    # CUDA's driver crashes on a declaration of `vprintf` that is not marked as external.
    declarations = f".extern {_HEAD.format('vprintf')};\n{_HEAD.format('aioze_printf')};"
    text, prints = _DECLARATION.subn(declarations, text)
    if not prints:
        return text
    formats: list[str] = []
    choices, branches = [], []
    for name, literal in literals.items():
        if not (calls := _calls(literal.partition(b"\0")[0])):
            continue
        label = f"aioze_literal_{len(formats)}"
        choices.append(
            f"mov.u64 %long, {name}; cvta.global.u64 %long, %long;\n"
            f"setp.eq.u64 %same, %long, %format; @%same bra {label};"
        )
        branches.append(f"{label}:")
        for call in calls:
            symbol, characters = f"aioze_format_{len(formats)}", ", ".join(map(str, call.text))
            formats.append(
                f".global .align 1 .b8 {symbol}[{len(call.text) + 1}] = {{{characters}}};"
            )
            branches += _repack(call.values)
            branches.append(f"mov.u64 %format, {symbol}; cvta.global.u64 %format, %format;")
            branches.append(_print("%packed"))
        branches.append("bra aioze_end;")
    lines = [
        _CALL.sub(r"\1aioze_printf", text),
        *formats,
        _HEAD.format("aioze_printf"),
        "{",
        f".local .align 8 .b8 aioze_packed[{8 * _MOST_ARGUMENTS}];" * bool(formats),
        ".reg .b64 %format, %from, %packed, %long; .reg .b32 %int, %failed; .reg .b16 %half;",
        ".reg .f32 %float; .reg .f64 %double; .reg .pred %same;",
        "ld.param.b64 %format, [aioze_format]; ld.param.b64 %from, [aioze_values];",
        "mov.u64 %packed, aioze_packed; cvta.local.u64 %packed, %packed;" * bool(formats),
        "mov.b32 %failed, 0;",
        *choices,
        _print("%from"),
        "bra aioze_end;",
        *branches,
        "aioze_end: st.param.b32 [aioze_result], %failed; ret;",
        "}\n",
    ]
    return "\n".join(lines)
