"""Finds the compilers and runtimes that are installed."""

import os
import re
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from .. import _environment
from .._discovery.drivers import bundled_path, exit_hooks
from .._ze.library import Library

INSTALL_CPU = "install aioze with its [cpu] extra, or PoCL (for SPIR-V, a build that takes it)"


def wheel_file(distribution: str, pattern: str) -> str | None:
    """A file of an installed wheel. Intel's land outside site-packages."""
    try:
        files = metadata.files(distribution) or ()
    except metadata.PackageNotFoundError:
        return None
    for file in files:
        if re.fullmatch(pattern, file.name) and (path := Path(str(file.locate()))).exists():
            return os.path.normpath(path)
    return None


@cache
def wheel_compiler() -> str | None:
    return wheel_file("intel-opencl-rt", r"libcommon_clang\.so\..+")


def cpu_runtime() -> str | None:
    """An OpenCL CPU runtime in this Python environment."""
    pocl = Path(sys.prefix, "lib", "libpocl.so.2")
    return wheel_file("intel-opencl-rt", r"libintelocl\.so") or (
        str(pocl) if pocl.exists() else None
    )


def chosen_runtime() -> str:
    """The one that the CPU driver loads."""
    return _environment.path("AIOZE_OPENCL_RUNTIME") or cpu_runtime() or "libpocl.so.2"


@cache
def offer_cpu_runtime() -> None:
    """Tell the CPU driver of a runtime in this environment. Else it looks for the system's PoCL."""
    driver = Library(bundled_path("cpu"))
    if path := cpu_runtime():
        driver.function("aiozeCpuSetRuntime", "aiozeCpuSetRuntime_t")(os.fsencode(path))
    exit_hooks.append(driver.function("aiozeCpuPrepareExit", "aiozeCpuPrepareExit_t"))


@cache
def nvrtc_libraries() -> tuple[str, ...]:
    wheels = (
        wheel_file(name, r"libnvrtc\.so\.\d+")
        for name in ("nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12")
    )
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "lib64", "libnvrtc.so")
    return "libnvrtc.so.13", "libnvrtc.so.12", *filter(None, wheels), str(toolkit)


def fingerprint(libraries: tuple[str, ...]) -> str:
    """Text that changes when one of these files is replaced."""
    folders = [each for each in os.environ.get("LD_LIBRARY_PATH", "").split(":") if each]
    stamps = list(libraries)
    for name in libraries:
        # The system's libraries are known only by name, but installing one renews ld.so.cache.
        searched = ["/etc/ld.so.cache", *(f"{folder}/{name}" for folder in folders)]
        for path in [name] if "/" in name else searched:
            with suppress(OSError):
                status = Path(path).stat()
                stamps.append(f"{path}:{status.st_size}:{status.st_mtime_ns}")
    return " ".join(stamps)
