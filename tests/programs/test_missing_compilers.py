"""A compiler that is missing, broken or refused by the GPU is skipped, or named with a remedy."""

import os
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import pytest

import aioze
from aioze._programs import build, compile_worker, compilers, toolchain

pytestmark = [pytest.mark.once, pytest.mark.cpu_driver]

SOURCE = "kernel void k(global int *x) { x[0] = 1; }"
# A fake of NVIDIA's OpenCL with two GPUs of one kind. Making a context on either fails with the
# error that an environment variable gives.
NVIDIA_OPENCL = """
#include <stdlib.h>
#include <string.h>
static void *table[160];
static struct { void **table; } objects[3] = {{table}, {table}, {table}};
static int devices(void *p, long type, unsigned room, void **out, unsigned *count) {
    out[0] = objects + 1, out[1] = objects + 2, *count = 2;
    return 0;
}
static int info(void *device, unsigned what, size_t size, void *out, size_t *length) {
    if (what == 0x106a) memset(out, device == objects + 1 ? 0xa1 : 0xb2, 16);
    else *(unsigned *)out = what == 0x4000 ? 9 : 0;
    return 0;
}
static void *context(void *p, unsigned count, void **device, void *f, void *data, int *error) {
    *error = atoi(getenv(*device == objects + 1 ? "FIRST_ERROR" : "SECOND_ERROR"));
    return 0;
}
static int platforms(unsigned room, void **out, unsigned *count) {
    table[2] = devices, table[3] = info, table[4] = context, *out = objects;
    return 0;
}
void *clGetExtensionFunctionAddress(const char *name) { return platforms; }
"""
# A fake of NVRTC, whose output tells its own release and the architecture that it was given.
NVRTC = """
#include <stdio.h>
#include <string.h>
static char text[200];
int nvrtcVersion(int *major, int *minor) { *major = MAJOR, *minor = MINOR; return 0; }
int nvrtcGetNumSupportedArchs(int *count) { *count = 2; return 0; }
int nvrtcGetSupportedArchs(int *out) { out[0] = MAJOR > 12 ? 75 : 70, out[1] = 90; return 0; }
int nvrtcCreateProgram(void) { return 0; }
int nvrtcCompileProgram(void *program, int count, const char **options) {
    sprintf(text, "// %d.%d %s\\n.version %d.%d\\n", MAJOR, MINOR, options[0], MAJOR - 4, MINOR);
    return 0;
}
int nvrtcGetPTXSize(void *program, size_t *size) { *size = sizeof text; return 0; }
int nvrtcGetPTX(void *program, char *out) { strcpy(out, text); return 0; }
int nvrtcGetProgramLogSize(void *program, size_t *size) { *size = 0; return 0; }
int nvrtcGetProgramLog(void *program, char *out) { return 0; }
"""


def library(path, source, *flags):
    command = ["cc", "-shared", "-fPIC", "-w", "-xc", "-", "-o", path, *flags]
    subprocess.run(command, input=source.encode(), env=os.environ | {"LD_PRELOAD": ""}, check=True)
    return str(path)


def imitate(**facts):
    """Return a context with these facts. It serves for a partial build, which no driver sees."""
    return SimpleNamespace(hardware=replace(aioze.devices("cpu")[0]._hardware, **facts))


def intel():
    return imitate(vendor_id=0x8086, extensions=frozenset())


def nvidia(**facts):
    common = {"extensions": frozenset(["AIOZE_native_ptx"]), "spirv_version": (0, 0)}
    return imitate(**{"vendor_id": 0x10DE, "device_id": 90, **common, **facts})


@pytest.mark.parametrize(
    "complaint",
    [
        "Error! Loading of FCL library has failed! Filename: libigdfcl.so.2",
        "Error! IGC initialization failure. Error code = -6",
        "ocloc: error while loading shared libraries: libocloc.so",
        "Could not determine device target: 0xe20b.",
    ],
)
def test_an_ocloc_without_its_parts_is_passed_over(complaint, tmp_path, monkeypatch):
    (tmp_path / "ocloc").write_text(f"#!/bin/sh\necho '{complaint}'\nexit 250\n")
    (tmp_path / "ocloc").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(compilers, "_OPENCL_CLANG", ("libnone.so", "libm.so.6"))
    assert "k" in build.from_source(intel(), SOURCE, "opencl", [], True)[1].facts.signatures
    monkeypatch.setattr(toolchain, "wheel_compiler", lambda: None)
    with pytest.raises(aioze.UnsupportedError, match=r"libigdfcl2.*intel-igc-opencl-2") as caught:
        build.from_source(intel(), SOURCE, "opencl", [], True)
    assert complaint in str(caught.value)


@pytest.mark.parametrize(
    ("release", "container", "cause"),
    [
        ("6.6.87.2-microsoft-standard-WSL2", True, "WSL2, so only CUDA C"),
        ("6.8.0", True, "container.*NVIDIA_DRIVER_CAPABILITIES"),
        ("6.8.0", False, "nvidia-opencl-icd"),
    ],
)
def test_the_reason_for_no_nvidia_opencl_is_named(release, container, cause, tmp_path, monkeypatch):
    (tmp_path / "libnvidia-opencl.so.1").write_text("This hides a real one, and does not load.")
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}")
    monkeypatch.setattr(toolchain.platform, "release", lambda: release)
    monkeypatch.setattr(toolchain, "_CONTAINER_VARIABLES", ())
    monkeypatch.setattr(toolchain, "_CONTAINER_FILES", (tmp_path,) * container)
    with pytest.raises(aioze.UnsupportedError, match=cause):
        build.from_source(nvidia(), SOURCE, "opencl", [], False)


def test_nvidias_opencl_opens_our_gpu_and_says_why_it_cannot(tmp_path, monkeypatch):
    library(tmp_path / "libnvidia-opencl.so.1", NVIDIA_OPENCL)
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}")
    monkeypatch.setenv("FIRST_ERROR", "-5")
    monkeypatch.setenv("SECOND_ERROR", "-33")
    for facts, cause in [
        ({"uuid": b"\xb2" * 16}, "exclusive-process mode"),
        ({"uuid": b"\xa1" * 16}, "no memory left"),
        ({"uuid": bytes(16)}, "no memory left"),
        ({"uuid": bytes(16), "device_id": 80}, "does not list this GPU"),
    ]:
        with pytest.raises(aioze.UnsupportedError, match=cause) as caught:
            build.from_source(nvidia(**facts), SOURCE, "opencl", [], False)
        assert "install" not in str(caught.value)


def test_nvrtc_is_chosen_for_the_driver_and_the_gpu(tmp_path, monkeypatch):
    new, old = (
        library(tmp_path / f"{major}.so", NVRTC, f"-DMAJOR={major}", f"-DMINOR={minor}")
        for major, minor in [(13, 5), (12, 4)]
    )

    def output(libraries, cuda, capability):
        monkeypatch.setattr(toolchain, "nvrtc_libraries", lambda: ("libnone.so", *libraries))
        context = nvidia(driver_version=(*cuda, 0), device_id=capability)
        (unit,) = build.from_source(context, "", "cuda", [], True)[1].units
        _, release, architecture, _, version = unit.data.decode().split()
        return release, architecture.partition("_")[2], version, unit.log

    assert output([new, old], (13, 5), 90) == ("13.5", "90", "9.5", "")
    assert output([new, old], (13, 0), 90) == ("12.4", "90", "8.4", "")
    assert output([new, old], (13, 5), 70) == ("12.4", "70", "8.4", "")
    assert output([old], (13, 0), 120) == ("12.4", "90", "8.4", "")
    *chosen, log = output([new], (13, 0), 90)
    assert chosen == ["13.5", "90", "9.0"] and "'nvidia-cuda-nvrtc<13.1'" in log
    assert output([new], (12, 8), 90)[2] == "8.7"
    with pytest.raises(aioze.UnsupportedError, match=r"capability 7\.0.*nvidia-cuda-nvrtc-cu12"):
        output([new], (13, 0), 70)
    with pytest.raises(aioze.UnsupportedError, match=r"'nvidia-cuda-nvrtc-cu12<12\.5'"):
        output([], (12, 4), 90)


def test_a_link_relaxes_only_what_all_of_its_parts_do():
    fast, exact = "-cl-fast-relaxed-math", "-cl-fp32-correctly-rounded-divide-sqrt"
    assert compile_worker.link_options([("", [fast]), ("", ["-DX"])]) == [[]]
    tried = compile_worker.link_options([("", [fast]), ("", [exact, fast])])
    assert tried == [[fast, exact], [fast], []]
