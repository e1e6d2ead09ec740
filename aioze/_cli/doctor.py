"""`aioze doctor`."""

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
_STEPS = {None: "copies", "opencl": "OpenCL C kernels", "cuda": "CUDA C kernels"}
_UNHIDE = f"unset {VARIABLE}, or add a term for it"
_REPORT = "update the driver; if that does not help, send us what `aioze selftest` prints"


def add_to(commands: Any) -> None:
    summary = "say for each driver why it is or is not usable, and what to do"
    parser = commands.add_parser("doctor", help=summary, description=summary)
    add_time_limit(parser)
    parser.set_defaults(run=_doctor)


def _show(finding: Finding) -> None:
    print(textwrap.indent(finding.text.strip(), "    ")[2:])
    if finding.fix:
        print(f"    fix: {finding.fix}")


def _of_failure(id: str, step: str, error: CallError) -> Finding:
    text, fix = str(error), _REPORT
    if error.error_type == "UnsupportedError":  # Its message ends with what to install.
        found = re.fullmatch(r"(.*); ((?:install|run) .*)", text, re.S)
        text, fix = (found[1], found[2]) if found else (text, "")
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
    return Finding(f"{id}: {step} {error.outcome}: {text}", fix)


def _try_device(child: Child, id: str, languages: list[str]) -> tuple[bool, list[Finding]]:
    """Whether it copies and runs OpenCL C, which is all that every device must do."""
    worked, findings = [], []
    for language in (None, *languages):
        try:
            child.call("work", id, language)
            worked.append(language)
        except CallError as error:
            findings.append(_of_failure(id, _STEPS[language], error))
            if language is None:
                break
    if worked:
        text = f"{id}: {' and '.join(map(_STEPS.__getitem__, worked))} work"
        if id.startswith("cpu") and "opencl" in worked:
            text += f", with {Path(toolchain.chosen_runtime()).name}"
        findings.insert(0, Finding(text))
    return "opencl" in worked, findings


def _examine(family: str, child: Child, usable: dict[str, bool]) -> tuple[str, list[Finding]]:
    visibility = Visibility()
    if not visibility.needs(family):
        return "hidden", [Finding(f"{VARIABLE}={visibility.text!r} hides this driver", _UNHIDE)]
    try:
        found = child.call("start", family)
    except CallError as error:
        fix = f"update or remove the driver; until then, leave it out of {VARIABLE}"
        return "not usable", [Finding(f"its start {error.outcome}: {error}", fix)]
    findings = []
    if found["hidden"]:
        hidden = ", ".join(found["hidden"])
        findings.append(Finding(f"{VARIABLE}={visibility.text!r} hides {hidden}", _UNHIDE))
    if not found["listed"]:
        if findings:
            return "hidden", findings
        return "not usable", causes.of_absence(family, found["problems"], child)
    for id, name, languages in found["listed"]:
        usable[id], more = _try_device(child, id, languages)
        findings += [Finding(f"{id} is {name}"), *more]
    findings += [*map(Finding, found["problems"]), *causes.of_cards(family)]
    works = [usable[id] for id, _, _ in found["listed"]]
    return "usable" if all(works) else "partly usable" if any(works) else "not usable", findings


def _conclude(child: Child, usable: dict[str, bool]) -> tuple[str, int]:
    chosen = os.environ.get("AIOZE_DEVICE", "").strip()
    try:
        id, name = child.call("default")
    except CallError as error:
        if error.error_type != "DeviceNotFoundError":
            return f"open_device() {error.outcome}: {error}", 1
        if chosen:
            return f"open_device() fails: no device matches AIOZE_DEVICE={chosen!r}.", 1
        return "open_device() fails: there is no device.", 1
    text = f"open_device() takes {id}, {name}" + f", as AIOZE_DEVICE={chosen!r} says" * bool(chosen)
    if id not in usable:  # a sub-device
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
