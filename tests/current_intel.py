"""aioze on Debian unstable's Intel driver, compiler and loader, in the driver's recording mode.

`make test-intel` fetches the packages and runs this file. Nothing executes in that mode.
"""

import os
import re
import shlex
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import intel_pipes
import pytest
import recording
from interop import test_dpctl
from support import ROOT
from ze import (
    test_intel_driver,
    test_intel_images,
    test_intel_memory,
    test_intel_programs,
    test_intel_sharing,
)

PACKAGES = Path(os.environ["AIOZE_TEST_INTEL"], "packages")
LIBRARIES = "usr/lib/x86_64-linux-gnu"
DRIVER = PACKAGES / "libze-intel-gpu1" / LIBRARIES / "libze_intel_gpu.so.1"
OPTIONAL = "libigc2", "libigdfcl2", "intel-ocloc"
Chip = namedtuple("Chip", ["family", "discrete"])
CHIPS = {
    "tgllp": Chip("Xe-LP", discrete=False),
    "mtl": Chip("Xe-LPG", discrete=False),
    "lnl": Chip("Xe2", discrete=False),
    "dg2": Chip("Xe-HPG", discrete=True),
    "bmg": Chip("Xe2", discrete=True),
    "pvc": Chip("Xe-HPC", discrete=True),
}
# On these chips, an in-order list makes its events follow a counter, which the host cannot signal.
COUNTER_BASED = "bmg", "pvc"
BOUND_IMAGES = {"UseBindlessMode": "0"}
WITHOUT_THE_EXTRA = """
from aioze._programs import toolchain
toolchain.wheel_file = lambda *args: None
"""


class Machine:
    """A stand-in for a machine with this chip, the driver, and the given optional packages."""

    def __init__(self, folder, chip, installed=OPTIONAL):
        self.folder, self.chip = folder, chip
        # The dynamic linker stops at an empty file, so it does not find the system's own release.
        for pattern in "libigc*", "libigdfcl*", "libopencl-clang*", "libocloc*":
            for prefix in "/usr/lib", "/usr/local/lib":
                for library in Path(prefix).glob(f"*/{pattern}"):
                    (folder / library.name).touch()
        absent = set(OPTIONAL) - set(installed)
        present = [each / LIBRARIES for each in PACKAGES.iterdir() if each.name not in absent]
        self.library_path = ":".join(map(str, [*present, folder]))
        self.python = self.wrap("python", sys.executable)
        if "intel-ocloc" in installed:
            self.wrap("ocloc", next(PACKAGES.glob("intel-ocloc/usr/bin/ocloc*")))

    def wrap(self, name, program):
        """Write a script that starts a program on the C library that the packages were built for,
        and return its path."""
        linker = PACKAGES / "libc6" / LIBRARIES / "ld-linux-x86-64.so.2"
        command = shlex.join(map(str, [linker, "--library-path", self.library_path, program]))
        (self.folder / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (self.folder / name).chmod(0o755)
        return str(self.folder / name)

    def attempt(self, script, **changes):
        """Run a script on this machine, and return its `CompletedProcess`.

        `changes` override environment variables, and None unsets one.
        """
        variables = recording.settings(self.chip) | {
            "ZE_ENABLE_ALT_DRIVERS": str(DRIVER),
            "UseAubStream": "0",
            "UseExternalAllocatorForSshAndDsh": "0",
            "HardwareInfoOverride": "1x6x16" if self.chip == "tgllp" else "5x4x8",
            "NEO_CACHE_PERSISTENT": "0",
            "AIOZE_CACHE_DIR": str(self.folder / "cache"),
            "AIOZE_DEVICE": "intel",
            "PATH": str(self.folder),
        }
        if self.chip in COUNTER_BASED:
            variables["EnableImplicitConvertionToCounterBasedEvents"] = "0"
        variables = {k: v for k, v in (os.environ | variables | changes).items() if v is not None}
        prelude = f"import asyncio, os, sys, aioze, numpy as np\nsys.executable = {self.python!r}\n"
        command = [self.python, "-c", prelude + recording.with_prelude(script)]
        return subprocess.run(
            command, env=variables, cwd=self.folder, capture_output=True, text=True, timeout=100
        )

    def run(self, script, **changes):
        """Run a script that must succeed, and return what it prints."""
        done = self.attempt(script, **changes)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()


@pytest.fixture(params=CHIPS)
def machine(request, tmp_path):
    return Machine(tmp_path, request.param)


def test_the_chip_is_known_and_the_driver_is_the_fetched_one(machine):
    script = """
        info = aioze.devices()[0]
        print(info.family, info.discrete, info.driver_version[2])
    """
    family, discrete, build = machine.run(script).split()[-3:]
    assert (family, discrete == "True") == CHIPS[machine.chip]
    assert f".{build}." in (PACKAGES / "libze-intel-gpu1/version").read_text()


@pytest.mark.parametrize("lists", ["immediate", "regular"])
def test_commands(machine, lists):
    printed = machine.run(test_intel_driver.SCRIPT, AIOZE_LISTS=lists)
    assert printed.splitlines()[-1].startswith(f"intel:0 {CHIPS[machine.chip].discrete}")


def test_memory(machine):
    assert machine.run(test_intel_memory.SCRIPT).splitlines()[-1] == "True"


def test_sharing(machine):
    assert machine.run(test_intel_sharing.SCRIPT).splitlines()[-1] == "all is shared"


def test_pipes_clusters_and_recorded_queues(machine):
    assert machine.run(intel_pipes.SCRIPT).splitlines()[-1] == intel_pipes.EXPECTED


@pytest.mark.parametrize("first", ["import dpnp", ""])
def test_dpnp_shares_memory(machine, first):
    script = test_dpctl.ON_INTELS_DRIVER.format(first)
    printed = machine.run(
        script, ZE_ENABLE_LOADER_INTERCEPT="1", ONEAPI_DEVICE_SELECTOR="level_zero:*"
    )
    # On Xe2, SYCL takes the driver's default context, so dpnp need not be imported first.
    shares = first or CHIPS[machine.chip].family == "Xe2"
    assert printed.splitlines()[-1] == ("24 device" if shares else "refused")


def test_programs(machine):
    printed = machine.run(test_intel_programs.SCRIPT)
    assert test_intel_programs.answers(printed) == test_intel_programs.EXPECTED


@pytest.mark.parametrize("installed", [OPTIONAL, ("libigc2", "libigdfcl2")], ids=["ocloc", "clang"])
@pytest.mark.parametrize("chip", CHIPS)
def test_images(tmp_path, chip, installed):
    expected = test_intel_images.IN_PLAIN_MEMORY if chip == "pvc" else test_intel_images.REAL
    # Recording cannot have the driver's global heaps. Without them, a bindless kernel's images
    # overflow the room that an immediate list reserves, and the driver aborts.
    machine = Machine(tmp_path, chip, installed)
    printed = machine.run(test_intel_images.SCRIPT, **({} if chip == "pvc" else BOUND_IMAGES))
    assert printed.splitlines()[-1] == expected


def test_fused_functions_build_and_launch(machine):
    script = """
        @aioze.fuse
        def sample(x, n):
            y = np.exp(x - x.max(1, keepdims=True)).astype(np.float16)
            places = aioze.top_k(y, 3)[1] + x.argmin()
            return y.T.reshape(-1) // 2, y.std(0), x.cumsum(1), aioze.bincount(places // n, 9)

        async def main():
            async with open_played() as device:
                for columns in 50, 20_000:
                    x = await device.empty((4, columns), np.float32)
                    print([each.shape for each in await device.apply(sample, x, 2)])

        asyncio.run(main())
    """
    assert machine.run(script).splitlines()[-1] == "[(80000,), (20000,), (4, 20000), (9,)]"


@pytest.mark.parametrize("chip", COUNTER_BASED)
def test_timed_events_follow_no_counter(tmp_path, chip):
    """A query of an event that follows a counter would spin until its kernel has ended.

    The test tells such an event by the driver's refusal to let the host signal it.
    """
    script = """
        from aioze._native._binding import ffi
        from aioze._ze.context import Context
        from aioze._ze.lists import ListKind

        context = Context(aioze.devices()[0]._hardware)
        for timed in False, True:
            to = context.lists.create(ListKind(0, 0, timed=timed), 1).handle
            (event,) = context.lists.create_events(1, timed)
            memory = ffi.cast("void *", context.allocate("device", 64))
            fill = to, memory, ffi.new("int *"), 4, 64, event, 0, ffi.NULL
            context.api.call("zeCommandListAppendMemoryFill", *fill)
            print("signalled" if context.api.table.zeEventHostSignal(event) == 0 else "refused")
        sys.stdout.flush()
        os._exit(0)  # The lists never drain.
    """
    printed = Machine(tmp_path, chip).run(script, EnableImplicitConvertionToCounterBasedEvents=None)
    assert printed.split()[-2:] == ["refused", "signalled"]


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    ("installed", "compiles"),
    [
        ("", False),
        ("intel-ocloc", False),
        ("[cpu]", False),
        ("libigc2", False),
        ("libigc2 intel-ocloc", False),
        ("libigc2 [cpu]", True),
        ("libigc2 intel-ocloc [cpu]", True),
        ("libigc2 libigdfcl2", True),
        ("libigc2 libigdfcl2 intel-ocloc", True),
    ],
)
def test_the_readme_compiles_or_names_the_packages(tmp_path, chip, installed, compiles):
    example = re.search(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.M | re.S)[1]
    script = WITHOUT_THE_EXTRA * ("[cpu]" not in installed)
    script += example.replace("aioze.open_device()", "open_played()")
    done = Machine(tmp_path, chip, installed.split()).attempt(script)
    assert (done.returncode == 0) == compiles, done.stdout + done.stderr
    if not compiles:
        error = done.stderr.partition("UnsupportedError: ")[2]
        assert "libigc2" in error and "libigdfcl2" in error, done.stderr


def test_the_doctor_gives_the_command_for_a_missing_compiler(tmp_path):
    script = """
        import platform
        from aioze._cli import doctor, probes
        from aioze._cli.child import CallError

        platform.freedesktop_os_release = lambda: {"ID": "debian"}
        probes.open_device = lambda selector: open_played()
        try:
            asyncio.run(probes.work("intel", "opencl"))
        except aioze.Error as error:
            failure = CallError("failed", str(error), type(error).__name__)
            print(doctor._of_failure("intel:0", "kernels", failure).fix)
    """
    printed = Machine(tmp_path, "bmg", []).run(script)
    assert printed.endswith("`sudo apt install libze1 libze-intel-gpu1 intel-opencl-icd`")
