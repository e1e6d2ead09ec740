"""`aioze info`: lists the devices, as text or as JSON."""

import argparse
import json
import sys
import textwrap
from typing import Any

from .._discovery.drivers import absences, find
from .._discovery.info import DeviceInfo, walk
from .._discovery.selectors import devices, select

_FACTS = (
    *("id", "name", "type", "vendor", "vendor_id", "pci_id", "pci_address", "uuid"),
    *("architecture", "family", "ip_version", "driver_version", "api_version", "discrete"),
    *("total_memory", "max_allocation", "max_local_memory", "cache_sizes", "compute_units"),
    *("compute_engines", "copy_engines", "clock_mhz", "memory_clock_mhz", "max_group_items"),
    *("max_group_size", "max_group_count", "sub_group_sizes", "max_argument_bytes", "languages"),
)


def add_to(commands: Any) -> None:
    summary = "list the devices"
    parser = commands.add_parser("info", help=summary, description=summary)
    parser.add_argument("--device", help="a selector; default: every device")
    parser.add_argument("--json", action="store_true", help="print every attribute as JSON")
    parser.set_defaults(run=_info)


def facts_of(info: DeviceInfo) -> dict[str, Any]:
    """Return the attributes of a device as plain values, ready for JSON."""
    return {name: getattr(info, name) for name in _FACTS} | {
        "aspects": sorted(info.aspects),
        "extensions": sorted(info.extensions),
        "sub_devices": [each.id for each in walk(info) if each is not info],
    }


def _size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    return f"{round(nbytes / 1024**power, 1):g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def _dotted(version: list[int]) -> str:
    return ".".join(map(str, version))


def describe(facts: dict[str, Any]) -> str:
    """Describe a device in a few lines, which tell nothing that would identify its machine."""
    gpu = "discrete GPU" if facts["discrete"] else "integrated GPU"
    processor = gpu if facts["type"] == "gpu" else "CPU"
    kind = [facts["vendor"], processor, facts["architecture"], facts["family"]]
    if facts["pci_id"]:
        kind.append(f"PCI id {facts['pci_id']:#06x}")
    if facts["ip_version"]:
        kind.append(f"IP {_dotted(facts['ip_version'])}")
    rows = {
        "kind": ", ".join(each for each in kind if each != "unknown"),
        "driver": f"{_dotted(facts['driver_version'])}, Level Zero {_dotted(facts['api_version'])}",
        "memory": f"{_size(facts['total_memory'])}, {_size(facts['max_allocation'])} in one "
        f"allocation, {_size(facts['max_local_memory'])} local",
        "compute": f"{facts['compute_units']} units, groups of up to {facts['max_group_items']}",
        "engines": f"{facts['compute_engines']} compute, {facts['copy_engines']} copy",
        "languages": ", ".join(facts["languages"]),
        "aspects": ", ".join(facts["aspects"]),
        "sub-devices": ", ".join(facts["sub_devices"]),
    }
    suffix = " (default)" if facts.get("default") else ""
    lines = [f"{facts['id']}: {facts['name']}{suffix}"]
    for name, text in rows.items():
        lines += textwrap.wrap(text, 100, initial_indent=f"  {name:13}", subsequent_indent=" " * 15)
    return "\n".join(lines)


def _info(options: argparse.Namespace) -> int:
    try:
        if options.device is None:
            found, default, absent = find(), devices()[:1], absences()
        else:
            select(options.device)  # If nothing matches, this raises and lists the devices.
            found, default, absent = devices(options.device), [], []
    except ValueError as error:
        sys.exit(f"aioze: {error}")
    listed = [facts_of(info) for info in found]
    if options.device is None:
        for info, facts in zip(found, listed, strict=True):
            facts["default"] = info in default
    if options.json:
        print(json.dumps({"devices": listed, "absent": absent}, indent=1))
    else:
        parts = [describe(facts) for facts in listed]
        if absent:
            parts.append("\n  ".join(["Absent (`aioze doctor` says what to do):", *absent]))
        print("\n\n".join(parts))
    return 0 if found else 1
