"""Reads ONEAPI_DEVICE_SELECTOR. Drivers apply their own variables before aioze sees a device."""

import os
import re

from .info import DeviceInfo

VARIABLE = "ONEAPI_DEVICE_SELECTOR"

# SYCL reaches a CPU through its OpenCL backend, or its native one.
_BACKENDS = {
    "*": ("intel", "cuda", "cpu"),
    "level_zero": ("intel",),
    "cuda": ("cuda",),
    "opencl": ("cpu",),
    "native_cpu": ("cpu",),
    "hip": (),
    "offload": (),
    "esimd_emulator": (),
}
_DEVICE = r"(\*|cpu|gpu|fpga|[0-9]+)(\.(\*|[0-9]+)){0,2}"


class _Term:
    """One device pattern of one backend, such as "level_zero:0.*"."""

    def __init__(self, backend: str, device: str) -> None:
        self.families: tuple[str, ...] = _BACKENDS[backend]
        self._levels = [level.lstrip("0") or "0" for level in device.split(".")]

    def names(self, info: DeviceInfo) -> bool:
        """Whether the pattern matches this very device."""
        family, _, numbers = info.id.partition(":")
        path = numbers.split(".")
        return (
            family in self.families
            and len(path) == len(self._levels)
            and all(
                level in ("*", number, info.type)
                for level, number in zip(self._levels, path, strict=True)
            )
        )

    def covers(self, info: DeviceInfo) -> bool:
        """Whether the pattern names the device, or one that the device is a part of."""
        return self.names(info) or (info.parent is not None and self.covers(info.parent))


class Visibility:
    """Which devices the variable lets through, by its value when this object was made."""

    def __init__(self) -> None:
        self.text = os.environ.get(VARIABLE, "").strip()
        self._accepted: list[_Term] = []
        self._discarded: list[_Term] = []
        for entry in filter(None, map(str.strip, self.text.lower().split(";"))):
            terms = self._discarded if entry.startswith("!") else self._accepted
            terms += self._parse(entry.removeprefix("!"))
        self._accepted = self._accepted or [_Term("*", "*")]

    def _parse(self, entry: str) -> list[_Term]:
        backend, colon, devices = map(str.strip, entry.partition(":"))
        if not colon:
            raise self._invalid(f"{entry!r} is not of the form backend:devices")
        if backend not in _BACKENDS:
            raise self._invalid(f"the backend {backend!r} is none of {', '.join(_BACKENDS)}")
        patterns = [device.strip() for device in devices.split(",")]
        for device in patterns:
            if not re.fullmatch(_DEVICE, device):
                raise self._invalid(f"{device!r} is not a device, such as *, gpu, 0, 0.1 or 0.*.*")
        return [_Term(backend, device) for device in patterns]

    def _invalid(self, why: str) -> ValueError:
        return ValueError(f"{VARIABLE}={self.text!r} is invalid: {why}")

    def needs(self, family: str) -> bool:
        """Whether a device of the family may be visible. If not, its driver need not start."""
        return any(family in term.families for term in self._accepted)

    def lists(self, info: DeviceInfo) -> bool:
        """Whether `aioze.devices()` lists the device."""
        return any(term.names(info) for term in self._accepted) and self.allows(info)

    def allows(self, info: DeviceInfo) -> bool:
        """Whether the device can be selected by its id. So can the parts of a listed device."""
        accepted = any(term.covers(info) for term in self._accepted)
        return accepted and not any(term.covers(info) for term in self._discarded)
