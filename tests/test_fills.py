from fractions import Fraction

import numpy as np
import pytest

pytestmark = pytest.mark.asyncio

VALUES = [
    ("?", True),
    ("u1", 200),
    ("i2", -2),
    (">i4", 0x01020304),
    ("f2", 1.5),
    ("f4", -0.0),
    ("f8", np.pi),
    ("c16", 1 - 2j),
    ("M8[s]", np.datetime64("2020-02-29")),
    ("S3", b"abc"),
    ("U5", "héllo"),
    ("f4,f4,f4", (1, 2, 3)),
    ([("row", "u1", 256)], (np.arange(256),)),
]


@pytest.mark.parametrize("kind", ["device", "host", "shared"])
@pytest.mark.parametrize(("dtype", "value"), VALUES, ids=[str(dtype) for dtype, _ in VALUES])
async def test_any_dtype(device, kind, dtype, value):
    for size in (3, 1_200_000 // np.dtype(dtype).itemsize):
        model = np.zeros(size + 2, dtype)
        x = await device.zeros(size + 2, dtype, kind=kind)
        model[1:-1] = np.array(value, dtype)
        await device.fill(x[1:-1], value)
        assert (await device.to_host(x)).tobytes() == model.tobytes()


async def test_a_pattern_at_an_unaligned_address(device):
    raw = await device.zeros(4002, np.uint8)
    await device.fill(raw[1:-1].view(np.uint32), 0x04030201)
    assert (await device.to_host(raw)).tolist() == [0, *[1, 2, 3, 4] * 1000, 0]


async def test_a_long_run_of_pattern_fills(device):
    """The CPU driver refuses a list that takes a thousand patterns without a synchronize."""
    x = await device.empty(100_000, np.int64)
    for value in range(1, 3001):
        device.fill(x, value)
    assert (await device.to_host(x) == 3000).all()


@pytest.mark.parametrize(
    ("dtype", "value", "error"),
    [
        ("u1", 256, OverflowError),
        ("u1", np.int64(-1), OverflowError),
        ("f4", 1e300, OverflowError),
        ("i4", 1.5, TypeError),
        ("i4", Fraction(3, 2), TypeError),
        ("i4", np.float32("nan"), TypeError),
        ("f4", 1j, TypeError),
        ("f4", "1", TypeError),
        ("f4", None, TypeError),
        ("f4", [1, 2], ValueError),
        ("S2", b"abc", ValueError),
    ],
)
async def test_a_value_that_does_not_fit_is_refused(device, dtype, value, error):
    x = await device.empty(4, dtype)
    with pytest.raises(error):
        device.fill(x, value)
    assert device.stats().pending == 0


@pytest.mark.once
@pytest.mark.parametrize(
    ("dtype", "value", "error", "text"),
    [
        ("i4", object(), TypeError, "int32 with object"),
        ("f4", range(10**10), ValueError, "one value"),
        ("S4", 2**40, TypeError, "with int"),
        ("i2,i2", 1.5, TypeError, "not a whole number"),
        ("i2,i2", (1, 2.5), TypeError, "not a whole number"),
        ("i2,S2", (1, b"abc"), ValueError, "does not fit"),
    ],
)
async def test_no_value_is_cut_to_fit(device, dtype, value, error, text):
    with pytest.raises(error, match=text):
        device.fill(await device.empty(1, dtype), value)
