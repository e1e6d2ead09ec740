"""Makes OpenCL C that uses images build where the compiler has none that aioze can use.

NVIDIA's OpenCL gives image parameters a form that CUDA cannot load, and Intel's Data Center Max
has no images at all. There `images.cl` goes before the source, and macros put its types and
functions in place of the language's.
"""

import re
from functools import cache
from pathlib import Path

from .._ze.context import Context
from .._ze.images import Images
from . import toolchain
from .cache import included_files
from .options import move_macros

_USES_IMAGES = re.compile(r"\b(?:image[123]d_t|sampler_t)\b")
_KINDS = "1d", "2d", "3d", "1d_buffer", "1d_array", "2d_array"
_QUERIES = "width", "height", "depth", "dim", "array_size", "channel_order", "channel_data_type"
_FUNCTIONS = (
    *(f"{verb}_image{type_}" for verb in ("read", "write") for type_ in ("f", "i", "ui", "h")),
    *(f"get_image_{name}" for name in _QUERIES),
)
_FEATURES = (
    "__IMAGE_SUPPORT__",
    "cl_khr_3d_image_writes",
    *(f"__opencl_c_{name}" for name in ("images", "read_write_images", "3d_image_writes")),
)
_ACCESS = {"read_only": "", "write_only": "volatile", "read_write": "volatile"}
_MACROS = {
    **{f"image{kind}_t": f"__global aioze_image{kind} *" for kind in _KINDS},
    "sampler_t": "aioze_sampler",
    **{prefix + name: meaning for name, meaning in _ACCESS.items() for prefix in ("", "__")},
    **{name: f"aioze_{name}" for name in _FUNCTIONS},
    **dict.fromkeys(_FEATURES, "1"),
}

_QUALIFIER = rf"(?:const|(?:__)?(?:{'|'.join(_ACCESS)}))\b"
_IMAGE = re.compile(rf"\b((?:{_QUALIFIER}\s+){{0,3}})(image[123]d_t)\b((?:\s+{_QUALIFIER}){{0,3}})")
_STORAGE = r"(?:static|const|(?:__)?constant)\s+"
_SAMPLER = re.compile(rf"\b((?:{_STORAGE}){{0,3}}sampler_t\s+(?:{_STORAGE})?)(\w+\s*=[^;{{}}]*+);")
_COMMENT_OR_NAME = re.compile(r"//.*|/\*(?s:.*?)\*/|\w+\s*=")


def learn_limits(context: Context) -> None:
    """Have the context read the device's limits for images. It may block.

    The CPU driver must be given its runtime first, since that decides whether it has images.
    """
    if toolchain.SOURCE_EXTENSION in context.hardware.extensions:
        toolchain.offer_cpu_runtime()
    context.images.read_limits()


def is_needed(context: Context, source: str, options: list[str]) -> bool:
    """Whether the source uses images or samplers, and the driver has none for OpenCL C."""
    texts = source, *options, *(included_files(source, options) or {}).values()
    if not any(map(_USES_IMAGES.search, texts)):
        return False
    learn_limits(context)
    return not context.images.serves_opencl


@cache
def _header() -> str:
    macros = (f"#undef {name}\n#define {name} {meaning}\n" for name, meaning in _MACROS.items())
    return Path(__file__).with_name("images.cl").read_text() + "".join(macros)


def _qualifiers_first(match: re.Match[str]) -> str:
    """Move an image's qualifiers before its type, and drop `const`.

    The type becomes a pointer. The qualifiers must apply to what it points at, which must not be
    `const`.
    """
    return re.sub(r"\bconst\b", "", f"{match[1]}{match[3]} ") + match[2]


def _as_enumerator(match: re.Match[str]) -> str:
    """Turn the declaration of a sampler with a constant value into an enumerator.

    Outside a function, only a real sampler may be `const` without an address space.
    """
    if re.search(r"\b[a-z]", _COMMENT_OR_NAME.sub("", match[2])):  # The value may name a variable.
        return match[0]
    line_breaks = "\n" * match[1].count("\n")
    return f"enum {{ {line_breaks}{match[2]} }};"


def prepend(images: Images, source: str, options: list[str]) -> tuple[str, list[str]]:
    """Return the source with the header before it, and the options. Lines keep their numbers."""
    source = _SAMPLER.sub(_as_enumerator, _IMAGE.sub(_qualifiers_first, source))
    # The user's macros must not change the header, so they go between it and the source. They end
    # with the `#line 1` that restores the numbers.
    source, options = move_macros(source, options, always=True)
    choice = "#define AIOZE_CUDA_ARRAYS\n" * images.are_bindless
    return f"{choice}{_header()}{source}", options
