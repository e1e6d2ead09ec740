"""Fused functions against their specification, which is the same function on NumPy arrays."""

import re
from collections.abc import Iterable

import ml_dtypes
import numpy as np
import pytest
import pytest_asyncio
import random_fusions
from support import MIB, run_script, turns, until, wait_until

import aioze
from aioze._commands.fusing import Fusions, described
from aioze._fusion.gpu_kernels import Bincount, ElementWise, Reduction, Scan, Top

pytestmark = [pytest.mark.asyncio, pytest.mark.once]

TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 2e-5, "float64": 1e-12}


@pytest_asyncio.fixture(params=["cpu kernels", "gpu kernels"])
async def either_device(request, device):
    """The device, made to generate the kernels for a CPU, or those for a GPU."""
    if request.param == "cpu kernels" and not random_fusions.takes_cpu_kernels(device):
        pytest.skip("a GPU has no room for the long tiles of a CPU's kernels")
    device._runtime.fusions = fusions = Fusions(device._runtime)
    fusions._on_cpu = request.param == "cpu kernels"
    return device


def assert_same(found, expected):
    if isinstance(expected, tuple):
        for at, pair in enumerate(zip(found, expected, strict=True)):
            try:
                assert_same(*pair)
            except AssertionError as error:
                raise AssertionError(f"result {at}: {error}") from None
        return
    expected = np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert found.flags.c_contiguous
    if tolerance := TOLERANCES.get(expected.dtype.name):
        found, expected = found.astype(np.float64), expected.astype(np.float64)
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)
    else:
        np.testing.assert_array_equal(found, expected)


async def check(device, function, *arguments):
    fused = function if hasattr(function, "source") else aioze.fuse(function)
    with np.errstate(all="ignore"):
        expected = fused(*arguments)
    assert_same(await device.apply(fused, *arguments), expected)


def values(shape, dtype=np.float32, seed=0):
    random = np.random.default_rng(seed)
    if np.dtype(dtype).kind in "biu":
        return random.integers(-3, 9, shape).astype(dtype)
    return random.standard_normal(shape).astype(dtype)


def edge_values(dtype):
    if dtype is np.bool_:
        return np.array([False, True])
    if np.dtype(dtype).kind in "iu":
        limits = np.iinfo(dtype)
        small = np.array([-7, -1, 0, 1, 2, 3, 7, 8, 31, 32, 64]).astype(dtype)
        return np.array([limits.min, limits.max, *small], dtype)
    return np.array([-np.inf, -7.5, -1, -0.0, 0, 0.3, 1, 2.5, 9, np.inf, np.nan], dtype)


def select_by_index(x, results):
    """`results[x]` for each element. One kernel then tests them all, which spares many builds."""
    chosen = results[0]
    for at, result in enumerate(results):
        chosen = np.where(x == at, result.astype(chosen.dtype), chosen)
    return chosen


# The ufuncs that each kind of dtype has.
ANY = "add multiply maximum minimum equal less greater_equal logical_and logical_xor absolute"
NUMBERS = f"{ANY} subtract negative floor_divide remainder fmod sign square"
BITS = "bitwise_and bitwise_or bitwise_xor invert"
FLOATS = (
    f"{NUMBERS} divide power sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh "
    "tanh arcsin arccos arctan arcsinh arccosh arctanh arctan2 hypot floor ceil trunc rint isnan "
    "isinf isfinite signbit fmin fmax copysign logaddexp reciprocal deg2rad rad2deg"
)


@pytest.mark.parametrize(
    ("dtype", "names"),
    [
        (np.bool_, f"{ANY} {BITS}"),
        *(
            (each, f"{NUMBERS} {BITS} left_shift right_shift")
            for each in (np.int8, np.uint16, np.int32, np.uint64, np.int64)
        ),
        *((each, FLOATS) for each in (np.float16, np.float32, np.float64)),
        (ml_dtypes.bfloat16, "add multiply subtract divide less sqrt exp tanh absolute"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
async def test_ufuncs_at_their_edges(device, dtype, names):
    ufuncs = [getattr(np, name) for name in names.split()]

    def function(which, a, b):
        return select_by_index(which, [ufunc(*(a, b)[: ufunc.nin]) for ufunc in ufuncs])

    edges = edge_values(dtype)
    which = np.arange(len(ufuncs)).reshape(-1, 1, 1)
    with np.errstate(all="ignore"):
        expected = function(which, edges[:, None], edges)
    found = await device.apply(aioze.fuse(function), which, edges[:, None], edges)
    assert_same(tuple(found), tuple(expected))


async def test_numbers_adapt_to_arrays_and_are_new_in_each_call(device):
    traces = []

    @aioze.fuse
    def function(x, n, f, strong):
        traces.append(x.dtype)
        return (x + n) ** 2, x > f, x != n * 100, (x * strong) / x.size, np.clip(x, -n, 50 * n)

    for n, f, size in (3, 2.5, 10), (200, -1.0, 300), (0, float("nan"), 1), (1, 1e300, 0):
        await check(device, function, values(size, np.uint8), n, f, np.float32(f % 7))
    assert len(traces) == 4 + 1  # four plain calls, and one trace
    assert len(device._runtime.fusions._modules) == 1
    with pytest.raises(OverflowError, match="300"):
        device.apply(function, values(4, np.uint8), 300, 0.0, np.float32(1))


async def test_conversions_and_mixed_types(device):
    def function(a, u, x):
        wide = x.astype(np.float64) + 2.0**-40
        return a < u, u >= a, (x * 20).astype(np.int8), x.astype(bool), wide.astype(np.float16)

    x = np.float32([0, 1 + 2**-11, -1.9, 3.99])
    await check(device, function, edge_values(np.int64)[:, None], edge_values(np.uint64), x)


async def test_floats_become_integers_after_a_branch(device):
    def function(x):
        return (x % 9.0).astype(np.int32), (np.sign(x) * x).astype(np.uint64)

    await check(device, function, np.float32([-7.5, 0, 20.25, 2.0**63, 1.5 * 2.0**63] * 9))


@pytest.mark.parametrize(
    ("branching", "dtype"),
    [
        (np.sign, np.float32),
        (lambda x: x % 2.5, np.float32),
        (lambda x: x // 2.5, np.float64),
        (lambda x: np.logaddexp(x, 1), np.float32),
        (lambda x: x % (x + 1), np.int64),
    ],
)
async def test_math_functions_take_the_result_of_a_branch(either_device, branching, dtype):
    """As single loops, these crash Intel's CPU compiler: all with AVX-512, and some with AVX2."""

    def function(x):
        return np.sin(branching(x)), branching(x).astype(np.int32), np.exp(branching(x)).sum(0)

    await check(either_device, function, values((3, 45), dtype))


async def test_len_gives_each_call_its_own_length_and_builds_once(device):
    function = aioze.fuse(lambda x: x.reshape(len(x), -1) / len(x))
    for rows in 2, 5, 2:
        await check(device, function, values((rows, 3, 4)))
    assert len(device._runtime.fusions._modules) == 1


async def test_an_array_from_outside_is_fixed_when_it_is_traced(device):
    weights = np.float32([1, 2, 3])
    function = aioze.fuse(lambda x: weights * x)
    for _ in range(2):
        assert (await device.apply(function, np.ones(3, np.float32))).tolist() == [1, 2, 3]
        weights[:] = 0


async def test_an_array_that_changes_while_it_is_traced(device):
    def function(x):
        weights = np.zeros(4, np.float32)
        before = x * weights
        weights[0] = 1
        return before + x * weights, np.clip(x.astype(ml_dtypes.bfloat16), 0, 1)

    await check(device, function, values(4))


async def test_planar_pixels_are_one_kernel(device):
    @aioze.fuse
    def planar(pixels, mean, deviation):
        scaled = (pixels.astype(np.float32) - mean) / deviation
        return scaled.astype(np.float16).transpose(0, 3, 1, 2)

    arguments = values((2, 5, 7, 3), np.uint8), values(3), np.float32([1, 2, 3])
    await check(device, planar, *arguments)
    assert planar.source(*arguments).count("kernel void") == 1


async def test_views_of_computed_and_broadcast_arrays(device):
    @aioze.fuse
    def function(a, b, columns):
        total = a + b
        return total.T.reshape(columns, -1)[::-1, None] * 2, total[1:, 0] - total[:-1, -1], a

    for a, b, columns in ((4, 6), (4, 6), 3), ((4, 1), (1, 6), 2), ((1, 6), (2, 1), 12):
        await check(device, function, values(a), values(b, seed=1), columns)


SHAPES = (
    (1, 1, 1),
    (3, 5, 7),
    (2, 300, 3),
    (40, 2, 70),
    (2, 20_011, 2),
    (1, 1, 70_001),
    (1, 9000, 20),
)


@pytest.mark.parametrize("axis", [None, 1, (0, 2)])
async def test_sums_and_spreads(either_device, axis):
    function = aioze.fuse(lambda x: (x.mean(axis), x.std(axis, ddof=1, keepdims=True)))
    for shape in (*SHAPES[1:5], SHAPES[6]):
        x = values(shape) + 3
        expected = tuple(each.astype(np.float32) for each in function(x.astype(np.float64)))
        assert_same(await either_device.apply(function, x), expected)


@pytest.mark.parametrize("axis", [None, 1])
async def test_extremes_and_their_indices(either_device, axis):
    function = aioze.fuse(lambda x: (x.argmax(axis), x.argmin(axis), x.min(axis)))
    for shape in SHAPES:
        x = values(shape, np.int8).astype(np.float32)
        await check(either_device, function, x)
        x.flat[x.size // 3 :: 11] = np.nan
        await check(either_device, function, x)


async def test_integer_reductions_of_empty_and_full_arrays(either_device):
    function = aioze.fuse(lambda x: (x.sum(0), x.prod(), x.any(1), (x > -3).all()))
    for shape in (0, 3), (3, 0), (4, 5), (20_000, 2):
        await check(either_device, function, values(shape, np.int8) | 1)
    with pytest.raises(ValueError, match="empty axis"):
        either_device.apply(aioze.fuse(lambda x: x.max()), values(0))


async def test_every_kind_of_kernel(either_device):
    """`make test-pocl` runs this. It has few shapes, as PoCL builds anew for each group size."""
    launched = set()
    for function, shape in (
        (lambda x: x.T.reshape(-1) * 2, (3, 5)),  # The reshape needs a copy.
        (lambda x: x - x.max(1, keepdims=True), (3, 5)),
        (lambda x: (x - x.min(1, keepdims=True)).cumsum(1), (3, 5)),
        (lambda x: (x - x.sum(1, keepdims=True)).argmax(1), (3, 5)),
        (lambda x: (x.sum(0), x.cumsum(0)), (9, 40)),  # Memory runs across the rows.
        (lambda x: (x.sum(), x.cumsum(), *aioze.top_k(x, 3)), 70_001),  # These have several parts.
        (lambda x: (aioze.bincount(x, 6), aioze.bincount(x, 5000)), 100),
    ):
        fused = aioze.fuse(function)
        await check(either_device, fused, values(shape, np.int32))
        (schedule,) = fused._traces._schedules.values()
        names = {launch.name for launch in schedule.launches}
        launched |= {kernel for kernel, name in schedule.kernel_set.names.items() if name in names}
    for kind in ElementWise, Reduction, Scan, Top, Bincount:
        inlining = {kernel.inlines for kernel in launched if isinstance(kernel, kind)}
        assert inlining == ({False} if kind in (Reduction, Bincount) else {False, True}), kind


async def test_a_softmax_is_one_launch_where_its_rows_fit(either_device):
    @aioze.fuse
    def softmax(x):
        grown = np.exp(x - x.max(-1, keepdims=True))
        return grown / grown.sum(-1, keepdims=True)

    launches = []
    for shape in (9, 1000), (2, 40_000):
        x = values(shape) * 5
        await check(either_device, softmax, x)
        launches.append(len(list(softmax._traces._schedules.values())[-1].launches))
    assert launches[0] == 1 < launches[1]


async def test_a_long_kernel_takes_nothing_past_the_end_of_a_row(either_device):
    def function(a, b):
        y = np.maximum(a, b)
        for _ in range(2):
            y = y[..., ::-1] + y[:1]
        return (np.where(y > 4, y, b).astype(np.int16) + 1).sum()

    await check(
        either_device, function, np.ones((1, 100, 300, 1), bool), values((100, 1, 1), np.float64)
    )


async def test_many_reductions_in_one_kernel_share_their_local_memory():
    function = aioze.fuse(lambda x: sum((x % n).max(1, keepdims=True) for n in range(2, 40)))
    first_kernel = function.source(values((2, 2), np.int64)).split("kernel void")[1]
    assert first_kernel.count("reach >>= 1") == 38 and first_kernel.count("local long") == 2


async def test_the_tiles_of_a_stencil_fit_on_a_thread_s_stack():
    def stencil(x):
        for _ in range(30):
            x = x * x
        return sum(x[at : at - 20] for at in range(20))

    arguments = [described(values(50, np.float64))]
    source = aioze.fuse(stencil)._traces.kernel_set(arguments, on_cpu=True).source
    tiles = re.findall(r"double v\d+\[(\d+)\];", source)
    assert 0 < 8 * sum(map(int, tiles)) <= MIB


async def test_a_sum_loses_nothing_and_repeats(either_device):
    x, total = np.full(1 << 20, 0.1, np.float32), aioze.fuse(np.sum)
    first = await either_device.apply(total, x)
    assert (
        first == await either_device.apply(total, x) == pytest.approx(x.sum(dtype=np.float64), 2e-7)
    )
    x[5] = np.inf
    assert await either_device.apply(total, x) == np.inf


async def test_cumsum(either_device):
    function = aioze.fuse(lambda x: (np.cumsum(x * 2, 1), x.cumsum()))
    for shape in (*SHAPES, (2, 0, 2)):
        await check(either_device, function, values(shape, np.int16))


async def test_top_k(either_device):
    function = aioze.fuse(lambda x: aioze.top_k(-x, 5))
    for shape in (3, 5), (70, 33), (2, 1000), (3, 50_001), (0, 9):
        x = values(shape, np.int8).astype(np.float32)
        await check(either_device, function, x)
        x = values(shape)
        x[:, 1::4001] = np.nan
        await check(either_device, function, x)
    for k in 2, 300:  # These need no other kernels.
        await check(either_device, lambda x, k=k: aioze.top_k(-x, k), values((2, 70_100)).round(1))
    assert len(either_device._runtime.fusions._modules) == 1
    with pytest.raises(ValueError, match="k is 5, and the last axis has 4"):
        either_device.apply(function, values((2, 4)))


async def test_the_plain_top_k_and_bincount():
    top, indices = aioze.top_k(np.array([1, 7, np.nan, 7, -np.inf]), 4)
    np.testing.assert_array_equal(top, [np.nan, 7, 7, 1])
    assert indices.tolist() == [2, 1, 3, 0]
    assert aioze.bincount([[0, 2], [2, -1], [3, 9]], 3).tolist() == [1, 0, 2]


async def test_bincount(either_device):
    function = aioze.fuse(lambda x: (aioze.bincount(x, 6), aioze.bincount(x * 700, 5000)))
    for shape in (0, 1), (3, 5), (300, 301):
        await check(either_device, function, values(shape, np.int32))


@pytest.mark.parametrize("kind", ["device", "host", "shared"])
async def test_buffers_in_any_layout_and_overlapping_the_result(device, kind):
    function, data = aioze.fuse(lambda a, b: a * 2 + b), values((6, 6), np.int32)
    for out, a, b in (
        np.s_[:, :, :],
        np.s_[:, ::-1, :1],
        np.s_[1:, :-1, :1],
        np.s_[::2, 1::2, ::-2],
        np.s_[:0, :0, :1],
    ):
        expected = data.copy()
        expected[out] = function(data[a], data[b])
        with await device.from_host(data, kind=kind) as x:
            assert await device.apply(function, x[a], x[b], out=x[out]) is None
            np.testing.assert_array_equal(await device.to_host(x), expected)
    await check(device, function, data.astype(">i4").T, np.broadcast_to(data[0], (6, 6)))


async def test_apply_keeps_its_place_in_queues_and_graphs(device):
    step, x = aioze.fuse(lambda x: x * 3 + 1), await device.zeros(100, np.int64)
    queue = device.queue(priority="high")
    for target in device, queue, device:  # Not one of them waits for the build.
        target.apply(step, x, out=x)
    assert (await device.to_host(x) == 13).all()
    queue.apply(step, x, out=x)
    graph = device.graph()
    graph.apply(step, x, out=x)
    graph.apply(step, x, out=x)
    total = graph.apply(aioze.fuse(np.sum), x)
    expected = 40
    for _ in range(4):
        await graph.replay()
        expected = step(step(expected))
        assert total.result() == 100 * expected


async def test_temporary_memory_is_taken_in_turns_within_the_limit():
    function, x = aioze.fuse(lambda x: x + 1), values(MIB // 4)
    async with aioze.open_device(memory_limit=3 * MIB) as device:
        for result in await aioze.gather(*(device.apply(function, x) for _ in range(8))):
            assert_same(result, x + 1)
        with pytest.raises(aioze.OutOfMemoryError, match="temporary"):
            await device.apply(function, values(MIB))
        assert device.stats().bytes_in_use == 0


@pytest.mark.cpu_driver
async def test_apply_waits_for_a_freed_buffer_that_the_device_still_uses(driver):
    function, x = aioze.fuse(lambda x: x + 1), values(MIB // 4)
    async with aioze.open_device(memory_limit=3 * MIB) as device:
        await device.apply(function, x)
        with await device.empty(2 * MIB, np.uint8) as other, driver.holding():
            device.fill(other, 1)
            other.free()
            operation = device.apply(function, x)
            await turns(10)
            assert not operation.done()
        assert_same(await operation, x + 1)


@pytest.mark.cpu_driver
async def test_apply_waits_for_the_temporary_memory_of_a_copy(driver):
    function, x = aioze.fuse(lambda x: x + 1), values(MIB // 4)
    async with aioze.open_device(memory_limit=7 * MIB // 2) as device:
        await device.apply(function, x)
        other = await device.zeros(MIB, np.uint8)
        with driver.holding():
            device.memcpy(other[1:], other[:-1])
            await until(lambda: device.stats().bytes_in_use > MIB)
            operation = device.apply(function, x)
            await turns(10)
            assert not operation.done()
        assert_same(await operation, x + 1)


@pytest.mark.cpu_driver
@pytest.mark.parametrize("is_cached", [True, False])
async def test_a_call_behind_a_semaphore_leaves_the_memory_to_the_call_that_signals(is_cached):
    function, x = aioze.fuse(lambda x: x + 1), values(MIB // 16)
    async with aioze.open_device(memory_limit=3 * MIB // 4) as device:
        await device.apply(function, x)
        if not is_cached:
            await device.trim()
        semaphore = await device.semaphore()
        second = device.apply(function, x, after=[device.wait_semaphore(semaphore, 1)])
        first = device.apply(function, x)
        device.signal_semaphore(semaphore, 1, after=[first])
        await until(second.done)
        assert_same((first.result(), second.result()), (x + 1, x + 1))


@pytest.mark.cpu_driver
async def test_calls_that_wait_for_memory_hear_of_a_lost_device(driver):
    function, x = aioze.fuse(lambda x: x + 1), values(MIB // 4)
    async with aioze.open_device(memory_limit=3 * MIB) as device:
        await device.apply(function, x)
        with driver.holding():
            operations = [device.apply(function, x) for _ in range(3)]
            await until(driver.pending)
            driver.hang()
            for operation in operations:
                with pytest.raises(aioze.DeviceLostError):
                    await operation


@pytest.mark.cpu_driver
async def test_a_call_that_waits_for_memory_or_its_build_can_be_withdrawn(driver):
    function, x = aioze.fuse(lambda x: x + 1), values(MIB // 4)
    async with aioze.open_device(memory_limit=3 * MIB) as device:
        unbuilt = device.apply(function, x)
        assert unbuilt.withdraw()
        await device.apply(function, x)
        with driver.holding():
            holder, waiter, last = [device.apply(function, x) for _ in range(3)]
            await until(driver.pending)
            await turns(10)
            assert waiter.withdraw()
        for each in await aioze.gather(holder, last):
            assert_same(each, x + 1)
        for each in unbuilt, waiter:
            with pytest.raises(aioze.WithdrawnError):
                await each
        assert device.stats().bytes_in_use == 0


@pytest.mark.cpu_driver
async def test_cached_temporary_memory_needs_no_turn_of_the_loop(device, driver):
    total = aioze.fuse(np.sum)
    x, out = await device.zeros(1 << 20, np.int64), await device.empty((), np.int64)
    seen = await device.zeros((), np.int64, kind="host")
    shown = seen.numpy()
    await device.apply(total, x, out=out)
    await device.memcpy(seen, out)
    with driver.holding():
        device.fill(x, 3)
        device.apply(total, x, out=out)
        device.memcpy(seen, out)
    wait_until(lambda: shown == 3 << 20)  # This blocks the loop.


@pytest.mark.cpu_driver
async def test_a_call_that_is_withdrawn_behind_another_gives_its_memory_back(device, driver):
    total = aioze.fuse(np.sum)
    x, out = await device.zeros(1 << 20, np.int64), await device.empty((), np.int64)
    ones = np.ones(1 << 20, np.int64)
    device.memcpy(x, ones)
    await device.apply(total, x, out=out)
    in_use = device.stats().bytes_in_use
    with driver.holding():
        device.memcpy(x, ones)
        operation = device.apply(total, x, out=out)
        assert device.stats().bytes_in_use > in_use
        assert operation.withdraw()
        assert device.stats().bytes_in_use == in_use


async def test_a_failed_build_is_the_operation_s_error_and_is_tried_again(device, monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("the compiler broke")

    function, x = aioze.fuse(lambda x: x + 1), values(4)
    with monkeypatch.context() as patch:
        patch.setattr("aioze._programs.build.from_source", refuse)
        with pytest.raises(RuntimeError, match="the compiler broke"):
            await device.apply(function, x)
    await check(device, function, x)


async def test_a_repeated_call_sees_what_has_changed(device):
    scaled, data = aioze.fuse(lambda x, n: x * n), values((4, 4), np.int32)
    shaped = aioze.fuse(lambda x, n: x.reshape(n, -1).T.reshape(4, 4))
    x, out = await device.from_host(data), await device.empty((4, 4), np.int32)
    calls = [(scaled, (), 2), (scaled, (), 3), (scaled, np.s_[::-1], 3)] * 3
    calls += [(shaped, (), n) for n in (2, 2, 2, 8)]
    for function, index, n in calls:
        await device.apply(function, x[index], n, out=out)
        assert_same(await device.to_host(out), function(data[index], n))
    with pytest.raises(TypeError, match="float64"):
        device.apply(scaled, x, 2.0, out=out)
    with pytest.raises(ValueError, match="read-only"):
        device.apply(scaled, x, 2, out=out.readonly())
    x.free()
    with pytest.raises(aioze.ClosedError):
        device.apply(scaled, x, 2, out=out)


async def test_too_many_views_are_refused_before_they_are_all_counted(device):
    def smooth(x):
        for _ in range(40):
            x = x[1:] + x[:-1]
        return x

    with pytest.raises(TypeError, match="so many arrays"):
        device.apply(aioze.fuse(smooth), values(50))


async def test_a_number_does_not_pass_for_a_sequence(device):
    scale = aioze.fuse(lambda x, s: x * (2 if isinstance(s, Iterable) else s))
    assert (await device.apply(scale, np.float32([1, 2]), 3)).tolist() == [3, 6]


async def test_a_refusal_says_what_to_write_instead(device):
    with pytest.raises(TypeError, match=r"value of a number.*test_fusion.py, line"):
        device.apply(aioze.fuse(lambda x: x + np.arange(x.shape[0])), values(4))
    with pytest.raises(TypeError, match=r"use aioze\.bincount"):
        device.apply(aioze.fuse(lambda x: np.bincount(x)), np.arange(4))


@pytest.mark.cpu_driver
async def test_doubles_are_needed_only_where_numpy_would_use_them():
    script = """
        async def main():
            async with aioze.open_device() as device:
                halved = aioze.fuse(lambda x, n: ((x * 0.5).mean() / np.float32(2), n > 0.5))
                mean, above = await device.apply(halved, np.float32([2, 6]), np.int32([0, 1]))
                print(device.info.has("fp64"), mean, above)
                try:
                    device.apply(aioze.fuse(lambda x: x / 255), np.uint8([1]))
                except aioze.UnsupportedError as error:
                    print("float64" in str(error))

        asyncio.run(main())
    """
    assert run_script(script, AIOZE_CPU_SHAPE="alchemist") == "False 1.0 [False  True]\nTrue"


@pytest.mark.unsanitized
async def test_more_than_two_billion_elements(device):
    size = (1 << 31) + 1000
    with await device.zeros(size, np.uint8) as x:
        device.fill(x[-3:], 6)
        device.apply(aioze.fuse(lambda x: x + 1), x, out=x)
        total, index = await device.apply(aioze.fuse(lambda x: (x.sum(), x.argmax())), x)
        assert (total, index) == (size + 18, size - 3)


@pytest.mark.parametrize("seed", range(8))
async def test_random_functions(device, seed):
    await random_fusions.check(device, seed)


def grows_in_place(x):
    x += 1


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: x if x.sum() > 0 else -x, "the truth of an array"),
        (lambda x: x if x.shape[0] > 2 else -x, "the value of a number"),
        (lambda x: x * (x.shape[0] in {3, 4}), "the value of a number"),
        (lambda x: x.sum(x.shape[0] - 4), "the value of a number"),
        (lambda x: x * round(x.size / 3), "the value of a number"),
        (lambda x: round(x.sum()), "use np.round"),
        (lambda x: np.linalg.norm(x), "np.linalg.norm"),
        (lambda x: x.ravel("F"), "order='F'"),
        (lambda x: x.astype(int, casting="safe"), "astype with casting="),
        (lambda x: x @ x, "np.matmul"),
        (lambda x: np.sort(x), "np.sort"),
        (lambda x: x[x > 0], "a mask"),
        (lambda x: x.nonzero(), "nonzero"),
        (lambda x: np.asarray(x), "the values of an array"),
        (lambda x: x.sum(where=True), "np.sum with these arguments"),
        (lambda x: x.astype(np.complex64), "complex64"),
        (grows_in_place, "add in place"),
    ],
)
async def test_what_fusion_cannot_do_is_named_with_its_line(device, function, named):
    with pytest.raises(TypeError, match=named) as caught:
        device.apply(aioze.fuse(function), values(4))
    line = function.__code__.co_firstlineno + (function is grows_in_place)
    assert f"{__file__}, line {line}" in str(caught.value)


async def test_what_is_left_over_from_an_earlier_call_is_refused(device):
    kept = []
    aioze.fuse(lambda x, *numbers: kept.extend((x, x.size, *numbers)) or x).source(
        values(4), 2.0, 2
    )
    array, size, scale, rows = kept
    for function in (
        lambda x, _: x + array,
        lambda x, _: array,
        lambda x, _: x * len(array),
        lambda x, _: x * size,
        lambda x, _: x * scale,
        lambda x, offset: x + (offset + scale),
        lambda x, _: x.reshape(rows, -1),
    ):
        with pytest.raises(TypeError, match="left over from an earlier call"):
            device.apply(aioze.fuse(function), values(4), 3.0)


async def test_wrong_functions_and_results_are_named(device):
    with pytest.raises(TypeError, match="not an async one"):
        aioze.fuse(check)
    for function, named in (
        (lambda x: None, "None"),
        (lambda x: (), r"\(\)"),
        (lambda x: [x, x], "list"),
        (lambda x: (x, (x, x)), "tuple"),
        (lambda x: {"x": x}, "dict"),
    ):
        with pytest.raises(TypeError, match=f"one flat tuple of arrays, not {named}"):
            device.apply(aioze.fuse(function), values(4))


async def test_wrong_shapes_and_outs_raise_at_the_call(device):
    add, x = aioze.fuse(np.add), values(4)
    with pytest.raises(ValueError, match="broadcast"):
        device.apply(add, x, values(3))
    with pytest.raises(ValueError, match=r"shape \(5,\)"):
        device.apply(add, x, x, out=values(5))
    with pytest.raises(TypeError, match="float64"):
        device.apply(add, x, x, out=values(4, np.float64))
    with pytest.raises(ValueError, match="out has 2"):
        device.apply(add, x, x, out=(x, x))
    with pytest.raises(TypeError, match="not str"):
        device.apply(add, x, "1")
    assert device.stats().pending == 0
