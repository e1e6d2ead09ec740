"""`fill`, and the values that it converts or refuses."""

import datetime
from fractions import Fraction
from importlib.util import find_spec

import numpy as np
import pytest
from support import require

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
        ("V2", b"abc", ValueError, "does not fit"),
        ("M8[ns]", np.datetime64("1500-06-01"), OverflowError, "does not fit"),
        ("M8[ns]", "2500-01-01T00:00:00.000000001", OverflowError, "does not fit"),
        ("M8[ns]", datetime.date(9000, 1, 1), OverflowError, "does not fit"),
        ("m8[ns]", np.timedelta64(30_000, "W"), OverflowError, "does not fit"),
        ("m8[us]", datetime.timedelta.max, OverflowError, "does not fit"),
        ("i1,M8[ns]", (1, np.datetime64("2500")), OverflowError, "does not fit"),
        ("i1,i1", np.array((1, 300), "i4,i4")[()], OverflowError, "300"),
        ([("row", "u1", 2)], (np.array([1, 256]),), OverflowError, "256"),
    ],
)
async def test_no_value_is_cut_to_fit(device, dtype, value, error, text):
    with pytest.raises(error, match=text):
        device.fill(await device.empty(1, dtype), value)


@pytest.mark.once
@pytest.mark.parametrize(
    ("dtype", "value", "stored"),
    [
        ("M8[ns]", "2024-05", np.datetime64("2024-05-01")),
        ("M8[ms]", "1969-12-31T23:59:59.5", np.datetime64(-500, "ms")),
        ("M8[D]", datetime.datetime(2024, 5, 6), np.datetime64("2024-05-06")),
        ("m8[s]", datetime.timedelta(minutes=2), np.timedelta64(120, "s")),
        ("m8[h]", 5, np.timedelta64(5, "h")),
        ("M8[s]", "NaT", np.datetime64("NaT", "s")),
        ("M8[ns]", None, np.datetime64("NaT", "ns")),
        ("m8[ms]", "5", np.timedelta64(5, "ms")),
        ("m8[s]", "NaT", np.timedelta64("NaT", "s")),
        ("m8[s]", None, np.timedelta64("NaT", "s")),
    ],
)
async def test_a_time_is_converted_to_the_buffers_unit(device, dtype, value, stored):
    x = await device.empty(1, dtype)
    device.fill(x, value)
    np.testing.assert_equal((await device.to_host(x))[0], stored.astype(dtype))


@pytest.mark.once
@pytest.mark.parametrize(
    ("dtype", "value"), [("M8[D]", "2024-05-06T12"), ("m8[s]", np.timedelta64(1, "ms")), ("?", 2)]
)
async def test_a_value_that_loses_a_part_warns_at_the_call(device, dtype, value):
    x = await device.empty(1, dtype)
    with pytest.warns(RuntimeWarning, match="becomes") as caught:
        device.fill(x, value)
    assert caught[0].filename == __file__
    assert (await device.to_host(x))[0] == np.array(value, dtype)


@pytest.mark.once
@pytest.mark.parametrize(
    ("name", "given", "stored", "refused"),
    [
        ("int4", -8, -8, [8, -9, 1.5]),
        ("uint4", 15, 15, [16, -1]),
        ("bfloat16", 1.001, 1, [1e39, "1"]),
        ("float8_e4m3fn", 450, 448, [500, np.inf]),
        ("float8_e5m2", -np.inf, -np.inf, [1e6]),
        ("float4_e2m1fn", 6.5, 6, [-8, np.nan, np.inf]),
    ],
)
async def test_the_small_types_of_machine_learning(device, name, given, stored, refused):
    require(find_spec("ml_dtypes"), "ml_dtypes")
    import ml_dtypes

    x = await device.empty(3, getattr(ml_dtypes, name))
    device.fill(x, given)
    for value in refused:
        with pytest.raises((OverflowError, TypeError), match=name):
            device.fill(x, value)
    assert (await device.to_host(x)).tolist() == [stored] * 3
