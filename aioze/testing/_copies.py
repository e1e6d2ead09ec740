"""Copies of the CPU driver's library. A driver starts only once, so each shape needs its own."""

import os
import tempfile
from functools import cache
from pathlib import Path

from .._discovery.drivers import bundled_path, exit_hooks
from .._ze.library import Library


def _nameless_file(label: str) -> int:
    """Return the descriptor of a new file that is in no folder."""
    if hasattr(os, "memfd_create"):  # conda's Python, built for an old glibc, lacks it.
        return os.memfd_create(label)
    with tempfile.TemporaryFile(prefix=label) as file:
        return os.dup(file.fileno())


@cache
def copy_for(shape: str) -> str:
    """Return the path of this shape's copy of the CPU driver, which is loaded at its first use."""
    from .._programs.toolchain import cpu_runtime  # It is slow to import.

    # The descriptor is never closed. The next file to get its number would have the same path, and
    # the dynamic linker would take that file for this one.
    descriptor = _nameless_file(f"aioze-cpu-driver-{shape}")
    with os.fdopen(descriptor, "wb", closefd=False) as file:
        file.write(Path(bundled_path("cpu")).read_bytes())
    library = Library(f"/proc/self/fd/{descriptor}")
    if runtime := cpu_runtime():
        library.function("aiozeCpuSetRuntime", "aiozeCpuSetRuntime_t")(os.fsencode(runtime))
    exit_hooks.append(library.function("aiozeCpuPrepareExit", "aiozeCpuPrepareExit_t"))
    return library.path
