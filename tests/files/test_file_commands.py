"""`read_file` and `write_file`."""

import errno
import gzip
import io
import os
import resource
from pathlib import Path

import numpy as np
import pytest
from support import MIB, Gate, wait_until

import aioze

pytestmark = pytest.mark.asyncio
once = pytest.mark.once

DATA = np.random.default_rng(1).integers(0, 256, 3 * MIB + 17, np.uint8)


@pytest.fixture
def path(tmp_path):
    DATA.tofile(tmp_path / "data")
    return tmp_path / "data"


def opened_in(folder):
    """The files under the folder that this process has open."""
    links = (os.path.realpath(each) for each in Path("/proc/self/fd").iterdir())
    return [each for each in links if each.startswith(str(folder))]


@pytest.mark.parametrize("kind", ["device", "host", "shared", "array"])
async def test_bytes_go_both_ways_at_odd_offsets(path, kind):
    copy = path.with_name("copy")
    copy.write_bytes(b"x" * (DATA.size + 20))
    async with aioze.open_device(staging_chunk=256 << 10, staging_chunks=3) as device:
        for size in (DATA.size - 3, 1):
            x = (
                np.empty(size, "u1")
                if kind == "array"
                else await device.empty(size, "u1", kind=kind)
            )
            device.read_file(x, path, 3)
            await device.write_file(copy, x, 5)
    assert copy.read_bytes() == b"x" * 5 + DATA[3:].tobytes() + b"x" * 18
    assert opened_in(path.parent) == []


async def test_a_chain_through_a_file_advances_while_the_loop_is_blocked(device, path):
    x, y = await device.empty(DATA.size, "u1"), await device.empty(DATA.size, "u1")
    await device.read_file(x, path)
    await device.write_file(path, x)
    first, second = path.with_name("first"), path.with_name("second")
    device.fill(x[:2], 7)
    device.read_file(y, first, after=[device.write_file(first, x)])
    last = device.write_file(second, y)
    expected = b"\7\7" + DATA[2:].tobytes()
    wait_until(lambda: second.exists() and second.read_bytes() == expected)
    await last


@pytest.mark.parametrize("kind", ["device", "host"])
async def test_a_short_file_fails_the_read_and_what_depends_on_it(device, path, kind):
    x = await device.empty(DATA.size, "u1", kind=kind)
    for offset in [1, 2 * MIB, 2**40] * 8:  # This would use up the chunks if each failure lost one.
        read, result = device.read_file(x, path, offset), device.to_host(x)
        with pytest.raises(EOFError, match=f"{path}' ends before byte {DATA.size + offset}"):
            await read
        with pytest.raises(aioze.DependencyError):
            await result
    assert opened_in(path.parent) == []
    device.read_file(x, path)
    assert (await device.to_host(x) == DATA).all()


@once
async def test_the_systems_errors_name_the_file(device, tmp_path):
    x = await device.zeros(MIB, "u1")
    os.mkfifo(tmp_path / "pipe")
    for name, code in ("no/file", errno.ENOENT), (".", errno.EISDIR), ("pipe", errno.ESPIPE):
        for memory in (x, x[:0]) if code == errno.ENOENT else (x,):
            with pytest.raises(OSError) as caught:
                await device.read_file(memory, tmp_path / name)
            assert (caught.value.errno, caught.value.filename) == (code, str(tmp_path / name))
    await device.fill(x, 1)
    with pytest.raises(FileNotFoundError):
        await device.write_file(tmp_path / "no" / "file", x)
    await device.write_file(tmp_path / "empty", x[:0])
    assert (tmp_path / "empty").read_bytes() == b""


@once
async def test_an_open_file_keeps_its_position_and_may_be_closed(device, path, monkeypatch):
    x = await device.zeros(8, "u1")
    gate = Gate(device, x)
    with path.open("r+b") as file:
        file.write(b"abcd")
        device.read_file(x[:4], file)
        device.write_file(file.fileno(), x[:4], 4)
        assert file.tell() == 4
    monkeypatch.chdir(path.parent)
    relative = device.write_file("copy", x[:4])
    monkeypatch.undo()
    gate.open()
    await device.drain()
    assert relative.done() and path.with_name("copy").read_bytes() == b"abcd"
    assert path.read_bytes() == b"abcdabcd" + DATA[8:].tobytes()
    assert opened_in(path.parent) == []


@once
async def test_a_backlog_needs_few_descriptors(device, path):
    x, limits = await device.zeros((1000, 4), "u1"), resource.getrlimit(resource.RLIMIT_NOFILE)
    await device.read_file(x[0], path)
    highest = max(int(each.name) for each in Path("/proc/self/fd").iterdir())
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 50, limits[1]))
    try:
        with path.open("rb") as file:
            reads = [device.read_file(x[i], (file, path)[i % 2], 4 * i) for i in range(1000)]
        await aioze.gather(*reads)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert (await device.to_host(x)).tobytes() == DATA[:4000].tobytes()


@once
async def test_wrong_arguments_raise_at_the_call(device, path):
    x = await device.zeros(8, "u1")
    async with aioze.open_device() as other:
        foreign = await other.zeros(8, "u1")
        with path.open("rb") as reading, path.open("ab") as appending, gzip.open(path) as packed:
            for call, arguments, error, message in (
                (device.read_file, (x[::2], path), ValueError, "strided"),
                (device.read_file, (x.readonly(), path), ValueError, "read-only"),
                (device.read_file, (foreign, path), ValueError, "another device"),
                (device.read_file, (x, path, -1), ValueError, "offset is at least 0"),
                (device.read_file, (x, path, 2**63 - 4), ValueError, "offset is at most"),
                (device.read_file, (x, path, 1.0), TypeError, "offset is an int"),
                (device.read_file, (x, "a\0b"), ValueError, "not a path"),
                (device.read_file, (x, None), TypeError, "not NoneType"),
                (device.read_file, (x, io.BytesIO()), TypeError, "not BytesIO"),
                (device.read_file, (x, packed), TypeError, "not GzipFile"),
                (device.read_file, (x, appending), ValueError, "not open for reading"),
                (device.write_file, (reading, x), ValueError, "not open for writing"),
                (device.write_file, (appending, x), ValueError, "appending"),
                (device.write_file, (x, path), TypeError, "must be a Buffer"),
            ):
                with pytest.raises(error, match=message):
                    call(*arguments)
    with pytest.raises(ValueError, match="closed file"):
        device.read_file(x, reading)


@once
async def test_in_a_queue_a_graph_and_a_trace(path):
    copy = path.with_name("copy")
    async with aioze.open_device(profile=True) as device:
        x = await device.zeros(4, "u1")
        graph = device.graph()
        read = graph.read_file(x, path)
        graph.write_file(copy, x)
        assert not copy.exists()
        with aioze.tracing.Trace(device) as trace:
            await graph.replay()
        assert copy.read_bytes() == DATA[:4].tobytes()
        read.update(x, path, 4)
        await graph.replay()
        assert copy.read_bytes() == DATA[4:8].tobytes()
        gate = Gate(queue := device.queue())
        assert queue.write_file(path.with_name("never"), x).withdraw()
        gate.open()
    assert not path.with_name("never").exists()
    trace.save_svg(path.with_name("trace.svg"))
    for text in "read_file 4 bytes", "write_file 4 bytes", "file reads", "file writes":
        assert text in path.with_name("trace.svg").read_text()
