"""DLPack with NumPy. tests/interop/test_interop_cuda.py has PyTorch and CuPy."""

import asyncio
import ctypes
import gc
import weakref

import numpy as np
import pytest
from support import BoomError, Gate, boom, require, run_script, turns, until

import aioze
from aioze._memory import dlpack

pytestmark = pytest.mark.asyncio
once, cpu_driver = pytest.mark.once, pytest.mark.cpu_driver

BUMP = "kernel void bump(global int *x) { x[get_global_id(0)] += 1; }"
VIEWS = [np.s_[...], np.s_[1:3], np.s_[:, ::2], np.s_[::-1, 4:0:-3], np.s_[2, 3, ...], np.s_[:0]]


class Legacy:
    """Speaks DLPack from before version 1.0."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, stream=None):
        return self._array.__dlpack__(stream=stream)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


class Claimed:
    """An array whose device, or some fields of whose capsule, are not NumPy's."""

    def __init__(self, array, device=(1, 0), major=1, **fields):
        self._array, self._device, self._major, self._fields = array, device, major, fields

    def __dlpack__(self, **options):
        capsule = self._array.__dlpack__(**options)
        header, tensor = dlpack._open(capsule)
        header.major = self._major
        for name, value in self._fields.items():
            setattr(tensor, name, value)
        return capsule

    def __dlpack_device__(self):
        return self._device


async def released(device):
    await until(lambda: not device.stats().bytes_in_use)


@pytest.mark.parametrize("kind", ["host", "shared"])
async def test_numpy_shares_every_view(device, kind):
    data = np.arange(24, dtype=np.int32).reshape(4, 6)
    buffer = await device.from_host(data, kind=kind)
    for index in VIEWS:
        view = buffer[index]
        array = np.from_dlpack(view)
        np.testing.assert_array_equal(array, data[index], strict=True)
        assert not array.size or array.ctypes.data == view.address
    np.from_dlpack(buffer)[1] = -1
    assert (await device.to_host(buffer[1]) == -1).all()


async def test_device_memory_is_exported_only_where_others_can_reach_it(device):
    buffer = await device.from_host(np.arange(4))
    if device.info.type == "cpu":
        array = np.from_dlpack(buffer)
        assert array.ctypes.data == buffer.address
        gate = Gate(device, buffer)
        copy = device.memcpy(out := np.empty_like(array), array)
        await turns()
        assert not copy.done()
        gate.open()
        await copy
        assert out.tolist() == [0, 1, 2, 3]
    elif device.info.id.startswith("cuda"):
        assert buffer.__dlpack_device__()[0] == 2
    else:
        for export in (buffer.__dlpack__, buffer.__dlpack_device__):
            with pytest.raises(BufferError, match="kind='shared'"):
                export()
    assert hasattr(buffer, "__cuda_array_interface__") == device.info.id.startswith("cuda")


@once
async def test_export_options(device):
    buffer = await device.from_host(np.arange(6, dtype=np.uint8), kind="host")
    assert buffer.__dlpack_device__() == (1, 0)
    assert '"dltensor"' in repr(buffer.__dlpack__())
    assert '"dltensor_versioned"' in repr(buffer.__dlpack__(max_version=(1, 3)))
    assert np.from_dlpack(Legacy(buffer)).ctypes.data == buffer.address
    assert not np.from_dlpack(buffer.readonly()).flags.writeable
    copy = np.from_dlpack(buffer.readonly(), copy=True)
    copy[:] = 9
    assert buffer.numpy().tolist() == [0, 1, 2, 3, 4, 5]
    with pytest.raises(BufferError, match="read-only view needs DLPack 1"):
        buffer.readonly().__dlpack__()
    with pytest.raises(BufferError, match="cannot wait for a copy"):
        buffer.__dlpack__(dl_device=(10, 0))
    for dtype in ("V2", ">i2", "S3"):
        with pytest.raises(BufferError, match="DLPack has no type"):
            np.from_dlpack(buffer.view(dtype))
    with pytest.raises(BufferError, match="whole elements"):
        np.from_dlpack(buffer.reshape(2, 3)[:, :2].view("u2"))
    buffer.free()
    with pytest.raises(aioze.ClosedError, match="freed"):
        np.from_dlpack(buffer)


@once
@cpu_driver
async def test_a_modules_variable_is_not_exported(device):
    module = await device.compile("global int n = 1; kernel void k() { n++; }")
    with pytest.raises(BufferError, match=r"module's variable|kind='shared'"):
        module.variable("n", "i4").__dlpack__()


@once
async def test_export_waits_for_nothing_and_names_settled(device):
    buffer = await device.zeros(8, np.int32, kind="host")
    for held in (buffer[:4], buffer[:4].readonly()):
        gate = Gate(device, held)
        with pytest.raises(BufferError, match=r"await device\.settled"):
            np.from_dlpack(buffer)
        with pytest.raises(BufferError, match="settled"):
            await asyncio.to_thread(np.from_dlpack, buffer[3:5])
        assert np.from_dlpack(buffer[4:]).shape == (4,)
        gate.open()
        await device.settled(buffer)
        assert np.from_dlpack(buffer).shape == (8,)


@once
async def test_a_host_task_exports_what_it_holds(device):
    buffer = await device.zeros(8, np.int32, kind="host")
    task = device.call(lambda view: np.from_dlpack(view[1:]).fill(7), buffer[:4])
    assert (await device.to_host(buffer)).tolist() == [0, 7, 7, 7, 0, 0, 0, 0]
    await task
    assert await device.call(lambda view: np.from_dlpack(view).sum(), buffer.readonly()) == 21
    for given in (buffer.readonly(), buffer[:4]):
        with pytest.raises(BufferError, match="settled"):
            await device.call(lambda _: np.from_dlpack(buffer), given)


@once
async def test_invalid_bytes_are_not_exported(device):
    buffer = await device.zeros(8, np.int32, kind="host")
    with pytest.raises(BoomError):
        await device.call(boom, buffer[:2])
    with pytest.raises(BufferError, match="invalid") as caught:
        np.from_dlpack(buffer)
    assert isinstance(caught.value.__cause__, BoomError)
    await device.fill(buffer[:2], 1)
    assert np.from_dlpack(buffer).sum() == 2


@once
@pytest.mark.parametrize("kind", ["host", pytest.param("device", marks=cpu_driver)])
async def test_an_export_outlives_its_buffer_and_its_device(device, kind):
    other = device
    async with aioze.open_device() as device:
        kind = kind if device.info.type == "cpu" else "host"
        with await device.from_host(np.arange(64), kind=kind) as buffer:
            first = np.from_dlpack(buffer)
        assert device.stats().bytes_in_use == first.nbytes
        del first
        await released(device)
        with await device.from_host(np.arange(64), kind=kind) as buffer:
            kept = np.from_dlpack(buffer)
        await device.zeros(64, kept.dtype, kind=kind)
        before = await other.from_host(kept)
    await other.zeros(64, kept.dtype, kind=kind)
    for copy in (before, await other.from_host(kept)):
        assert (await other.to_host(copy)).tolist() == list(range(64))


@once
@pytest.mark.parametrize("version", [None, (1, 0)])
async def test_an_unused_capsule_is_dropped_while_an_exception_unwinds(device, version):
    # https://github.com/pytorch/pytorch/pull/84542
    def capsule():
        with buffer:
            return buffer.__dlpack__(max_version=version)

    buffer = await device.empty(100, np.uint8, kind="host")
    with pytest.raises(BoomError):
        [capsule(), boom()]  # Only the interpreter's stack holds it.
    await released(device)
    # A block that went back twice would be handed out twice.
    first, second = [await device.empty(100, np.uint8, kind="host") for _ in range(2)]
    assert first.address != second.address
    assert device.stats().bytes_in_use == 200


@once
async def test_a_capsule_keeps_its_deleter_for_a_consumer_in_c(device):
    with await device.empty(100, np.uint8, kind="host") as buffer:
        capsule = buffer.__dlpack__(max_version=(1, 0))
    header, _ = dlpack._open(capsule)
    used = b"used_dltensor_versioned"
    ctypes.pythonapi.PyCapsule_SetName(ctypes.py_object(capsule), used)
    del capsule
    assert device.stats().bytes_in_use == 100
    deleter = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(header.deleter)
    await asyncio.to_thread(deleter, ctypes.addressof(header))
    await released(device)


@cpu_driver
async def test_commands_work_on_imported_arrays(device):
    bump = (await device.compile(BUMP))["bump"]
    whole = np.arange(24, dtype=np.int32)  # All of these share a page, and some their bytes.
    left, right, again = [await device.from_dlpack(each) for each in (*np.split(whole, 2), whole)]
    assert (left.address, left.kind, device.stats().bytes_in_use) == (whole.ctypes.data, "host", 0)
    await aioze.gather(*(device.launch(bump, each.size, each) for each in (left, right, again)))
    assert whole.tolist() == list(range(2, 26))
    graph = device.graph()
    graph.launch(bump, 12, right)
    await aioze.gather(graph.replay(), graph.replay())
    assert whole[11:13].tolist() == [13, 16]
    grid = whole.reshape(4, 6)
    for array in (grid.T, *(grid[index] for index in VIEWS)):
        buffer = await device.from_dlpack(array)
        on_device = await device.from_host(buffer)
        np.testing.assert_array_equal(await device.to_host(on_device), array, strict=True)
        await device.fill(on_device, array.size)
        await device.memcpy(buffer, on_device)
        assert (array == array.size).all()


@cpu_driver
async def test_imports_and_their_array_keep_one_order(device, driver):
    bump = (await device.compile(BUMP))["bump"]
    array, source = np.zeros(8, np.int32), await device.from_host(np.arange(8, dtype=np.int32))
    first, second = await device.from_dlpack(array[:6]), await device.from_dlpack(array[2:])
    gate = Gate(device, first)
    work = [device.launch(bump, 6, second), device.fill(array[5:], 5)]
    await turns()
    assert not any(each.done() for each in work)
    gate.open()
    await aioze.gather(*work)
    assert array.tolist() == [0, 0, 1, 1, 1, 5, 5, 5]
    # A small download reaches its array late, and the kernel must not get there first.
    with driver.holding():
        work = [device.launch(bump, 8, source), device.memcpy(array, source)]
        work.append(device.launch(bump, 6, first))
        await turns()
    await aioze.gather(*work)
    assert array.tolist() == [2, 3, 4, 5, 6, 7, 7, 8]
    await device.memcpy(second, first)
    assert array.tolist() == [2, 3, 2, 3, 4, 5, 6, 7]


@cpu_driver
async def test_an_import_waits_for_a_small_download(device):
    array, source = np.zeros(8, np.int32), await device.from_host(np.ones(8, np.int32))
    bump = (await device.compile(BUMP))["bump"]
    event = device.event()
    device.memcpy(array, source, after=[event])
    importing = asyncio.create_task(device.from_dlpack(array))
    await turns()
    event.set()
    await device.launch(bump, 8, await importing)
    assert (array == 2).all()


@once
@cpu_driver
async def test_an_import_holds_its_array_until_both_sides_are_done(device):
    array = np.arange(8)
    alive = weakref.ref(array)
    buffer = await device.from_dlpack(Legacy(array))
    del array
    gate, copy = Gate(device, buffer), device.to_host(buffer)
    buffer.free()
    await device.trim()
    assert alive() is not None
    gate.open()
    assert (await copy).tolist() == list(range(8))
    await until(lambda: alive() is None)


@once
@cpu_driver
async def test_closing_gives_imports_back():
    arrays = [np.arange(8), np.arange(8)]
    alive = list(map(weakref.ref, arrays))
    async with aioze.open_device() as device:
        buffers = [await device.from_dlpack(arrays.pop(0)) for _ in range(2)]
        shown = np.from_dlpack(buffers[1])
    assert [each() is None for each in alive] == [True, False]
    assert shown.tolist() == list(range(8))
    del shown
    assert alive[1]() is None
    with pytest.raises(aioze.ClosedError):
        await device.from_dlpack(np.arange(8))


@once
@cpu_driver
async def test_a_cancelled_import_holds_nothing(device):
    array = np.arange(8)
    alive = weakref.ref(array)
    event = device.event()
    download = device.memcpy(array, await device.zeros(8, array.dtype), after=[event])
    importing = asyncio.create_task(device.from_dlpack(array))
    del array
    await until(lambda: device._runtime.allocator.host_index.loans)
    importing.cancel()
    with pytest.raises(asyncio.CancelledError):
        await importing
    event.set()
    await download
    del importing
    gc.collect()
    await until(lambda: alive() is None)


@once
async def test_importing_our_own_export_gives_a_view_of_it(device):
    with await device.zeros(8, np.int32, kind="host") as buffer:
        array = np.from_dlpack(buffer)
        gate = Gate(device, buffer)
        back = await device.from_dlpack(array[::-2])
    fill = device.fill(back, 1)
    await turns()
    assert not fill.done()
    gate.open()
    await fill
    assert array.tolist() == [0, 1] * 4
    again = await device.from_dlpack(array)  # of a buffer that was freed
    async with aioze.open_device() as other:
        with pytest.raises(ValueError, match="another open device"):
            await other.from_dlpack(array)
    del array, back
    assert (await device.to_host(again)).tolist() == [0, 1] * 4
    again.free()
    await released(device)


@once
@cpu_driver
@pytest.mark.parametrize("kind", ["host", "shared", "device"])
async def test_an_array_from_a_closed_device_is_imported(device, kind):
    bump = (await device.compile(BUMP))["bump"]
    async with aioze.open_device() as closed:
        kind = kind if closed.info.type == "cpu" else "host"
        array = np.from_dlpack(await closed.from_host(np.zeros(8, np.int32), kind=kind))
    event = device.event()
    device.fill(array, 1, after=[event])
    importing = asyncio.create_task(device.from_dlpack(array))
    await turns()
    event.set()
    await device.launch(bump, 8, buffer := await importing)
    assert (array == 2).all()
    gate, fill = Gate(device, buffer), device.fill(array, 5)
    await turns()
    overtook = fill.done()
    gate.open()
    await fill
    assert not overtook


@once
@cpu_driver
async def test_another_loops_memory_is_imported_as_any_array(device):
    bump = (await device.compile(BUMP))["bump"]

    async def make():
        async with aioze.open_device() as other:
            return np.from_dlpack(await other.from_host(np.zeros(8, np.int32), kind="host"))

    array = await asyncio.to_thread(asyncio.run, make())
    await device.launch(bump, 8, await device.from_dlpack(array))
    assert (array == 1).all()


@once
@cpu_driver
async def test_exported_device_memory_cannot_be_pinned(device):
    require(device.info.has("pinning"), "a device that can pin arrays")
    kind = "device" if device.info.type == "cpu" else "host"
    buffer = await device.from_host(np.zeros(4096, np.int32), kind=kind)
    with pytest.raises(ValueError, match="a buffer's memory"):
        await device.pin(np.from_dlpack(buffer))


@once
@cpu_driver
async def test_an_import_of_its_own_memory_ends_with_the_device():
    array = np.zeros(1 << 16, np.int32)
    alive = weakref.ref(array)
    async with aioze.open_device() as device:
        require(device.info.has("pinning"), "a device that can pin arrays")
        buffers = [await device.pin(array), await device.from_dlpack(array)]
    del array
    assert alive() is None and all("closed" in repr(each) for each in buffers)


@once
async def test_a_pinned_array_is_imported_as_a_view_of_its_pin(device):
    require(device.info.has("pinning"), "a device that can pin arrays")
    array = np.zeros(1 << 16, np.int32)
    with await device.pin(array):
        part = await device.from_dlpack(array[8:16])
    await device.memcpy(part, await device.from_host(np.ones(8, np.int32)))
    assert np.flatnonzero(array).tolist() == list(range(8, 16))


@once
@cpu_driver
async def test_imported_types_and_flags(device):
    for dtype in "?bBhHiIqQefdFD":
        array = np.arange(3).astype(dtype)
        buffer = await device.from_dlpack(array)
        np.testing.assert_array_equal(np.from_dlpack(buffer), array, strict=True)
    array = np.arange(4, dtype=np.int16)
    shifted = await device.from_dlpack(Claimed(array[:3], byte_offset=2, strides=None))
    assert (await device.to_host(shifted)).tolist() == [1, 2, 3]
    unsigned = (ctypes.c_int64 * 1)((2**64 - 2) // 2)
    backwards = await device.from_dlpack(Claimed(array[::-1], strides=unsigned))
    assert (await device.to_host(backwards)).tolist() == [3, 2, 1, 0]
    repeated = np.lib.stride_tricks.as_strided(array, (2, 4), (0, 2))
    for source in (np.frombuffer(b"abcd", np.uint8), repeated):
        buffer = await device.from_dlpack(source)
        np.testing.assert_array_equal(await device.to_host(buffer), source)
        with pytest.raises(ValueError, match="read-only"):
            device.fill(buffer, 0)


@once
async def test_what_cannot_be_imported(device):
    array = np.zeros(4, np.uint16)
    for wrong, error, message in (
        ([1, 2], TypeError, "with __dlpack__ or __cuda_array_interface__, not list"),
        (array.__dlpack__(), TypeError, "not PyCapsule"),
        (Claimed(array, device=(14, 0)), aioze.UnsupportedError, "SYCL context"),
        (Claimed(array, device=(10, 0)), aioze.UnsupportedError, "DLPack device 10"),
        (Claimed(array, major=2), BufferError, "DLPack 2"),
        (Claimed(array, code=17), BufferError, "no dtype for DLPack's type 17"),
        (Claimed(array, lanes=4), BufferError, "no dtype"),
        (Claimed(array, data=0), BufferError, "address 0x0"),
    ):
        with pytest.raises(error, match=message):
            await device.from_dlpack(wrong)


@once
@cpu_driver
async def test_cuda_objects_need_an_nvidia_gpu(device):
    class Array:
        __cuda_array_interface__ = property(lambda self: {"version": 3})

    for array in (Array(), Claimed(np.zeros(4), device=(2, 0))):
        with pytest.raises(aioze.UnsupportedError, match="CUDA memory"):
            await device.from_dlpack(array)


@once
@cpu_driver
async def test_a_cuda_stream_needs_an_nvidia_gpu(device):
    class Stream:
        def __cuda_stream__(self):
            return 0, 1

    with pytest.raises(aioze.UnsupportedError, match="cannot watch a CUDA stream"):
        device.watch(Stream())


@once
@cpu_driver
async def test_blocking_mode_and_what_is_loaded():
    script = """
        assert not {"aioze._memory.dlpack", "aioze._memory.cuda"} & set(sys.modules)
        array = np.arange(4)
        with aioze.blocking.open_device() as device:
            buffer = device.from_dlpack(array)
            device.fill(buffer[2:], 9)
            kept = np.from_dlpack(buffer)
            capsule = device.zeros(4, "i4", kind="host").__dlpack__()
        print(array, kept, {"torch", "cupy"} & set(sys.modules))
    """
    assert run_script(script, AIOZE_CPU_SHAPE="host") == "[0 1 9 9] [0 1 9 9] set()"


@once
@cpu_driver
async def test_an_old_capsule_is_writable_unless_its_library_is_immutable(device):
    array = np.zeros(4, np.int32)
    await device.fill(await device.from_dlpack(Legacy(array)), 1)
    like_jax = type("ArrayImpl", (Legacy,), {"__module__": "jaxlib._jax"})
    buffer = await device.from_dlpack(type("Derived", (like_jax,), {})(array))
    with pytest.raises(ValueError, match="read-only"):
        device.fill(buffer, 2)
    assert (await device.to_host(buffer)).tolist() == [1] * 4
