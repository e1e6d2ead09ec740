"""The commands that install what a device needs, on the distribution at hand."""

import platform
from typing import Literal, NamedTuple

Need = Literal["intel", "pocl"]


class _Recipe(NamedTuple):
    """A distribution's command that installs packages, and the packages for each `Need`."""

    command: str
    intel: str | None
    """The loader, the driver, the compiler and a front end. None if the release has no driver."""
    pocl: str = "pocl"


# intel-opencl-icd depends on the release of the compiler that suits the driver beside it.
_APT = _Recipe("apt install", "libze1 libze-intel-gpu1 intel-opencl-icd", "pocl-opencl-icd")
_RECIPES = {
    "debian bookworm": _APT._replace(intel="libze1 intel-opencl-icd"),
    "debian trixie": _APT._replace(intel=None),
    "debian": _APT,
    "ubuntu jammy": _APT._replace(intel=None),
    "ubuntu": _APT,
    "fedora": _Recipe("dnf install", "oneapi-level-zero intel-level-zero intel-igc intel-ocloc"),
    "arch": _Recipe("pacman -S", "level-zero-loader intel-compute-runtime"),
}
_FROM_INTEL = (
    "install the Level Zero loader, and from Intel's releases of compute-runtime the packages "
    "libze-intel-gpu1, intel-igc-core-2 and intel-igc-opencl-2"
)


def _release() -> dict[str, str]:
    """Return the fields of the system's os-release file, or none if there is no such file."""
    try:
        return platform.freedesktop_os_release()
    except OSError:
        return {}


def _recipe(release: dict[str, str]) -> _Recipe | None:
    # A derived distribution names the release that it is based on in a field of its own.
    fields = "UBUNTU_CODENAME", "DEBIAN_CODENAME", "VERSION_CODENAME"
    codename = next(filter(None, map(release.get, fields)), "")
    # Red Hat's distributions say that they are like Fedora, but they lack its packages.
    bases = [each for each in release.get("ID_LIKE", "").split() if each != "fedora"]
    for name in release.get("ID", ""), *bases:
        if found := _RECIPES.get(f"{name} {codename}") or _RECIPES.get(name):
            return found
    return None


def advice(need: Need) -> str:
    """Return how to install Intel's driver or PoCL here, as the text of a `fix:` line."""
    release = _release()
    recipe = _recipe(release)
    name = release.get("PRETTY_NAME", "this distribution")
    if recipe is None:
        return _FROM_INTEL if need == "intel" else "install PoCL"
    packages = recipe.intel if need == "intel" else recipe.pocl
    if packages is None:
        return f"{name} has no driver for Intel's GPUs: {_FROM_INTEL}"
    return f"on {name}, run `sudo {recipe.command} {packages}`"
