"""Intel's GPUs from Skylake on, and what is known about them that no driver reports."""

from typing import NamedTuple


class Chip(NamedTuple):
    """One design of GPU. `ip` holds the architecture and the release of its IP version."""

    architecture: str
    family: str
    ip: tuple[int, int]
    pci_ids: str
    """In hexadecimal: single ids and inclusive ranges."""


class RegionLimits(NamedTuple):
    """The largest region that a copy engine takes. The driver reports no error beyond them."""

    pitch: int
    """In bytes. The engine's command has 18 bits for the pitch, or on older chips 16 with a sign.
    Drivers until 2026 drop the higher bits."""
    width: int = 1 << 14
    """In bytes. The driver splits wider rows, and before Xe-HPC it then takes pixels for bytes
    when it advances to the next part."""
    depth: int = 1 << 10
    """Each slice takes an engine's command, and all must fit in an immediate list's buffer."""


# The first row that holds an id wins, so a chip comes before one whose range encloses its ids.
CHIPS = (
    Chip("skl", "Gen9", (9, 0), "1900-19FF"),
    Chip("aml", "Gen9", (9, 6), "591C 87C0 87CA"),
    Chip("kbl", "Gen9", (9, 1), "5900-59FF"),
    Chip("whl", "Gen9", (9, 5), "3EA0-3EA4"),
    Chip("cfl", "Gen9", (9, 2), "3E00-3EFF"),
    Chip("apl", "Gen9", (9, 3), "0A84 1A84 1A85 5A84 5A85"),
    Chip("glk", "Gen9", (9, 4), "3184 3185"),
    Chip("cml", "Gen9", (9, 7), "9B00-9BFF"),
    Chip("icl", "Gen11", (11, 0), "8A00-8AFF"),
    Chip("lkf", "Gen11", (11, 1), "9840"),
    Chip("ehl", "Gen11", (11, 2), "4500 4541 4551 4555 4571 4E51 4E55 4E61 4E71"),
    Chip("tgl", "Xe-LP", (12, 0), "9A40 9A49 9A59 9A60 9A68 9A70 9A78"),
    Chip("rkl", "Xe-LP", (12, 1), "4C80 4C8A-4C8C 4C90 4C9A"),
    Chip("adl-s", "Xe-LP", (12, 2), "4680 4682 4688 468A 468B 4690 4692 4693 A780-A783 A788-A78B"),
    Chip(
        "adl-p",
        "Xe-LP",
        (12, 3),
        "4626 4628 462A 46A0 46A1 46A3 46A6 46A8 46AA 46B0 46B1 46B3 46C0 46C1 46C3 "
        "A720 A721 A7A0 A7A1 A7A8-A7AD",
    ),
    Chip("adl-n", "Xe-LP", (12, 4), "46D0-46D4"),
    Chip("dg1", "Xe-LP", (12, 10), "4905-4909"),
    Chip("dg2-g10", "Xe-HPG", (12, 55), "4F80-4F84 5690-5692 56A0-56A2 56AF 56BE-56C0 56C2"),
    Chip("dg2-g11", "Xe-HPG", (12, 56), "4F87 4F88 5693-5695 56A5 56A6 56B0 56B1 56BA-56BD 56C1"),
    Chip("dg2-g12", "Xe-HPG", (12, 57), "4F85 4F86 5696 5697 56A3 56A4 56B2 56B3"),
    Chip("pvc", "Xe-HPC", (12, 60), "0B69 0B6E 0BD0 0BD5-0BDB"),
    Chip("pvc-vg", "Xe-HPC", (12, 61), "0BD4"),
    Chip("mtl-u", "Xe-LPG", (12, 70), "7D40 7D41 7D45 7D67"),  # also Arrow Lake S and U
    Chip("mtl-h", "Xe-LPG", (12, 71), "7D55 7DD5"),
    Chip("arl-h", "Xe-LPG", (12, 74), "7D51 7DD1"),
    Chip("bmg-g21", "Xe2", (20, 1), "E202 E209 E20B-E20D E210-E212 E215 E216"),
    Chip("bmg-g31", "Xe2", (20, 2), "E220-E223"),
    Chip("lnl", "Xe2", (20, 4), "6420 64A0 64B0"),
    Chip("ptl-h", "Xe3", (30, 0), "B080-B087 B08F B0A0 B0B0"),
    Chip("ptl-u", "Xe3", (30, 1), "B090"),
    Chip("wcl", "Xe3", (30, 3), "FD80 FD81"),
    Chip("nvl-s", "Xe3", (30, 4), "D740 D743 D744"),
    Chip("nvl-u", "Xe3", (30, 5), "D741 D742 D745"),
    Chip("nvl-p", "Xe3p", (35, 10), "D74A D74B D750-D757 D75F"),
    Chip("cri", "Xe3p", (35, 11), "674C-6750"),
)


def unpack(ip_version: int) -> tuple[int, int, int]:
    """Return the architecture, release and revision that are packed in a chip's IP version."""
    return ip_version >> 22, ip_version >> 14 & 0xFF, ip_version & 0x3F


def identify(ip_version: tuple[int, int, int] | None, pci_id: int) -> Chip | None:
    """Find a chip by its IP version or, if that is absent or unknown, by its PCI id."""
    for chip in CHIPS:
        if ip_version and ip_version[:2] == chip.ip:
            return chip
    for chip in CHIPS:
        if any(int(ids[:4], 16) <= pci_id <= int(ids[-4:], 16) for ids in chip.pci_ids.split()):
            return chip
    return None


def region_limits(chip: Chip | None) -> RegionLimits:
    """Return the limits of a chip's copy engines. An unknown chip is taken for a recent one."""
    is_old = chip is not None and chip.family in ("Gen9", "Gen11", "Xe-LP")
    pitch_bits = 15 if is_old else 18
    return RegionLimits(pitch=(1 << pitch_bits) - 1)


def trusts_immediate_lists(chip: Chip | None, driver_version: tuple[int, int, int]) -> bool:
    """Whether immediate lists are safe to use: they are not where Intel's SYCL runtime avoids them.

    An unknown chip is judged by the version of its driver.
    """
    if chip is None or chip.family == "Xe-HPG":
        return driver_version >= (1, 5, 30820)
    return chip.family not in ("Gen9", "Gen11", "Xe-LP", "Xe-LPG")
