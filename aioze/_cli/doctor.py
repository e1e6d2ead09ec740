"""`aioze doctor`: tries every driver and device in a child process, and reports what it finds."""

import argparse
import os
import re
import textwrap
from pathlib import Path
from typing import Any

from .._discovery.drivers import FAMILIES
from .._discovery.visibility import VARIABLE, Visibility
from .._programs import toolchain
from . import causes, machine, packages
from .causes import Finding
from .child import CallError, Child, add_time_limit

_TITLES = {"intel": "Intel GPUs", "cuda": "NVIDIA GPUs", "cpu": "The CPU driver"}
_PROBE_TITLES = {None: "copies", "opencl": "OpenCL C kernels", "cuda": "CUDA C kernels"}
_UNHIDE_FIX = f"unset {VARIABLE}, or add a term for it"
_DEFAULT_FIX = "update the driver; if that does not help, send us what `aioze selftest` prints"


def add_to(commands: Any) -> None:
    summary = "say for each driver why it is or is not usable, and what to do"
    parser = commands.add_parser("doctor", help=summary, description=summary)
    add_time_limit(parser)
    parser.set_defaults(run=_doctor)


def _show(finding: Finding) -> None:
    """Print a finding, with its first line indented less than the rest."""
    print("  " + textwrap.indent(finding.text.strip(), "    ").lstrip())
    if finding.fix:
        print(f"    fix: {finding.fix}")


def _of_failure(id: str, probe: str, error: CallError) -> Finding:
    """Return the finding for a probe that failed on a device, with the best remedy known."""
    text, fix = str(error), _DEFAULT_FIX
    if error.error_type == "UnsupportedError":  # Its message ends with what to install.
        parts = re.fullmatch(r"(.*); ((?:install|run) .*)", text, re.S)
        text, fix = (parts[1], parts[2]) if parts else (text, "")
        if os.environ.get("AIOZE_OPENCL_RUNTIME") and "OpenCL runtime" in text:
            fix = "correct or unset AIOZE_OPENCL_RUNTIME"
        elif fix and id.startswith("intel"):
            fix = packages.advice("intel")
        elif "PoCL" in fix:
            fix = f"install aioze with its [cpu] extra, or {packages.advice('pocl')}"
    elif "its compute mode" in text:
        fix = "choose a free GPU with CUDA_VISIBLE_DEVICES, or end the process that has this one"
    elif error.error_type == "ValueError":
        fix = "correct that setting"
    return Finding(f"{id}: {probe} {error.outcome}: {text}", fix)


def _try_device(child: Child, id: str, languages: list[str]) -> tuple[bool, list[Finding]]:
    """Try a device's copies, and a kernel in each language. Return the verdict and the findings.

    A device is usable if it copies and runs OpenCL C, which is all that every device must do.
    """
    worked, findings = [], []
    for language in (None, *languages):  # None stands for copies alone.
        try:
            child.call("work", id, language)
            worked.append(language)
        except CallError as error:
            findings.append(_of_failure(id, _PROBE_TITLES[language], error))
            if language is None:
                break
    if worked:
        titles = " and ".join(_PROBE_TITLES[language] for language in worked)
        text = f"{id}: {titles} work"
        if id.startswith("cpu") and "opencl" in worked:
            text += f", with {Path(toolchain.chosen_runtime()).name}"
        findings.insert(0, Finding(text))
    return "opencl" in worked, findings


def _examine(family: str, child: Child, usable: dict[str, bool]) -> tuple[str, list[Finding]]:
    """Return the state of a family's driver and the findings, and note each device in `usable`."""
    visibility = Visibility()
    if not visibility.needs(family):
        return "hidden", [Finding(f"{VARIABLE}={visibility.text!r} hides this driver", _UNHIDE_FIX)]
    try:
        started = child.call("start", family)
    except CallError as error:
        fix = f"update or remove the driver; until then, leave it out of {VARIABLE}"
        return "not usable", [Finding(f"its start {error.outcome}: {error}", fix)]
    findings = []
    if started["hidden"]:
        hidden = ", ".join(started["hidden"])
        findings.append(Finding(f"{VARIABLE}={visibility.text!r} hides {hidden}", _UNHIDE_FIX))
    if not started["listed"]:
        if findings:
            return "hidden", findings
        return "not usable", causes.of_absence(family, started["problems"], child)
    for id, name, languages in started["listed"]:
        usable[id], device_findings = _try_device(child, id, languages)
        findings += [Finding(f"{id} is {name}"), *device_findings]
    findings += [*map(Finding, started["problems"]), *causes.of_cards(family)]
    works = [usable[id] for id, _, _ in started["listed"]]
    if all(works):
        return "usable", findings
    return "partly usable" if any(works) else "not usable", findings


def _conclude(child: Child, usable: dict[str, bool]) -> tuple[str, int]:
    """Return the report's last line, on the device that `open_device()` takes, and the status."""
    chosen = os.environ.get("AIOZE_DEVICE", "").strip()
    try:
        id, name = child.call("default")
    except CallError as error:
        if error.error_type != "DeviceNotFoundError":
            return f"open_device() {error.outcome}: {error}", 1
        if chosen:
            return f"open_device() fails: no device matches AIOZE_DEVICE={chosen!r}.", 1
        return "open_device() fails: there is no device.", 1
    text = f"open_device() takes {id}, {name}"
    if chosen:
        text += f", as AIOZE_DEVICE={chosen!r} says"
    if id not in usable:  # It is a sub-device that the driver's listing leaves out.
        usable[id] = _try_device(child, id, ["opencl"])[0]
    if not usable[id]:
        return f"{text}, and that is not usable.", 1
    if not chosen and id.startswith("cpu") and (machine.cards("intel") or machine.cards("cuda")):
        return f"{text}, although this machine has a GPU.", 1
    return f"{text}.", 0


def _doctor(options: argparse.Namespace) -> int:
    try:
        Visibility()
    except ValueError as error:
        print("No driver is usable:")
        _show(Finding(str(error), "correct it or unset it"))
        return 1
    usable: dict[str, bool] = {}
    with Child("probes", options.timeout) as child:
        for family in FAMILIES:
            state, findings = _examine(family, child, usable)
            print(f"{_TITLES[family]}: {state}")
            for finding in findings:
                _show(finding)
            print(flush=True)
        conclusion, status = _conclude(child, usable)
    print(conclusion)
    return status
