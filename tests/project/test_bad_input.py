"""Absurd arguments get a quick error that names the cause, and the limits are as documented."""

import asyncio
import copy
import json
import pickle
import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from support import TESTS, run_python, run_script

import aioze

pytestmark = [pytest.mark.asyncio, pytest.mark.once]

PROMISED = {"TypeError", "ValueError", "OverflowError", "IndexError", "KeyError", "Error"}
# Where a call copies or compares this array, NumPy at once raises a MemoryError with its size.
ENDLESS = "np.broadcast_to(np.int32(1), (2**30, 2**30))"


def is_promised(call, value, kinds, message):
    """Return whether this is an error that aioze may give. `kinds` names its class and bases."""
    if "MemoryError" in kinds and value == ENDLESS:
        return bool(message)
    if "RuntimeError" in kinds:
        return "foreign" in value and "loop" in message
    return bool(message and PROMISED & {*kinds}) or ("OSError" in kinds and call == "d.load(X)")


@pytest.mark.cpu_driver
async def test_every_parameter_with_every_absurd_value():
    done = run_python(TESTS / "bad_arguments.py")
    assert (done.returncode, done.stderr) == (0, ""), done.stdout[-200:] + done.stderr
    lines = (map(json.loads, line.split("\t")) for line in done.stdout.splitlines())
    outcomes = {tuple(case): outcome for case, outcome in lines}
    assert len(outcomes) > 5000
    assert [x for x in outcomes.items() if x[1][0] and not is_promised(*x[0], *x[1])] == []
    pointer = "d.launch(k, 1, X, 1, 1, v, l)"
    for call, value, kind, text in [
        ('d.empty(X, "i4")', "2**40", "OutOfMemoryError", "cannot allocate"),
        ('d.empty(X, "i4")', "2**64", "OverflowError", "too large"),
        ('d.empty(X, "i4")', "(-1,)", "ValueError", "negative"),
        ('d.empty(X, "i4")', "range(10**10)", "ValueError", "at most 64 dimensions"),
        ('d.empty(X, "i4")', "{1: 2**70}", "TypeError", "a shape is"),
        ("d.info.partition(counts=X)", "range(10**10)", "ValueError", "at least 1"),
        ("d.launch(none, 1, reaches=X)", "range(10**10)", "TypeError", "buffers, not int"),
        ("d.queue(max_pending=1).barrier(X)", "range(10**10)", "TypeError", "operations, not int"),
        ("d.graph().barrier(X)", "range(10**10)", "TypeError", "nodes, not int"),
        ("serving.DeviceGroup(X)", "range(10**10)", "TypeError", "open devices, not int"),
        ("recorded.launch(none, X)", "range(10**10)", "ValueError", "three dimensions"),
        ("recorded.launch(none, X)", "{1: 2**70}", "TypeError", "size is"),
        ("recorded.launch(none, X)", "2**64", "ValueError", "takes at most"),
        ("d.launch(k, 1, x, X, 1, v, l)", "2**31", "OverflowError", "does not fit int32"),
        ("aioze.Local(X)", "1.5", "TypeError", "Local takes an int"),
        (pointer, "freed", "ClosedError", "was freed"),
        (pointer, "elsewhere", "ValueError", "another device"),
        ("d.to_host(X)", "closed", "ClosedError", "device is closed"),
        ("d.to_host(X)", "foreign", "RuntimeError", "another event loop"),
        ("d.settled(X)", "foreign", "RuntimeError", "another event loop"),
        ("d.barrier(X)", "[foreign_event]", "RuntimeError", "another event loop"),
        ("aioze.gather(X)", "foreign_event", "RuntimeError", "loop"),
        ("d.launch(X, 1)", 'foreign_module["k"]', "TypeError", "not blocking.Kernel"),
        ("d.queue(fallback=X)", "foreign_device.queue()", "TypeError", "not blocking.Queue"),
        ("d.graph().subgraph(X)", "foreign_device.graph()", "TypeError", "not blocking.Graph"),
        ("tracing.Trace(X)", "foreign_device", "TypeError", "not blocking.Device"),
    ]:
        kinds, message = outcomes[call, value]
        assert kinds[:1] == [kind] and text in message, (call, value, kinds, message)


@pytest.mark.cpu_driver
async def test_the_limits_hold_under_a_cap_on_memory_and_time(tmp_path):
    with (tmp_path / "weights").open("wb") as file:
        file.truncate(1 << 36)
    script = """
    from bad_arguments import cap

    def kernel(count):
        return f"kernel void k(global int *x{''.join(f', char a{n}' for n in range(count - 1))})"

    async def refused(awaitable):
        try:
            await awaitable
        except (ValueError, aioze.Error) as error:
            print(error)

    async def main():
        async with aioze.open_device() as device:
            x = await device.zeros((1,) * 64, "i4", alignment=1 << 30)
            widest = await device.compile(kernel(256) + "{ *x = a254; }")
            cap()
            await device.launch(widest["k"], 1, x, *[0] * 254, 7)
            print((await device.to_host(x)).item())
            await refused(device.empty((1,) * 65, "i4"))
            await refused(device.empty(1, "i4", alignment=1 << 31))
            await refused(device.compile(kernel(257) + "{}"))
            await refused(device.load(sys.argv[1]))
            await refused(device.load("/dev/zero"))
    asyncio.run(main())
    """
    prelude = f"\n    sys.path.append({str(TESTS)!r}); sys.argv.append('weights')"
    printed = run_script(prelude + script, tmp_path).splitlines()
    expected = ["7", "64 dimensions", "1073741824", "too many arguments", "512 MiB", "512 MiB"]
    assert len(printed) == len(expected), printed
    assert all(map(str.__contains__, printed, expected)), printed


async def test_numpy_integers_do_not_wrap_in_a_sum_of_local_memory(device):
    module = await device.compile("kernel void k(local int *a, local int *b) {}")
    half = aioze.Local(np.int32(2**31 - 128))
    with pytest.raises(ValueError, match="4294967040 bytes of local memory"):
        device.launch(module["k"], 1, half, half)


async def test_a_device_info_can_be_pickled_and_still_selects_its_device(device):
    info = device.info
    for twin in pickle.loads(pickle.dumps(info)), copy.deepcopy(info):
        assert (twin, twin.aspects, twin.uuid) == (info, info.aspects, info.uuid)
        assert aioze.devices(twin) == [info]
    async with aioze.open_device(twin) as again:
        assert (await again.to_host(await again.from_host([1, 2]))).tolist() == [1, 2]
    # In the process that it came from, its id stood for another card of the same model.
    assert aioze.devices(replace(info, _hardware=replace(info._hardware, uuid=b"?" * 16))) == []


@pytest.mark.cpu_driver
async def test_a_sub_device_from_another_process_needs_no_driver_to_be_read():
    script = """
    import pickle
    tile = aioze.devices("cpu")[0].partition(by="numa")[1]
    print(pickle.dumps(tile).hex(), tile.compute_units)
    """
    data, units = run_script(script, AIOZE_CPU_SHAPE="tiles").split()
    tile = pickle.loads(bytes.fromhex(data))
    assert (tile.id, tile.compute_units) == ("cpu:0.1", int(units))
    assert tile.root.partition(by="numa")[1] == tile


async def test_names_stay_text_in_traces_and_drawings(tmp_path):
    name = '"]; x -> y </title>&lt; \\N\\ é\n\0\x1b\ud800\uffff!'
    shown = '"]; x -> y </title>&lt; \\N\\ é     !'

    def task():
        pass

    task.__name__ = name
    asyncio.current_task().set_name(name)
    async with aioze.open_device(profile=True) as device:
        with aioze.tracing.Trace(device) as trace:
            await eval(compile("device.call(task)", '<b>"&\n.py', "eval"), locals())
        graph = device.graph()
        graph.call(task)
        (label,) = re.findall(r'^  n0 \[label="((?:[^"\\]|\\["\\])*)"\];$', graph.to_dot(), re.M)
    assert re.sub(r"\\(.)", r"\1", label).replace("&amp;", "&") == f"call {shown}"
    trace.save_svg(tmp_path / "trace.svg")
    (title,) = ElementTree.parse(tmp_path / "trace.svg").findall(".//{*}title")
    assert title.text.startswith(f"call {shown}, ") and title.text.endswith(f"from {shown}")
    trace.save_perfetto(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_bytes())["traceEvents"]
    (span,) = (each for each in events if each["ph"] == "X")
    assert (span["name"], span["args"]["task"]) == (f"call {shown}", shown)
    assert span["args"]["source"].startswith('<b>"& .py')
