"""Builds unknown SPIR-V in a process of its own, before the application's driver sees it.

Intel's compilers, for GPUs and for CPUs, end the process on an unknown extension or opcode, or on
an id that nothing defines, and may loop for ever on an instruction with too few operands. No check
of ours can know all that each release will refuse.
"""

import hashlib
import os
import pickle
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Sequence

from .. import _environment
from .._discovery.drivers import bundled_path
from .._errors import BuildError
from .._ze.context import Context
from .._ze.hardware import Hardware, read_devices, start_drivers
from .._ze.library import Library
from .._ze.modules import Input
from . import cache, toolchain

_BEGUN = b"\0aioze trial\0"
_BUILT, _REFUSED, _UNDECIDED = b"built", b"refused", b"undecided"
_CHILD = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as trial; trial.main()"

_sound: deque[str] = deque(maxlen=4096)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def vouch(data: bytes) -> None:
    """Spare it the trial: a compiler has just made it, or a driver has built it before."""
    if (digest := _digest(data)) not in _sound:
        _sound.append(digest)


def _seconds_for(inputs: Sequence[Input]) -> float:
    """A trial's limit, which is in seconds of CPU time so that a busy machine refuses nothing."""
    default = 30 + sum(len(each.data) for each in inputs) // 1024
    return _environment.seconds("AIOZE_TRIAL_SECONDS", default)


def check(hardware: Hardware, inputs: Sequence[Input], on_opencl: bool) -> None:
    digests = [_digest(each.data) for each in inputs]
    if set(digests) <= set(_sound.copy()) or not (seconds := _seconds_for(inputs)):
        return
    library = bundled_path("cpu") if on_opencl else hardware.api.path
    files = (library, toolchain.chosen_runtime()) if on_opencl else (library,)
    key = cache.name_of(toolchain.fingerprint(files), hardware.device_id, digests)
    if cache.fetch(key) is None:
        if not _builds((library, hardware.device_id, on_opencl, inputs), seconds):
            return
        cache.store(key, b"")
    for each in inputs:
        vouch(each.data)


def _builds(request: tuple[object, ...], seconds: float) -> bool:
    """False if the trial could not be held, in which case the caller's own build will tell."""
    command = [sys.executable, "-c", _CHILD, *map(str, sys.path)]
    stdin = pickle.dumps((*request, seconds))
    try:
        process = subprocess.run(command, input=stdin, capture_output=True)
    except OSError:
        return False
    _, begun, report = process.stdout.partition(_BEGUN)  # A `sitecustomize` may have printed.
    if begun and not report:
        if (status := process.returncode) == -signal.SIGPROF:
            raise BuildError(
                f"the driver's compiler did not finish the SPIR-V module in {seconds:g} s of CPU "
                "time; if the module is sound, raise AIOZE_TRIAL_SECONDS"
            )
        how = f"signal {-status}" if status < 0 else f"exit status {status}"
        raise BuildError(
            f"the SPIR-V module ended the driver's compiler with {how}",
            process.stderr.decode(errors="replace"),
        )
    verdict, _, log = report.partition(b"\n")
    if verdict == _REFUSED:
        raise BuildError("the driver rejected the program", log.decode(errors="replace"))
    return verdict == _BUILT


def main() -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    report = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Drivers print to both.
    path, device_id, on_opencl, inputs, seconds = pickle.load(sys.stdin.buffer)
    if on_opencl:
        toolchain.offer_cpu_runtime()
    library = Library(path)
    found = [each for driver in start_drivers(library) for each in read_devices(library, driver)]
    context = Context(max(found, key=lambda each: each.device_id == device_id))
    report.write(_BEGUN)
    report.flush()
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        context.modules.build(inputs, True, ())
        verdict = _BUILT
    except BuildError as error:
        verdict = _REFUSED + b"\n" + (error.log or str(error)).encode()
    except Exception:
        verdict = _UNDECIDED
    signal.setitimer(signal.ITIMER_PROF, 0)
    report.write(verdict)
    report.flush()
    os._exit(0)
