"""Reads the signatures in PTX, and adapts NVIDIA's OpenCL output to a CUDA launch.

That output expects NVIDIA's OpenCL runtime to set special registers, to bind constant banks and to
place local memory. A CUDA launch does none of this, so the text is changed to do without.
"""

import re
from typing import NamedTuple

import numpy as np

from .._errors import BuildError
from . import layouts, ptx_images, ptx_printf
from .binary import Binary
from .signature import Parameter, Signature, integers, is_user_global, with_source_type

PLACEHOLDER = "aioze_no_arguments"
"""NVIDIA's compiler cannot describe a kernel without parameters, so such a kernel is given one."""

# A search holds the GIL, and so holds up the loop. Each pattern must fail soon on other text.
_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*\(([^()]*+)\)([^(){;]*+)(?=\{)")
_ATTRIBUTES = r"(?:\.[\w().]++\s+(?:\d+\s+)?){1,8}"
_DYNAMIC_SHARED = re.compile(rf"\.extern\s+\.shared\s+{_ATTRIBUTES}([\w$]++)\s*\[\s*\]")
# `_VARIABLE` finds the globals that the host can name, and `_GLOBAL` every one that is writable.
_VARIABLE = re.compile(
    rf"^(?:\.(?:visible|weak|common)\s+)?\.(global|const)\s+{_ATTRIBUTES}([\w$]+)", re.M
)
_GLOBAL = re.compile(
    rf"(?:^|[;{{}}/])[ \t]*+(?:\.(?:visible|weak|common)\s+)?\.global\s+"
    rf"(?!\.samplerref){_ATTRIBUTES}([\w$%]+)",
    re.M,
)
# How the compilers name the literals and tables that they put in global memory.
_LITERALS = ("$str", "_$_str", "__func__", "__unnamed_", "__const_$", "__cudart_", "_ZTV")
_ARRAY = re.compile(
    r"^(?:\.(?:visible|weak)\s+)?\.(?:global|const)\s+\.align\s+(\d{1,4})\s+\.(b8|u64)\s+"
    r"([\w$]++)\[(\d{1,9})\]\s*=\s*\{([^{};]*+)\}",
    re.M,
)
_METADATA = re.compile(r"\.metadata_section\s*\{(?:[^{}]++|\{[^{}]*+\})*+\}")
_LINKED = re.compile(
    r"^\.(extern|visible|weak)\s+"
    rf"(?:\.func\s*+(?:\([^()]*\))?|\.(?:global|const)\s+{_ATTRIBUTES})\s*+([\w$]+)",
    re.M,
)

_LOCAL_MEMORY = ".extern .shared .align 128 .b8 aioze_local[];"
_KEPT_OFFSET = ".shared .align 4 .b8 aioze_kept_offset[12];"

# Code that puts `get_work_dim()` in the register {0}. As on Intel's driver, that is the highest
# dimension with more than one work-item.
_WORK_DIMENSIONS = (
    "{{ .reg .u32 %aioze<2>; .reg .pred %aioze_wide; mov.u32 {0}, 1; "
    + "".join(
        f"mov.u32 %aioze0, %ntid.{axis}; mov.u32 %aioze1, %nctaid.{axis}; "
        "max.u32 %aioze0, %aioze0, %aioze1; setp.gt.u32 %aioze_wide, %aioze0, 1; "
        f"@%aioze_wide mov.u32 {{0}}, {count}; "
        for axis, count in (("y", 2), ("z", 3))
    )
    + "}}"
)


class Array(NamedTuple):
    """A global array that has initial values."""

    name: str
    size: int
    alignment: int
    data: bytes | None
    """None if it holds addresses."""


def arrays(text: str) -> list[Array]:
    """Return the arrays in the PTX that are small enough to be a format or a probe."""
    found = []
    for alignment, element, name, count, values in _ARRAY.findall(text):
        size, data = int(count) * (1 if element == "b8" else 8), None
        if size > layouts.LARGEST or len(values) > 8 * layouts.LARGEST:
            continue
        if element == "b8" and re.fullmatch(r"\d{1,3}(?:, ?\d{1,3})*+", values):
            data = bytes(int(value) & 0xFF for value in values.split(",")).ljust(size, b"\0")
        found.append(Array(name, size, int(alignment), data))
    return found


def add_placeholders(source: str) -> str:
    """Give the parameter `PLACEHOLDER` to each kernel in OpenCL C that has none."""
    attribute = r"__attribute__\s*\(\((?:[^()]|\([^()]*\))*\)\)\s*"
    head = rf"\b(?:__)?kernel\s+(?:{attribute})*void\s+(?:{attribute})*\w+\s*\("
    return re.sub(rf"({head})\s*(?:void\s*)?\)", rf"\1int {PLACEHOLDER})", source)


def _environment_register(match: re.Match[str]) -> str:
    """Replace the read of an `%envreg`, which only NVIDIA's OpenCL runtime would set.

    Registers 0 to 2 offset the groups, and 3 to 5 the work-items. 6 to 8 count the groups, and 9
    the dimensions. The offset of work-items gets a comment, by which `with_offset` finds it.
    """
    target, number = match[1], int(match[2])
    if number == 9:
        return _WORK_DIMENSIONS.format(target)
    if 3 <= number <= 5:
        return f"mov.u32 {target}, 0; /* offset {number - 3} */"
    value = f"%nctaid.{'xyz'[number - 6]}" if 6 <= number <= 8 else "0"
    return f"mov.u32 {target}, {value};"


def _offset_local(match: re.Match[str]) -> str:
    """Turn a loaded `local` parameter into an address.

    The bridge passes such a parameter as an offset into the dynamic shared memory.
    """
    width, target = f"u{match[1]}", match[2]
    return (
        f"{match[0]} {{ .reg .{width} %aioze_base; mov.{width} %aioze_base, aioze_local; "
        f"add.{width} {target}, {target}, %aioze_base; }}"
    )


def _adapt_opencl(text: str) -> str:
    """Make the PTX do without OpenCL's registers, constant banks, printf and local memory."""
    text = re.sub(r"mov\.[bu]32\s+(%\w+),\s*%envreg(\d);", _environment_register, text)
    text = re.sub(r"\.const\b", ".global", text)
    if "vprintf" in text and "aioze_printf" not in text:
        text = ptx_printf.adapt(text, {each.name: each.data for each in arrays(text) if each.data})
    if local := set(re.findall(r"\.ptr\s+\.shared\s+(?:\.align\s+\d+\s+)?([\w$]+)", text)):
        text = re.sub(
            r"ld\.param\.[usb](32|64)\s+(%\w+),\s*\[([\w$]+)\];",
            lambda match: _offset_local(match) if match[3] in local else match[0],
            text,
        )
        text = re.sub(r"\.address_size\s+64", rf"\g<0>\n{_LOCAL_MEMORY}", text, count=1)
    return text


def with_offset(data: bytes) -> bytes:
    """Make the PTX that `read` returned honour a global offset.

    Every kernel gets a last parameter, in which the bridge passes the offset. Each work-item copies
    it to shared memory, where any function can find it.
    """
    copy = "".join(
        f"ld.param.u32 %aioze, [aioze_offset+{at}]; "
        f"st.shared.u32 [aioze_kept_offset+{at}], %aioze; "
        for at in (0, 4, 8)
    )

    def extend(match: re.Match[str]) -> str:
        declared = f"{match[2]}," if match[2].strip() else ""
        head = f".entry {match[1]}({declared}\n\t.param .align 4 .b8 aioze_offset[12]\n){match[3]}"
        return f"{head}{{\n\t{{ .reg .u32 %aioze; {copy}}}"

    text = re.sub(_ENTRY.pattern + r"\{", extend, data.decode())
    text = re.sub(
        r"mov\.u32 (%\w+), 0; /\* offset (\d) \*/",
        lambda match: f"ld.shared.u32 {match[1]}, [aioze_kept_offset+{4 * int(match[2])}];",
        text,
    )
    return re.sub(r"\.address_size\s+64", rf"\g<0>\n{_KEPT_OFFSET}", text, count=1).encode()


def _read_metadata(section: str) -> dict[str, dict[str, list[str]]]:
    """Return the columns that `-cl-kernel-arg-info` wrote, by kernel and then by title."""
    blocks = dict(re.findall(r"\.metadata\s+(\d+)\s*\{([^{}]*)\}", section))
    strings = {key: re.findall(r'"([^"]*)"', body) or [""] for key, body in blocks.items()}
    kernels = {}
    for key, (title, *values) in strings.items():
        if title == "cl_kernel_arg_info" and values:
            indices = re.findall(r"\.metadata_index\s+(\d+)", blocks[key])
            kernels[values[0]] = {strings[i][0]: strings[i][1:] for i in indices if i in strings}
    return kernels


def _parameter(declaration: str, opencl: bool) -> Parameter:
    """Return what a `.param` declaration alone tells of a parameter."""
    if ptx_images.has_reference(declaration):
        return Parameter("", "object")
    match = re.search(r"\.([usfb])(8|16|32|64|128)\b", declaration)
    if match is None:
        return Parameter("", "unknown")
    letter, size = match[1], int(match[2]) // 8
    if "[" in declaration:
        length = re.search(r"\[\s*([1-9]\d{0,7})\s*\]", declaration)
        if length is None:
            return Parameter("", "unknown")
        return Parameter("", "record", size=size * int(length[1]))
    if ".shared" in declaration:
        return Parameter("", "local")
    if ".ptr" in declaration:
        alignment = re.search(r"\.align\s+([1-9]\d{0,7})\b", declaration)
        const = ".const" in declaration
        return Parameter(
            "", "pointer", alignment=int(alignment[1]) if alignment else 1, const=const
        )
    if letter == "b" or size not in ((2, 4, 8) if letter == "f" else (1, 2, 4, 8)):
        return Parameter("", "unknown")
    if size == 8 and letter != "f" and not opencl:
        return Parameter("", "word")
    dtypes = (np.dtype(f"f{size}"),) if letter == "f" else integers(size)
    return Parameter("", "number", dtypes=dtypes, size=size)


def _with_metadata(parameters: list[Parameter], columns: dict[str, list[str]]) -> list[Parameter]:
    """Add the names and the source types from a kernel's metadata, if that is complete."""
    titles = "cl_kernel_arg_name", "cl_kernel_arg_type", "cl_kernel_arg_type_qual"
    if any(title not in columns or len(columns[title]) != len(parameters) for title in titles):
        return parameters
    return [
        with_source_type(parameter._replace(name=name), type_name, qualifiers)
        for parameter, name, type_name, qualifiers in zip(
            parameters, *(columns[title] for title in titles), strict=True
        )
    ]


def _required_group(directives: str) -> tuple[int, int, int] | None:
    further = r"(?:\s*,\s*(\d{1,9}))?"
    match = re.search(rf"\.reqntid\s+(\d{{1,9}}){further}{further}", directives)
    return match and (int(match[1]), int(match[2] or 1), int(match[3] or 1))


def _operands_from(text: str, start: int) -> list[str]:
    """Return the names that end an instruction or an address, in the body that starts there."""
    end = re.compile(r"\n\}|\.entry\s|\Z").search(text, start)
    assert end is not None
    return re.findall(r"[\s\[]([\w$]++)(?=[;+\]])", text[start : end.start()])


def _split_metadata(text: str) -> tuple[str, str]:
    """Return the text without the metadata section, which CUDA refuses, and that section.

    Line tables may follow the section, and they stay.
    """
    if (start := text.find(".metadata_section")) < 0:
        return text, ""
    if (section := _METADATA.match(text, start)) is None:
        raise BuildError("the PTX is cut off")
    return text[:start] + text[section.end() :], section[0]


def read(data: bytes) -> Binary:
    """Read the facts of PTX from OpenCL C or CUDA C, and rewrite it for the bridge."""
    text, section = _split_metadata(data.rstrip(b"\0").decode(errors="replace"))
    metadata = _read_metadata(section)
    opencl = "texmode_independent" in text
    has_images = opencl and ptx_images.has_reference(text)
    if has_images:
        text = ptx_images.without_samplers(text)
    has_objects = not opencl and ptx_images.uses_objects(text)
    dynamic = set(_DYNAMIC_SHARED.findall(text))
    signatures, refused = {}, set()

    def read_entry(match: re.Match[str]) -> str:
        """Note a kernel's signature, and return its head as the bridge needs it."""
        kernel, declarations = match[1], [part for part in match[2].split(",") if part.strip()]
        parameters = [_parameter(declaration, opencl) for declaration in declarations]
        parameters = _with_metadata(parameters, metadata.get(kernel, {}))
        if [parameter.name for parameter in parameters] == [PLACEHOLDER]:
            parameters, declarations = [], []
        if has_objects:
            parameters = ptx_images.name_objects(parameters, declarations, text, match.end())
        if opencl and any(parameter.kind == "object" for parameter in parameters):
            refused.add(kernel)
            declarations = [f"\n\t.param .u64 aioze_unused_{at}" for at in range(len(parameters))]
        if dynamic and not dynamic.isdisjoint(_operands_from(text, match.end())):
            # CUDA C's `extern __shared__` array gets its size from one last Local argument.
            parameters.append(Parameter("extern __shared__", "local"))
            declarations.append("\n\t.param .u64 .ptr .shared .align 16 aioze_dynamic\n")
        signatures[kernel] = Signature(tuple(parameters), _required_group(match[3]))
        return f".entry {kernel}({','.join(declarations)}){match[3]}"

    # OpenCL's constants are fixed, while CUDA's are there for the host to write.
    variables = {
        name: space == "global"
        for space, name in _VARIABLE.findall(text)
        if is_user_global(name) and not (opencl and space == "const")
    }
    shares_state = any(not name.startswith(_LITERALS) for name in _GLOBAL.findall(text))
    linked = _LINKED.findall(text)
    text = _ENTRY.sub(read_entry, text)
    if has_images or refused:
        text = ptx_images.without_code(text, refused, has_images)
    if opencl and ptx_images.uses_objects(text):
        text = ptx_images.to_unified_mode(text)
    if opencl:
        text = _adapt_opencl(text)
    # CUDA refuses `.ptr .shared`. The bridge only looks for the word, so a comment serves it.
    text = re.sub(r"\.ptr\s+\.shared(\s+\.align\s+\d+)?", "/* .shared */", text)
    return Binary(
        text.encode(),
        signatures=signatures,
        prints="vprintf" in text or "__assertfail" in text,
        variables=variables,
        has_globals=bool(variables) or shares_state,
        shares_state=shares_state,
        imports=frozenset(name for linkage, name in linked if linkage == "extern"),
        exports=frozenset(name for linkage, name in linked if linkage != "extern"),
        offsets="on request" if opencl else "never",
    )
