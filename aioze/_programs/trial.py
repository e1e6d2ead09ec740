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

# The child writes `_BEGUN` once it has a device, and a verdict once the build has returned. So an
# output that ends with `_BEGUN` means that the build itself ended the child.
_BEGUN = b"\0aioze trial\0"
_BUILT, _REFUSED, _UNDECIDED = b"built", b"refused", b"undecided"
_CHILD = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as trial; trial.main()"

_trusted: deque[str] = deque(maxlen=4096)
"""The digests of the latest binaries that need no trial."""


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def vouch(data: bytes) -> None:
    """Spare a binary the trial, because a compiler has just made it or a driver has built it."""
    if (digest := _digest(data)) not in _trusted:
        _trusted.append(digest)


def _seconds_for(inputs: Sequence[Input]) -> float:
    """Return a trial's limit. It counts CPU time, so that a busy machine causes no refusal."""
    default = 30 + sum(len(each.data) for each in inputs) // 1024
    return _environment.seconds("AIOZE_TRIAL_SECONDS", default)


def check(hardware: Hardware, inputs: Sequence[Input], on_cpu_driver: bool) -> None:
    """Raise `BuildError` if the driver refuses these inputs, crashes on them, or never finishes.

    A success is kept in the disk cache, for this driver and this kind of device.
    """
    digests = [_digest(each.data) for each in inputs]
    if set(digests) <= set(_trusted.copy()) or not (seconds := _seconds_for(inputs)):
        return
    library = bundled_path("cpu") if on_cpu_driver else hardware.api.path
    files = (library, toolchain.chosen_runtime()) if on_cpu_driver else (library,)
    key = cache.key_of(toolchain.fingerprint(files), hardware.device_id, digests)
    if cache.fetch(key) is None:
        if not _run_trial((library, hardware.device_id, on_cpu_driver, inputs), seconds):
            return
        cache.store(key, b"")
    for each in inputs:
        vouch(each.data)


def _run_trial(request: tuple[object, ...], seconds: float) -> bool:
    """Build in a child process. Return True if that worked, and raise if the SPIR-V is at fault.

    False means that the trial could not tell, in which case the caller's own build will.
    """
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
    """Build the inputs that standard input holds, and report. This runs in the child process."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    report = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Drivers print to standard output too, which would spoil the report.
    path, device_id, on_cpu_driver, inputs, seconds = pickle.load(sys.stdin.buffer)
    if on_cpu_driver:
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
