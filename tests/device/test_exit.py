"""The end of a loop, of a forked child and of the process, with devices open and work pending."""

import asyncio
import itertools
import textwrap

import anyio
import numpy as np
import pytest
from support import MIB, BoomError, boom, run_python, run_script, until, wait_until

import aioze

pytestmark = pytest.mark.once

LOOPS = [("asyncio", {}), ("asyncio", {"use_uvloop": True}), ("trio", {})]
ENDLESS = "kernel void k(global volatile int *x) { x[1] = 1; while (!x[0]); }"


@pytest.mark.cpu_driver
@pytest.mark.parametrize(("backend", "options"), LOOPS, ids=["asyncio", "uvloop", "trio"])
def test_a_loop_that_ends_warns_of_an_open_device_and_releases_it(driver, caplog, backend, options):
    # https://github.com/python/asyncio/issues/258
    kept = []

    async def main():
        # Through `on_error`, aioze itself holds `kept`, and with it the device.
        device = await aioze.open_device(on_error=kept.append)
        x, failed = await device.zeros(MIB, np.uint8), device.call(boom)
        await until(failed.done)
        driver.hold("copy")
        kept.extend([device, x, failed, device.memcpy(np.zeros(MIB, np.uint8), x)])
        await until(driver.pending)

    with pytest.warns(ResourceWarning, match="never closed") as caught:
        anyio.run(main, backend=backend, backend_options=options)
    wait_until(lambda: caplog.records)
    assert driver.counts().nbytes > MIB
    driver.reset()
    wait_until(lambda: driver.counts()[:3] == (0, 0, 0))
    assert len(caught) == 1
    assert [record.exc_info[0] for record in caplog.records] == [BoomError]


def test_one_run_after_another_each_leaving_work(driver):
    # https://github.com/grpc/grpc/pull/23377
    earlier = []

    async def main(value):
        for old, x in earlier:
            for use in (lambda: old.fill(x, 0), old.barrier):  # noqa: B023
                with pytest.raises(RuntimeError, match="open the device again in this loop"):
                    use()
            await old.aclose()
        device = await aioze.open_device()
        x = await device.from_host(np.full(1000, value))
        assert (await device.to_host(x) == value).all()
        device.fill(x, 0, after=[device.call(anyio.sleep, 0)])
        device.fill(await device.empty(MIB, np.uint8), 1)
        earlier.append((device, x))

    for value in range(4):
        with pytest.warns(ResourceWarning, match="never closed"):
            asyncio.run(main(value))
    wait_until(lambda: all(device._lifetime.state.name == "RELEASED" for device, _ in earlier))


@pytest.mark.cpu_driver
def test_a_kernel_that_never_ends_stops_nothing_else():
    script = f"""
        from aioze._device import device as closing
        closing._GRACE = 0.01

        async def times_out(awaitable):
            try:
                await asyncio.wait_for(awaitable, 0.01)
            except TimeoutError:
                return True

        async def main():
            device = await aioze.open_device()
            x = await device.zeros(2, np.int32, kind="host")
            endless = device.launch((await device.compile({ENDLESS!r}))["k"], 1, x)
            behind = device.fill(x, 0)
            while not x.numpy()[1]:
                await asyncio.sleep(0.001)
            for wait in endless.wait, behind.wait, device.drain, lambda: device.settled(x):
                print(await times_out(wait()))
            print(await device.call(bool, 1))
            print((await device.to_host(await device.from_host(np.ones(1 << 18)))).all())
            print(await times_out(device.aclose()))
            print(isinstance(behind.exception(), aioze.WithdrawnError) and not endless.done())
            async with aioze.open_device() as other:
                print((await other.to_host(await other.from_host(np.ones(4)))).all())
        asyncio.run(main())
    """
    assert run_script(script, AIOZE_CPU_SHAPE="discrete").split() == ["True"] * 9


def test_a_device_that_is_open_at_exit_serves_exit_functions_then_warns_and_reports():
    script = """
        import asyncio, atexit

        async def late():
            await device.fill(x, 7)
            print(await device.to_host(x[:2]))
        atexit.register(lambda: loop.run_until_complete(late()))  # It runs after any of aioze's.
        import aioze

        async def main():
            global device, x, failed
            device = await aioze.open_device()
            await device.compile("kernel void k() {}")
            x, failed = await device.zeros(1 << 20, int), device.event()
            failed.fail(KeyError("unseen"))
            await device.to_host(x)  # Python 3.12 starts no thread at exit.
        loop = asyncio.new_event_loop()
        loop.run_until_complete(main())
    """
    done = run_python("-W", "always:<aioze", "-c", textwrap.dedent(script))
    assert (done.returncode, done.stdout) == (0, "[7 7]\n"), done.stderr
    assert done.stderr.count("KeyError: 'unseen'") == done.stderr.count("was never closed") == 1


def test_exit_while_daemon_threads_open_use_and_drop_devices():
    script = """
        import threading

        async def work(busy, reopens):
            while True:
                device = await aioze.open_device()
                x, array = await device.zeros(1 << 20, int), np.zeros(1 << 20, int)
                cycle = [x, device.queue()]
                cycle.append(cycle)
                while True:
                    await device.memcpy(array, x)
                    busy.release()
                    if reopens:
                        break

        busy = threading.Semaphore(0), threading.Semaphore(0)
        for reopens in False, True:
            run = work(busy[reopens], reopens)
            threading.Thread(target=asyncio.run, args=[run], daemon=True).start()
        for each in busy * 3:
            each.acquire()
    """
    assert run_script(script) == ""


@pytest.mark.cpu_driver
def test_exit_does_not_free_a_pinned_array_under_the_engine_that_writes_to_it():
    script = """
        from functools import partial

        class Watched(np.ndarray):
            __del__ = staticmethod(partial(os.write, 1, b"freed"))

        async def main():
            global device, pinned
            device = await aioze.open_device()
            pinned = await device.pin(Watched(1 << 23))
            for value in range(200):
                device.fill(pinned, value)
            await asyncio.sleep(0)
        asyncio.new_event_loop().run_until_complete(main())
    """
    assert run_script(script, AIOZE_CPU_SHAPE="discrete") == ""


def test_exit_waits_for_an_opening_that_was_given_up():
    script = """
        import threading, time
        from aioze._loop import exiting
        entered = threading.Event()

        def choose(info):
            entered.set()
            while not exiting._barred:
                time.sleep(0.001)
            time.sleep(0.05)  # Were it not waited for, the process would end now.
            os.write(1, b"finished")
            raise KeyError

        async def main():
            asyncio.ensure_future(aioze.open_device(choose))
            await asyncio.to_thread(entered.wait)
        asyncio.run(main())
    """
    assert run_script(script) == "finished"


def test_spawned_children_work_beside_their_parent_and_forked_ones_before_it(tmp_path):
    script = """
        import asyncio, multiprocessing, aioze, numpy as np

        async def total(value):
            async with aioze.open_device() as device:
                return int((await device.to_host(await device.from_host(np.full(4, value)))).sum())

        def child(value):
            print(asyncio.run(total(value)), flush=True)

        def run(method, value):
            process = multiprocessing.get_context(method).Process(target=child, args=[value])
            process.start()
            process.join()

        async def main():
            async with aioze.open_device():
                run("spawn", 2)
                print(await total(3))

        if __name__ == "__main__":
            run("fork", 1)
            asyncio.run(main())
    """
    (tmp_path / "main.py").write_text(textwrap.dedent(script))
    done = run_python("-W", "ignore::DeprecationWarning", tmp_path / "main.py")
    assert (done.stdout.split(), done.stderr) == (["4", "8", "12"], "")


@pytest.mark.cpu_driver
@pytest.mark.asyncio
async def test_a_device_its_queue_and_its_buffers_go_in_every_order(driver):
    # https://github.com/CHIP-SPV/chipStar/pull/1044
    for order in itertools.permutations(("device", "queue", "buffer", "array")):
        device = await aioze.open_device()
        x, queue = await device.zeros(4, int, kind="host"), [device.queue()]
        array = [x.numpy()]
        queue[0].fill(x, 1)
        for what in order * 2:
            if what == "device":
                await device.aclose()
            else:
                {"queue": queue.clear, "buffer": x.free, "array": array.clear}[what]()
        await until(lambda: driver.counts()[:3] == (0, 0, 0))
        assert driver.take_misuse() == ""
