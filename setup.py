"""Compiles the cffi extension and the two bundled drivers. The metadata is in pyproject.toml."""

import copy
import os
import re
from pathlib import Path
from typing import cast

from cffi import FFI
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NATIVE = Path("aioze/_native")
HEADERS = [str(path) for path in sorted(NATIVE.rglob("*.h"))]

# A compiler newer than ours may have new warnings, so only our own builds make them errors.
FLAGS = ["-std=gnu11", "-D_GNU_SOURCE=1", "-O2", "-Wall", "-Wextra", "-fvisibility=hidden"]
FLAGS += ["-Werror"] if os.environ.get("AIOZE_WERROR") else []

# What to pass to -fsanitize. Such a build leaves the Python modules uncompiled.
SANITIZERS = os.environ.get("AIOZE_SANITIZE")
SANITIZE = [f"-fsanitize={SANITIZERS}", "-fno-sanitize-recover=all"] if SANITIZERS else []
FLAGS += [*SANITIZE, "-O1", "-g1", "-fno-omit-frame-pointer", "-fno-wrapv"] if SANITIZERS else []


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
    headers = [f"host/{name}.h" for name in ("host", "dispatcher", "images", "semaphores")]
    ffi.cdef("".join(map(declarations, [*headers, "floor/floor.h"])) + controls)
    ffi.set_source(
        "aioze._native._binding",
        '#include "host/api.h"\n#include "floor/floor.h"\n' + controls,
        sources=sources("host", "floor"),
        include_dirs=[str(NATIVE)],
        depends=HEADERS,
        libraries=["dl", "pthread"],
        extra_compile_args=FLAGS,
        extra_link_args=SANITIZE,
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
        extra_link_args=["-Wl,-Bsymbolic", "-Wl,-z,nodelete", *SANITIZE],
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
        modules,
        build_dir="build/cython",
        cache=os.environ.get("CYTHON_CACHE_DIR"),
        compiler_directives=directives,
        quiet=True,
    )
    return translated


class BuildApart(build_ext):
    """The drivers share sources and build at the same time, so each needs its own objects."""

    def build_extension(self, ext: Extension) -> None:
        own = copy.copy(self)
        own.build_temp = str(Path(self.build_temp, ext.name))
        build_ext.build_extension(own, ext)


setup(
    cmdclass={"build_ext": BuildApart},
    ext_modules=[binding(), driver("cpu"), driver("cuda"), *([] if SANITIZERS else hot_path())],
    options={"build_ext": {"parallel": str(os.cpu_count() or 1)}},
)
