"""Starts the drivers and lists their devices.

There are three *families* of drivers: Intel's behind the Level Zero loader, the CUDA bridge and the
CPU driver. Each is started when it is first needed, once for the process.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from .._errors import DriverError, Error
from .._native._binding import lib
from .._ze.hardware import Hardware, read_devices, start_drivers
from .._ze.library import Library, text
from .info import DeviceInfo, describe, walk
from .visibility import VARIABLE, Visibility

FAMILIES = ("intel", "cuda", "cpu")
LOADER = "libze_loader.so.1"
FORKED = (
    "a GPU driver does not survive fork(), and aioze was in use before it; "
    "start child processes with multiprocessing's 'spawn' method"
)

# The variables by which each family's driver hides devices.
MASKS = {"intel": "ZE_AFFINITY_MASK", "cuda": "CUDA_VISIBLE_DEVICES", "cpu": "ZE_AFFINITY_MASK"}
_LOADER_HINTS = {
    "ZE_RESULT_ERROR_UNINITIALIZED": "the Level Zero loader found no driver with a GPU",
    "ZE_RESULT_ERROR_INSUFFICIENT_PERMISSIONS": (
        "no permission to open the GPU under /dev/dri; join the 'render' group"
    ),
}


class _Findings:
    """What starting one library gave: its devices, and a message for each thing that failed."""

    def __init__(self) -> None:
        self.devices: list[Hardware] = []
        self.problems: list[str] = []


exit_hooks: list[Callable[[], object]] = []
"""Functions that stop a driver's engines at exit, after those that may still use a device."""

_lock = threading.Lock()
_sources: dict[str, _Findings] = {}
"""The libraries that have been started: by family, or by path for a test driver."""
_forked = False
_stand_in: _Findings | None = None
"""The test driver of `aioze.testing`, while it hides every other driver."""


def _note_fork() -> None:
    global _forked
    _forked = bool(_sources) or _lock.locked()


def _check_not_forked() -> None:
    if _forked:
        raise RuntimeError(FORKED)


os.register_at_fork(after_in_child=_note_fork)


def bundled_path(family: str) -> str:
    """Return the path of the library of the "cpu" driver or the "cuda" bridge."""
    spec = find_spec(f"aioze._native._{family}_driver")
    if spec is None or spec.origin is None:
        raise OSError(f"the bundled {family} driver was not built; reinstall aioze")
    return spec.origin


def _why_not_started(library: Library | None, error: Exception) -> str:
    if library is None:
        return f"cannot load its library ({error})"
    own_reason = library.function("aiozeStartFailure", "const char *(*)(void)")
    if own_reason and (reason := text(own_reason())):
        return reason
    if isinstance(error, DriverError) and error.result in _LOADER_HINTS:
        return f"{_LOADER_HINTS[error.result]} ({error})"
    return str(error)


def _start(locate: Callable[[], str]) -> _Findings:
    """Load and start the library whose path `locate` returns. A failure is noted, not raised."""
    findings, library = _Findings(), None
    try:
        library = Library(locate())
        drivers = start_drivers(library)
    except (OSError, Error) as error:
        findings.problems.append(_why_not_started(library, error))
        return findings
    for driver in drivers:
        try:
            findings.devices += read_devices(library, driver)
        except Error as error:
            findings.problems.append(str(error))
    return findings


def _start_once(family: str) -> _Findings:
    _check_not_forked()
    with _lock:
        if family not in _sources:
            _sources[family] = _start(lambda: LOADER if family == "intel" else bundled_path(family))
        return _sources[family]


@contextmanager
def standing_in(path: str, settings: dict[str, str]) -> Iterator[None]:
    """Make the copy of the CPU driver at `path` the only driver, whatever the variables select.

    If that copy has yet to start, it starts with `settings` in the environment.
    """
    global _stand_in
    _check_not_forked()
    with _lock:  # No other driver starts meanwhile, and so none reads the settings.
        if _stand_in is not None:
            raise RuntimeError("another test driver is in use, and there can be only one at a time")
        if path not in _sources:
            before = {name: os.environ[name] for name in settings if name in os.environ}
            os.environ.update(settings)
            try:
                _sources[path] = _start(lambda: path)
            finally:
                for name in settings.keys() - before.keys():
                    del os.environ[name]
                os.environ.update(before)
        _stand_in = _sources[path]
    try:
        yield
    finally:
        _stand_in = None


def has_stand_in() -> bool:
    return _stand_in is not None


def _stand_in_devices(stand_in: _Findings, families: tuple[str, ...]) -> list[DeviceInfo]:
    _check_not_forked()
    found = stand_in.devices if "cpu" in families else []
    return [describe(hardware, f"cpu:{index}") for index, hardware in enumerate(found)]


def _family_of(hardware: Hardware) -> str | None:
    """Return the family of a device behind the loader, or None if aioze does not use it."""
    for family in FAMILIES:
        if f"AIOZE_driver_{family}" in hardware.extensions:
            return family
    return "intel" if hardware.type == lib.ZE_DEVICE_TYPE_GPU else None


def _hardware_of(family: str) -> list[Hardware]:
    # A bundled driver that the user put behind the loader is reached only through it, so that the
    # loader's layers see every call.
    if family == "intel" or os.environ.get("ZE_ENABLE_ALT_DRIVERS"):
        found = [each for each in _start_once("intel").devices if _family_of(each) == family]
        if found or family == "intel":
            return found
    return _start_once(family).devices


def all_of(family: str, visibility: Visibility) -> Iterator[DeviceInfo]:
    """Yield the family's devices and sub-devices, hidden ones included.

    So a device has the same id whatever `visibility` hides. If that omits the whole family, its
    driver is not started and nothing is yielded.
    """
    if visibility.needs(family):
        for index, hardware in enumerate(_hardware_of(family)):
            yield from walk(describe(hardware, f"{family}:{index}"))


def find(families: tuple[str, ...] = FAMILIES) -> list[DeviceInfo]:
    """Return the listed devices of these families, best first."""
    if stand_in := _stand_in:
        return _stand_in_devices(stand_in, families)
    visibility = Visibility()
    found = [
        info for family in families for info in all_of(family, visibility) if visibility.lists(info)
    ]
    return sorted(
        found, key=lambda info: (info.id.startswith("cpu"), not info.discrete, -info.total_memory)
    )


def find_selectable(family: str) -> list[DeviceInfo]:
    """Return the devices and sub-devices of a family that an id can select."""
    if stand_in := _stand_in:
        return [info for root in _stand_in_devices(stand_in, (family,)) for info in walk(root)]
    visibility = Visibility()
    return list(filter(visibility.allows, all_of(family, visibility)))


def problems(family: str) -> list[str]:
    """Return what went wrong when the family's own library started, if it has started."""
    return list(_sources[family].problems) if family in _sources else []


def absences(families: tuple[str, ...] = FAMILIES) -> list[str]:
    """Return a line that says why, for each family with a fault, a hidden device or no device."""
    if stand_in := _stand_in:
        return [*stand_in.problems, "aioze.testing hides every other driver"]
    visibility = Visibility()
    lines = []
    for family in families:
        found = list(all_of(family, visibility))
        reasons = problems(family)
        hidden = [info.id for info in found if not visibility.allows(info)]
        if hidden or not visibility.needs(family):
            reasons.append(f"{VARIABLE}={visibility.text!r} hides {', '.join(hidden) or 'it'}")
        elif not found:
            reasons = reasons or ["its driver lists no device"]
            if (mask := os.environ.get(MASKS[family])) is not None:
                reasons.append(f"{MASKS[family]} is {mask!r}")
        if reasons:
            lines.append(f"{family}: {'; '.join(reasons)}")
    return lines
