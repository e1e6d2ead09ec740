"""What Linux tells of this machine's GPUs, without any driver's library."""

import grp
import os
from pathlib import Path
from typing import NamedTuple

from .._ze.hardware import INTEL, NVIDIA

ROOT = Path("/")
_FAMILIES = {INTEL: "intel", NVIDIA: "cuda"}
_DISPLAY_CLASS = 0x03  # the top byte of the three in a PCI class code


class Card(NamedTuple):
    """A GPU on the PCI bus."""

    address: str
    pci_id: int
    module: str | None
    """The module of the Linux kernel that drives it, if any does."""
    nodes: list[Path]
    """Its render nodes, which a container may lack."""


def cards(family: str) -> list[Card]:
    found = []
    for folder in sorted(ROOT.glob("sys/bus/pci/devices/*")):
        try:
            vendor, pci_class, pci_id = (
                int((folder / name).read_text(), 16) for name in ("vendor", "class", "device")
            )
        except (OSError, ValueError):
            continue
        if _FAMILIES.get(vendor) == family and pci_class >> 16 == _DISPLAY_CLASS:
            driver = folder / "driver"
            nodes = [ROOT / "dev/dri" / node.name for node in folder.glob("drm/renderD*")]
            module = driver.resolve().name if driver.exists() else None
            found.append(Card(folder.name, pci_id, module, nodes))
    return found


def is_wsl() -> bool:
    """Whether this is WSL2, where GPUs are reached through Windows and not on the PCI bus."""
    return (ROOT / "dev/dxg").exists()


def may_open(node: Path) -> bool:
    return os.access(node, os.R_OK | os.W_OK)


def group_of(node: Path) -> str:
    """Return the name of the group that owns a file, or its number if it has no name."""
    number = node.stat().st_gid
    try:
        return grp.getgrgid(number).gr_name
    except KeyError:
        return str(number)
