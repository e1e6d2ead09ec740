"""Finds the compilers and runtimes that are installed."""

import os
import platform
import re
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from .. import _environment
from .._discovery.drivers import bundled_path, exit_hooks
from .._ze.library import Library

# The bundled drivers list these, to say that they take OpenCL C source (the CPU's) or PTX.
SOURCE_EXTENSION = "AIOZE_native_opencl_source"
PTX_EXTENSION = "AIOZE_native_ptx"

INSTALL_CPU = "install aioze with its [cpu] extra, or PoCL (for SPIR-V, a build that takes it)"
INSTALL_INTEL = (
    "install Intel's GPU compiler with its OpenCL C front end: the packages libigc2 and libigdfcl2 "
    "of Debian or Ubuntu (libigc1 and libigdfcl1 in older releases), or intel-igc-core-2 and "
    "intel-igc-opencl-2 from Intel"
)
_CONTAINER_FILES = "/.dockerenv", "/run/.containerenv"
_CONTAINER_VARIABLES = "KUBERNETES_SERVICE_HOST", "NVIDIA_VISIBLE_DEVICES", "APPTAINER_CONTAINER"
_OLDEST_FOR_CUDA_13 = 75  # a compute capability


def nvidia_opencl_hint() -> str:
    """Say what to do where NVIDIA's OpenCL does not load."""
    if "microsoft" in platform.release().lower():
        return (
            "NVIDIA's driver has no OpenCL under WSL2, so only CUDA C compiles here: "
            'pass language="cuda", or load PTX or a binary that was saved on another machine'
        )
    variables = (name in os.environ for name in _CONTAINER_VARIABLES)
    if any(variables) or any(Path(path).exists() for path in _CONTAINER_FILES):
        return (
            "this container was given NVIDIA's driver without its OpenCL part: install "
            "libnvidia-opencl.so.1 on the host, and start the container with `compute` in "
            "NVIDIA_DRIVER_CAPABILITIES"
        )
    return (
        "install the OpenCL part of NVIDIA's driver (libnvidia-opencl.so.1), which is in "
        "nvidia-opencl-icd on Debian and in libnvidia-compute on Ubuntu"
    )


def nvrtc_hint(cuda: tuple[int, int], capability: int) -> str:
    """Say how to install the NVRTC that suits this GPU and a driver for this release of CUDA."""
    major, minor = cuda
    if major > 12 and capability < _OLDEST_FOR_CUDA_13:
        return "run `pip install nvidia-cuda-nvrtc-cu12`"
    return f"run `pip install 'nvidia-cuda-nvrtc{'-cu12' * (major == 12)}<{major}.{minor + 1}'`"


def wheel_file(distribution: str, pattern: str) -> str | None:
    """Return the path of a file of an installed wheel. Intel's files lie outside site-packages."""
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
    """Return the path of the OpenCL C front end that comes with the [cpu] extra."""
    return wheel_file("intel-opencl-rt", r"libcommon_clang\.so\..+")


def cpu_runtime() -> str | None:
    """Return the path of an OpenCL CPU runtime in this Python environment: Intel's, or PoCL."""
    pocl = Path(sys.prefix, "lib", "libpocl.so.2")
    return wheel_file("intel-opencl-rt", r"libintelocl\.so") or (
        str(pocl) if pocl.exists() else None
    )


def chosen_runtime() -> str:
    """Return the OpenCL runtime that the CPU driver loads."""
    return _environment.path("AIOZE_OPENCL_RUNTIME") or cpu_runtime() or "libpocl.so.2"


@cache
def offer_cpu_runtime() -> None:
    """Tell the CPU driver of the runtime in this environment, and have it stopped at exit.

    Without one, the driver looks for the system's PoCL.
    """
    driver = Library(bundled_path("cpu"))
    if path := cpu_runtime():
        driver.function("aiozeCpuSetRuntime", "aiozeCpuSetRuntime_t")(os.fsencode(path))
    exit_hooks.append(driver.function("aiozeCpuPrepareExit", "aiozeCpuPrepareExit_t"))


@cache
def nvrtc_libraries() -> tuple[str, ...]:
    """Return the libraries of NVRTC to try, in order: the system's, wheels' and the toolkit's."""
    wheels = (
        wheel_file(name, r"libnvrtc\.so\.\d+")
        for name in ("nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12")
    )
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "lib64", "libnvrtc.so")
    return "libnvrtc.so.13", "libnvrtc.so.12", *filter(None, wheels), str(toolkit)


def fingerprint(libraries: tuple[str, ...]) -> str:
    """Return text that changes when one of these files is replaced."""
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
