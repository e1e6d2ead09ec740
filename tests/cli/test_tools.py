"""`aioze info`, `aioze doctor` and `aioze selftest`."""

import getpass
import json
import os
import platform
import re
import sys
import textwrap
from pathlib import Path

import pytest
from support import run_python

import aioze
from aioze._cli import causes, doctor, machine, main, packages
from aioze._cli.checks import CHECKS
from aioze._cli.child import CallError, Child
from aioze._cli.privacy import scrub
from aioze._programs import toolchain

ON_THE_CPU = "opencl:*"

# The commands' child processes find this as their sitecustomize.
SABOTAGE = """
import os
from aioze._cpu_controls import CpuControls
from aioze._native._binding import ffi
driver = CpuControls()
"""


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs the command on a machine whose files are in `tmp_path`. Returns status and output."""
    monkeypatch.setattr(machine, "ROOT", tmp_path)

    def run(*args, sabotage=None, **variables):
        if sabotage:
            (tmp_path / "sitecustomize.py").write_text(SABOTAGE + textwrap.dedent(sabotage))
            monkeypatch.syspath_prepend(tmp_path)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(sys, "argv", ["aioze", *args])
        return main(), capsys.readouterr().out

    return run


def add_card(root, address, vendor, module, node=None, kind=0x030000):
    """Put a PCI device into the made-up sysfs under `root`."""
    folder = root / "sys/bus/pci/devices" / address
    folder.mkdir(parents=True)
    for name, value in {"vendor": vendor, "class": kind, "device": 0xE20B}.items():
        (folder / name).write_text(f"{value:#x}\n")
    if module:
        (root / module).mkdir(exist_ok=True)
        (folder / "driver").symlink_to(root / module)
    if node:
        (folder / "drm" / node).mkdir(parents=True)


def test_info_lists_every_device(command):
    default = aioze.devices()[0]
    status, text = command("info")
    assert status == 0
    assert f"{default.id}: {default.name} (default)\n" in text
    (facts,) = [f for f in json.loads(command("info", "--json")[1])["devices"] if f["default"]]
    attributes = {name for name in {*dir(default)} if not name.startswith("_")}
    assert attributes - facts.keys() == {"has", "parent", "partition", "root"}
    assert (facts["uuid"], set(facts["aspects"])) == (default.uuid, default.aspects)


@pytest.mark.once
def test_info_without_a_device(command):
    assert command("info", "--device", "cpu:9") == (1, "")
    status, text = command("info", ONEAPI_DEVICE_SELECTOR="hip:*")
    assert (status, text.count("hides it")) == (1, 3)
    done = run_python("-m", "aioze", "info", ONEAPI_DEVICE_SELECTOR="gpu")
    assert done.returncode == 1
    assert done.stderr.startswith("aioze: ONEAPI_DEVICE_SELECTOR='gpu' is invalid")


@pytest.mark.once
@pytest.mark.parametrize("variable", ["AIOZE_LISTS", "ONEAPI_DEVICE_SELECTOR"])
def test_bench_names_an_invalid_variable(command, variable):
    with pytest.raises(SystemExit, match=f"aioze: {variable}.*'odd'"):
        command("bench", **{variable: "odd"})


@pytest.mark.once
def test_doctor_on_a_machine_whose_gpu_lacks_its_software(command, tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: {"ID": "ubuntu"})
    add_card(tmp_path, "0000:03:00.0", 0x8086, "xe")
    for name in ("libze_loader.so.1", "libze_intel_gpu.so.1", "libcuda.so.1"):
        (tmp_path / name).write_text("broken")
    status, text = command(
        "doctor", LD_LIBRARY_PATH=str(tmp_path), AIOZE_DEVICE="", CUDA_VISIBLE_DEVICES=""
    )
    assert re.search(r"no loader: .*too short\n +fix: .*libze1", text)
    assert re.search(r"no driver behind the loader: .*too short\n +fix: .*libze-intel-gpu1", text)
    assert "the PCI bus shows no NVIDIA GPU" in text
    assert "CUDA_VISIBLE_DEVICES='' may hide" in text
    assert "The CPU driver: usable\n" in text
    assert text.endswith("although this machine has a GPU.\n")
    assert status == 1


@pytest.mark.once
@pytest.mark.parametrize(
    ("release", "expected"),
    [
        ("ID=debian,VERSION_CODENAME=bookworm", "`sudo apt install libze1 intel-opencl-icd`"),
        ("ID=debian,VERSION_CODENAME=forky", "apt install libze1 libze-intel-gpu1 intel-opencl"),
        ("ID=debian,VERSION_CODENAME=trixie", "has no driver for Intel's GPUs: install"),
        ("ID=mint,ID_LIKE=ubuntu debian,VERSION_CODENAME=vera,UBUNTU_CODENAME=jammy", "no driver"),
        ("ID=fedora", "`sudo dnf install oneapi-level-zero"),
        ("ID=manjaro,ID_LIKE=arch", "`sudo pacman -S level-zero-loader"),
        ("ID=rocky,ID_LIKE=rhel centos fedora", "intel-igc-opencl-2"),
    ],
)
def test_doctor_gives_the_command_for_a_missing_compiler(monkeypatch, release, expected):
    fields = dict(field.split("=") for field in release.split(","))
    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: fields)
    error = CallError("failed", f"no front end; {toolchain.INSTALL_INTEL}", "UnsupportedError")
    finding = doctor._of_failure("intel:0", "kernels", error)
    assert finding.text == "intel:0: kernels failed: no front end"
    assert expected in finding.fix
    error = CallError("failed", f"no runtime; {toolchain.INSTALL_CPU}", "UnsupportedError")
    assert doctor._of_failure("cpu:0", "kernels", error).fix.endswith(packages.advice("pocl"))
    hint = toolchain.nvrtc_hint((12, 4), 90)
    error = CallError("failed", f"no NVRTC; {hint}", "UnsupportedError")
    assert doctor._of_failure("cuda:0", "kernels", error).fix == hint


@pytest.mark.once
def test_doctor_is_content_with_a_working_default(command):
    status, text = command("doctor", AIOZE_DEVICE="", ONEAPI_DEVICE_SELECTOR=ON_THE_CPU)
    assert "Intel GPUs: hidden\n  ONEAPI_DEVICE_SELECTOR='opencl:*' hides this driver" in text
    assert "cpu:0: copies and OpenCL C kernels work, with lib" in text
    assert status == 0
    status, text = command("doctor", ONEAPI_DEVICE_SELECTOR="cpu")
    assert (status, "is invalid" in text) == (1, True)


@pytest.mark.once
def test_doctor_survives_a_crash_and_names_a_missing_runtime(command):
    sabotage = """
        from aioze._discovery import drivers
        from aioze._programs import toolchain
        toolchain.wheel_file = lambda *args: None
        real = drivers.Library
        drivers.Library = lambda path: os.abort() if path == drivers.LOADER else real(path)
    """
    status, text = command(
        "doctor",
        sabotage=sabotage,
        AIOZE_DEVICE="cpu",
        AIOZE_OPENCL_RUNTIME="libnone.so",
        ONEAPI_DEVICE_SELECTOR="!cuda:*",
    )
    assert "its start crashed: the process ended: Aborted" in text
    assert re.search(r"cpu:0: copies work\n.*libnone.so is unusable.*\n +fix: .*AIOZE_OPENCL", text)
    assert text.endswith("and that is not usable.\n")
    assert status == 1


@pytest.mark.once
def test_what_keeps_a_card_from_its_driver(monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "ROOT", tmp_path)
    (tmp_path / "dev/dri").mkdir(parents=True)
    for node in ("renderD128", "renderD129"):
        (tmp_path / "dev/dri" / node).touch()
    add_card(tmp_path, "0000:00:02.0", 0x8086, "i915", "renderD128")
    add_card(tmp_path, "0000:00:1f.0", 0x8086, None, kind=0x060100)
    add_card(tmp_path, "0000:03:00.0", 0x8086, "xe", "renderD129")
    add_card(tmp_path, "0000:04:00.0", 0x8086, "xe", "renderD130")
    add_card(tmp_path, "0000:05:00.0", 0x8086, None)
    add_card(tmp_path, "0000:06:00.0", 0x10DE, "nouveau")
    # File modes would not stop root.
    monkeypatch.setattr(machine, "may_open", lambda node: node.name == "renderD128")
    monkeypatch.setattr(machine, "group_of", lambda node: "render")
    refused, missing, unbound = causes.of_cards("intel")
    assert refused.text == f"no permission to open {tmp_path}/dev/dri/renderD129"
    assert "usermod -aG render" in refused.fix
    assert ("renderD130" in missing.text, "--device /dev/dri" in missing.fix) == (True, True)
    assert unbound.text.endswith("0000:05:00.0 has no kernel driver")
    assert [each.text.split()[-1] for each in causes.of_cards("cuda")] == ["nouveau"]


@pytest.mark.once
def test_selftest_passes_and_its_report_is_anonymous(command):
    status, text = command("selftest", AIOZE_CPU_SHAPE="discrete")
    assert status == 0, text
    skipped = re.findall(r"the device has no (\w+)", text)
    on_cpu = os.environ["AIOZE_DEVICE"].startswith("cpu")
    assert set(skipped) == ({"clusters", "live_pipes"} if on_cpu else set())
    passed = 2 * (len(CHECKS) + 2) - len(skipped)
    assert text.endswith(f"PASSED: {passed} passed{f', {len(skipped)} skipped' * on_cpu}\n")
    assert re.search(r"With immediate lists.*With regular lists", text, re.S)
    assert re.search(r"numpy +\d.*Python +3.*driver +\d", text, re.S)
    assert not re.search(r"(^|\s)/\w|[0-9a-f]{8}-[0-9a-f]{4}-", text)


@pytest.mark.once
def test_selftest_tells_wrong_bytes_a_refusal_a_crash_and_a_hang(command, tmp_path, monkeypatch):
    sabotage = """
        from aioze._cli import checks
        from aioze._ze import library
        start, kept = library.Api.__init__, []

        def fill_too_little(self, *args):
            start(self, *args)
            if real := self.table.zeCommandListAppendMemoryFill:
                def fill(commands, at, pattern, width, size, *rest):
                    return real(commands, at, pattern, width, size - width * (size == 7), *rest)
                kept.append(ffi.callback(ffi.typeof(real), fill))
                self.table.zeCommandListAppendMemoryFill = kept[-1]
        library.Api.__init__ = fill_too_little

        def before(name, mischief):
            check = checks.CHECKS[name]
            spoiled = lambda subject: mischief() or check.function(subject)
            checks.CHECKS[name] = check._replace(function=spoiled)
        before("fills: zeros, strided", lambda: driver.fail("zeCommandListAppendMemoryFill"))
        before("fills: a long run", os.abort)
        before("graphs: replays, updates", lambda: driver.hold("launch"))
    """

    def call(child, *args):
        """Only the check that hangs has the short limit, which a busy machine would exceed."""
        with monkeypatch.context() as patch:
            if args != ("run", "graphs: replays, updates"):
                patch.setattr(child, "_timeout", 60)
            return real_call(child, *args)

    real_call = Child.call
    monkeypatch.setattr(Child, "call", call)
    options = "--device cpu --lists immediate --only fills graphs --timeout 3 --json"
    status, text = command("selftest", *options.split(), sabotage=sabotage)
    report = json.loads(text)
    _, wrong, refused, crashed, hung, _ = checks = report["checks"]
    outcomes = ["passed", "failed", "failed", "crashed", "hung", "passed"]
    assert (status, report["passed"], [each["outcome"] for each in checks]) == (1, False, outcomes)
    assert "1 of 9 elements differ; element 7 is" in wrong["detail"]
    assert "zeCommandListAppendMemoryFill failed" in refused["detail"]
    assert re.search(r'Aborted\n.*"<path>/sitecustomize.py"', crashed["detail"])
    assert hung["detail"] == "no answer within 3 s"
    assert not {"uuid", "pci_address"} & report["device"].keys()
    assert str(tmp_path) not in text


@pytest.mark.once
def test_scrubbing(monkeypatch):
    monkeypatch.setenv("HOME", "/home/Ada King")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    text = f"{Path.home()}/secret plan.so /srv/acme/x.so: ada@{os.uname().nodename} /dev/dri/card0"
    assert scrub(text) == "<path>/secret plan.so <path>/x.so: <user>@<host> /dev/dri/card0"
    assert scrub(f"{Path.home()}/acme/lib/x.so and 1/2") == "<path>/x.so and 1/2"
