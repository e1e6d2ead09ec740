"""`aioze.files`, against what NumPy and safetensors themselves write and read."""

import asyncio
import errno
import io
import json
import os
import pickle
import resource
import struct
import sys
import threading
import tracemalloc
import warnings
import zipfile

import anyio
import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from support import MIB, PATIENCE, BoomError, Gate, boom, until
from test_file_commands import opened_in

import aioze
from aioze.files import _job, _loading, _reading

once = pytest.mark.once
in_asyncio = pytest.mark.asyncio

CUBE = np.arange(6 * 50 * 7, dtype=np.int32).reshape(6, 50, 7)
RECORDS = np.array([(1, 2.5), (3, 4.5)], [("重さ", ">i2"), ("b", "<f8")])
ARRAYS = {
    "plain": CUBE,
    "fortran": np.asfortranarray(CUBE),
    "big": CUBE.astype(">f8"),
    "big/fortran": np.asfortranarray(CUBE.astype(">c8")),
    "short/fortran": np.asfortranarray(CUBE[:, :9].astype(">i2")),
    "empty": np.zeros((3, 0), ">f4"),
    "scalar": np.array(2.5, ">f2"),
    "odd": np.arange(3, dtype=np.uint8),
    "text é": np.array(["a", "bcd"], ">U3"),
    "dates": np.array(["2020-01-02"], "M8[D]"),
    "records": RECORDS,
}
TENSORS = {
    "flags": np.array([True, False, True]),
    "weight é": CUBE.astype(np.float32),
    "empty": np.zeros((0, 4), np.int64),
    "scalar": np.array(3, np.uint16),
    "complex": np.array([1 + 2j], np.complex64),
    **{
        name: np.array([[0.5, 1, 4]], getattr(ml_dtypes, name))
        for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu")
    },
}


@pytest.fixture
def small_parts(monkeypatch):
    """Make even the small arrays here move in many slabs and stretches."""
    for module in _job, _reading:
        monkeypatch.setattr(module, "SLAB", 1000)
    monkeypatch.setattr(_job, "STRETCH", 999)
    monkeypatch.setattr(_reading, "_SHORTEST_LINE", 200)  # Each way to transpose gets an array.


def written(writer, *args, **options):
    """The bytes that one of NumPy's writers gives."""
    with warnings.catch_warnings(action="ignore"):  # NumPy warns of version 3 of its format.
        writer(stream := io.BytesIO(), *args, **options)
    return stream.getvalue()


def safetensors_file(header, data):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


async def assert_holds(device, buffers, arrays):
    assert buffers.keys() == arrays.keys()
    for name, array in arrays.items():
        native = array.astype(array.dtype.newbyteorder("="))
        buffer = buffers[name]
        assert (buffer.kind, buffer.shape, buffer.dtype) == ("device", array.shape, native.dtype)
        assert buffer._region.contiguous
        assert (await device.to_host(buffer)).tobytes() == native.tobytes(), name


def assert_nothing_is_left(device, folder):
    stats = device.stats()
    assert (stats.pending, stats.bytes_in_use, opened_in(folder)) == (0, 0, [])


@in_asyncio
@pytest.mark.parametrize("writer", [np.savez, np.savez_compressed])
async def test_numpys_archives(device, tmp_path, small_parts, writer):
    (path := tmp_path / "arrays.npz").write_bytes(written(writer, **ARRAYS))
    await assert_holds(device, await aioze.files.load(device, path), ARRAYS)


@once
@in_asyncio
async def test_numpys_single_arrays_in_every_version(device, tmp_path, small_parts):
    path = tmp_path / "no suffix"
    for name, array in ARRAYS.items():
        for version in [(3, 0)] if name == "records" else [(1, 0), (2, 0), (3, 0)]:
            path.write_bytes(written(np.lib.format.write_array, array, version))
            await assert_holds(device, {name: await aioze.files.load(device, path)}, {name: array})


@once
@in_asyncio
async def test_no_thread_copies_swapped_or_fortran_arrays(tmp_path, monkeypatch):
    """The records' size divides no chunk, and their numbers are unaligned."""
    fields = [("a", "u1"), ("b", ">i2", 2), ("c", [("d", ">f8"), ("e", "<i4")]), ("f", ">U2")]
    counting = np.arange(3 * 10_000)
    records = np.zeros(counting.shape, fields)
    records["a"], records["b"], records["f"] = counting, counting[:, None] - (0, 7), counting % 99
    records["c"]["d"], records["c"]["e"] = counting / 7, -counting
    arrays = [counting.astype(each) for each in (">u2", ">f4", ">c16", ">g")] + [records]
    monkeypatch.setattr(_reading, "read_exactly", boom)
    async with aioze.open_device(staging_chunk=256 << 10) as device:
        for array in arrays + [each.reshape(-1, 3).T for each in arrays]:
            np.save(tmp_path / "a.npy", array)
            found = await device.to_host(await aioze.files.load(device, tmp_path / "a.npy"))
            assert found.dtype == array.dtype.newbyteorder("=")
            assert np.array_equal(found, array), array.dtype


@once
@in_asyncio
async def test_arrays_that_need_the_thread_after_all(tmp_path):
    """One has no room on the device to be transposed in, and one has elements beyond a chunk."""
    arrays = np.asfortranarray(CUBE.repeat(100, 1)), np.array(["ab" * 40_000, "c"], ">U80000")
    for array in arrays:
        np.save(tmp_path / "a.npy", array)
        async with aioze.open_device(memory_limit=MIB, staging_chunk=256 << 10) as device:
            loaded = {"": await aioze.files.load(device, tmp_path / "a.npy")}
            await assert_holds(device, loaded, {"": array})


@once
@in_asyncio
async def test_the_small_floats_that_numpy_saves(device, tmp_path):
    (path := tmp_path / "small.npz").write_bytes(written(np.savez, **TENSORS))
    buffers = await aioze.files.load(device, path)
    for name in "bfloat16", "float8_e4m3fn", "float8_e8m0fnu":
        buffers[name] = buffers[name].view(name)
    await assert_holds(device, buffers, TENSORS)


@in_asyncio
async def test_safetensors_both_ways(device, tmp_path, small_parts):
    safetensors.numpy.save_file(TENSORS, theirs := tmp_path / "theirs.safetensors", {"a": "b"})
    buffers = await aioze.files.load(device, theirs)
    await assert_holds(device, buffers, TENSORS)
    await aioze.files.save(ours := tmp_path / "ours.safetensors", buffers)
    read = [dict(safetensors.deserialize(each.read_bytes())) for each in (ours, theirs)]
    assert read[0] == read[1]


@once
@in_asyncio
async def test_unaligned_tensors_and_files_with_none(device, tmp_path):
    header = {
        "wide": {"dtype": "F64", "shape": [1], "data_offsets": [3, 11]},
        "narrow": {"dtype": "U8", "shape": [3], "data_offsets": [0, 3]},
    }
    path = tmp_path / "odd.safetensors"
    path.write_bytes(safetensors_file(header, b"\1\2\3" + struct.pack("<d", 2.5)))
    expected = {"wide": np.array([2.5]), "narrow": np.array([1, 2, 3], np.uint8)}
    await assert_holds(device, await aioze.files.load(device, path), expected)
    for name in "none.safetensors", "none.npz":
        await aioze.files.save(tmp_path / name, {})
        assert await aioze.files.load(device, tmp_path / name) == {}


@once
@in_asyncio
async def test_numpy_and_safetensors_read_what_is_saved(device, tmp_path, small_parts):
    arrays = {**ARRAYS, **TENSORS}
    buffers = {name: await device.from_host(array) for name, array in arrays.items()}
    views = {
        "strided": lambda x: x[::-1, ::2],
        "swapped": lambda x: x.view(">i4"),
        "last": lambda x: x[1],
    }
    for name, view in views.items():
        arrays[name], buffers[name] = view(CUBE), view(buffers["plain"])
    await aioze.files.save(tmp_path / "all.npz", buffers)
    await assert_holds(device, await aioze.files.load(device, tmp_path / "all.npz"), arrays)
    with np.load(tmp_path / "all.npz") as archive:
        for name, array in arrays.items():
            await aioze.files.save(tmp_path / "one.npy", buffers[name])
            for found in archive[name], np.load(tmp_path / "one.npy"):
                assert (found.shape, found.dtype) == (array.shape, buffers[name].dtype)
                assert (found == array).all(), name
    await aioze.files.save(tmp_path / "views.safetensors", {name: buffers[name] for name in views})
    found = safetensors.numpy.load_file(tmp_path / "views.safetensors")
    assert all(np.array_equal(found[name], arrays[name]) for name in views)


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 0x55]) + data[at + 1 :]


def npy_claiming(shape):
    """A `.npy` file with 16 bytes of data, whatever its shape."""
    fields = {"descr": "<f4", "fortran_order": False, "shape": shape}
    return written(np.lib.format.write_array_header_1_0, fields) + bytes(16)


def archive_of(name, data, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", method) as archive:
        archive.writestr(name, data)
    return stream.getvalue()


def tensor(dtype, shape, end, data):
    """A safetensors file of one tensor, whose header may be wrong."""
    return safetensors_file({"a": {"dtype": dtype, "shape": shape, "data_offsets": [0, end]}}, data)


@once
@in_asyncio
async def test_a_bad_file_is_named_with_its_cause(device, tmp_path):
    one, objects = written(np.save, CUBE), np.array([{}], object)
    stored, packed = (written(each, a=CUBE, b=CUBE) for each in (np.savez, np.savez_compressed))
    for suffix, data, error, cause in (
        ("npy", b"", EOFError, "0 bytes"),
        ("npy", one[:40], EOFError, "middle of a header"),
        ("npy", one[:-1], EOFError, "should have 8400 bytes, but 8399"),
        ("npy", flipped(one, 10), ValueError, "header is damaged"),
        ("npy", flipped(one, 6), ValueError, "version"),
        ("npy", one[:6] + b"\2\0\xff\xff\xff\xff", ValueError, "header claims 4294967295"),
        ("npy", npy_claiming((2**40, 2**40)), EOFError, "but 16 are there"),
        ("npy", npy_claiming((-1, -4)), ValueError, "shape"),
        ("npy", written(np.save, objects), ValueError, "pickled"),
        ("npy", pickle.dumps(CUBE), ValueError, "pickled"),
        ("npy", b"1,2,3\n4,5,6\n", ValueError, "does not begin as"),
        ("npz", written(np.savez, a=CUBE, b=objects), ValueError, "'b' holds pickled"),
        ("npz", stored[:-30], ValueError, "cut short"),
        ("npz", stored[:-10] + bytes(4) + stored[-6:], ValueError, "lists 0 of 2 members"),
        ("npz", archive_of(zipfile.ZipInfo(""), b"x"), ValueError, "not a NumPy array"),
        ("npz", flipped(stored, len(stored) - 500), ValueError, "Bad CRC-32 for file 'b.npy'"),
        ("npz", flipped(packed, len(packed) - 500), (ValueError, EOFError), ""),
        ("npz", archive_of("a.npy", npy_claiming((2**40,))), EOFError, "but 16 are there"),
        ("npz", archive_of("a.npy", one, zipfile.ZIP_BZIP2), ValueError, "compression"),
        ("pt", archive_of("data.pkl", pickle.dumps(1)), ValueError, "not a NumPy array"),
        ("safetensors", tensor("F32", [2], 8, bytes(7)), EOFError, "its header claims"),
        ("safetensors", tensor("U8", [2**40], 2**40, b""), EOFError, "its header claims"),
        ("safetensors", tensor("F32", [3], 8, bytes(8)), ValueError, "header is damaged"),
        ("safetensors", tensor("F4", [2], 1, b"x"), ValueError, "type F4"),
        ("safetensors", tensor("U8", [1] * 65, 1, b"x"), ValueError, "64 dimensions"),
        ("safetensors", flipped(tensor("U8", [1], 1, b"x"), 9), ValueError, "header is damaged"),
        ("safetensors", b"\xff" * 8 + b"{}", EOFError, "header should end at"),
        ("safetensors", b"version https://git-lfs.github.com/spec/v1\n", ValueError, "Git LFS"),
    ):
        (path := tmp_path / f"bad.{suffix}").write_bytes(data)
        with pytest.raises(error, match=f"cannot load {path}: .*{cause}"):
            await aioze.files.load(device, path)
        assert_nothing_is_left(device, tmp_path)
    os.mkfifo(tmp_path / "pipe")
    for name, error in ("missing", FileNotFoundError), (".", OSError), ("pipe", ValueError):
        with pytest.raises(error, match=str(tmp_path)):
            await aioze.files.load(device, tmp_path / name)


@once
@in_asyncio
@pytest.mark.parametrize(
    "name", ["a.safetensors", "a.npy", "big.npy", "fortran.npy", "a.npz", "packed.npz"]
)
async def test_a_file_that_shrinks_once_its_header_is_read(device, tmp_path, monkeypatch, name):
    array, path = np.random.default_rng(2).random(MIB // 8), tmp_path / name
    contents = {
        "a.safetensors": lambda: safetensors.numpy.save({"a": array, "b": array}),
        "a.npy": lambda: written(np.save, array),
        "big.npy": lambda: written(np.save, array.astype(">f8")),
        "fortran.npy": lambda: written(np.save, array.reshape(-1, 4).T),
        "a.npz": lambda: written(np.savez, a=array),
        "packed.npz": lambda: written(np.savez_compressed, a=array),
    }
    path.write_bytes(contents[name]())
    read_header = _loading._open

    def read_header_and_shrink(*args):
        found = read_header(*args)
        os.truncate(path, MIB // 2)
        return found

    monkeypatch.setattr(_loading, "_open", read_header_and_shrink)
    with pytest.raises(EOFError, match=f"cannot load {path}: ."):
        await aioze.files.load(device, path)
    assert_nothing_is_left(device, tmp_path)


@once
@in_asyncio
async def test_a_load_that_is_cancelled_or_has_no_room_leaves_nothing(tmp_path):
    path = tmp_path / "weights.safetensors"
    safetensors.numpy.save_file({f"w{i}": np.zeros(MIB, np.uint8) for i in range(4)}, path)
    async with aioze.open_device(memory_limit=3 * MIB) as device:
        with pytest.raises(aioze.OutOfMemoryError):
            await aioze.files.load(device, path)
        assert_nothing_is_left(device, tmp_path)
    async with aioze.open_device() as device:
        event = device.event()
        barrier = device.barrier([event])
        task = asyncio.create_task(aioze.files.load(device, path))
        await until(lambda: device.stats().bytes_in_use >= 4 * MIB)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        event.set()
        await barrier
        await until(lambda: not device.stats().bytes_in_use)
        assert_nothing_is_left(device, tmp_path)


@once
@in_asyncio
@pytest.mark.parametrize("suffix", ["npy", "npz", "safetensors"])
async def test_a_save_that_fails_or_is_cancelled_leaves_the_old_file(device, tmp_path, suffix):
    (path := tmp_path / f"old.{suffix}").write_bytes(b"old")
    x = await device.zeros(4 * MIB, "u1")
    contents = x if suffix == "npy" else {"a": x[:5], "b": x}

    def assert_is_as_it_was():
        assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")
        assert opened_in(tmp_path) == []

    # A limit on the size of files fails a write part of the way, as a full disk does.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in 10, 3 * MIB:
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(OSError) as caught:
                await aioze.files.save(path, contents)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(path))
        assert_is_as_it_was()
    gate = Gate(device, x[5:], fails=True)
    task = asyncio.create_task(aioze.files.save(path, contents))
    await until(lambda: device.stats().pending > 1)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert_is_as_it_was()
    gate.open()
    with pytest.raises(aioze.DependencyError):
        await aioze.files.save(path, contents)
    assert isinstance(gate.operation.exception(), BoomError)
    assert_is_as_it_was()


@once
@in_asyncio
async def test_a_load_ends_when_its_device_closes(tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", CUBE)
    device, read_header = await aioze.open_device(), _loading._open
    begun, closed = threading.Event(), threading.Event()

    def read_header_late(*args):
        begun.set()
        closed.wait(PATIENCE)
        return read_header(*args)

    monkeypatch.setattr(_loading, "_open", read_header_late)
    task = asyncio.create_task(aioze.files.load(device, tmp_path / "a.npy"))
    await until(begun.is_set)
    await device.aclose()
    closed.set()
    with pytest.raises(aioze.ClosedError):
        await task
    assert opened_in(tmp_path) == []
    await aioze.files.save(tmp_path / "none.npz", {})  # That needs no device.


@once
@in_asyncio
async def test_saving_follows_a_link_and_keeps_the_mode(device, tmp_path):
    (target := tmp_path / "target").touch(0o600)
    (link := tmp_path / "link.npy").symlink_to(target)
    await aioze.files.save(link, await device.from_host(CUBE))
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o600
    assert (np.load(target) == CUBE).all()


@once
@in_asyncio
async def test_what_cannot_be_saved_or_loaded(device, tmp_path, monkeypatch):
    x = await device.zeros(4, "c16")
    for name, contents, error, message in (
        ("a.bin", x, ValueError, "must end in"),
        ("a.npy", {"a": x}, TypeError, "one Buffer, not dict"),
        ("a.npz", x, TypeError, "a dict of buffers"),
        ("a.npz", {1: x}, TypeError, "name is a str"),
        ("a.npz", {"a": CUBE}, TypeError, "'a' is ndarray"),
        ("a.safetensors", {"a": x}, TypeError, "no type for 'a', which is complex128"),
        ("a.safetensors", {"__metadata__": x.view("u1")}, ValueError, "for itself"),
        ("no/a.npy", x, FileNotFoundError, "no/a.npy"),
    ):
        with pytest.raises(error, match=message):
            await aioze.files.save(tmp_path / name, contents)
    assert list(tmp_path.iterdir()) == []
    await aioze.files.save(path := tmp_path / "a.safetensors", {"a": x.view("u1")})
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(aioze.UnsupportedError, match="pip install"):
        await aioze.files.load(device, path)


@once
@in_asyncio
async def test_host_memory_stays_bounded(device, tmp_path, monkeypatch):
    for module in _job, _reading:
        monkeypatch.setattr(module, "SLAB", MIB // 2)
    np.savez_compressed(tmp_path / "packed.npz", a=np.zeros((2048, 2048), ">f4"))
    tracemalloc.start()
    try:
        buffers = await aioze.files.load(device, tmp_path / "packed.npz")
        for name in "a.npz", "a.safetensors":
            await aioze.files.save(tmp_path / name, buffers)
            await aioze.files.load(device, tmp_path / name)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < buffers["a"].nbytes // 3


@once
def test_in_blocking_mode(tmp_path):
    path = tmp_path / "cube.npy"
    with aioze.blocking.open_device() as device:
        aioze.blocking.files.save(path, device.from_host(CUBE))
        x = aioze.blocking.files.load(device, path)
        assert (device.to_host(x) == CUBE).all()
        device.write_file(path, x[1])
        device.read_file(x[0], path)
        assert (device.to_host(x[0]) == CUBE[1]).all()
        with pytest.raises(TypeError, match=r"use aioze\.blocking\.files"):
            asyncio.run(aioze.files.load(device, path))


@once
@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_cancel_scope_lets_a_save_clean_up(tmp_path, backend):
    async def main():
        async with aioze.open_device() as device:
            x = await device.from_host(CUBE)
            await aioze.files.save(tmp_path / "a.npy", x)
            with anyio.CancelScope() as scope:
                scope.cancel()
                await aioze.files.save(tmp_path / "b.npy", x)
            assert [each.name for each in tmp_path.iterdir()] == ["a.npy"]
            return await device.to_host(await aioze.files.load(device, tmp_path / "a.npy"))

    assert (anyio.run(main, backend=backend) == CUBE).all()
