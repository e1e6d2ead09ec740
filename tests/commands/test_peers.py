"""Commands on memory of several devices, and what closing or losing one of them does."""

import threading
from contextlib import suppress

import numpy as np
import pytest
import pytest_asyncio
from support import MIB, TESTS, BoomError, Gate, run_script, until
from test_copies import noise, random_view

import aioze
from aioze._commands.copy.peers import PeerDevice

pytestmark = pytest.mark.asyncio


@pytest_asyncio.fixture
async def other(driver):
    async with aioze.open_device(staging_chunk=256 << 10, staging_chunks=2) as other:
        yield other
        driver.reset()


@pytest.fixture(params=["direct", "staged"])
def path(request, monkeypatch):
    """Devices on the same hardware always reach each other, so "staged" patches in a refusal."""
    if request.param == "staged":
        monkeypatch.setattr(PeerDevice, "can_read", lambda self, other: False)
    return request.param


@pytest.mark.parametrize("seed", range(4))
async def test_random_views_cross_like_numpy(device, other, path, seed):
    rng = np.random.default_rng(seed)
    extents = [(50,), (6, 8, 12), (500, 600), (4, 30, 5, 190)][seed]
    dtype = np.dtype(["u1", "c16", "i4", "i8"][seed])
    async with aioze.open_device() as third:
        places = [(device, "device"), (other, "device")] * 2 + [(device, "shared"), (other, "host")]
        models = [noise(extents, dtype, i) for i in range(len(places) + 1)]
        models[3] = models[3].astype(dtype.newbyteorder())
        real = []
        for model, (owner, kind) in zip(models, places, strict=False):
            real.append(await owner.empty(extents, model.dtype, kind=kind))
            third.memcpy(real[-1], model.copy())
        real.append(models[-1].copy())
        for _ in range(60):
            shape = [n if rng.random() < 0.4 else int(rng.integers(1, n + 1)) for n in extents]
            (to, origin), submitter = (
                rng.integers(0, len(real), 2),
                rng.choice([device, other, third]),
            )
            there, here = random_view(rng, extents, shape), random_view(rng, extents, shape)
            if rng.random() < 0.15:
                models[to][there] = value = int(rng.integers(0, 100))
                submitter.fill(real[to][there], value)
            else:
                models[to][there] = models[origin][here].copy()
                submitter.memcpy(real[to][there], real[origin][here])
        for model, each in zip(models, real[:-1], strict=False):
            assert np.array_equal(await third.to_host(each), model)
        await device.settled(real[-1])
        assert np.array_equal(real[-1], models[-1])


async def test_a_transposed_view_of_shared_memory(device, other, path):
    data = noise((300, 400))
    shared, x = await device.empty((400, 300), "i4", kind="shared"), await other.from_host(data)
    await device.memcpy(shared.numpy().T, x)
    assert np.array_equal(shared.numpy(), data.T)
    await device.memcpy(x[::-1], shared.numpy().T)
    assert np.array_equal(await device.to_host(x), data[::-1])


@pytest.mark.parametrize("order", "=>")
async def test_elements_larger_than_a_chunk(device, other, path, order):
    data = np.zeros(2, [("samples", "u4", 70_000)])
    data["samples"] = noise((2, 70_000))
    y = await other.empty(2, data.dtype.newbyteorder(order))
    await other.memcpy(y, await device.from_host(data))
    assert np.array_equal((await other.to_host(y))["samples"], data["samples"])


@pytest.mark.cpu_driver
async def test_the_appends_of_each_path(device, other, driver, path):
    x, y = await device.from_host(noise((512, 512))), await other.zeros((512, 512), "i4")
    # Packed, pulled and unpacked; or down and up, in chunks of 128 KiB.
    expected = {"direct": (1, 3), "staged": (16, 8)}[path]
    for view, appends in zip(np.s_[:, (slice(None), slice(256))], expected, strict=True):
        before = driver.counts().appended
        await device.memcpy(y[view], x[view])
        assert driver.counts().appended - before == appends
    assert (device.stats().bytes_in_use, other.stats().bytes_in_use) == (MIB, MIB)
    copy = await other.from_host(x)
    assert np.array_equal(await other.to_host(copy), noise((512, 512)))


@pytest.mark.once
@pytest.mark.cpu_driver
async def test_two_cards_are_asked_once_and_off_the_loop():
    script = """
    import threading
    from aioze._cpu_controls import CpuControls
    from aioze._ze.context import Context

    driver, asked, can_access = CpuControls(), [], Context.can_access
    Context.can_access = lambda *args: asked.append(threading.get_ident()) or can_access(*args)

    async def copies(first, second, failing=False):
        asked.clear()
        async with aioze.open_device(first) as a, aioze.open_device(second) as b:
            x, y = await a.from_host(np.arange(9)), await b.zeros((3, 9), int)
            driver.fail("zeDeviceCanAccessPeer", times=failing)
            before = driver.counts().appended
            rows = [a.memcpy(y[i], x) for i in range(3)]
            outcomes = await asyncio.gather(*rows, return_exceptions=True)
            assert [type(each) for each in outcomes if each] == [aioze.DriverError] * failing
            print(len(asked), driver.counts().appended - before, end="; ")
            assert (await b.to_host(y[1:]) == np.arange(9)).all()
            assert threading.get_ident() not in asked

    async def main():
        first, second = aioze.devices("cpu")
        await copies(first, second)
        await copies(first, second, failing=True)
        driver.allow_peers(False)
        await copies(first, second)
        await copies("cpu:0.0", "cpu:0.1")
        await copies("cpu:0.0", "cpu:0.0.1")
        print(driver.take_misuse())
    asyncio.run(main())
    """
    assert run_script(script, AIOZE_CPU_SHAPE="tiles") == "1 3; 2 2; 1 6; 1 3; 0 3;"


async def test_hazards_after_and_withdrawal(device, other, path):
    x, y, z = await device.zeros(8, int), await other.zeros(8, int), await other.zeros(8, int)
    gate, signal = Gate(other, x), Gate(device)
    device.fill(x, 1)
    copy, unwanted = other.memcpy(y, x), device.memcpy(z, x)
    late = device.memcpy(x, y, after=[signal.operation])
    assert unwanted.withdraw()
    assert not copy.done()
    gate.open()
    assert (await device.to_host(y) == 1).all()
    assert not late.done()
    signal.open()
    await late
    with pytest.raises(aioze.DependencyError):
        await device.memcpy(x, z)


async def test_invalid_bytes_cross_over_and_are_repaired(device, other, path):
    x, y = await device.zeros(8, int), await other.zeros(8, int)
    Gate(device, x[:4], fails=True).open()
    device.memcpy(y, x)
    with pytest.raises(aioze.DependencyError) as caught:
        await other.to_host(y[6:])
    assert isinstance(caught.value.__cause__, BoomError)
    other.memcpy(y[4:], x[4:])
    assert not (await other.to_host(y[4:])).any()


@pytest.mark.cpu_driver
@pytest.mark.parametrize("skip", [0, 1])
async def test_a_failed_step_gives_back_chunks_and_scratch(device, other, driver, path, skip):
    x, y = await other.from_host(noise((64, 64))), await device.zeros((64, 64), "i4")
    for _ in range(3):  # more often than `other` has chunks
        driver.fail("zeCommandListAppendMemoryCopyRegion", skip=skip)
        with pytest.raises(aioze.DriverError):
            await device.memcpy(y[:, :9], x[:, :9])
    assert device.stats().bytes_in_use == other.stats().bytes_in_use == x.nbytes
    await device.memcpy(y, x)
    assert np.array_equal(await device.to_host(y), noise((64, 64)))


async def test_a_graph_copies_between_devices(device, other, path):
    x, y, graph = await device.empty(8, int), await other.empty(8, int), device.graph()
    fill = graph.fill(x, 0)
    graph.memcpy(y, x)
    for value in range(3):
        fill.update(x, value)
        await graph.replay()
        assert (await other.to_host(y) == value).all()


async def test_bad_copies_are_refused(device, other):
    x, y = await device.zeros(4, int), await other.zeros(4, int)
    for dst, src, error, text in [
        (y[1:], x, ValueError, "does not broadcast"),
        (y.view(float), x, TypeError, "does not cast"),
        (y.readonly(), x, ValueError, "read-only"),
    ]:
        with pytest.raises(error, match=text):
            device.memcpy(dst, src)
    await other.aclose()
    with pytest.raises(aioze.ClosedError, match="device is closed"):
        device.memcpy(x, y)


@pytest.mark.parametrize("kind", ["device", "host", "shared"])
@pytest.mark.parametrize("abort", [False, True])
async def test_closing_neither_waits_for_a_guest_nor_fails_it(device, driver, path, kind, abort):
    data, gate = noise(MIB // 4), Gate(device)
    x = await device.empty(data.shape, "i4")
    with suppress(BoomError):
        async with aioze.open_device() as other:
            y, z = [await other.from_host(data, kind=kind) for _ in range(2)]
            device.memcpy(z[::-1], y, after=[gate.operation])
            device.memcpy(x, z)
            address = z.address
            if abort:
                raise BoomError
    with pytest.raises(aioze.ClosedError):
        device.memcpy(x, y)
    gate.open()
    await device.drain()
    await until(lambda: driver.memory(address) is None)  # before staging can take that address
    assert np.array_equal(await device.to_host(x), data[::-1])


@pytest.mark.cpu_driver
async def test_closing_keeps_what_an_engine_is_reading(device, driver, path):
    x = await device.empty(8, int)
    async with aioze.open_device() as other:
        y = await other.from_host(np.arange(8))
        address = y.address
        driver.hold("copy")
        device.memcpy(x, y)
        y.free()
        await until(driver.pending)
    assert driver.memory(address)
    driver.reset()
    assert (await device.to_host(x)).tolist() == list(range(8))
    await until(lambda: driver.memory(address) is None)


async def test_a_withdrawn_guest_lets_the_device_go(device, driver):
    x = await device.zeros(8, int)
    gate = Gate(device, x)
    async with aioze.open_device() as other:
        y = await other.zeros(8, int)
        copy, address = device.memcpy(y, x), y.address
    assert copy.withdraw()
    await until(lambda: driver.memory(address) is None)
    gate.open()


async def test_an_aborted_close_does_not_wait_for_another_devices_work(device):
    x = await device.zeros(8, int)
    gate, other = Gate(device, x), await aioze.open_device()
    copy = other.memcpy(x, await other.zeros(8, int))
    with pytest.raises(BoomError):
        async with other:
            raise BoomError
    assert isinstance(copy.exception(), aioze.WithdrawnError)
    gate.open()
    await device.fill(x, 1)


@pytest.mark.parametrize("kind", ["host", "shared"])
async def test_a_host_task_keeps_a_closed_devices_memory(device, driver, kind):
    go = threading.Event()
    async with aioze.open_device() as other:
        y = await other.from_host(np.arange(1000), kind=kind)
        address = y.address
        running = device.call(lambda array: go.wait() and int(array.sum()), y.numpy())
        waiting = device.call(lambda buffer: buffer.numpy(), y)
    go.set()
    assert await running == 499_500
    with pytest.raises(aioze.ClosedError):
        await waiting
    await until(lambda: driver.memory(address) is None)


async def lose_by(driver, operation):
    """Make aioze give up the device that runs the operation, although the driver goes on."""
    driver.fail("zeEventQueryStatus", times=1 << 30)
    with pytest.raises(aioze.DeviceLostError):
        await operation
    driver.forget_failures()  # Unlike reset(), this releases no held command.


@pytest.mark.cpu_driver
@pytest.mark.parametrize("lost", ["source", "destination"])
async def test_losing_one_side_fails_the_copy_and_spares_the_other(device, driver, path, lost):
    x, gate = await device.zeros(8, int), Gate(device)
    async with aioze.open_device() as other:
        y = await other.zeros(8, int)
        sides = (x, y) if lost == "source" else (y, x)
        copy = device.memcpy(*sides, after=[gate.operation])
        with driver.holding("fill"):  # Or it might end inside its append, with no query to fail.
            await lose_by(driver, other.fill(await other.empty(8, int), 0))
        with pytest.raises(aioze.DeviceLostError):
            device.memcpy(*sides)
    gate.open()
    with pytest.raises(aioze.DeviceLostError):
        await copy
    await device.fill(x, 3)
    assert (await device.to_host(x) == 3).all()


@pytest.mark.cpu_driver
@pytest.mark.parametrize("closes", [False, True])
async def test_memory_that_a_lost_engine_may_be_reading_is_not_freed(device, driver, closes):
    async with aioze.open_device() as reader:
        x, y = await device.zeros(8, int), await reader.zeros(8, int)
        with driver.holding("copy"):
            copy, address = reader.memcpy(y, x), x.address
            await until(driver.pending)
            await lose_by(driver, copy)
            x.free()
            await (device.aclose() if closes else device.trim())
            assert driver.memory(address)
    assert driver.memory(address) is None


@pytest.mark.once
@pytest.mark.cpu_driver
async def test_a_loop_that_ends_during_a_copy_frees_nothing_early():
    script = """
    from aioze._cpu_controls import CpuControls
    from aioze._device.lifetime import _open
    from support import until, wait_until

    driver = CpuControls()

    async def main():
        async with aioze.open_device() as a, aioze.open_device() as b:
            x, y = await a.zeros(8, int), await b.zeros(8, int)
            driver.hold("copy")
            a.memcpy(x, y)
            await until(driver.pending)
            raise asyncio.CancelledError

    try:
        asyncio.run(main())
    except asyncio.CancelledError:
        wait_until(lambda: any(each._stilling.locked() for each in list(_open)))
    driver.reset()
    wait_until(lambda: not _open)
    print(driver.counts()[:3], driver.take_misuse())
    """
    assert run_script(script, cwd=TESTS) == "(0, 0, 0)"
