"""Compiles the cffi extension and the two bundled drivers. The metadata is in pyproject.toml."""

import os
import re
from pathlib import Path
from typing import cast

from cffi import FFI
from Cython.Build import cythonize
from setuptools import Extension, setup

NATIVE = Path("aioze/_native")
HEADERS = [str(path) for path in sorted(NATIVE.rglob("*.h"))]

# A compiler newer than ours may have new warnings, so only our own builds make them errors.
FLAGS = ["-std=gnu11", "-D_GNU_SOURCE=1", "-O2", "-Wall", "-Wextra", "-fvisibility=hidden"]
FLAGS += ["-Werror"] if os.environ.get("AIOZE_WERROR") else []


def sources(*folders: str) -> list[str]:
    return [str(path) for folder in folders for path in sorted((NATIVE / folder).glob("*.c"))]


def declarations(header: str) -> str:
    text = (NATIVE / header).read_text()
    parts = re.findall(r'^#include "(.+)"', text, flags=re.MULTILINE)
    return "".join(map(declarations, parts)) + re.sub(r"^#.*$", "", text, flags=re.MULTILINE)


def binding() -> Extension:
    """The extension. Level Zero's functions become the fields of `struct aioze_api`."""
    prototype = re.compile(r"^ze_result_t (ze\w+)(\([^)]*\));", re.MULTILINE)
    level_zero = declarations("ze.h")
    fields = "".join(
        f"ze_result_t (*{name}){args};" for name, args in prototype.findall(level_zero)
    )
    # The controls are looked up in the CPU driver at run time, so they are declared as types.
    controls = re.sub(
        r"^(\w+) (aiozeCpu\w+)\(",
        r"typedef \1 (*\2_t)(",
        declarations("cpu/controls.h"),
        flags=re.M,
    )
    ffi = FFI()
    ffi.cdef(prototype.sub("", level_zero) + "struct aioze_api {" + fields + "...; };")
    ffi.cdef(
        "".join(map(declarations, ["host/host.h", "host/launch.h", "floor/floor.h"])) + controls
    )
    ffi.set_source(
        "aioze._native._binding",
        '#include "host/api.h"\n#include "floor/floor.h"\n' + controls,
        sources=sources("host", "floor"),
        include_dirs=[str(NATIVE)],
        depends=HEADERS,
        libraries=["dl", "pthread"],
        extra_compile_args=FLAGS,
    )
    extension = cast(Extension, ffi.distutils_extension(tmpdir="build/cffi", verbose=False))
    extension.py_limited_api = True
    return extension


def driver(name: str) -> Extension:
    """A plain shared library, built as an extension so that it lands inside the package."""
    return Extension(
        f"aioze._native._{name}_driver",
        sources=sources("common", name),
        depends=HEADERS,
        libraries=["dl", "pthread"],
        extra_compile_args=FLAGS,
        # Its dispatch tables must point at its own functions, not at a loader's of the same names,
        # and its threads must outlive a loader's dlclose.
        extra_link_args=["-Wl,-Bsymbolic", "-Wl,-z,nodelete"],
        py_limited_api=True,
    )


def hot_path() -> list[Extension]:
    """The Python modules that have a .pxd file beside them, which gives their C types."""
    modules = [
        Extension(
            ".".join(path.with_suffix("").parts),
            [str(path.with_suffix(".py"))],
            extra_compile_args=["-O2", "-g0"],
        )
        for path in sorted(Path("aioze").rglob("*.pxd"))
    ]
    directives = {
        "language_level": 3,
        "annotation_typing": False,
        "auto_pickle": False,
        "nonecheck": True,
    }
    translated: list[Extension] = cythonize(  # type: ignore[no-untyped-call]
        modules, build_dir="build/cython", compiler_directives=directives, quiet=True
    )
    return translated


setup(
    ext_modules=[binding(), driver("cpu"), driver("cuda"), *hot_path()],
    options={"build_ext": {"parallel": str(os.cpu_count() or 1)}},
)
