"""A parameter takes what its declaration says, and no difference in layout is silent."""

import hashlib
import json
import warnings
from dataclasses import replace

import numpy as np
import pytest

import aioze
from aioze._programs import arguments, declared, saved
from aioze._programs.signature import Declared

pytestmark = [pytest.mark.once, pytest.mark.asyncio]

SOURCE = """
typedef float real;
typedef float3 place;
typedef struct { int id; float2 at; double weight; } mark;
struct pair { float low, high; };
typedef struct { float scale; union { int whole; float part; } amount; } tagged;

kernel void anything(global void *x) { ((global short *)x)[1] = 0; }
kernel void as_floats(global struct pair *p) { ((global float *)p)[get_global_id(0)] += 1; }
kernel void as_bits(global real *x) { ((global uint *)x)[get_global_id(0)] &= 0x7fffffff; }
kernel void unused(global real *x, global tagged *t) {}
kernel void marks(global float *out, global const mark *m) { out[0] = m[1].at.y; }
kernel void one_mark(global float *out, mark m) { out[0] = m.at.y; }
kernel void places(global float *out, global const place *p) { out[0] = p[1].x; }
kernel void pixels(global uchar3 *p) { p[0].y = 9; }
kernel void swap(global double2 *z, float2 add) { z[0] = z[0].yx + convert_double2(add); }
kernel void turn(global int4 *v) { v[1] = v[1].yzwx; }
"""
PLAIN = SOURCE.replace("union { int whole; float part; }", "int")
FIELDS = {"names": ["id", "at", "weight"], "formats": ["i4", "2f4", "f8"]}
MARK = np.dtype(FIELDS | {"offsets": [0, 8, 16]})


@pytest.fixture(autouse=True)
def warnings_are_errors():
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        yield


async def run(device, kernel, *args, size=1):
    """Launch with a buffer for each array that has a dimension, and return the first's content."""
    args = [await device.from_host(x) if np.ndim(x) else x for x in args]
    await device.launch(kernel, size, *args)
    return await device.to_host(args[0])


def out():
    return np.zeros(1, np.float32)


async def test_a_cast_does_not_change_a_pointers_type(device):
    module = await device.compile(SOURCE)
    assert (await run(device, module["anything"], np.float32([1, 1]))).tolist() == [0, 1]
    pairs = np.array([(1, 2)], "f4,f4")
    assert (await run(device, module["as_floats"], pairs, size=2)).tolist() == [(2, 3)]
    assert (await run(device, module["as_bits"], np.float32([-4]))).tolist() == [4]
    await run(device, module["unused"], out(), np.zeros(1, "f4,f4"))
    await run(device, module["unused"], out(), np.zeros(1, "f4,i4"))


async def test_a_typedef_is_seen_through_from_every_kind_of_build(device):
    built, cached = [await device.compile(PLAIN) for _ in range(2)]
    linked = await device.link(await device.compile("int f() { return 1; }", partial=True), built)
    for module in (built, cached, linked, await device.load(await built.native_binary())):
        for name, more in [("as_bits", ()), ("unused", (None,))]:
            with pytest.warns(RuntimeWarning, match=r"real\* x.*float64"):
                await run(device, module[name], np.float64([1]), *more)


@pytest.mark.parametrize(
    ("dtype", "text"),
    [
        (np.dtype(FIELDS, align=True), "'at' at byte 4.*float32 at 8"),
        (np.dtype("i4,f4,f4,f8", align=True), "'f1' at byte 4"),
        (np.dtype(FIELDS), "20 bytes.*24 bytes"),
        (np.dtype("i4,i4,f8,f4,f4"), "'f2' at byte 8"),
        (np.dtype("f2"), "float16"),
    ],
)
async def test_a_struct_of_another_layout_gets_a_warning(device, dtype, text):
    module = await device.compile(PLAIN)
    with pytest.warns(RuntimeWarning, match=text) as caught:
        await run(device, module["marks"], out(), np.zeros(32, dtype))
    assert caught[0].filename == __file__
    if dtype.itemsize == MARK.itemsize:
        with pytest.warns(RuntimeWarning, match=text):
            await run(device, module["one_mark"], out(), np.zeros((), dtype))


async def test_a_struct_of_the_same_layout_gets_no_warning(device):
    module, marks = await device.compile(PLAIN), np.zeros(2, MARK)
    marks["at"][1] = 5, 6
    views = [marks.view(each) for each in (MARK, "u1", "f4", "i4,i4,f4,f4,f8", "i4,V4,c8,f8")]
    for view in views:
        assert await run(device, module["marks"], out(), view) == 6
    assert await run(device, module["one_mark"], out(), marks[1]) == 6


async def test_vectors_of_three_need_their_padding(device):
    module = await device.compile(PLAIN)
    for shape in [(4, 3), (15,)]:
        with pytest.warns(RuntimeWarning, match="12 bytes apart.*16"):
            await run(device, module["places"], out(), np.zeros(shape, "f4"))
    with pytest.warns(RuntimeWarning, match="3 bytes apart.*4"):
        await run(device, module["pixels"], np.zeros((2, 2, 3), "u1"))
    with pytest.raises(TypeError, match=r"has 3 bytes.*has 4 bytes"):
        await run(device, module["pixels"], np.zeros(4, "u1,u1,u1"))
    numbers = np.arange(12, dtype="f4")
    for padded in (numbers, numbers.reshape(3, 4), numbers.view("f4,f4,f4,f4")):
        assert await run(device, module["places"], out(), padded) == 4


async def test_complex_numbers_and_records_fit_vectors_of_the_same_bytes(device):
    module = await device.compile(PLAIN)
    for add in (np.complex64(10 + 20j), 10 + 20j):
        assert await run(device, module["swap"], np.complex128([1 + 2j]), add) == 12 + 21j
    rows = np.arange(8, dtype="i4").view("i4,i4,u4,i4").astype("i4,i4,i4,i4")
    assert (await run(device, module["turn"], rows))[1].tolist() == (5, 6, 7, 4)
    for kernel, args in [
        ("swap", (np.complex64([1, 2]), 0j)),
        ("swap", (np.complex128([1]), np.complex128(1))),
        ("turn", (np.zeros(2, "i4,i4,i4,f4"),)),
        ("turn", (np.zeros(4, "i4,i4"),)),
    ]:
        with pytest.raises(TypeError, match="takes"):
            await run(device, module[kernel], *args)
    with pytest.raises(OverflowError, match="complex64"):
        await run(device, module["swap"], np.complex128([1]), 1e300j)


async def test_a_struct_that_is_only_declared_takes_anything(device):
    module = await device.compile("struct s; kernel void k(global struct s *x) { x = 0; }")
    await run(device, module["k"], np.zeros(1, "f4,i8"))


async def test_what_aioze_cannot_fill_is_refused_at_the_launch(device):
    kinds = ["read_only image2d_array_t", "write_only image1d_buffer_t"]
    kinds += ["read_only pipe int", "queue_t"] * device.info.has("spirv")
    source = "".join(f"kernel void k{at}({kind} x) {{}}" for at, kind in enumerate(kinds))
    module = await device.compile(f"{source} kernel void fine(global float *x) {{ *x = 1; }}")
    for at in range(len(kinds)):
        for argument in (await device.zeros(4, "f4"), None, 0, np.int64(0)):
            with pytest.raises(aioze.UnsupportedError, match=f"argument 0 .*of k{at} cannot be"):
                device.launch(module[f"k{at}"], 1, argument)
    assert await run(device, module["fine"], out()) == 1


async def test_a_mask_is_not_dropped_in_silence(device):
    hidden = np.ma.masked_less(np.int32([1, -1]), 0)
    with pytest.warns(RuntimeWarning, match="has a mask") as caught:
        x = await device.from_host(hidden)
    assert len(caught) == 1 and (await device.to_host(x)).tolist() == [1, -1]
    with pytest.warns(RuntimeWarning, match="has a mask"):
        await device.memcpy(x, hidden)
    await device.memcpy(x, np.ma.array(np.int32([1, 2])))


async def test_a_binary_that_was_saved_without_types_loads(device):
    binary = await (await device.compile(PLAIN)).native_binary()
    native, separator, rest = binary.rpartition(saved._SEPARATOR)
    _, units, *flags = json.loads(rest[64:])
    text = json.dumps([1, [unit[:3] for unit in units], *flags]).encode()
    old = native + separator + hashlib.sha256(native + text).hexdigest().encode() + text
    assert await run(device, (await device.load(old))["as_bits"], np.float32([-4])) == 4


async def test_the_layouts_in_ptx_are_read_from_constants():
    def probe(number, fields, values):
        record = np.zeros(1, np.dtype(fields, align=True))
        for name, value in zip(record.dtype.names, values, strict=True):
            record[name] = value
        data = record.tobytes()
        numbers = ", ".join(map(str, data.rstrip(b"\0")))
        return f".const .align 8 .b8 aioze_type_{number}_[{len(data)}] = {{{numbers}}};\n"

    text = probe(0, "i2,i2,f4,f8,i1", (-3, 0, -3, -3, -3)) + probe(1, "f8,i1", (-3, -3))
    text += probe(2, "f8,i1,i1", (-3, 0, 0))
    text += ".const .align 8 .u64 aioze_type_3_[3] = {0, 253, 0};\n"
    names = ["mixed", "real", "cut", "pointing"]
    assert declared.read(text.encode(), names, unions=False) == {
        "mixed": Declared("h-..f---d-------", 8, ""),
        "real": Declared("d-------", 8, "d"),
        "cut": Declared("?" * 8, 8, ""),
        "pointing": Declared("?" * 16, 8, ""),
    }
    assert declared.read(text.encode(), names, unions=True)["mixed"] == Declared("?" * 16, 8, "")


@pytest.mark.cpu_driver
async def test_a_small_card_addresses_4_gib_like_any_other(device):
    def limit(largest, total, **facts):
        sizes = {"max_allocation": largest << 30, "total_memory": total << 30}
        return arguments.narrow_limit(replace(device.info._hardware, **sizes, **facts))

    limits = [limit(2, 2), limit(4, 4), limit(3, 16), limit(48, 48)]
    assert limits == [4 << 30, 4 << 30, 3 << 30, None]
    assert limit(2, 2, spirv_version=(0, 0)) is None
