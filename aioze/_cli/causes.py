"""Why a driver has no device, and what to do about it."""

import os
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from .._discovery.drivers import LOADER, MASKS
from . import machine, packages
from .child import CallError, Child

_INTEL_DRIVER = "libze_intel_gpu.so.1"
_MODULES = {"intel": ("i915", "xe"), "cuda": ("nvidia",)}
_MODULE_FIXES = {
    "intel": "it needs the kernel's i915 or xe module; a recent GPU needs a recent kernel and "
    "firmware, and `sudo dmesg` shows why neither took it",
    "cuda": "install NVIDIA's driver, release 550 or later, and restart the machine",
}
_CONTAINER = "in a container, pass it in, as with `docker run --device /dev/dri`"


class Finding(NamedTuple):
    text: str
    fix: str = ""


def of_cards(family: str) -> Iterator[Finding]:
    """What keeps GPUs from their driver. Another GPU may work all the same."""
    for card in machine.cards(family):
        name = f"the GPU {card.pci_id:#06x} at {card.address}"
        if card.module not in _MODULES[family]:
            state = f"is held by {card.module}" if card.module else "has no kernel driver"
            yield Finding(f"{name} {state}", _MODULE_FIXES[family])
        elif family == "intel":
            for node in card.nodes:
                if not node.exists():
                    yield Finding(f"{node}, the render node of {name}, is missing", _CONTAINER)
                elif not machine.may_open(node):
                    group = shlex.quote(machine.group_of(node))
                    fix = f'run `sudo usermod -aG {group} "$USER"` and log in again'
                    if group == "root":
                        fix = "give it to the group render with a udev rule, and join that group"
                    elif group.isdigit():
                        fix = f"join the group {group}, as with `docker run --group-add {group}`"
                    yield Finding(f"no permission to open {node}", fix)


def _load_failure(child: Child, library: str) -> str | None:
    try:
        child.call("load", library)
    except CallError as error:
        return str(error)
    return None


def _of_intel_software(child: Child) -> Iterator[Finding]:
    if reason := _load_failure(child, LOADER):
        yield Finding(f"no loader: {reason}", packages.advice("intel"))
    if chosen := os.environ.get("ZE_ENABLE_ALT_DRIVERS"):
        if "libze_intel_gpu" not in chosen:
            text = f"ZE_ENABLE_ALT_DRIVERS={chosen!r} takes the place of Intel's driver"
            yield Finding(text, "unset it")
    elif reason := _load_failure(child, _INTEL_DRIVER):
        yield Finding(f"no driver behind the loader: {reason}", packages.advice("intel"))


def of_absence(family: str, problems: list[str], child: Child) -> list[Finding]:
    """Find out why a family has no device. `problems` is what its driver said."""
    found = list(of_cards(family))
    software = list(_of_intel_software(child)) if family == "intel" else []
    found += software
    if (mask := os.environ.get(MASKS[family])) is not None and (mask or family == "cuda"):
        found.append(Finding(f"{MASKS[family]}={mask!r} may hide its devices", "unset it"))
    if any(each.text.startswith("no loader") for each in software):
        problems = []  # They would say the same.
    said = "; ".join(problems) or "its driver lists no device"
    if family != "cpu" and not machine.cards(family) and not machine.is_wsl():
        vendor = "Intel" if family == "intel" else "NVIDIA"
        found.insert(0, Finding(f"the PCI bus shows no {vendor} GPU; without one, ignore the rest"))
        if family == "intel" and not software and problems:
            return [*found, Finding(said)]
    if found and not problems:
        return found
    explained = any(each.fix for each in found)
    return [*found, Finding(said, "" if explained else _last_resort(family, said))]


def _last_resort(family: str, said: str) -> str:
    if family == "cpu":
        return "correct it or unset it" if "AIOZE_CPU_SHAPE" in said else "reinstall aioze"
    if family == "intel":
        return "Intel's driver may be older or newer than this GPU: install a release that has it"
    return (
        "install NVIDIA's driver, release 550 or later, and see that `nvidia-smi` works; "
        "a container needs `--gpus all`"
    )
