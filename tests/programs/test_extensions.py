"""The compiler's macros and keywords are the device's."""

import asyncio
import re
from ctypes.util import find_library
from dataclasses import replace

import numpy as np
import pytest
from extension_uses import IMAGES, USES, kernel_for, source
from recording import run_recorded
from support import require

import aioze
from aioze._programs import compilers

pytestmark = [pytest.mark.once, pytest.mark.asyncio]

STANDARDS = ["-cl-std=CL1.2", "-cl-std=CL2.0", "-cl-std=CL3.0"]


async def macros_that_fail_alone(device, standard):
    """Build a module for each defined macro, and return a message for each that fails.

    A GPU's driver may refuse a module without saying which of its kernels is at fault.
    """
    macros = [*USES, *IMAGES]
    probes = (f"#ifdef {x}\nkernel void has_{x}(global int *x) {{}}\n#endif\n" for x in macros)
    probed = await device.compile("".join(probes), options=[standard])
    defined = [macro for macro in macros if f"has_{macro}" in probed]
    assert defined
    # A feature may need the pragma of an extension.
    pragmas = "".join(f"#pragma OPENCL EXTENSION {x} : enable\n" for x in defined if x[:3] == "cl_")

    async def build(macro):
        try:
            module = await device.compile(pragmas + kernel_for(macro), options=[standard])
        except (aioze.BuildError, aioze.UnsupportedError) as error:
            return f"{macro}: {error}"
        return None if f"use_{macro}" in module else f"{macro}: its kernel is missing"

    return list(filter(None, await asyncio.gather(*map(build, defined))))


@pytest.mark.parametrize("standard", STANDARDS)
async def test_the_functions_of_every_defined_macro_build(device, standard):
    if "AIOZE_native_opencl_source" not in device.info._hardware.extensions:
        failures = await macros_that_fail_alone(device, standard)
        assert not failures, "\n".join(failures)
    module = await device.compile(source(), options=[standard])
    assert "use_cl_khr_fp64" in module and "use_cl_amd_media_ops" not in module


@pytest.mark.cpu_driver
@pytest.mark.parametrize("standard", STANDARDS)
async def test_every_macro_that_the_compiler_defines_has_a_use_to_build(device, standard):
    compiler = next(compilers.for_opencl(device.info._hardware))
    listing = replace(compiler, target=compiler.target.replace("-emit-spirv", "-E -dM"))
    process = listing._run_worker(source="", options=[standard])
    macros = re.findall(rb"#define ((?:cl_|cles_|__opencl_c_)\w+)", process.stdout + process.stderr)
    defined = {macro.decode() for macro in macros} - set(compiler.withheld)
    assert len(defined) > 20
    assert defined <= {*USES, *IMAGES}


@pytest.mark.cpu_driver
async def test_sub_groups_and_float_atomics_compute(device):
    module = await device.compile("""kernel void k(global int *x, global atomic_float *sum) {
        x[get_global_id(0)] = intel_sub_group_shuffle_xor((int)get_global_id(0), 1u);
        atomic_fetch_add_explicit(sum, 0.25f, memory_order_relaxed);
    }""")
    x, total = await device.empty(32, "i4"), await device.zeros(1, "f4")
    await device.launch(module["k"], 32, x, total, group=32)
    assert (await device.to_host(x) == np.arange(32) ^ 1).all()
    assert (await device.to_host(total))[0] == 8


async def test_no_foreign_keyword_is_reserved(device):
    names = ["channel", "read_channel_intel", "amd_bitalign", "intel_bfloat"]
    body = "".join(f"int {name} = 1; x[0] += {name};" for name in names)
    module = await device.compile(f"kernel void k(global int *x) {{ {body} }}")
    x = await device.zeros(1, "i4")
    await device.launch(module["k"], 1, x)
    assert (await device.to_host(x))[0] == len(names)


@pytest.mark.cpu_driver
@pytest.mark.parametrize("front_end", ["ocloc", "libigdfcl", "the extra"])
async def test_intels_gpu_compiler_builds_the_uses_from_each_front_end(tmp_path, front_end):
    require(find_library("igdfcl"), "Intel's OpenCL C front end (libigdfcl1)")
    script = f"""
    import dataclasses, extension_uses
    from aioze._programs import compilers
    if {front_end == "the extra"}:
        compilers._OPENCL_CLANG = ("libnone.so",)

    async def main():
        async with open_played() as device:
            module = await device.compile(extension_uses.source())
            names = "cl_khr_fp16", "cl_intel_subgroups", "cl_khr_fp64"
            print("=", *("use_" + name in module for name in names))
            await device.compile("kernel void k(global float *x) {{ x[0] *= 0.1; }}")
            try:
                await device.compile("kernel void k(global double *x) {{ x[0] /= 3; }}")
            except aioze.UnsupportedError as error:
                print("=", str(error).endswith("has no fp64; use float"))
            doubled = dataclasses.replace(device.info._hardware, has_fp64=True, device_id=0x0BD5)
            usable = (x for x in compilers.for_opencl(doubled) if "libnone.so" not in x.libraries)
            print("=", b"use_cl_khr_fp64" in next(usable).compile(extension_uses.source(), []))
    asyncio.run(main())
    """
    path = {} if front_end == "ocloc" else {"PATH": str(tmp_path)}
    printed = run_recorded(script, tmp_path, "tgllp", **path)
    assert re.findall(r"^= (.*)", printed, re.M) == ["True True False", "True", "True"]
