"""Plain launches: their sizes, their groups and their arguments."""

import asyncio
import gc
import itertools

import numpy as np
import pytest
from support import KERNELS, Gate, run_script

import aioze

pytestmark = pytest.mark.asyncio

RECORD = np.dtype([("tag", "i1"), ("weight", "f4"), ("count", "i2")], align=True)


@pytest.mark.parametrize("size", [1, 7, 256, 1000, 3 * 17 * 1024])
async def test_exactly_size_work_items_run(device, kernels, size):
    x = await device.zeros(size + 300, np.int32)
    await device.launch(kernels["add"], size, x, 1)
    assert (await device.to_host(x)).tolist() == [1] * size + [0] * 300


@pytest.mark.parametrize(
    ("size", "group"), [((12,), (4,)), ((6, 4), (3, 2)), ((4, 6, 10), (2, 3, 5)), ((2, 1, 3), 1)]
)
async def test_every_work_item_function(device, kernels, size, group):
    whole, local = (np.array([*np.ravel(each), 1, 1][:3]) for each in (size, group))
    out = await device.empty((whole.prod(), 23), np.int32)
    await device.launch(kernels["work_items"], size, out, group=group)
    expected = []
    for i, reverse in enumerate(itertools.product(*map(range, whole[::-1]))):
        at = np.array(reverse[::-1])
        columns = [at, at % local, at // local, whole, local, whole // local, 0 * at]
        expected.append([*np.transpose(columns).ravel(), len(size), [2, 3, 5, 7][i % 4]])
    assert np.array_equal(await device.to_host(out), expected)


async def test_a_tall_launch_gets_groups_that_fit_the_grid(device, kernels):
    await device.launch(kernels["empty"], (4, 1 << 20))
    assert device.stats().pending == 0


async def test_local_memory(device, kernels):
    data = np.arange(96, dtype=np.int32)
    x = await device.from_host(data)
    await device.launch(
        kernels["mirror"], 96, x, aioze.Local(48 * 4), aioze.Local(50_000), group=48
    )
    assert np.array_equal(await device.to_host(x), 10101 * data.reshape(2, 48)[:, ::-1].ravel())
    with pytest.raises(ValueError, match="local memory"):
        device.launch(kernels["mirror"], 96, x, aioze.Local(1 << 20), aioze.Local(4))
    with pytest.raises(TypeError, match=r"first.*aioze\.Local"):
        device.launch(kernels["mirror"], 96, x, x, aioze.Local(4))
    with pytest.raises(ValueError, match="positive"):
        aioze.Local(0)


async def test_a_required_group_size(device, kernels):
    out = await device.zeros(1, np.int32)
    await device.launch(kernels["fixed_group"], (8, 4), out)
    assert (await device.to_host(out))[0] == 42
    with pytest.raises(ValueError, match=r"requires the group \(4, 2, 1\)"):
        device.launch(kernels["fixed_group"], (8, 4), out, group=(8, 1))


async def test_a_size_that_allows_only_tiny_groups_warns_once(device, kernels):
    with pytest.warns(RuntimeWarning, match="10007") as caught:
        await aioze.gather(*[device.launch(kernels["empty"], n) for n in (10007, 10009, 10007)])
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("size", "group", "error"),
    [
        (-1, None, ValueError),
        (8.0, None, TypeError),
        ((8.0, 1), None, TypeError),
        ((1, 1, 1, 1), None, ValueError),
        ((), None, ValueError),
        (10, 4, ValueError),
        (8, 0, ValueError),
        (1 << 20, 1 << 20, ValueError),
        (1 << 62, None, ValueError),
    ],
)
async def test_bad_sizes(device, kernels, size, group, error):
    await aioze.gather(device.launch(kernels["empty"], 8), device.launch(kernels["empty"], (8, 1)))
    with pytest.raises(error):
        device.launch(kernels["empty"], size, group=group)


async def test_numbers_convert_by_value(device, kernels):
    out, real = await device.zeros(8, np.int64), await device.zeros(1, np.float32)
    extremes = [-128, 255, -(2**15), 2**16 - 1, -(2**31), 2**32 - 1, -(2**63), 2**63 - 1]
    mixed = [np.int64(-1), True, np.uint8(3), np.bool_(1), np.int8(5), np.uint64(6), 7, np.int16(8)]
    for numbers, x in [(extremes, 0.1), (mixed, np.float64(2.5)), (extremes, 3)]:
        await device.launch(kernels["scalars"], 1, out, real, *numbers, x)
        assert (await device.to_host(out)).tolist() == numbers
        assert (await device.to_host(real))[0] == np.float32(x)


@pytest.mark.parametrize(
    ("index", "value", "error", "text"),
    [
        (0, 128, OverflowError, r"\(char a\) of scalars: 128"),
        (1, -1, OverflowError, "uchar b"),
        (4, np.int64(2**31), OverflowError, "int e"),
        (5, -1, OverflowError, "uint f"),
        (7, 2**64, OverflowError, "ulong h"),
        (8, 1e39, OverflowError, "float x"),
        (4, 1.0, TypeError, "int e.*an integer, not float"),
        (4, np.float32(1), TypeError, "int e"),
        (4, None, TypeError, "int e"),
        (8, "1", TypeError, "float x"),
        (8, 1j, TypeError, "float x"),
    ],
)
async def test_a_bad_number_names_its_parameter(device, kernels, index, value, error, text):
    numbers = [0] * 9
    numbers[index] = value
    with pytest.raises(error, match=text):
        device.launch(kernels["scalars"], 1, None, None, *numbers)


async def test_pointers(device, kernels):
    out = await device.zeros(6, np.int32)
    await device.launch(kernels["pointers"], 1, out, *[None] * 6)
    assert (await device.to_host(out)).tolist() == [0, -1, -1, -1, -1, -1]
    arrays = [
        np.zeros(1, np.complex64),
        np.array([0x0107], np.int16),
        np.array([(0, 0, 0), (0, 0, 11)], RECORD),
        np.arange(8, dtype=np.float32),
        np.array([0, 0, 13], np.int32),
        np.array([17], np.uint32),
    ]
    await device.launch(kernels["pointers"], 1, out, *[await device.from_host(a) for a in arrays])
    assert (await device.to_host(out)).tolist() == [1, 7, 11, 6, 13, 17]


async def test_structs_and_vectors_by_value(device, kernels):
    out, record = await device.zeros(2, np.float32), np.array((1, 0.5, 20), RECORD)
    vector = np.array([1, 2, 3, 4], np.float32)
    await device.launch(kernels["by_value"], 1, out, record, vector)
    assert (await device.to_host(out)).tolist() == [21.5, 41]
    with pytest.raises(ValueError, match="16 bytes, not 8"):
        device.launch(kernels["by_value"], 1, out, record, vector[:2])


async def test_a_bad_buffer_names_its_parameter(device, kernels):
    x, freed = await device.zeros(8, np.float32), await device.zeros(8, np.float32)
    freed.free()
    async with aioze.open_device() as other:
        for value, error, text in [
            (x.view(np.int32), TypeError, "takes float32, not int32"),
            (x.view(">f4"), TypeError, "native byte order"),
            (x[::2], ValueError, "C-contiguous"),
            (x.view("u1")[1:5].view("f4"), ValueError, "multiple of 4"),
            (np.zeros(8, np.float32), TypeError, "from_host"),
            (0, TypeError, "Buffer or None"),
            (freed, aioze.ClosedError, "freed"),
            (await other.zeros(8, np.float32), ValueError, "another device"),
        ]:
            with pytest.raises(error, match=rf"argument 1 \(float\* y\) of scale.*{text}"):
                device.launch(kernels["scale"], 4, x, value, 1.0)
        with pytest.raises(ValueError, match="built for another device"):
            other.launch(kernels["empty"], 1)
    with pytest.raises(TypeError, match="takes int32, not uint32"):
        device.launch(kernels["add"], 4, x.view(np.uint32), 1)
    with pytest.raises(ValueError, match=r"vectors.*multiple of 16"):
        device.launch(kernels["pointers"], 1, None, None, None, None, x[1:], None, None)
    with pytest.raises(TypeError, match=r"scale\(x, y, a\) takes 3 arguments, not 1"):
        device.launch(kernels["scale"], 4, x)
    with pytest.raises(TypeError, match="takes a Kernel"):
        device.launch(kernels, 4)
    assert device.stats().pending == 0


async def test_many_tasks_launch_one_kernel_with_their_own_arguments(device, kernels):
    # https://github.com/oneapi-src/level-zero/issues/21
    async def work(n):
        x = await device.zeros(64, np.int32)
        await device.launch(kernels["add"], 64, x, n, group=1 << n % 7, after=[gate.operation])
        return set((await device.to_host(x)).tolist())

    gate = Gate(device)
    tasks = asyncio.gather(*map(work, range(100)))
    asyncio.get_running_loop().call_soon(gate.open)
    assert await tasks == [{n} for n in range(100)]


async def test_a_launch_keeps_its_kernel_and_buffers(device):
    # https://github.com/IntelPython/dpctl/issues/74
    x, y = await device.from_host(np.ones(8, np.float32)), await device.empty(8, np.float32)
    gate = Gate(device, y)
    device.launch((await device.compile(KERNELS))["scale"], 8, x, y, 3.0)
    del x
    gc.collect()
    await device.zeros(8, np.float32)
    gate.open()
    assert (await device.to_host(y) == 3).all()


@pytest.mark.once
async def test_printf():
    script = r"""
        async def main():
            async with aioze.open_device() as device:
                module = await device.compile('kernel void k(int n) { printf("n=%d\\n", n); }')
                await device.launch(module["k"], 1, 7)
        asyncio.run(main())
    """
    assert run_script(script) == "n=7"
