"""Sharing memory, streams and events with PyTorch and CuPy on an NVIDIA GPU."""

import asyncio
import contextlib
import gc
import importlib
import importlib.util
import weakref

import numpy as np
import pytest
from support import MIB, ROOT, Gate, has_handed_over, require, run_python, run_script, turns, until

import aioze

# The libraries' own warnings are not under test.
pytestmark = [
    pytest.mark.asyncio,
    pytest.mark.gpu,
    pytest.mark.once,
    pytest.mark.filterwarnings("default"),
]

BUMP = "kernel void bump(global int *x) { x[get_global_id(0)] += 1; }"
# It gives up after about twenty seconds, so that a call that blocks fails its test.
SPIN = """extern "C" __global__ void spin(volatile int *open) {
    for (long long began = clock64(); !*open && clock64() - began < 40000000000;) {}
}"""
GRID = np.arange(24, dtype=np.int32).reshape(4, 6)
VIEWS = [np.s_[...], np.s_[1:3], np.s_[:, ::2], np.s_[1::2, 1:4], np.s_[2, 3, ...], np.s_[:0]]


def load(name):
    require(importlib.util.find_spec(name), name)
    return importlib.import_module(name)


class Torch:
    def __init__(self):
        self.module = torch = load("torch")
        self.cuda, self.from_dlpack = torch.cuda, torch.from_dlpack
        self.using, self.new_stream = torch.cuda.stream, torch.cuda.Stream
        self.default = torch.cuda.default_stream()
        self.array = lambda data: torch.tensor(data, device="cuda")
        self.from_interface = lambda x: torch.as_tensor(x, device="cuda")
        self.to_numpy = lambda x: x.cpu().numpy()
        self.address = lambda x: x.data_ptr()
        self.handle = lambda stream: stream.cuda_stream
        self.bytes_held = torch.cuda.memory_allocated
        self.broadcast = torch.broadcast_to


class CuPy:
    def __init__(self):
        self.module = cupy = load("cupy")
        self.cuda, self.from_dlpack = cupy.cuda, cupy.from_dlpack
        self.using = lambda stream: stream
        self.new_stream = lambda: cupy.cuda.Stream(non_blocking=True)
        self.default = cupy.cuda.Stream.null
        self.array, self.from_interface, self.to_numpy = cupy.array, cupy.asarray, cupy.asnumpy
        self.address = lambda x: x.data.ptr
        self.handle = lambda stream: stream.ptr
        self.bytes_held = cupy.get_default_memory_pool().used_bytes
        self.broadcast = cupy.broadcast_to


@pytest.fixture(params=[Torch, CuPy])
def other(request):
    library = request.param()
    # Loading a kernel can wait for all running ones, so those that tests queue are loaded now.
    array = library.array(GRID)
    array += 1
    library.to_numpy(array)
    return library


class Stream:
    def __init__(self, handle, version=0):
        self.__cuda_stream__ = lambda: (version, handle)


class Interface:
    """Hides an array's DLPack."""

    def __init__(self, array, **changes):
        self._array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | changes


@pytest.fixture
def stalled():
    """Inside `with stalled(handle)`, nothing that is queued on that CUDA stream can run."""
    cupy = load("cupy")
    spin = cupy.RawKernel(SPIN, "spin")
    memory = cupy.cuda.alloc_pinned_memory(4)
    flag = np.frombuffer(memory, np.int32, 1)

    @contextlib.contextmanager
    def stall(handle):
        flag[0] = 0
        with cupy.cuda.Stream.from_external(Stream(handle)) if handle else cupy.cuda.Stream.null:
            spin((1,), (1,), (np.uint64(memory.ptr),))
        try:
            yield
        finally:
            flag[0] = 1

    yield stall
    cupy.cuda.runtime.deviceSynchronize()


async def assert_pending(device, what, *operations):
    await until(lambda: has_handed_over(device) or operations[0].done())
    await turns()
    done = [each.done() for each in operations]
    assert not any(done), f"{what} did not wait for the stalled stream, or blocked: {done}"


async def test_exported_views(device, other):
    buffer = await device.from_host(GRID)
    assert buffer.__dlpack_device__() == (2, 0)
    for take in (other.from_dlpack, other.from_interface):
        for index in VIEWS:
            view, what = buffer[index], f"{take} of {index}"
            array = take(view)
            np.testing.assert_array_equal(other.to_numpy(array), GRID[index], what, strict=True)
            assert not view.size or other.address(array) == view.address, f"{what} made a copy"
    for capsule in (buffer.__dlpack__(), buffer.__dlpack__(max_version=(1, 0))):
        assert other.address(other.from_dlpack(capsule)) == buffer.address
    assert other.address(other.from_dlpack(buffer.readonly())) == buffer.address
    array = other.from_dlpack(buffer)
    array += 1
    assert (await device.to_host(buffer, after=[device.watch(other.default)]) == GRID + 1).all()


async def test_types_go_both_ways(device, other):
    for dtype in "?bBhiqefdFD":
        data = np.arange(5).astype(dtype)
        exported = other.from_dlpack(await device.from_host(data))
        np.testing.assert_array_equal(other.to_numpy(exported), data, strict=True)
        imported = await device.from_dlpack(other.array(data))
        np.testing.assert_array_equal(await device.to_host(imported), data, strict=True)


async def test_exports_that_are_refused(device, other):
    buffer = await device.zeros(8, np.int32)
    gate = Gate(device, buffer)
    with pytest.raises(BufferError, match="settled"):
        other.from_dlpack(buffer)
    with pytest.raises(BufferError, match="settled"):
        buffer.__cuda_array_interface__  # noqa: B018
    gate.open()
    await device.settled(buffer)
    with pytest.raises(BufferError, match="to_host"):
        np.from_dlpack(buffer, device="cpu")
    with pytest.raises(BufferError, match="cannot wait for a copy"):
        buffer.__dlpack__(copy=True)
    assert not hasattr(await device.empty(1, "u1", kind="host"), "__cuda_array_interface__")


@pytest.mark.parametrize("protocol", ["from_dlpack", "from_interface"])
async def test_an_export_outlives_its_buffer_and_its_device(other, protocol):
    take, data = getattr(other, protocol), np.arange(MIB, dtype=np.int32)
    async with aioze.open_device() as device:
        with await device.from_host(data) as buffer:
            array = take(buffer)
        del buffer
        assert device.stats().bytes_in_use == data.nbytes, "freed while the consumer holds it"
        del array
        await until(lambda: not device.stats().bytes_in_use)
        with await device.from_host(data) as buffer:
            array = take(buffer)
        del buffer
        await device.zeros(MIB, np.int32)
    async with aioze.open_device() as device:
        await device.zeros(MIB, np.int32)
    assert (other.to_numpy(array) == data).all(), "the memory was reused"


async def test_exported_memory_is_reused_only_after_the_default_stream(other, stalled):
    async with aioze.open_device(memory_limit=GRID.nbytes) as device:
        buffer = await device.from_host(GRID)
        with stalled(0):
            array = other.from_dlpack(buffer)
            array += 1
            del array, buffer
            allocating = asyncio.create_task(device.zeros(GRID.shape, GRID.dtype))
            await assert_pending(device, "the next allocation", allocating)
        buffer = await allocating
        await device.watch(other.default)
        assert not (await device.to_host(buffer)).any(), "the consumer wrote to reused memory"


@pytest.mark.parametrize("wrap", [lambda array: array, Interface], ids=["dlpack", "interface"])
async def test_imported_views(device, other, wrap):
    whole = other.array(GRID)
    for index in VIEWS:
        for array, expected in ((whole[index], GRID[index]), (whole.T[index], GRID.T[index])):
            buffer = await device.from_dlpack(wrap(array))
            assert buffer.kind == "device"
            assert not buffer.size or buffer.address == other.address(array), f"{index} was copied"
            np.testing.assert_array_equal(await device.to_host(buffer), expected, strict=True)
    repeated = await device.from_dlpack(wrap(other.broadcast(whole[0], (3, 6))))
    assert (await device.to_host(repeated) == GRID[0]).all()
    with pytest.raises(ValueError, match="read-only"):
        device.fill(repeated, 0)
    bump = (await device.compile(BUMP))["bump"]
    buffer, turned = await device.from_dlpack(wrap(whole)), await device.from_dlpack(wrap(whole.T))
    device.memcpy(turned, GRID.reshape(6, 4))
    device.fill(turned[0], -1)
    await device.launch(bump, GRID.size, buffer)
    expected = GRID.reshape(6, 4).T + 1
    expected[:, 0] = 0
    np.testing.assert_array_equal(other.to_numpy(whole), expected)
    assert device.stats().bytes_in_use == 0


@pytest.mark.parametrize("side", [False, True], ids=["default stream", "own stream"])
async def test_an_import_waits_for_the_producers_stream(device, other, stalled, side):
    array, stream = other.array(GRID), other.new_stream() if side else other.default
    await device.watch(other.default)
    with other.using(stream), stalled(other.handle(stream)):
        array += 1
        named = Interface(array, version=3, stream=other.handle(stream) or 1)
        imports = [asyncio.create_task(device.from_dlpack(each)) for each in (array, named, array)]
        await until(lambda: device.stats().pending == 3 or any(each.done() for each in imports))
        await assert_pending(device, "from_dlpack", *imports)
        imports.pop().cancel()
        await until(lambda: device.stats().pending == 2)
    for each in imports:
        assert (await device.to_host(await each) == GRID + 1).all(), "read before it was written"


async def test_an_import_holds_its_array_until_both_sides_are_done(other):
    gc.collect()
    before = other.bytes_held()
    async with aioze.open_device() as device:
        buffer = await device.from_dlpack(other.array(GRID))
        gate, copy = Gate(device, buffer), device.to_host(buffer)
        buffer.free()
        await device.trim()
        assert other.bytes_held() > before, "given back while a command needs it"
        gate.open()
        assert (await copy == GRID).all()
        await until(lambda: other.bytes_held() <= before)
        holder = Interface(other.array(GRID))
        alive, buffer = weakref.ref(holder), await device.from_dlpack(holder)
        del holder
        assert alive() is not None
    assert alive() is None, "closing did not give it back"


@pytest.mark.parametrize("ours", [False, True], ids=["their memory", "our memory"])
async def test_overlapping_imports_keep_one_order(device, other, ours):
    data = np.arange(8, dtype=np.int32)
    own = await device.from_host(data)
    array = other.from_dlpack(own) if ours else other.array(data)
    first = own[:6] if ours else await device.from_dlpack(array[:6])
    second = await device.from_dlpack(array[2:])
    gate, copy = Gate(device, first[2:3]), device.memcpy(second, first)
    fill = device.fill(second[5:], -1)
    await turns()
    assert not (copy.done() or fill.done()), "the second import did not wait for the first"
    gate.open()
    await aioze.gather(copy, fill)
    assert other.to_numpy(array).tolist() == [0, 1, 0, 1, 2, 3, 4, -1]
    if ours:
        async with aioze.open_device() as second_device:
            with pytest.raises(ValueError, match="another open device"):
                await second_device.from_dlpack(array)


@pytest.mark.parametrize("side", [False, True], ids=["default stream", "own stream"])
async def test_watching_streams_and_events(device, other, stalled, side):
    array, stream = other.array(GRID), other.new_stream() if side else other.default
    buffer, event = await device.from_dlpack(array), other.cuda.Event()
    await device.watch(event)  # It was never recorded.
    idle = other.new_stream()
    with other.using(stream), stalled(other.handle(stream)):
        array += 1
        event.record(stream)
        subjects = stream, event, Stream(other.handle(stream))
        watched = [device.watch(each) for each in subjects]
        event.record(idle)  # The operation stands for the earlier record.
        copies = [device.to_host(buffer, after=[each]) for each in watched]
        await assert_pending(device, "watch", *watched, *copies)
        assert device.watch(stream).withdraw()
    for subject, copy in zip(subjects, copies, strict=True):
        assert (await copy == GRID + 1).all(), f"after= did not wait for {subject}"
    await aioze.gather(*(device.watch(each) for each in subjects * 100))
    with pytest.raises(TypeError, match="version 0"):
        device.watch(Stream(0, version=1))


async def test_closing_gives_up_a_watched_stream(other, stalled):
    async with aioze.open_device() as device:
        with stalled(0):
            watched = device.watch(other.default)
            closing = asyncio.create_task(device.aclose())
            with pytest.raises(aioze.ClosedError):
                await watched
        await closing  # CUDA's frees wait for every stream.


async def test_blocking_mode_sees_the_callers_stream(other, stalled):
    def work(device, array, stream):
        with other.using(stream):
            array += 1
            return device.to_host(device.from_dlpack(array))

    array, stream = other.array(GRID), other.new_stream()
    with aioze.blocking.open_device() as device:
        device.watch(other.default).wait()
        with stalled(other.handle(stream)):
            result = asyncio.create_task(asyncio.to_thread(work, device, array, stream))
            await until(lambda: device.stats().pending or result.done())
            watched = device.watch(stream)
            assert not (result.done() or watched.done()), "it waited for another stream"
        watched.wait()
        assert (await result == GRID + 1).all()


async def test_a_capturing_stream_is_refused(device):
    stream = load("cupy").cuda.Stream(non_blocking=True)
    stream.begin_capture()
    try:
        with pytest.raises(ValueError, match="being captured"):
            device.watch(stream)
    finally:
        stream.end_capture()
    await device.watch(stream)


async def test_managed_memory(device):
    cupy, torch = load("cupy"), load("torch")
    buffer = await device.from_host(GRID, kind="shared")
    assert cupy.from_dlpack(buffer).data.ptr == buffer.address
    assert np.from_dlpack(buffer).ctypes.data == buffer.address
    assert torch.as_tensor(buffer, device="cuda").data_ptr() == buffer.address
    array = cupy.ndarray(GRID.shape, GRID.dtype, cupy.cuda.malloc_managed(GRID.nbytes))
    array.set(GRID)
    imported = await device.from_dlpack(array)
    assert imported.kind == "shared"
    await device.prefetch(imported)
    assert (await device.to_host(imported) == GRID).all()


async def test_reversed_views_and_records(device):
    cupy = load("cupy")
    buffer = await device.from_host(GRID)
    assert (cupy.from_dlpack(buffer[::-1]).get() == GRID[::-1]).all()
    array = cupy.array(GRID)[::-1, ::-2]
    for each in (array, Interface(array)):
        assert (await device.to_host(await device.from_dlpack(each)) == GRID[::-1, ::-2]).all()
    records = buffer.view([("a", "i4"), ("b", "f4")])
    assert (await device.from_dlpack(Interface(records))).dtype == records.dtype


async def test_host_memory_and_what_cannot_be_imported(device):
    torch = load("torch")
    pinned = torch.zeros(GRID.shape, dtype=torch.int32, pin_memory=True)
    buffer = await device.from_dlpack(pinned)
    assert (buffer.kind, buffer.address) == ("host", pinned.data_ptr())
    await device.memcpy(buffer, await device.from_host(GRID))
    assert (pinned.numpy() == GRID).all()
    tensor = torch.zeros(4, device="cuda")
    for wrong, error, message in (
        (torch.zeros(4), aioze.UnsupportedError, "pageable.*from_host"),
        (tensor.clone().requires_grad_(), BufferError, "detach"),
        (Interface(tensor, mask=tensor), BufferError, "mask"),
        (Interface(tensor, data=(GRID.ctypes.data, False)), BufferError, "CUDA does not know"),
    ):
        with pytest.raises(error, match=message):
            await device.from_dlpack(wrong)


async def test_a_process_exits_cleanly_with_memory_on_both_sides():
    require(importlib.util.find_spec("torch"), "torch")
    script = """
        async def main():
            async with aioze.open_device() as device:
                buffer = await device.from_host(np.arange(4))
                buffer.__dlpack__()
                assert not {"torch", "cupy"} & set(sys.modules)
                import torch
                tensor = torch.from_dlpack(buffer)
                return tensor, await device.from_dlpack(tensor + 1), buffer.__dlpack__()
        kept = asyncio.run(main())
        print(kept[0].tolist(), "cupy" in sys.modules)
    """
    assert run_script(script, PYTHONWARNINGS="ignore") == "[0, 1, 2, 3] False"


async def test_the_example():
    require(importlib.util.find_spec("torch"), "torch")
    done = run_python(ROOT / "examples" / "torch_feed.py", "--batches", 6)
    assert "The scores match" in done.stdout, done.stdout + done.stderr
    assert aioze.devices()[0].name in done.stdout
