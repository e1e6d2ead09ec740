"""Builds unknown SPIR-V in a process of its own, before the application's driver sees it.

Intel's compilers, for GPUs and for CPUs, end the process on an unknown extension or opcode, or on
an id that nothing defines. No check of ours can know all that each release will refuse.
"""

import hashlib
import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Sequence

from .._discovery.drivers import bundled_path
from .._errors import BuildError
from .._ze.context import Context
from .._ze.hardware import Hardware, read_devices, start_drivers
from .._ze.library import Library
from .._ze.modules import Input
from . import cache, toolchain

_BEGUN, _BUILT, _REFUSED, _UNDECIDED = b"+", b"built", b"refused", b"undecided"
_CHILD = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as trial; trial.main()"

_sound: deque[str] = deque(maxlen=4096)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def vouch(data: bytes) -> None:
    """Spare it the trial: a compiler has just made it, or a driver has built it before."""
    if (digest := _digest(data)) not in _sound:
        _sound.append(digest)


def check(hardware: Hardware, inputs: Sequence[Input], on_opencl: bool) -> None:
    digests = [_digest(each.data) for each in inputs]
    if set(digests) <= set(_sound.copy()):
        return
    library = bundled_path("cpu") if on_opencl else hardware.api.path
    files = (library, toolchain.chosen_runtime()) if on_opencl else (library,)
    key = cache.name_of(toolchain.fingerprint(files), hardware.device_id, digests)
    if cache.fetch(key) is None:
        if not _builds((library, hardware.device_id, on_opencl, inputs)):
            return
        cache.store(key, b"")
    for each in inputs:
        vouch(each.data)


def _builds(request: object) -> bool:
    """False if the trial could not be held, in which case the caller's own build will tell."""
    command = [sys.executable, "-c", _CHILD, *map(str, sys.path)]
    try:
        process = subprocess.run(command, input=pickle.dumps(request), capture_output=True)
    except OSError:
        return False
    if process.stdout == _BEGUN:
        status = process.returncode
        how = f"signal {-status}" if status < 0 else f"exit status {status}"
        raise BuildError(
            f"the SPIR-V module ended the driver's compiler with {how}",
            process.stderr.decode(errors="replace"),
        )
    verdict, _, log = process.stdout.removeprefix(_BEGUN).partition(b"\n")
    if verdict == _REFUSED:
        raise BuildError("the driver rejected the program", log.decode(errors="replace"))
    return verdict == _BUILT


def main() -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    report = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Drivers print to both.
    path, device_id, on_opencl, inputs = pickle.load(sys.stdin.buffer)
    if on_opencl:
        toolchain.offer_cpu_runtime()
    library = Library(path)
    found = [each for driver in start_drivers(library) for each in read_devices(library, driver)]
    context = Context(max(found, key=lambda each: each.device_id == device_id))
    report.write(_BEGUN)
    report.flush()
    try:
        context.modules.build(inputs, True, ())
        report.write(_BUILT)
    except BuildError as error:
        report.write(_REFUSED + b"\n" + (error.log or str(error)).encode())
    except Exception:
        report.write(_UNDECIDED)
    report.flush()
    os._exit(0)
