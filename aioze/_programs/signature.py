"""The parameters of kernels, and how their OpenCL C declarations refine what a binary tells."""

import re
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from . import layouts

Kind: TypeAlias = Literal[
    "pointer",
    "local",
    "number",
    "record",  # a vector or a struct, passed by value
    "word",  # 64 bits in CUDA C's PTX, which may be a pointer or an integer
    "image",
    "sampler",
    "described_image",  # an image in `images.cl`: a pointer to its descriptor
    "sampler_bits",  # a sampler in `images.cl`: its flags as an integer
    "bindless",  # a word that is given one of CUDA's texture or surface objects
    "object",  # what no launch can pass, such as a queue or an array of images
    "unknown",
]

TEXTURE, SURFACE = "cudaTextureObject_t", "cudaSurfaceObject_t"
_OBJECTS = re.compile(r"image[123]d_\w+_t|queue_t|clk_event_t|reserve_id_t")
_OTHER_IMAGE = re.compile(r"aioze_(image[12]d_\w+)\s*\*")
_DESCRIBED_IMAGE = re.compile(r"aioze_(image[123]d)\s*\*")
_SCALARS = {
    "char": "i1",
    "uchar": "u1",
    "short": "i2",
    "ushort": "u2",
    "int": "i4",
    "uint": "u4",
    "long": "i8",
    "ulong": "u8",
    "half": "f2",
    "float": "f4",
    "double": "f8",
}


class Parameter(NamedTuple):
    """What is known of one parameter of a kernel, or of one specialization constant."""

    name: str
    kind: Kind
    type_name: str = ""
    dtypes: tuple[np.dtype[Any], ...] = ()
    """The element types that fit: two if an integer's sign is unknown, none if any will do."""
    size: int = 8
    alignment: int = 1
    """What a pointer's address must be a multiple of."""
    const: bool = False
    layout: str = ""
    """The layout of the value, or of what a pointer points at, if it is known. See `layouts`."""
    used_as: tuple[np.dtype[Any], ...] = ()
    """For a pointer to a typedef or a struct, the element types that the code uses it with."""
    strict: bool = True
    """Whether a buffer that has none of the `dtypes` is refused, and not just warned of."""


class Declared(NamedTuple):
    """What a typedef or a struct stands for, as a probe of `declared` found it."""

    layout: str
    alignment: int
    element: str
    """The layout's code for a scalar, or for the components of a vector. Empty for a struct."""


class Signature(NamedTuple):
    parameters: tuple[Parameter, ...]
    required_group: tuple[int, int, int] | None = None


def integers(size: int) -> tuple[np.dtype[Any], ...]:
    """Return the signed and the unsigned dtype of this size."""
    return np.dtype(f"i{size}"), np.dtype(f"u{size}")


def vector_size(dtype: np.dtype[Any], count: int) -> int:
    return dtype.itemsize * (4 if count == 3 else count)


def without_star(type_name: str) -> str:
    """Return the type that a pointer type points at. Any other type is returned as it is."""
    return type_name.removesuffix("*").strip()


def _built_in(type_name: str) -> tuple[np.dtype[Any], int] | None:
    """Return the component type of a built-in scalar or vector, and its number of components."""
    spelled = type_name.replace("unsigned ", "u")
    spelled = re.sub(r" __attribute__\(\(ext_vector_type\((\d+)\)\)\)", r"\1", spelled)
    match = re.fullmatch(r"([a-z]+)(2|3|4|8|16)?", spelled)
    if match is None or match[1] not in _SCALARS:
        return None
    return np.dtype(_SCALARS[match[1]]), int(match[2] or 1)


def is_named_type(type_name: str) -> bool:
    """Whether it is a typedef, a struct or the like, which only its source explains."""
    plain = re.fullmatch(r"(?:(?:struct|union|enum) )?\w+", type_name)
    return bool(plain) and type_name != "void" and _built_in(type_name) is None


def with_source_type(parameter: Parameter, type_name: str, qualifiers: str) -> Parameter:
    """Add what the OpenCL C declaration says, which compilers keep as text beside the code."""
    type_name = type_name.strip()
    if other := _OTHER_IMAGE.fullmatch(type_name):
        return Parameter(parameter.name, "object", f"{other[1]}_t")
    if _OBJECTS.fullmatch(type_name):
        return Parameter(parameter.name, "object", type_name)
    if "pipe" in qualifiers.split():
        return Parameter(parameter.name, "object", f"pipe {type_name}")
    if described := _DESCRIBED_IMAGE.fullmatch(type_name):
        is_read_only = "volatile" not in qualifiers.split()
        return Parameter(parameter.name, "described_image", f"{described[1]}_t", const=is_read_only)
    if type_name == "aioze_sampler":
        return Parameter(parameter.name, "sampler_bits", "sampler_t", size=4)
    if parameter.kind in ("image", "sampler"):
        return parameter._replace(type_name=parameter.type_name or type_name)
    const = parameter.kind == "pointer" and (parameter.const or "const" in qualifiers.split())
    parameter = parameter._replace(type_name=type_name, const=const)
    spelled = without_star(type_name)
    built_in = _built_in(spelled)
    if parameter.kind == "pointer" and built_in is None and spelled:
        alignment = 1 if spelled == "void" else parameter.alignment
        return parameter._replace(
            dtypes=(), layout="", used_as=parameter.dtypes, alignment=alignment
        )
    if parameter.kind in ("local", "object") or built_in is None:
        return parameter
    dtype, count = built_in
    size = vector_size(dtype, count)
    parameter = parameter._replace(layout=layouts.of_vector(dtype, count))
    if parameter.kind != "pointer":
        kind: Kind = "number" if count == 1 else "record"
        return parameter._replace(kind=kind, dtypes=(dtype,), size=size)
    if spelled == "char":  # A pointer to `char` may stand for any bytes.
        return parameter._replace(dtypes=(), layout="", alignment=1)
    dtypes = (dtype, np.dtype(bool)) if size == 1 else (dtype,)
    return parameter._replace(dtypes=dtypes, alignment=size)


def with_declared_type(parameter: Parameter, declared: Declared | None) -> Parameter:
    """Add what the compiler told of the parameter's typedef or struct."""
    if declared is None or parameter.kind not in ("pointer", "record"):
        return parameter
    if parameter.kind == "record":
        fits = len(declared.layout) == parameter.size and not parameter.layout
        return parameter._replace(layout=declared.layout) if fits else parameter
    if len(declared.layout) == 1:  # Like `char`, it may stand for any bytes.
        return parameter._replace(alignment=1)
    dtypes: tuple[np.dtype[Any], ...] = ()
    if declared.element not in ("", "b"):
        dtype = np.dtype(layouts.CODES[declared.element])
        dtypes = (dtype,) if dtype.kind == "f" else integers(dtype.itemsize)
    return parameter._replace(
        dtypes=dtypes,
        layout=declared.layout,
        alignment=min(parameter.alignment, declared.alignment),
        # A kernel that casts its pointer may be meant for the type that it casts to.
        strict=dtypes == parameter.used_as,
    )


def from_declaration(name: str, type_name: str, space: str, qualifiers: str) -> Parameter:
    """Return a parameter that is known only by its OpenCL C declaration."""
    kinds: dict[str, Kind] = {"global": "pointer", "constant": "pointer", "local": "local"}
    bare = Parameter(name, kinds.get(space, "unknown"), const=space == "constant")
    if space == "image":
        bare = Parameter(name, "image", const="const" in qualifiers.split())
    elif type_name == "sampler_t":
        bare = Parameter(name, "sampler")
    return with_source_type(bare, type_name, qualifiers)


def is_user_global(symbol: str) -> bool:
    """Whether the user declared this global, unlike a literal or a table that a compiler made."""
    return symbol.isidentifier() and not symbol.startswith(("__", "_ZT", "_ZZ"))
