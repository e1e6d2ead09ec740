"""Works out for `aioze doctor` why a family of devices has none, and what to do about it.

A family is "intel", "cuda" or "cpu".
"""

import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .._discovery.drivers import LOADER, MASKS
from . import machine, packages
from .child import CallError, Child

_INTEL_DRIVER = "libze_intel_gpu.so.1"
_KERNEL_MODULES = {"intel": ("i915", "xe"), "cuda": ("nvidia",)}
_KERNEL_MODULE_FIXES = {
    "intel": "it needs the kernel's i915 or xe module; a recent GPU needs a recent kernel and "
    "firmware, and `sudo dmesg` shows why neither took it",
    "cuda": "install NVIDIA's driver, release 550 or later, and restart the machine",
}
_CONTAINER_FIX = "in a container, pass it in, as with `docker run --device /dev/dri`"


class Finding(NamedTuple):
    """One observation in the doctor's report, with its remedy if it needs one."""

    text: str
    fix: str = ""


def of_cards(family: str) -> Iterator[Finding]:
    """Yield what keeps each GPU of a family from its driver. Another GPU may work all the same."""
    for card in machine.cards(family):
        name = f"the GPU {card.pci_id:#06x} at {card.address}"
        if card.module not in _KERNEL_MODULES[family]:
            state = f"is held by {card.module}" if card.module else "has no kernel driver"
            yield Finding(f"{name} {state}", _KERNEL_MODULE_FIXES[family])
        elif family == "intel":
            for node in card.nodes:
                if not node.exists():
                    yield Finding(f"{node}, the render node of {name}, is missing", _CONTAINER_FIX)
                elif not machine.may_open(node):
                    yield Finding(f"no permission to open {node}", _permission_fix(node))


def _permission_fix(node: Path) -> str:
    group = shlex.quote(machine.group_of(node))
    if group == "root":
        return "give it to the group render with a udev rule, and join that group"
    if group.isdigit():  # The group has no name, as in a container.
        return f"join the group {group}, as with `docker run --group-add {group}`"
    return f'run `sudo usermod -aG {group} "$USER"` and log in again'


def _load_failure(child: Child, library: str) -> str | None:
    """Return why the child process cannot load a library, or None if it can."""
    try:
        child.call("load", library)
    except CallError as error:
        return str(error)
    return None


def _of_intel_software(child: Child) -> Iterator[Finding]:
    """Yield what is wrong with the installation of the loader and of Intel's driver."""
    if reason := _load_failure(child, LOADER):
        yield Finding(f"no loader: {reason}", packages.advice("intel"))
    if chosen := os.environ.get("ZE_ENABLE_ALT_DRIVERS"):
        if "libze_intel_gpu" not in chosen:
            text = f"ZE_ENABLE_ALT_DRIVERS={chosen!r} takes the place of Intel's driver"
            yield Finding(text, "unset it")
    elif reason := _load_failure(child, _INTEL_DRIVER):
        yield Finding(f"no driver behind the loader: {reason}", packages.advice("intel"))


def of_absence(family: str, problems: list[str], child: Child) -> list[Finding]:
    """Find out why a family has no device. `problems` are the errors from starting its driver."""
    findings = list(of_cards(family))
    software = list(_of_intel_software(child)) if family == "intel" else []
    findings += software
    mask = os.environ.get(MASKS[family])
    if mask or (mask == "" and family == "cuda"):  # Only CUDA takes an empty mask for "no device".
        findings.append(Finding(f"{MASKS[family]}={mask!r} may hide its devices", "unset it"))
    if any(finding.text.startswith("no loader") for finding in software):
        problems = []  # They would only repeat that the loader is missing.
    message = "; ".join(problems) or "its driver lists no device"
    if family != "cpu" and not machine.cards(family) and not machine.is_wsl():
        vendor = "Intel" if family == "intel" else "NVIDIA"
        findings.insert(
            0, Finding(f"the PCI bus shows no {vendor} GPU; without one, ignore the rest")
        )
        if family == "intel" and not software and problems:
            return [*findings, Finding(message)]
    if findings and not problems:
        return findings
    explained = any(finding.fix for finding in findings)
    return [
        *findings,
        Finding(message, "" if explained else _fallback_fix(family, message)),
    ]


def _fallback_fix(family: str, message: str) -> str:
    """Return the advice for a driver that has no device, when no finding explains that."""
    if family == "cpu":
        return "correct it or unset it" if "AIOZE_CPU_SHAPE" in message else "reinstall aioze"
    if family == "intel":
        return "Intel's driver may be older or newer than this GPU: install a release that has it"
    return (
        "install NVIDIA's driver, release 550 or later, and see that `nvidia-smi` works; "
        "a container needs `--gpus all`"
    )
