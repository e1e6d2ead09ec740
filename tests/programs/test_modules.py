"""Linking, unloading, native binaries, globals and kernel properties."""

import gc
from ctypes.util import find_library

import numpy as np
import pytest
from support import KERNELS, Gate, require, run_python, run_script, until

import aioze
from aioze._native._binding import ffi
from aioze._programs import compilers

pytestmark = pytest.mark.asyncio

CALLER = "int twice(int); kernel void k(global int *x, int n) { x[0] = twice(n) + 1; }"
LIBRARY = "int twice(int n) { return FACTOR * n; } kernel void other(global int *x) { x[0] = 9; }"
GLOBALS = """
global int total = 5;
global float table[4];
kernel void tally(global float *out, int n) { total += n; out[0] = table[3]; }
"""
CUDA_GLOBALS = """
__device__ int total = 5;
__constant__ float table[4];
extern "C" __global__ void tally(float *out, int n) { total += n; out[0] = table[3]; }
"""


async def result_of(device, kernel, *args):
    out = await device.zeros(1, np.int32)
    await device.launch(kernel, 1, out, *args)
    return (await device.to_host(out))[0]


async def with_globals(device):
    if device.info.has("spirv"):
        return await device.compile(GLOBALS)
    return await device.compile(CUDA_GLOBALS, language="cuda")


async def test_linking(device):
    caller = await device.compile(CALLER, partial=True)
    for factor, partial in [(2, True), (3, False)]:
        library = await device.compile(LIBRARY, options=[f"-DFACTOR={factor}"], partial=partial)
        linked = await device.link(caller, library)
        library.unload()
        assert sorted(linked) == ["k", "other"]
        assert await result_of(device, linked["k"], 20) == 20 * factor + 1
        assert await result_of(device, linked["other"]) == 9
    with pytest.raises(TypeError, match="argument 1"):
        device.launch(linked["k"], 1, None, 1.5)
    assert await result_of(device, (await device.load(await linked.native_binary()))["k"], 1) == 4


@pytest.mark.cpu_driver
@pytest.mark.beyond_pocl
async def test_linking_binaries_with_constants_and_globals(device):
    compiler = next(compilers.for_opencl(device.info._hardware))
    library = """
    int __attribute__((overloadable)) __spirv_SpecConstant(int id, int fallback);
    global int bias = 100;
    int twice(int n) { return __spirv_SpecConstant(3, 2) * n; }
    """
    caller = "extern global int bias;" + CALLER.replace("+ 1", "+ bias")
    first, second = (compiler.compile(each, ["-cl-std=CL2.0"]) for each in (caller, library))
    linked = await device.link(
        await device.load(first, partial=True), await device.load(second, constants={3: 7})
    )
    assert await result_of(device, linked["k"], 1) == 107
    device.fill(linked.variable("bias", np.int32), 200)
    assert await result_of(device, linked["k"], 1) == 207


@pytest.mark.beyond_pocl
async def test_unresolved_and_repeated_names_are_reported(device):
    caller = await device.compile(CALLER, partial=True)
    unrelated = await device.compile("kernel void k2() {}")
    for modules in [(caller,), (caller, unrelated)]:
        with pytest.raises(aioze.BuildError, match="twice"):
            await device.link(*modules)
    libraries = [await device.compile("int twice(int n) { return n; }", partial=True) for _ in "ab"]
    with pytest.raises(aioze.BuildError, match="twice"):
        await device.link(caller, *libraries)
    with pytest.raises(aioze.BuildError, match="k2"):
        await device.link(unrelated, await device.compile("kernel void k2() {}"))
    with pytest.raises(aioze.BuildError, match="nonsense"):
        await device.compile("int f() { return nonsense; }", partial=True)


async def test_bad_input_to_link(device, kernels):
    partial = await device.compile(CALLER, partial=True)
    with pytest.raises(ValueError, match=r"partial.*link"):
        partial["k"]
    with pytest.raises(ValueError, match="partial"):
        await partial.native_binary()
    partial.unload()
    async with aioze.open_device() as other:
        for modules, error, text in [
            ((), TypeError, "at least one"),
            (([kernels],), TypeError, "modules, not list"),
            ((kernels, kernels), ValueError, "twice"),
            ((kernels, partial), aioze.ClosedError, "unloaded"),
            ((await other.compile(CALLER, partial=True),), ValueError, "another device"),
        ]:
            with pytest.raises(error, match=text):
                await device.link(*modules)


@pytest.mark.cpu_driver
@pytest.mark.once
async def test_pocl_links_and_saves_source(tmp_path):
    require(find_library("pocl"), "PoCL (pocl-opencl-icd)")
    script = f"""
    async def main():
        async with aioze.open_device() as device:
            linked = await device.link(
                await device.compile({CALLER!r}, partial=True),
                await device.compile({LIBRARY!r}, options=["-DFACTOR=2"], partial=True),
            )
            x = await device.zeros(1, np.int32)
            for n, module in enumerate([linked, await device.load(await linked.native_binary())]):
                await device.launch(module["k"], 1, x, n + 1)
                print((await device.to_host(x))[0])
    asyncio.run(main())
    """
    printed = run_script(script, AIOZE_OPENCL_RUNTIME="libpocl.so.2", POCL_CACHE_DIR=str(tmp_path))
    assert printed.split() == ["3", "5"]


async def test_unloading_refuses_new_launches_and_spares_pending_ones(device, kernels):
    add, x = kernels["add"], await device.zeros(4, np.int32)
    gate = Gate(device, x)
    device.launch(add, 2, x, 1)
    device.launch(add, 2, x, 10, offset=2)
    kernels.unload()
    kernels.unload()
    for refused in (
        lambda: device.launch(add, 4, x, 1),
        lambda: device.launch(add, 4, x, 1, offset=1),
        lambda: add.native_handle,
        lambda: kernels["add"],
        lambda: kernels.native_handle,
        lambda: kernels.variable("total", "i4"),
    ):
        with pytest.raises(aioze.ClosedError, match="unloaded"):
            refused()
    gate.open()
    assert (await device.to_host(x)).tolist() == [1, 1, 10, 10]


@pytest.mark.cpu_driver
@pytest.mark.beyond_pocl
async def test_the_drivers_module_goes_when_nothing_needs_it(device, driver):
    out = await device.zeros(1, np.float32)
    before = driver.counts().handles
    gc.disable()  # The module must go by reference counting alone.
    try:
        module = await device.compile(GLOBALS)
        kernel = module["tally"]
        await device.launch(kernel, 1, out, 1, cache="data")
        loaded = driver.counts().handles
        with driver.holding():
            launch = device.launch(kernel, 1, out, 1)
            copy = device.to_host(module.variable("total", np.int32))
            module.unload()
            await until(driver.pending)
            assert driver.counts().handles == loaded
        assert (await copy)[0] == 7
        await until(lambda: driver.counts().handles == before)
        assert launch.done()
    finally:
        gc.enable()


async def test_a_native_binary_comes_back_with_its_signatures(device, kernels, tmp_path):
    (tmp_path / "saved").write_bytes(await kernels.native_binary())
    first = await device.load(tmp_path / "saved")
    module = await device.load(await first.native_binary())
    assert sorted(module) == sorted(kernels)
    x = await device.from_host(np.arange(4, dtype=np.int32))
    device.launch(module["mirror"], 4, x, aioze.Local(16), aioze.Local(16), group=4)
    device.launch(module["add"], 1, x, 7, offset=3)
    assert (await device.to_host(x)).tolist() == [30303, 20202, 10101, 7]
    with pytest.raises(TypeError, match=r"int\* x.*takes int32, not float32"):
        device.launch(module["add"], 4, x.view("f4"), 1)


async def test_a_damaged_native_binary_is_a_build_error(device, kernels):
    binary = await kernels.native_binary()
    flipped = bytearray(binary)
    flipped[2000] ^= 1
    for broken in (binary[:-1], binary[:1000], binary[:20], flipped):
        with pytest.raises(aioze.BuildError):
            await device.load(broken)


@pytest.mark.cpu_driver
async def test_the_drivers_own_binary_loads_without_signatures(device, kernels):
    bare = device._lifetime.context.modules.native_binary(kernels._loaded.resident.native)
    assert (await kernels.native_binary()).startswith(bare)
    module = await device.load(bare)
    assert module["add"]._entry.shares_state and module["add"]._entry.prints
    assert await result_of(device, module["add"], np.int32(3)) == 3
    with pytest.raises(TypeError, match="does not tell the type"):
        device.launch(module["add"], 1, None, 3)
    with pytest.raises(ValueError, match="cannot be linked"):
        await device.link(module)


@pytest.mark.beyond_pocl
async def test_globals_are_buffers_in_the_order_of_launches(device):
    module, out = await with_globals(device), await device.zeros(1, np.float32)
    assert sorted(module.variables) == ["table", "total"]
    assert module["tally"]._entry.shares_state
    gate = Gate(device, out)
    device.launch(module["tally"], 1, out, 10)
    total, table = module.variable("total", np.int32, ()), module.variable("table", "f4", (2, 2))
    first = device.to_host(total)
    device.fill(total, 100)
    device.memcpy(table, np.float32([[1, 2], [3, 4]]))
    device.launch(module["tally"], 1, out, 1)
    second = device.to_host(module.variable("total", np.int32))
    gate.open()
    assert (await first, (await second).tolist(), (await device.to_host(out))[0]) == (15, [101], 4)
    for fresh in (await with_globals(device), await device.load(await module.native_binary())):
        assert await device.to_host(fresh.variable("total", np.int32, ())) == 5


@pytest.mark.beyond_pocl
async def test_a_global_outlives_its_module_and_never_reaches_a_pool(device, kernels):
    before, module = device.stats(), await with_globals(device)
    module.variable("total", np.int32).free()
    total = module.variable("total", np.int32)
    module.unload()
    del module
    gc.collect()
    await device.launch(kernels["add"], 1, total, 2)
    assert (await device.to_host(total))[0] == 7
    total.free()
    with pytest.raises(aioze.ClosedError):
        device.fill(total, 0)
    del total
    await device.drain()
    assert device.stats().bytes_in_use == before.bytes_in_use
    assert device.stats().bytes_cached == before.bytes_cached


@pytest.mark.once
@pytest.mark.parametrize(
    ("outside", "inside", "shares_state", "prints"),
    [
        ("", "local int n[2]; n[x[1]] = 1; barrier(CLK_LOCAL_MEM_FENCE);", False, False),
        ("constant int n[2] = {3, 4};", "", False, False),
        ("", 'int n[3] = {5, 6, 9}; printf("%s", "text");', False, True),
        ("global int n[2];", "n[x[1]]++;", True, False),
        ("static global int n[2];", "n[x[1]]++;", True, False),
        ("", "static global int n[2]; n[x[1]]++;", True, False),
    ],
)
async def test_a_kernel_tells_what_its_launches_share(
    device, outside, inside, shares_state, prints
):
    source = f"{outside} kernel void k(global int *x) {{ {inside} x[0] = n[x[2]]; }}"
    built, cached = [await device.compile(source) for _ in range(2)]
    kernels, last = [built["k"], cached["k"]], built
    # NVIDIA's OpenCL linker crashes on printf.
    if not (prints and "AIOZE_native_ptx" in device.info._hardware.extensions):
        last = await device.link(await device.compile("kernel void other() {}"), built)
        kernels.append(last["other"])
    saved = await device.load(await last.native_binary())
    for kernel in (*kernels, saved["k"]):
        assert (kernel._entry.shares_state, kernel._entry.prints) == (shares_state, prints)


@pytest.mark.beyond_pocl
async def test_bad_input_to_variable(device, kernels):
    module = await with_globals(device)
    assert kernels.variables == ()
    for arguments, error, text in [
        (("totl", "i4"), KeyError, "'totl'.*'total'"),
        (("total", "f8"), ValueError, "4 bytes"),
        (("table", "f4", 5), ValueError, "reshape"),
        (("table", object), TypeError, "objects"),
    ]:
        with pytest.raises(error, match=text):
            module.variable(*arguments)


@pytest.mark.beyond_pocl
async def test_kernel_properties(device, kernels):
    scale, mirror = kernels["scale"], kernels["mirror"]
    assert (scale.argument_count, scale.required_group, scale.local_memory) == (3, None, 0)
    assert kernels["fixed_group"].required_group == (4, 2, 1)
    assert mirror.local_memory >= 256
    assert scale.sub_group_size in device.info.sub_group_sizes
    assert scale.spill_memory == 0
    most = kernels["empty"].max_group_size
    await device.launch(kernels["empty"], most, group=most)
    with pytest.raises(ValueError, match="too large"):
        device.launch(kernels["empty"], most + 1, group=most + 1)
    source = """kernel void k(global int *x) {
        int big[1000];
        for (int i = 0; i < 1000; i++) big[x[i]] = i;
        x[0] = big[x[1]];
    }"""
    assert (await device.compile(source))["k"].private_memory >= 4000 > scale.private_memory


async def test_native_handles():
    async with aioze.open_device() as device:
        module, api = await device.compile(KERNELS), device.info._hardware.api
        handle = ffi.cast("ze_module_handle_t", module.native_handle)
        names = api.enumerate("zeModuleGetKernelNames", "const char *", handle)
        assert len(names) == len([*module])
        handle = ffi.cast("ze_kernel_handle_t", module["scale"].native_handle)
        assert api.read("zeKernelGetProperties", handle, "kernel_properties").numKernelArgs == 3
    for refused in (
        lambda: module.native_handle,
        lambda: module["scale"].native_handle,
        lambda: module["scale"].max_cooperative_groups(1),
    ):
        with pytest.raises(aioze.ClosedError, match="closed"):
            refused()
    with pytest.raises(aioze.ClosedError):
        await module.native_binary()


@pytest.mark.once
async def test_printf_has_arrived_when_the_await_returns():
    script = r"""
        async def main():
            async with aioze.open_device() as device:
                module = await device.compile('kernel void k(int n) { printf("n=%d ", n); }')
                for n, each in enumerate([module, await device.load(await module.native_binary())]):
                    await device.launch(each["k"], 1, n)
                    os.write(1, b"awaited ")
        asyncio.run(main())
    """
    assert run_script(script, PYTHONUNBUFFERED=None) == "n=0 awaited n=1 awaited"


@pytest.mark.once
@pytest.mark.parametrize("lists", ["immediate", "regular"])
async def test_a_failed_assertion_raises(lists):
    script = """if True:
        import asyncio, aioze
        OPENCL = '''
        void __assert_fail(constant char *, constant char *, int, constant char *);
        kernel void k(int n) { if (n > 1) __assert_fail("n <= 1", "k.cl", __LINE__, "k"); }'''
        CUDA = 'extern "C" __global__ void k(int n) { assert(n <= 1); }'

        async def main():
            async with aioze.open_device() as device:
                spirv = device.info.has("spirv")
                source, language = (OPENCL, "opencl") if spirv else (CUDA, "cuda")
                module = await device.compile(source, language=language)
                print(await device.launch(module["k"], 64, 1))
                try:
                    await device.launch(module["k"], 64, 2)
                except aioze.DeviceLostError as error:
                    print(device.stats().lost, not spirv or "`n <= 1` failed" in str(error))
        asyncio.run(main())
    """
    # The legacy shape's API has no call that describes an error.
    done = run_python("-c", script, AIOZE_CPU_SHAPE="host", AIOZE_LISTS=lists)
    assert (done.returncode, done.stdout.split()) == (0, ["None", "True", "True"]), done.stderr
    assert "`n <= 1` failed" in done.stderr
