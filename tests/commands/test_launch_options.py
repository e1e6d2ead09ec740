"""Offsets, cooperative launches, constants, stored pointers, caches and oversized buffers."""

import gc
import signal
import threading

import numpy as np
import pytest
from support import Gate, run_python, run_script, turns, until

import aioze
from aioze._commands.launch import plan_launch, plan_special_launch
from aioze._graphs.calls import _is_encodable
from aioze._programs import build

pytestmark = pytest.mark.asyncio

SPECIALIZED = """
int __attribute__((overloadable)) __spirv_SpecConstant(int id, int fallback);
float __attribute__((overloadable)) __spirv_SpecConstant(int id, float fallback);
kernel void push(global long *x) { x[0] = x[0] * 10 + __spirv_SpecConstant(1, 9); }
kernel void real(global float *x) { x[0] = __spirv_SpecConstant(2, 0.5f); }
"""
FOLLOW = """
kernel void follow(global const ulong *table) {
    size_t i = get_global_id(0);
    ((global int *)table[0])[i] = ((global int *)table[1])[i] + 1;
}
"""


@pytest.fixture
def builds(monkeypatch):
    """The variants that were built. None starts while `builds.allowed` is clear."""

    class Builds(list):
        allowed = threading.Event()

    def variant(context, program, *options):
        assert built.allowed.wait(15)
        built.append(options)
        return real(context, program, *options)

    built, real = Builds(), build.variant
    built.allowed.set()
    monkeypatch.setattr(build, "variant", variant)
    return built


async def test_an_offset_moves_the_ids_of_that_launch_alone(device, kernels):
    x = await device.zeros(8, np.int32)
    for amount, offset in [(1, 6), (10, None), (100, (2,)), (1000, 0)]:
        device.launch(kernels["add"], 2, x, amount, offset=offset)
    assert (await device.to_host(x)).tolist() == [1010, 1010, 100, 100, 0, 0, 1, 1]


@pytest.mark.parametrize("size", [(4, 2, 2), (4, 1, 1)])
async def test_an_offset_in_three_dimensions(device, size):
    source = """kernel void k(global long *out) {
        if (get_group_id(0) + get_group_id(1) + get_group_id(2)) return;
        if (get_local_id(0) + get_local_id(1) + get_local_id(2)) return;
        for (int d = 0; d < 3; d++) out[d] = get_global_id(d), out[3 + d] = get_global_offset(d);
    }"""
    out = await device.zeros(6, np.int64)
    await device.launch((await device.compile(source))["k"], size, out, offset=(5, 6, 1 << 30))
    assert (await device.to_host(out)).tolist() == [5, 6, 1 << 30] * 2


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"offset": -1}, ValueError, "offset cannot be negative"),
        ({"offset": 1.0}, TypeError, "offset is an int"),
        ({"offset": (1, 1, 1, 1)}, ValueError, "offset has one to three"),
        ({"offset": (1 << 32) - 3}, OverflowError, "32 bits"),
        ({"cooperative": "yes"}, TypeError, "cooperative"),
        ({"cache": "big"}, ValueError, "cache is"),
        ({"cache": []}, ValueError, "cache is"),
        ({"constants": [1]}, TypeError, "constants maps"),
        ({"reaches": [np.zeros(1)]}, TypeError, "reaches takes buffers, not ndarray"),
    ],
)
async def test_bad_options(device, kernels, options, error, text):
    with pytest.raises(error, match=text):
        device.launch(kernels["empty"], 4, **options)
    assert device.stats().pending == 0


async def test_a_launch_of_nothing_builds_nothing(device, kernels, builds):
    await device.launch(kernels["empty"], 0, offset=4, cache="data")
    assert builds == []


async def test_a_cooperative_launch_is_held_to_its_limit(device, kernels):
    add, mirror = kernels["add"], kernels["mirror"]
    if not device.info.has("cooperative_launch"):
        with pytest.raises(aioze.UnsupportedError, match="cooperative_launch"):
            add.max_cooperative_groups(64)
        with pytest.raises(aioze.UnsupportedError, match="cooperative_launch"):
            device.launch(add, 64, None, 1, cooperative=True)
        return
    most = add.max_cooperative_groups(64)
    x = await device.zeros(64 * most, np.int32)
    await device.launch(add, 64 * most, x, 3, group=64, cooperative=True)
    assert (await device.to_host(x) == 3).all()
    for more in ({}, {"cache": "data"}):
        with pytest.raises(ValueError, match=f"at most {most} groups"):
            device.launch(add, (64 * most, 2), x, 1, group=64, cooperative=True, **more)
    local = aioze.Local(256), aioze.Local(50_000)
    assert 1 <= mirror.max_cooperative_groups(64, *local) <= most
    await device.launch(mirror, 64, x, *local, group=64, cooperative=True)
    assert (await device.to_host(x[:64]) == 30303).all()
    with pytest.raises(TypeError, match="2 local pointers"):
        mirror.max_cooperative_groups(64)
    with pytest.raises(ValueError, match="local memory"):
        mirror.max_cooperative_groups(64, aioze.Local(1 << 30), aioze.Local(4))
    for group in (0, 1 << 20):
        with pytest.raises(ValueError, match="group"):
            add.max_cooperative_groups(group)


@pytest.mark.cpu_driver
@pytest.mark.parametrize(
    ("call", "options"),
    [
        ("zeKernelSetCacheConfig", {"cache": "local"}),
        ("zeKernelSetGlobalOffsetExp", {"offset": 1}),
        ("zeKernelSetIndirectAccess", {"reaches": None}),
    ],
)
async def test_an_option_reaches_the_driver_and_its_failure_the_await(
    device, kernels, driver, call, options
):
    if "reaches" in options:
        options = {"reaches": [(await device.zeros(1, np.int32)).readonly()]}
    driver.fail(call)
    await device.launch(kernels["empty"], 1)
    with pytest.raises(aioze.DriverError, match=call):
        await device.launch(kernels["empty"], 1, **options)
    await device.launch(kernels["empty"], 1, **options)


async def test_a_cache_preference_changes_no_result(device, kernels):
    x = await device.zeros(1, np.int64)
    for digit, cache in enumerate(["local", None, "data", "local"], 1):
        device.launch(kernels["push"], 1, x, digit, cache=cache)
    assert (await device.to_host(x))[0] == 1234


@pytest.mark.cpu_driver
@pytest.mark.beyond_pocl
async def test_constants_are_built_once_and_launches_keep_their_order(device, builds):
    module = await device.compile(SPECIALIZED)
    x, y = await device.zeros(1, np.int64), await device.zeros(1, np.float32)
    builds.allowed.clear()
    for constants in [{1: 1}, None, {1: 2, 2: 4}, {1: np.int8(1)}, {2: 4.0, 1: 2}, {}]:
        last = device.launch(module["push"], 1, x, constants=constants)
    await device.launch(module["real"], 1, y)  # Unrelated work does not wait for the builds.
    assert not last.done()
    device.launch(module["real"], 1, y, constants={1: 2, 2: 4})
    builds.allowed.set()
    await last
    await device.launch(module["push"], 1, x, constants={1: 1})
    assert ((await device.to_host(x))[0], (await device.to_host(y))[0]) == (1921291, 4)
    assert len(builds) == 2
    saved = await device.load(await module.native_binary())
    await device.launch(saved["real"], 1, y, constants={2: 8})
    assert (await device.to_host(y))[0] == 8


@pytest.mark.beyond_pocl
async def test_bad_constants(device, kernels):
    if not device.info.has("spirv"):
        with pytest.raises(aioze.UnsupportedError, match="spirv"):
            device.launch(kernels["empty"], 1, constants={1: 1})
        return
    push = (await device.compile(SPECIALIZED))["push"]
    for constants, error, text in [
        ({3: 1}, ValueError, r"its ids are \[1, 2\]"),
        ({1: 1.5}, TypeError, "constant 1"),
        ({1: 1 << 32}, OverflowError, "constant 1"),
    ]:
        with pytest.raises(error, match=text):
            device.launch(push, 1, None, constants=constants)
    stateful = await device.compile(SPECIALIZED + "global int n; kernel void count() { n++; }")
    with pytest.raises(aioze.UnsupportedError, match="global variables"):
        device.launch(stateful["count"], 1, constants={1: 1})


@pytest.mark.cpu_driver
@pytest.mark.parametrize(
    ("result", "error"),
    [
        ("MODULE_BUILD_FAILURE", aioze.BuildError),
        ("OUT_OF_HOST_MEMORY", aioze.OutOfMemoryError),
        ("UNKNOWN", aioze.DriverError),
    ],
)
@pytest.mark.beyond_pocl
async def test_a_failed_build_fails_each_launch_that_waited(device, driver, result, error):
    push = (await device.compile(SPECIALIZED))["push"]
    x, y = await device.zeros(1, np.int64), await device.zeros(1, np.int64)
    driver.fail("zeModuleCreate", result)
    launches = [device.launch(push, 1, each, constants={1: 1}) for each in (x, y)]
    with pytest.raises(aioze.DependencyError):
        await device.to_host(x)
    for launch in launches:
        with pytest.raises(error, match=result) as caught:
            await launch
        assert len(caught.value.__notes__) == 1
    device.fill(x, 0)
    device.launch(push, 1, x, constants={1: 1})
    assert (await device.to_host(x))[0] == 1


@pytest.mark.cpu_driver
@pytest.mark.beyond_pocl
async def test_withdrawing_and_closing_during_a_build(builds):
    async with aioze.open_device() as device:
        push = (await device.compile(SPECIALIZED))["push"]
        x, y = await device.zeros(1, np.int64), await device.zeros(1, np.int64)
        builds.allowed.clear()
        withdrawn = device.launch(push, 1, y, constants={1: 1})
        device.launch(push, 1, x, constants={1: 1})
        result = device.to_host(x)
        assert withdrawn.withdraw()
        await device.fill(y, 0)
        builds.allowed.set()
    assert result.result()[0] == 1
    assert isinstance(withdrawn.exception(), aioze.WithdrawnError)


@pytest.mark.parametrize("kind", ["device", "host", "shared"])
async def test_reached_buffers_are_ordered_and_kept(device, kind):
    follow = (await device.compile(FOLLOW))["follow"]
    dst, src = await device.zeros(4, "i4", kind=kind), await device.zeros(4, "i4", kind=kind)
    table = await device.from_host(np.uint64([dst.address, src.address]))
    gate = Gate(device, src)
    device.fill(src, 41)
    launch = device.launch(follow, 4, table, reaches=iter([dst, src.readonly()]))
    result, in_use = device.to_host(dst), device.stats().bytes_in_use
    src.free()
    await turns()
    assert (launch.done(), device.stats().bytes_in_use) == (False, in_use)
    gate.open()
    assert (await result).tolist() == [42] * 4
    del gate
    gc.collect()
    await until(lambda: device.stats().bytes_in_use < in_use)


async def test_bad_reaches(device, kernels):
    freed = await device.zeros(1, np.int32)
    with pytest.raises(TypeError, match=r"reaches=\[buffer\]"):
        device.launch(kernels["empty"], 1, reaches=freed)
    freed.free()
    with pytest.raises(aioze.ClosedError, match="freed"):
        device.launch(kernels["empty"], 1, reaches=[freed])
    async with aioze.open_device() as other:
        with pytest.raises(ValueError, match="another device"):
            device.launch(kernels["empty"], 1, reaches=[await other.zeros(1, np.int32)])


@pytest.mark.cpu_driver
@pytest.mark.once
async def test_a_discrete_shape_faults_without_reaches_even_after_a_launch_with_it(tmp_path):
    script = f"""if True:
    import asyncio, resource, aioze, numpy as np
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    async def main():
        async with aioze.open_device() as device:
            follow = (await device.compile({FOLLOW!r}))["follow"]
            x = await device.zeros(1, np.int32)
            table = await device.from_host(np.uint64([x.address] * 2))
            await device.launch(follow, 1, table, reaches=[x])
            print((await device.to_host(x))[0], flush=True)
            await device.launch(follow, 1, table)
    asyncio.run(main())
    """
    done = run_python("-c", script, cwd=tmp_path, AIOZE_CPU_SHAPE="discrete")
    assert (done.returncode, done.stdout) == (-signal.SIGSEGV, "1\n")


async def test_which_launches_can_go_into_a_regular_list(device, kernels):
    def encodable(size=1, offset=None, cooperative=False):
        options = offset, {}, (), None, cooperative, None
        return _is_encodable(plan_special_launch(runtime, empty, size, None, (), *options))

    runtime, empty = device._runtime, kernels["empty"]
    printing = (await device.compile('kernel void k(int n) { printf("%d", n); }'))["k"]
    assert _is_encodable(plan_launch(runtime, empty, 1, None, ()))
    assert not _is_encodable(plan_launch(runtime, empty, 0, None, ()))
    assert not _is_encodable(plan_launch(runtime, printing, 1, None, (1,)))
    assert not encodable(offset=(1, 0, 0))
    await device.launch(empty, 1, offset=5)
    assert encodable(offset=(1, 0, 0))
    assert not encodable(0, offset=(1, 0, 0))
    assert not (device.info.has("cooperative_launch") and encodable(cooperative=True))


@pytest.mark.beyond_pocl
async def test_vectors_from_records_and_a_hint_about_padding(device, kernels):
    fields = [("tag", "i1"), ("weight", "f4"), ("count", "i2")]
    record = np.array((1, 0.5, 20), np.dtype(fields, align=True))[()]
    out, vector = await device.zeros(2, np.float32), np.array((1, 2, 3, 4), "f4,f4,f4,f4")
    await device.launch(kernels["by_value"], 1, out, record, vector)
    assert (await device.to_host(out)).tolist() == [21.5, 41]
    with pytest.raises(ValueError, match=r"12 bytes, not 7.*align=True"):
        device.launch(kernels["by_value"], 1, out, np.zeros((), fields), vector)
    with pytest.raises(TypeError, match="takes float32"):
        device.launch(kernels["by_value"], 1, out, record, np.zeros((), "f4,f4,f4,i4"))


@pytest.mark.cpu_driver
@pytest.mark.once
async def test_a_buffer_over_the_limit_gets_a_wide_build_or_a_refusal():
    script = """
    SOURCE = "kernel void poke(global uchar *x, long at, uchar value) { x[at] = value; }"

    async def main():
        async with aioze.open_device() as device:
            at = (4 << 30) + 5
            big = await device.empty(at + 1, np.uint8)
            plain = await device.compile(SOURCE)
            stateful = await device.compile(SOURCE + "global int n;")
            saved = await device.load(await plain.native_binary())
            for value, module in enumerate([plain, plain, stateful, saved], 1):
                device.launch(module["poke"], 1, big, at, value)
                print((await device.to_host(big[at:]))[0], len(module._loaded._builds))
            bare = device._lifetime.context.modules.native_binary(plain._loaded.resident.native)
            try:
                device.launch((await device.load(bare))["poke"], 1, big, np.int64(0), np.uint8(1))
            except aioze.UnsupportedError as error:
                print(str(device.info.max_allocation) in str(error))
    asyncio.run(main())
    """
    printed = run_script(script, AIOZE_CPU_SHAPE="legacy")
    assert printed.splitlines() == ["1 2", "2 2", "3 1", "4 2", "True"]
