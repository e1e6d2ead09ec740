"""Compiling source and loading binaries, with the cache and with each CPU runtime."""

import asyncio
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from ctypes.util import find_library
from pathlib import Path

import numpy as np
import pytest
from support import KERNELS, require, run_script, until

import aioze
from aioze._programs import compilers

pytestmark = pytest.mark.asyncio

VALUE = "kernel void value(global int *out) { out[0] = VALUE; }"
CONSTANTS = """
int __attribute__((overloadable)) __spirv_SpecConstant(int id, int fallback);
long __attribute__((overloadable)) __spirv_SpecConstant(int id, long fallback);
float __attribute__((overloadable)) __spirv_SpecConstant(int id, float fallback);
kernel void constants(global long *out) {
    out[0] = __spirv_SpecConstant(1, 10);
    out[1] = __spirv_SpecConstant(2, 20L);
    out[2] = 2 * __spirv_SpecConstant(7, 1.5f);
}
"""
BUILD_AND_RUN = """
    async def main():
        async with aioze.open_device() as device:
            module = await device.compile(
                "kernel void k(global const int *x, global int *y, int n) { y[0] = x[0] + n; }"
            )
            x, y = await device.from_host(np.int32([40])), await device.empty(1, np.int32)
            await device.launch(module["k"], 1, x, y, 2)
            print((await device.to_host(y))[0])
            try:
                device.launch(module["k"], 1, x.view("f4"), y, 2)
            except TypeError as error:
                print(error)
    asyncio.run(main())
"""
BUILT_AND_RAN = "42\nargument 0 (int* x) of k takes int32, not float32"
WITHOUT_THE_EXTRA = """
    from aioze._programs import toolchain
    toolchain.wheel_file = lambda *args: None
"""


async def value_of(device, source=VALUE, **options):
    out = await device.zeros(1, np.int32)
    await device.launch((await device.compile(source, **options))["value"], 1, out)
    return (await device.to_host(out))[0]


def binary_of(device, source):
    """SPIR-V, or PTX on an NVIDIA GPU."""
    compiler = next(compilers.for_opencl(device.info._hardware))
    return compiler.compile(source, ["-cl-std=CL2.0", "-cl-kernel-arg-info"])


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AIOZE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


async def test_an_unknown_kernel_lists_the_others(kernels):
    with pytest.raises(KeyError, match=r"'scael'.*'scale'"):
        kernels["scael"]
    assert "scale" in kernels
    assert kernels["scale"].name == "scale"


async def test_a_build_error_has_the_log(device):
    with pytest.raises(aioze.BuildError, match="nonsense") as caught:
        await device.compile("kernel void k(global int *x) {\n x[0] = nonsense; }")
    assert ":2:" in caught.value.log


async def test_an_undefined_function_is_a_build_error(device):
    with pytest.raises(aioze.BuildError):
        await device.compile("int f(int); kernel void k(global int *x) { x[0] = f(x[1]); }")


async def test_bad_arguments(device):
    for arguments, error in [
        ({"source": b"kernel"}, TypeError),
        ({"source": "a\0b"}, ValueError),
        ({"source": "", "language": "glsl"}, ValueError),
        ({"source": "", "options": "-DX"}, TypeError),
        ({"source": "", "options": [1]}, TypeError),
        ({"source": VALUE, "options": ["-DVALUE=1", "--no-such-flag"]}, aioze.BuildError),
    ]:
        with pytest.raises(error):
            await device.compile(**arguments)
    with pytest.raises(TypeError, match="bytes or a path"):
        await device.load(5)
    with pytest.raises(FileNotFoundError):
        await device.load("no-such-file.spv")


@pytest.mark.once
async def test_options_and_includes_are_part_of_the_cache_key(device, tmp_path):
    assert await value_of(device, options=["-DVALUE=1"]) == 1
    assert await value_of(device, options=["-D", "VALUE=1 + 1"]) == 2
    folder = tmp_path / "with space"
    folder.mkdir()
    (folder / "outer.h").write_text('#include "inner.h"\n')
    source = f'\ufeff// é\r\n#include "outer.h"\r\n{VALUE}'
    for value in (3, 4):
        (folder / "inner.h").write_text(f"#define VALUE {value}\n")
        assert await value_of(device, source, options=["-I", folder]) == value


@pytest.mark.once
async def test_the_cache_spares_the_compiler_and_survives_damage(device, cache, monkeypatch):
    assert await value_of(device, options=["-DVALUE=5"]) == 5
    (entry,) = cache.iterdir()
    assert cache.stat().st_mode & 0o077 == 0
    with monkeypatch.context() as patch:
        patch.setattr(compilers.subprocess, "run", None)
        assert await value_of(device, options=["-DVALUE=5"]) == 5
    whole = entry.read_bytes()
    entry.write_bytes(whole[:-8])
    assert await value_of(device, options=["-DVALUE=5"]) == 5
    assert entry.read_bytes() == whole
    shutil.rmtree(cache)
    cache.write_text("a file, so nothing can be stored")
    assert await value_of(device, options=["-DVALUE=5"]) == 5


@pytest.mark.once
async def test_processes_race_for_one_cache_entry(cache):
    # https://github.com/pocl/pocl/issues/1480
    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(run_script, [BUILD_AND_RUN] * 8)) == {BUILT_AND_RAN}
    assert len(list(cache.iterdir())) == 1


@pytest.mark.beyond_pocl
async def test_load_from_bytes_and_from_a_path(device, tmp_path):
    binary = binary_of(device, KERNELS)
    (tmp_path / "kernels.bin").write_bytes(binary)
    x = await device.zeros(4, np.int32)
    for origin in (binary, bytearray(binary), tmp_path / "kernels.bin", f"{tmp_path}/kernels.bin"):
        await device.launch((await device.load(origin))["add"], 4, x, 1)
    assert (await device.to_host(x) == 4).all()


async def test_a_broken_binary_is_a_build_error(device):
    binary = binary_of(device, KERNELS)
    cuts = [binary[: len(binary) * tenth // 10 // 4 * 4] for tenth in (1, 3, 5, 7)]
    for broken in (b"", b"not a program", b"\x7fELF" + bytes(9), binary[:21], *cuts):
        with pytest.raises(aioze.BuildError):
            await device.load(broken)


@pytest.mark.cpu_driver
@pytest.mark.beyond_pocl
async def test_specialization_constants(device):
    binary, out = binary_of(device, CONSTANTS), await device.zeros(3, np.int64)
    for constants, expected in [(None, [10, 20, 3]), ({1: -5, 2: 1 << 40, 7: 4}, [-5, 1 << 40, 8])]:
        await device.launch((await device.load(binary, constants=constants))["constants"], 1, out)
        assert (await device.to_host(out)).tolist() == expected
    for constants, error, text in [
        ({3: 1}, ValueError, r"its ids are \[1, 2, 7\]"),
        ({1: 1.5}, TypeError, "constant 1"),
        ({1: 1 << 32}, OverflowError, "constant 1"),
    ]:
        with pytest.raises(error, match=text):
            await device.load(binary, constants=constants)


async def test_doubles(device):
    source = "kernel void k(global double *x, double a) { x[0] = sqrt(a); }"
    x = await device.zeros(1, np.float64)
    await device.launch((await device.compile(source))["k"], 1, x, 2)
    assert (await device.to_host(x))[0] == np.sqrt(2)


@pytest.mark.cpu_driver
async def test_a_module_is_destroyed_when_it_is_dropped(device, driver):
    before = driver.counts().handles
    kernel = (await device.compile(KERNELS))["add"]
    await asyncio.sleep(0)
    assert driver.counts().handles > before
    del kernel
    await until(lambda: driver.counts().handles == before)


@pytest.mark.cpu_driver
async def test_cuda_c_needs_an_nvidia_gpu(device):
    with pytest.raises(aioze.UnsupportedError, match="NVIDIA"):
        await device.compile("__global__ void k() {}", language="cuda")


@pytest.mark.cpu_driver
@pytest.mark.once
async def test_without_a_runtime_copies_work_and_a_build_says_what_to_install():
    script = """
    async def main():
        async with aioze.open_device() as device:
            x = await device.from_host(np.arange(4))
            await device.fill(x[:2], 5)
            print((await device.to_host(x)).tolist())
            try:
                await device.compile("kernel void k() {}")
            except aioze.UnsupportedError as error:
                print(error)
    asyncio.run(main())
    """
    printed = run_script(WITHOUT_THE_EXTRA + script, AIOZE_OPENCL_RUNTIME="no-such-library.so")
    assert printed.startswith("[5, 5, 2, 3]")
    assert "[cpu] extra" in printed


@pytest.mark.cpu_driver
@pytest.mark.once
@pytest.mark.parametrize("prelude", ["", WITHOUT_THE_EXTRA], ids=["with extra", "without"])
async def test_pocl_stands_in_for_the_extra(prelude, tmp_path):
    require(find_library("pocl"), "PoCL (pocl-opencl-icd)")
    runtime = None if prelude else "libpocl.so.2"
    printed = run_script(
        prelude + BUILD_AND_RUN, AIOZE_OPENCL_RUNTIME=runtime, POCL_CACHE_DIR=str(tmp_path)
    )
    assert printed == BUILT_AND_RAN


@pytest.mark.cpu_driver
@pytest.mark.once
async def test_building_and_launching_leave_the_signal_handlers_alone():
    script = """
    import signal

    def handled():
        lines = open("/proc/self/status").read().splitlines()
        masks = [int(line[7:], 16) for line in lines if line.startswith(("SigCgt", "SigIgn"))]
        return [mask & 0x7FFFFFFF for mask in masks]

    async def main():
        async with aioze.open_device() as device:
            signal.signal(signal.SIGUSR1, lambda *_: print("received"))
            before = handled()
            await device.launch((await device.compile("kernel void k() {}"))["k"], 1)
            signal.raise_signal(signal.SIGUSR1)
            print(handled() == before)
    asyncio.run(main())
    """
    assert run_script(script).split() == ["received", "True"]


@pytest.mark.cpu_driver
@pytest.mark.once
async def test_the_runtime_loads_no_library_from_the_current_directory(tmp_path):
    for name in ("libdl.so.2", "librt.so.1", "libz.so.1", "libpthread.so.0", "libgcc_s.so.1"):
        Path(tmp_path, name).write_bytes(b"not a library")
    assert run_script(BUILD_AND_RUN, tmp_path, AIOZE_CACHE_DIR=os.devnull) == BUILT_AND_RAN
