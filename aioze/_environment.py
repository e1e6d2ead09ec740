"""Reads the `AIOZE_*` variables as a person would write them: in any case, with units."""

import os
import re
import warnings
from collections.abc import Mapping

from ._errors import outside_aioze

_OFF = ("0", "off", "no", "n", "false", "f", "none", "disable", "disabled")
_ON = ("1", "on", "yes", "y", "true", "t", "enable", "enabled")
_QUANTITY = re.compile(r"((?:\d[\d_]{0,30}\.?\d{0,30}|\.\d{1,30})(?:e\+?\d{1,2})?)\s*([a-z]*)")
_BYTES = {"": 1, "b": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in [("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000)]
}
_MAX_SECONDS = 1e9  # about 30 years, which the system's timers can still hold
_SECONDS = {
    name: seconds
    for seconds, names in [
        (0.001, ["ms"]),
        (1, ["", "s", "sec", "second", "seconds"]),
        (60, ["m", "min", "minute", "minutes"]),
        (3600, ["h", "hour", "hours"]),
    ]
    for name in names
}


def word(name: str) -> str:
    """Return the variable in lower case, without the space around it, or "" if it is not set."""
    return os.environ.get(name, "").strip().lower()


def path(name: str) -> str:
    """Return the variable with a leading `~` expanded, in case no shell has done that."""
    return os.path.expanduser(os.environ.get(name, "").strip())  # noqa: PTH111 (Path drops "./")


def switch(name: str) -> bool:
    """Return whether the variable is on. An unknown word warns, and counts as on."""
    text = word(name)
    if text and text not in _OFF + _ON:
        message = f"{name} is 'on' or 'off', not {text!r}; it is taken as 'on'"
        warnings.warn(message, RuntimeWarning, stacklevel=outside_aioze())
    return bool(text) and text not in _OFF


def limit(name: str) -> int | None:
    """Return how many things the variable allows at once.

    "off" allows one. "on", "auto" or an unset variable gives None, which means no limit.
    """
    text = word(name)
    if text.isdecimal() and len(text) < 10:
        return max(1, int(text))
    if text in _OFF:
        return 1
    if text and text not in (*_ON, "auto"):
        raise ValueError(f"{name} is a whole number or 'auto', not {os.environ[name].strip()!r}")
    return None


def _quantity(name: str, units: Mapping[str, float], expected: str) -> float | None:
    """Parse a number with one of the `units`. Return zero for "off", and None if it is not set.

    `expected` describes a valid value, for the error message.
    """
    text = word(name)
    if not text:
        return None
    if text in _OFF:
        return 0
    match = _QUANTITY.fullmatch(text)
    if match is None or match[2] not in units:
        raise ValueError(f"{name} is {expected}, not {os.environ[name].strip()!r}")
    return float(match[1].replace("_", "")) * units[match[2]]


def nbytes(name: str, default: int) -> int:
    """Return a size. "off" is zero; KB and MB are powers of 1000, and K, KiB, M and MiB of 1024."""
    size = _quantity(name, _BYTES, "a number of bytes, such as 500000 or 256MiB")
    return default if size is None else int(size)


def seconds(name: str, default: float) -> float:
    """Return a duration. "off" is zero."""
    time = _quantity(name, _SECONDS, "a number of seconds, such as 30, 30s or 2min")
    return default if time is None else min(time, _MAX_SECONDS)
