"""`memcpy`, `from_host` and `to_host`, for every layout and kind of memory."""

import array
import mmap
import sys
import weakref

import numpy as np
import pytest
from support import MIB, Gate, require, until

import aioze

pytestmark = pytest.mark.asyncio

KINDS = ["device", "host", "shared"]
RECORD = np.dtype([("tag", "u1"), ("z", "c8"), ("name", "U2"), ("grid", "i2", (2, 2))], align=True)
LAYOUTS = {
    "plain": lambda a: a,
    "strided": lambda a: a[::2, 1::3],
    "columns": lambda a: a[:, 3:-2],
    "transposed": lambda a: a.T,
    "reversed": lambda a: a[::-1, ::-1],
    "fortran": np.asfortranarray,
    "swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "swapped and transposed": lambda a: a.astype(a.dtype.newbyteorder()).T,
    "unaligned": lambda a: np.frombuffer(bytearray(b"x" + a.tobytes()), a.dtype, offset=1),
    "one element": lambda a: a[3, 4, ...],
    "empty": lambda a: a[:0],
}


def noise(shape, dtype=np.int32, seed=0):
    return np.random.default_rng(seed).integers(0, 120, shape).astype(dtype)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(12, 17), (1100, 1301)], ids=["small", "large"])
@pytest.mark.parametrize("layout", LAYOUTS)
async def test_every_host_layout_goes_up_and_down(device, kind, shape, layout):
    source, target = LAYOUTS[layout](noise(shape)), LAYOUTS[layout](noise(shape, seed=1))
    buffer = await device.from_host(source, kind=kind)
    assert (buffer.shape, buffer.dtype, buffer.kind) == (source.shape, np.int32, kind)
    result = await device.to_host(buffer)
    assert result.flags.c_contiguous
    assert np.array_equal(result, source)
    assert await device.memcpy(target, buffer) is None
    assert np.array_equal(target, source)


@pytest.mark.parametrize("nbytes", [1, 4096, 256 * 1024, 256 * 1024 + 1, 2 * MIB + 3, 70 * MIB + 1])
async def test_sizes_around_the_staging_limits(device, nbytes):
    data = np.frombuffer(np.random.default_rng(nbytes).bytes(nbytes), np.uint8)
    assert np.array_equal(await device.to_host(await device.from_host(data)), data)


def random_view(rng, extents, shape):
    """Return an index that picks `shape` out of `extents`, with random steps."""
    index = []
    for extent, n in zip(extents, shape, strict=True):
        step = int(rng.integers(1, max(1, min(3, (extent - 1) // max(n - 1, 1))) + 1))
        span = (n - 1) * step + 1
        start = int(rng.integers(0, extent - span + 1))
        forward = slice(start, start + span, step)
        backward = slice(start + span - 1, start - 1 if start else None, -step)
        index.append(backward if rng.random() < 0.25 else forward)
    return tuple(index)


@pytest.mark.parametrize("seed", range(6))
async def test_random_views_copy_and_fill_like_numpy(device, seed):
    rng = np.random.default_rng(seed)
    extents = [(50,), (9, 300), (6, 8, 12), (4, 3, 5, 90), (700, 900), (40, 64, 130)][seed]
    dtype = np.dtype(["u1", "i2", "f4", "c16", "i4", "i8"][seed])
    models = [noise(extents, dtype, seed + i) for i in range(6)]
    models[1], models[5] = (models[i].astype(dtype.newbyteorder()) for i in (1, 5))
    real = [models[0].copy(), models[1].copy()]
    for model, kind in zip(models[2:], [*KINDS, "device"], strict=True):
        real.append(await device.empty(extents, model.dtype, kind=kind))
        device.memcpy(real[-1], model.copy())
    for _ in range(60):
        shape = [n if rng.random() < 0.4 else int(rng.integers(1, n + 1)) for n in extents]
        to, origin = rng.integers(0, len(real), 2)
        there, here = random_view(rng, extents, shape), random_view(rng, extents, shape)
        if rng.random() < 0.2:
            models[to][there] = value = int(rng.integers(0, 100))
            device.fill(real[to][there], value)
        else:
            models[to][there] = models[origin][here].copy()
            device.memcpy(real[to][there], real[origin][here])
    await device.drain()
    for model, each in zip(models, real, strict=True):
        found = each if isinstance(each, np.ndarray) else await device.to_host(each)
        assert np.array_equal(found, model)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [100, MIB])
async def test_overlapping_copies(device, kind, size):
    model = np.arange(size, dtype=np.int32)
    x = await device.from_host(model, kind=kind)
    for to, origin in [np.s_[1:, :-1], np.s_[:-3, 3:], np.s_[:, ::-1], np.s_[:, :]]:
        model[to] = model[origin]
        await device.memcpy(x[to], x[origin])
    assert np.array_equal(await device.to_host(x), model)


async def test_a_block_lands_inside_a_larger_array(device):
    # https://github.com/inducer/pyopencl/issues/281
    x = await device.zeros((4, 5), np.float32)
    await device.memcpy(x[1:3, 1:4], np.ones((2, 3), np.float32))
    assert np.array_equal(await device.to_host(x), np.pad(np.ones((2, 3)), 1))
    with pytest.raises(ValueError, match=r"shape \(2, 3\) to shape \(1, 2\)"):
        device.memcpy(x[3:5, 3:6], np.ones((2, 3), np.float32))


@pytest.mark.parametrize("count", [5, 30_000])
async def test_records_change_byte_order_field_by_field(device, count):
    records = np.zeros(count, RECORD.newbyteorder())
    records["tag"], records["z"] = 7, np.arange(count) * (1 + 2j)
    records["name"], records["grid"] = "é!", noise((count, 2, 2))
    buffer = await device.from_host(records)
    assert buffer.dtype == RECORD
    assert np.array_equal(await device.to_host(buffer), records)


async def test_a_view_of_some_fields_spares_the_others(device):
    records = np.ones(10, [("a", "i4"), ("b", "i4"), ("c", "i4")])
    some = records[["a", "c"]]
    await device.memcpy(some, await device.zeros(10, some.dtype))
    assert records.tolist() == [(0, 1, 0)] * 10
    await device.fill(some, (5, 6))
    assert records.tolist() == [(5, 1, 6)] * 10


@pytest.mark.parametrize("order", "=>")
async def test_elements_larger_than_a_chunk(device, order):
    data = np.zeros(2, [("samples", f"{order}u4", 600_000)])
    data["samples"] = noise((2, 600_000))
    buffer, back = await device.from_host(data), np.zeros_like(data)
    await device.memcpy(back, buffer)
    assert np.array_equal((await device.to_host(buffer))["samples"], data["samples"])
    assert np.array_equal(back["samples"], data["samples"])


async def test_raw_bytes_match_anything_of_their_length(device):
    data = noise((3, 4), np.float32)
    x = await device.empty((3, 4), np.float32)
    await device.memcpy(x, data.tobytes())
    out, mapped = bytearray(48), mmap.mmap(-1, 48)
    await aioze.gather(device.memcpy(out, x), device.memcpy(mapped, x[::-1]))
    assert out == data.tobytes()
    assert mapped[:] == data[::-1].tobytes()
    mapped.close()  # This raises if aioze still has a view of it.
    with pytest.raises(ValueError, match="47 raw bytes and 48"):
        device.memcpy(x, bytes(47))


async def test_other_objects_with_the_buffer_protocol(device):
    x = await device.from_host(array.array("h", [1, 2, 3]))
    assert x.dtype == np.int16
    out = array.array("h", [0] * 3)
    await device.memcpy(memoryview(out), x[::-1])
    assert out.tolist() == [3, 2, 1]
    assert (await device.to_host(await device.from_host([[1.5], [2.5]]))).tolist() == [[1.5], [2.5]]


@pytest.mark.parametrize("size", [10, MIB])
async def test_memory_mapped_files(device, tmp_path, size):
    data = noise(size)
    data.tofile(tmp_path / "in")
    x = await device.from_host(np.memmap(tmp_path / "in", np.int32, "r"))
    out = np.memmap(tmp_path / "out", np.int32, "w+", shape=size)
    await device.memcpy(out, x)
    out.flush()
    assert np.array_equal(np.fromfile(tmp_path / "out", np.int32), data)


async def test_a_mapped_file_is_not_touched_by_the_submission(device, tmp_path):
    mapped = np.memmap(tmp_path / "file", np.int32, "w+", shape=8)
    inline, off_loop = (device.memcpy(np.empty(8, np.int32), each) for each in (noise(8), mapped))
    assert inline.done()
    assert not off_loop.done()
    await off_loop


@pytest.mark.once
@pytest.mark.unsanitized
async def test_a_copy_over_four_gibibytes(device):
    nbytes = (4 << 30) + 4096
    require(device.info.total_memory > 3 * nbytes, "over 12 GiB of memory")
    data = np.zeros(nbytes, np.uint8)
    marks = [0, (2 << 30) + 1, (4 << 30) - 1, 4 << 30, nbytes - 1]
    data[marks] = 1, 2, 3, 4, 5
    with await device.from_host(data) as x:
        del data
        result = await device.to_host(x)
    assert result[marks].tolist() == [1, 2, 3, 4, 5]
    assert np.count_nonzero(result) == 5


async def test_bad_copies_are_refused_before_anything_is_submitted(device):
    x = await device.zeros(4, np.float32)
    frozen = np.zeros(4, np.float32)
    frozen.flags.writeable = False
    for dst, src, error, text in [
        (x, np.zeros(4), TypeError, "float64 to float32"),
        (x, np.zeros(4, np.int32), TypeError, "does not cast"),
        (x, np.zeros(1, np.float32), ValueError, "does not broadcast"),
        (x, np.zeros((2, 2), np.float32), ValueError, "shape"),
        (x, [0.0] * 4, TypeError, "source must be a Buffer"),
        (None, x, TypeError, "destination must be a Buffer"),
        (x, np.zeros(4, object), TypeError, "Python objects"),
        (frozen, x, ValueError, "read-only"),
        (bytes(16), x, ValueError, "read-only"),
        (x.readonly(), frozen, ValueError, "read-only"),
    ]:
        with pytest.raises(error, match=text):
            device.memcpy(dst, src)
    with pytest.raises(TypeError, match="takes a Buffer"):
        device.to_host(frozen)
    assert device.stats().pending == 0


@pytest.mark.parametrize("size", [16, MIB])
async def test_a_download_is_committed_without_being_awaited(device, size):
    data, out = noise(size) + 1, np.zeros(size, np.int32)
    device.memcpy(out, await device.from_host(data))
    await until(lambda: device.stats().pending == 0)
    assert np.array_equal(out, data)


@pytest.mark.parametrize("size", [16, MIB])
async def test_host_arrays_are_held_until_done_and_no_longer(device, size):
    x = await device.empty(size, np.int32)
    source, target = noise(size), np.empty(size, np.int32)
    before = sys.getrefcount(target)
    gate = Gate(device, x)
    upload, download = device.memcpy(x, source), device.memcpy(target, x)
    alive = weakref.ref(source)
    del source
    assert alive() is not None
    gate.open()
    await download
    assert upload.done()
    assert alive() is None
    assert sys.getrefcount(target) == before


async def test_empty_commands_wait_for_their_dependencies(device, kernels):
    # https://github.com/numba/numba/issues/8477
    x, gate = await device.empty((0, 3), np.int32), Gate(device)
    after = [gate.operation]
    operations = [
        device.memcpy(x, np.empty((0, 3), np.int32), after=after),
        device.fill(x, 1, after=after),
        device.launch(kernels["add"], 0, x, 1, after=after),
    ]
    await device.fill(await device.empty(4, np.int32), 0)
    assert not any(operation.done() for operation in operations)
    gate.open()
    assert await aioze.gather(*operations) == [None] * 3


async def test_many_copies_share_the_staging(device):
    sizes = [int(n) for n in np.random.default_rng(0).integers(1, 90_000, 400)]
    data = [noise(size, seed=size) for size in sizes]
    buffers = [await device.empty(size, np.int32) for size in sizes]
    for buffer, source in zip(buffers, data, strict=True):
        device.memcpy(buffer, source)
    results = await aioze.gather(*map(device.to_host, buffers))
    assert all(map(np.array_equal, results, data))
