"""What a `Trace` records, as its Perfetto file and its picture show it."""

import asyncio
import itertools
import json
from xml.etree import ElementTree

import numpy as np
import pytest
import pytest_asyncio
from support import KERNELS, MIB, BoomError, Gate, boom

import aioze
from aioze.tracing import Trace

pytestmark = pytest.mark.asyncio


@pytest_asyncio.fixture
async def device():
    async with aioze.open_device(profile=True) as device:
        yield device


def read(trace, folder):
    """Return the slices, each with the name of its track, and the arrows as pairs of names."""
    trace.save_perfetto(folder / "trace.json")
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    slices = {(e["tid"], e["ts"]): e | {"track": tracks[e["tid"]]} for e in events if "dur" in e}
    ends = [slices[e["tid"], e["ts"]]["name"] for e in events if e["ph"] in "sf"]
    return list(slices.values()), set(zip(ends[::2], ends[1::2], strict=True))


async def test_tracks_tasks_lines_and_arrows(device, tmp_path):
    add, x = (await device.compile(KERNELS))["add"], await device.zeros(MIB, np.int32)
    asyncio.current_task().set_name("request 7")
    with Trace(device) as trace:
        gate = Gate(device, x)
        device.memcpy(x, np.ones(MIB, np.int32))
        device.launch(add, MIB, x, 1)
        result = device.to_host(x[1:])
        gate.open()
        await result
    await device.fill(x, 0)
    slices, arrows = read(trace, tmp_path)
    names = ["call _wait", f"memcpy {4 * MIB} bytes", "launch add", f"memcpy {4 * MIB - 4} bytes"]
    slices.sort(key=lambda each: each["ts"])
    assert [each["name"] for each in slices] == names
    tracks = ["host tasks", "staged uploads", "compute engine 0.0", "staged downloads"]
    assert [each["track"] for each in slices] == tracks
    assert arrows == set(itertools.pairwise(names))
    assert slices[2]["args"]["task"] == "request 7"
    assert slices[2]["args"]["source"].startswith(f"{__file__}:")


async def test_overlapping_operations_get_rows_of_their_own(device, tmp_path):
    async with aioze.open_device(profile=True) as other:
        with Trace(device, other) as trace:
            gates = [Gate(device), Gate(device)]
            await other.barrier()
            for gate in gates:
                gate.open()
            await device.drain()
    tracks = sorted(each["track"] for each in read(trace, tmp_path)[0])
    assert tracks == ["host tasks", "host tasks (2)", "waits"]


async def test_failures_show_and_are_not_seen_by_the_trace(device, tmp_path):
    with Trace(device) as trace:
        device.call(int, after=[device.call(boom)])
        with pytest.raises(ExceptionGroup) as caught:
            await device.drain()
    assert isinstance(caught.value.exceptions[0], BoomError)
    errors = {each["name"]: each["args"]["error"] for each in read(trace, tmp_path)[0]}
    assert errors == {"call boom": "BoomError", "call int": "DependencyError"}


async def test_names_stay_text_in_the_picture(device, tmp_path):
    def task():
        pass

    task.__name__ = "</title><script>&\0\udc80"
    with Trace(device) as trace:
        await device.call(task)
    trace.save_svg(tmp_path / "trace.svg")
    picture = ElementTree.parse(tmp_path / "trace.svg")
    (title,) = picture.iterfind(".//{*}title")
    assert title.text.startswith("call </title><script>&,")
    assert "host tasks" in [each.text for each in picture.iterfind(".//{*}text")]


async def test_the_limit_and_an_empty_trace(device, tmp_path):
    trace = Trace(device, limit=2)
    trace.save_svg(tmp_path / "empty.svg")
    assert len(ElementTree.parse(tmp_path / "empty.svg").findall(".//{*}rect")) == 1
    with trace:
        for _ in range(5):
            await device.call(int)
        with pytest.raises(RuntimeError, match="already recording"), trace:
            pass
    assert (len(read(trace, tmp_path)[0]), trace.dropped) == (2, 3)


async def test_bad_devices():
    for devices in ((), ("cpu",)):
        with pytest.raises(TypeError, match="a Trace takes"):
            Trace(*devices)
    async with aioze.open_device() as device:
        with pytest.raises(ValueError, match="profile=True"):
            Trace(device)
