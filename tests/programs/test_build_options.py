"""The standard and the options reach every stage of a build, and its warnings can be read."""

import re
import uuid

import numpy as np
import pytest

import aioze

pytestmark = [pytest.mark.once, pytest.mark.asyncio]

EXACT = "-cl-fp32-correctly-rounded-divide-sqrt"
COUNT = "void count(global atomic_int *n) { atomic_fetch_add(n, 2); }"
CALLER = "void count(global atomic_int *); kernel void k(global atomic_int *n) { count(n); }"
OLD = """kernel void k(global int *x) {
    int six = 6, *any = &six;
    private int *own = any;
    atomic_add(x, *own);
}"""


async def result_of(device, module, size=1):
    """Launch the kernel `k` on one int that starts as 0, and return that int."""
    x = await device.zeros(1, np.int32)
    await device.launch(module["k"], size, x)
    return (await device.to_host(x))[0]


async def test_the_atomics_of_2_0_build_by_every_route(device):
    whole = await device.compile(COUNT + CALLER)
    parts = [await device.compile(each, partial=True) for each in (COUNT, CALLER)]
    modules = [whole, await device.link(*parts), await device.load(await whole.native_binary())]
    modules.append(await device.load(whole._blueprint.units[0].data))
    assert [await result_of(device, module, 8) for module in modules] == [16] * 4


@pytest.mark.cpu_driver
async def test_parts_of_different_standards_link(device):
    old = await device.compile(OLD.replace(" k(", " old("), options=["-cl-std=CL1.2"])
    new = await device.compile(COUNT + CALLER, options=["-cl-std=CL3.0"])
    for modules in [(new,), (old, new), (new, old)]:
        assert await result_of(device, await device.link(*modules), 4) == 8


async def test_old_source_is_told_its_option(device):
    with pytest.raises(aioze.BuildError, match=r"pass options=\['-cl-std=CL1\.2'\]") as caught:
        await device.compile(OLD)
    assert "error" in caught.value.log
    assert await result_of(device, await device.compile(OLD, options=["-cl-std=CL1.2"])) == 6
    for source, options in [(OLD, ["-cl-std=CL2.0"]), (OLD + "nonsense", [])]:
        with pytest.raises(aioze.BuildError) as caught:
            await device.compile(source, options=options)
        assert "CL1.2" not in str(caught.value)


@pytest.mark.cpu_driver
async def test_the_back_end_gets_the_options_of_a_build_and_of_a_link(device):
    """The CPU runtime lists its options in the log of a failed build."""
    source = "int absent(); kernel void k(global int *x) { *x = absent(); }"
    fast = ["-cl-denorms-are-zero", "-cl-unsafe-math-optimizations", "-cl-finite-math-only"]
    fast += ["-cl-fast-relaxed-math"]

    async def listed(build):
        with pytest.raises(aioze.BuildError) as caught:
            await build
        (line,) = re.findall(r"Options used by backend compiler:(.*)", caught.value.log)
        return set(line.split())

    options = [EXACT, "-cl-no-signed-zeros", *fast]
    assert await listed(device.compile(source, options=options)) == {*options, "-cl-std=CL2.0"}
    part = await device.compile(source, options=options, partial=True)
    plain, alike = [await device.compile(COUNT, options=each) for each in ([], fast[:1])]
    assert await listed(device.link(part, plain)) == set()
    assert await listed(device.link(part, alike)) == set(fast[:1])
    assert await listed(device.link(plain, part, options=fast)) == set(fast)


async def test_exact_division_is_exact_after_a_link(device):
    part = "float divide(float a, float b) { return a / b; }"
    caller = """float divide(float, float);
    kernel void k(global float *x) { x += get_global_id(0); *x = divide(7, sqrt(*x)); }"""
    values = np.linspace(0.3, 90, 2048, dtype=np.float32)
    for early, late in [([EXACT], []), ([], [EXACT])]:
        parts = [await device.compile(x, options=early, partial=True) for x in (part, caller)]
        x = await device.from_host(values)
        await device.launch((await device.link(*parts, options=late))["k"], values.size, x)
        assert (await device.to_host(x) == 7 / np.sqrt(values)).all()


async def test_an_inline_function_needs_no_optimizer(device):
    source = "inline int nine() { return 9; } kernel void k(global int *x) { *x = nine(); }"
    assert await result_of(device, await device.compile(source, options=["-cl-opt-disable"])) == 9


async def test_warnings_are_kept(device):
    source = f"#warning mind the gap\nkernel void k() {{}} // {uuid.uuid4()}"
    built, cached = [await device.compile(source) for _ in range(2)]
    partial, clean = await device.compile(source, partial=True), await device.compile(COUNT)
    assert built.log == cached.log and ":1:" in built.log
    for module in (built, partial, await device.link(partial, clean)):
        assert "mind the gap" in module.log
    assert (await device.compile(COUNT + CALLER)).log == ""


@pytest.mark.gpu
async def test_nvidias_own_options_reach_its_assembler(device):
    source = """int five(int n) { return n * n + 5; }
    kernel void k(global volatile int *x) {
        int live[48];
        #pragma unroll
        for (int i = 0; i < 48; i++) live[i] = *x;
        #pragma unroll
        for (int i = 0; i < 48; i++) *x = live[47 - i];
        *x = five(*x);
    }"""
    for options in (["-nv-line-info"], ["-cl-nv-opt-level=0"], ["-cl-nv-maxrregcount=24"]):
        module = await device.compile(source, options=options)
        assert await result_of(device, module) == 5
    assert module["k"].private_memory > (await device.compile(source))["k"].private_memory


async def test_flags_in_one_string_are_never_taken_silently_as_one(device):
    source = "kernel void k() {}"
    with pytest.raises(TypeError, match=r"such as \['-DA=1', '-DB=two words'\]"):
        await device.compile(source, options="-DA=1 '-DB=two words'")
    with pytest.warns(RuntimeWarning, match=r"for several, pass \['-DA=1', '-DB=2'\]"):
        await device.compile(source, options=["-DA=1 -DB=2"])
