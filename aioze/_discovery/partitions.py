"""Divides a device along the lines that its driver offers: tiles, then compute engines."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from numbers import Integral
from typing import TypeAlias

from .._errors import UnsupportedError, name_given
from .._native._binding import lib
from .._ze.hardware import NVIDIA, Hardware, QueueGroup

Indices: TypeAlias = tuple[int, ...]
"""The path from a device down to a sub-device: an index into `parts` for each level."""

_CACHE_DOMAINS = ("l1_cache", "l2_cache", "l3_cache", "l4_cache")
_DOMAINS = ("numa", "compute_slice", "next_partitionable", *_CACHE_DOMAINS)


def sliced_group(hardware: Hardware) -> QueueGroup | None:
    """Return the queue group that has an engine for each compute slice, if there are slices."""
    if hardware.vendor_id == NVIDIA or hardware.type != lib.ZE_DEVICE_TYPE_GPU:
        return None  # The queues of such a device share all of its compute units.
    group = next((group for group in hardware.groups if group.computes and group.engines), None)
    return group if group and group.engines > 1 and not hardware.tiles else None


def parts(hardware: Hardware) -> tuple[Hardware, ...]:
    """Return the sub-devices of the next level: tiles, or else compute slices."""
    sliced = sliced_group(hardware)
    if sliced is None:
        return hardware.tiles
    # Level Zero has no handle for a compute slice: it is its parent, held to one compute engine.
    return tuple(
        replace(
            hardware,
            compute_units=hardware.compute_units // sliced.engines,
            groups=tuple(
                group._replace(engines=1, first_index=index)
                if group is sliced
                else group._replace(engines=0 if group.computes else group.engines)
                for group in hardware.groups
            ),
        )
        for index in range(sliced.engines)
    )


def by_domain(hardware: Hardware, name: str, domain: str) -> list[Indices]:
    if not isinstance(domain, str):
        raise TypeError(f"by must be a string, not {name_given(domain)}")
    if domain not in _DOMAINS:
        raise ValueError(f"by must be one of {', '.join(_DOMAINS)}, not {domain!r}")
    if domain in _CACHE_DOMAINS:
        raise UnsupportedError(
            f"the driver cannot partition {name} by {domain}; try by='next_partitionable'"
        )
    if domain == "numa" and not hardware.tiles:
        raise UnsupportedError(f"{name} has no tiles")
    if domain == "compute_slice" and not sliced_group(hardware):
        hint = "; its tiles may have some" if hardware.tiles else ""
        raise UnsupportedError(f"{name} has no compute_slices{hint}")
    return [path for path in _sizes(hardware, name) if len(path) == 1]


def equally(hardware: Hardware, name: str, units: int) -> list[Indices]:
    _check_count("equally", units)
    sizes = _sizes(hardware, name)
    if units not in sizes.values():
        raise _misfit(name, f"parts of {units}", sizes)
    return [path for path, size in sizes.items() if size == units]


def by_counts(hardware: Hardware, name: str, counts: Iterable[int]) -> list[Indices]:
    if not isinstance(counts, Iterable):
        raise TypeError(f"counts must be an iterable of integers, not {name_given(counts)}")
    wanted = list(islice(counts, hardware.compute_units + 1))  # More cannot fit.
    for units in wanted:
        _check_count("each of counts", units)
    if not wanted:
        raise ValueError("counts is empty; give the compute units of each part")
    if sum(wanted) > hardware.compute_units:
        total = f"{sum(wanted)}{' or more' * (len(wanted) > hardware.compute_units)}"
        raise ValueError(
            f"counts add up to {total}, and {name} has {hardware.compute_units} compute units"
        )
    sizes = _sizes(hardware, name)
    free, chosen = list(sizes), {}
    # The largest parts go first, so that no slice is taken from a tile that is wanted whole.
    for index in sorted(range(len(wanted)), key=lambda index: -wanted[index]):
        path = next((path for path in free if sizes[path] == wanted[index]), None)
        if path is None:
            raise _misfit(name, f"parts of {wanted}", sizes)
        chosen[index] = path
        free = [other for other in free if other[: len(path)] != path]
    return [chosen[index] for index in range(len(wanted))]


def _check_count(what: str, units: object) -> None:
    if isinstance(units, bool) or not isinstance(units, Integral):
        raise TypeError(f"{what} must be an integer, not {name_given(units)}")
    if int(units) < 1:
        raise ValueError(f"{what} must be at least 1, not {units}")


def _sizes(hardware: Hardware, name: str) -> dict[Indices, int]:
    """Return the compute units of every sub-device, at any depth. Raise if there is none."""
    sizes: dict[Indices, int] = {}

    def visit(whole: Hardware, path: Indices) -> None:
        for index, part in enumerate(parts(whole)):
            sizes[*path, index] = part.compute_units
            visit(part, (*path, index))

    visit(hardware, ())
    if not sizes:
        raise UnsupportedError(f"{name} has neither tiles nor compute_slices")
    return sizes


def _misfit(name: str, wanted: str, sizes: dict[Indices, int]) -> UnsupportedError:
    offered = " or ".join(map(str, sorted(set(sizes.values()), reverse=True)))
    return UnsupportedError(
        f"the driver cannot divide {name} into {wanted} compute units: "
        f"its sub-devices have {offered}"
    )
