"""Turns a selector into devices."""

import os
from collections.abc import Callable
from numbers import Real
from typing import TypeAlias

from .._errors import DeviceNotFoundError, name_given
from .._log import logger
from .drivers import FAMILIES, absences, find, find_selectable, has_stand_in
from .info import DeviceInfo

Selector: TypeAlias = str | DeviceInfo | Callable[[DeviceInfo], float] | None

_warned_of_fallback = False


def _from_environment() -> str | None:
    """Return the selector in `AIOZE_DEVICE`. It does not apply to a test driver."""
    if has_stand_in():
        return None
    return os.environ.get("AIOZE_DEVICE", "").strip() or None


def _by_score(score: Callable[[DeviceInfo], float]) -> list[DeviceInfo]:
    scored = [(score(info), info) for info in find()]
    for value, _ in scored:
        if not isinstance(value, Real):
            raise TypeError(f"a selector function must return a number, not {value!r}")
    accepted = [pair for pair in scored if pair[0] >= 0]  # A NaN would spoil the others' order.
    return [info for _, info in sorted(accepted, key=lambda pair: pair[0], reverse=True)]


def _by_name(selector: str) -> list[DeviceInfo]:
    name = selector.strip().lower()
    if name == "gpu":
        return [info for info in find() if info.type == "gpu"]
    family = name.partition(":")[0]
    if family not in FAMILIES:
        return []
    if name == family:
        return find((family,))
    return [info for info in find_selectable(family) if info.id == name]


def devices(selector: Selector = None) -> list[DeviceInfo]:
    """List the devices that match the selector, best first.

    With no selector that is every device, or those that `AIOZE_DEVICE` selects. A sub-device is
    listed only for its own id, or if `ONEAPI_DEVICE_SELECTOR` names it. The first call starts
    drivers, which can take a second: `open_device` does that off the loop; this does not.

    It raises `TypeError` for a selector of another type. No match gives an empty list.

    A selector is as for `open_device`. A function refuses a device with a negative score.

    `ONEAPI_DEVICE_SELECTOR` has SYCL's syntax, as in `level_zero:0,2;cuda:*` or `!cuda:*`. Its
    backend `level_zero` means Intel GPUs, `cuda` NVIDIA's, and `opencl` or `native_cpu` the CPU. A
    value that breaks that syntax raises `ValueError`.
    """
    if selector is None:
        selector = _from_environment()
    if selector is None:
        return find()
    if isinstance(selector, DeviceInfo):
        # It may come from another process, in which its id stood for another card of that model.
        found = _by_name(selector.id)
        return [info for info in found if info == selector and info.uuid == selector.uuid]
    if isinstance(selector, str):
        return _by_name(selector)
    if callable(selector):
        return _by_score(selector)
    raise TypeError(
        f"a selector is a string, a DeviceInfo, a function or None, not {name_given(selector)}"
    )


def select(selector: Selector) -> DeviceInfo:
    """Return the best device for the selector, or raise an error that says what there is."""
    global _warned_of_fallback
    found = devices(selector)
    if not found:
        raise DeviceNotFoundError(_explain_absence(selector))
    by_default = selector is None and _from_environment() is None and not has_stand_in()
    if by_default and found[0].type == "cpu" and not _warned_of_fallback:
        _warned_of_fallback = True
        logger().warning(
            "no GPU was found, so aioze runs on the CPU (AIOZE_DEVICE=cpu silences this):\n  %s",
            "\n  ".join(absences()),
        )
    return found[0]


def _line_for(info: DeviceInfo) -> str:
    family = info.id.partition(":")[0]
    parts = ", ".join(each.id for each in find_selectable(family) if each.parent == info)
    return f"{info.id}: {info.name}" + (f", with the sub-devices {parts}" if parts else "")


def _explain_absence(selector: Selector) -> str:
    wanted = repr(selector)
    if selector is None:
        name = _from_environment()
        wanted = f"AIOZE_DEVICE={name!r}" if name else "the default selector"
    lines = [_line_for(info) for info in find()] + absences()
    return (
        f"no device matches {wanted}. Selectors are 'gpu', 'cpu', 'intel', 'cuda' and ids such as "
        "'cuda:0', and `aioze doctor` says what to install. On this machine:\n  "
        + "\n  ".join(lines)
    )
