"""`aioze selftest`: runs the checks in a child process, and prints a report that can be shared."""

import argparse
import json
import os
import platform
import textwrap
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import machine
from .checks import CHECKS
from .child import CallError, Child, add_time_limit
from .info import describe
from .privacy import scrub

_LISTS = "immediate", "regular"
_GROUPS = list(dict.fromkeys(name.partition(":")[0] for name in CHECKS))
_PACKAGES = "aioze", "numpy", "cffi", "anyio", "intel-opencl-rt"
_SETTINGS = (
    *("AIOZE_CPU_SHAPE", "AIOZE_OPENCL_RUNTIME", "ONEAPI_DEVICE_SELECTOR", "ZE_AFFINITY_MASK"),
    *("ZE_FLAT_DEVICE_HIERARCHY", "ZE_ENABLE_ALT_DRIVERS", "ZE_ENABLE_VALIDATION_LAYER"),
    "NEOReadDebugKeys",
)
_MAX_HANGS = 2  # After so many, the remaining checks of that kind of list are not run.


class Result(NamedTuple):
    """The outcome of one check with one kind of list. Its fields are the keys in the JSON."""

    lists: str
    check: str
    outcome: str
    """One of "passed", "failed", "crashed", "hung", "skipped" or "not run"."""
    seconds: float = 0
    detail: str = ""


def add_to(commands: Any) -> None:
    summary = "check a device's results against NumPy, and print a report that can be shared"
    parser = commands.add_parser("selftest", help=summary, description=summary)
    add = parser.add_argument
    add("--device", help="a selector; default: AIOZE_DEVICE, or the best device")
    add("--lists", choices=_LISTS, help="only this kind of command list; default: both")
    add("--only", nargs="+", choices=_GROUPS, metavar="GROUP", help=f"of: {', '.join(_GROUPS)}")
    add_time_limit(parser)
    add("--json", action="store_true", help="print JSON instead of text")
    parser.set_defaults(run=_selftest)


def _system() -> dict[str, str]:
    """Return the versions and the settings that a report begins with."""
    from importlib import metadata

    versions = {}
    for name in _PACKAGES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            versions[name] = "not installed"
    try:
        distribution = platform.freedesktop_os_release()["PRETTY_NAME"]
    except OSError:
        distribution = "unknown"
    modules = {card.module or "none" for card in machine.cards("intel") + machine.cards("cuda")}
    return versions | {
        "Python": platform.python_version(),
        "distribution": distribution,
        "kernel": f"{scrub(platform.release())} {platform.machine()}",
        "GPU modules": ", ".join(sorted(modules)) or "none",
        **{name: scrub(os.environ[name]) for name in _SETTINGS if name in os.environ},
    }


def _attempt(child: Child, lists: str, name: str, function: str, *args: object) -> Result:
    """Call a function of `checks` in the child, and return the result under this name."""
    outcome, detail = "passed", ""
    start = time.monotonic()
    try:
        child.call(function, *args)
    except CallError as error:
        child.stop()  # The device may be lost, and the driver in any state.
        outcome = error.outcome
        detail = scrub(f"{error.error_type}: {error}" if error.error_type else str(error))
    return Result(lists, name, outcome, round(time.monotonic() - start, 3), detail)


def _run(child: Child, device: dict[str, Any], lists: str, names: list[str]) -> Iterator[Result]:
    """Open the device with this kind of list, run the checks, close it, and yield each result.

    After a failure the next check gets a new process, and the device is opened again.
    """
    opening = _attempt(child, lists, "opening", "open_", device["id"], lists)
    yield opening
    is_open = opening.outcome == "passed"
    hangs = 0
    for name in (*names, "closing"):
        needs = CHECKS[name].needs if name in CHECKS else None
        if needs and needs not in device["aspects"]:
            yield Result(lists, name, "skipped", detail=f"the device has no {needs}")
            continue
        if not is_open and opening.outcome == "passed" and hangs < _MAX_HANGS:
            opening = _attempt(child, lists, "opening again", "open_", device["id"], lists)
            is_open = opening.outcome == "passed"
            if not is_open:
                yield opening
        if not is_open:
            yield Result(lists, name, "not run")
            continue
        if name in CHECKS:
            result = _attempt(child, lists, name, "run", name)
        else:
            result = _attempt(child, lists, name, "close")
        is_open = result.outcome == "passed"
        if result.outcome == "hung":
            hangs += 1
        yield result


def _format(result: Result) -> str:
    outcome = result.outcome if result.outcome in ("passed", "skipped") else result.outcome.upper()
    took = "" if result.outcome in ("skipped", "not run") else f"{result.seconds:7.2f} s"
    line = f"  {outcome:9}{result.check:32}{took}".rstrip()
    return f"{line}\n{textwrap.indent(result.detail, ' ' * 13)}".rstrip()


def _selftest(options: argparse.Namespace) -> int:
    def say(text: str) -> None:
        if not options.json:
            print(text, flush=True)

    names = [name for name in CHECKS if name.partition(":")[0] in (options.only or _GROUPS)]
    system = _system()
    device = None
    results = []
    say("\n".join(["aioze selftest", *(f"  {k:17} {v}" for k, v in system.items()), ""]))
    with Child("checks", options.timeout) as child:
        try:
            device = child.call("identify", options.device)
        except CallError as error:
            results.append(Result("", "finding the device", error.outcome, 0, scrub(str(error))))
            say(f"{_format(results[0])}\n\n`aioze doctor` says what to do.")
        else:
            say(describe(device))
            say(f"  {'libraries':13}{', '.join(device['libraries']) or 'only those of aioze'}")
            for lists in [options.lists] if options.lists else _LISTS:
                suffix = " (its default)" if lists == device["lists"] else ""
                say(f"\nWith {lists} lists{suffix}")
                for result in _run(child, device, lists, names):
                    results.append(result)
                    say(_format(result))
    counts = Counter(result.outcome for result in results)
    passed = counts.keys() <= {"passed", "skipped"}
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    say(f"\n{'PASSED' if passed else 'FAILED'}: {summary}")
    if options.json:
        checks = [result._asdict() for result in results]
        report = {"passed": passed, "system": system, "device": device, "checks": checks}
        print(json.dumps(report, indent=1))
    return 0 if passed else 1
