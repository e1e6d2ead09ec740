"""The blocking mode: its calls, its threads, and its host tasks."""

import asyncio
import contextvars
import inspect
import mmap
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest
from support import KERNELS, MIB, PATIENCE, BoomError, boom, wait_until

import aioze
from aioze import blocking


@pytest.fixture
def device(driver):
    with blocking.open_device() as device:
        yield device
        driver.reset()


@pytest.fixture
def kernels(device):
    return device.compile(KERNELS)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as pool:
        yield pool


def this_line(offset=0):
    """The caller's line, or one that far from it, as a failure's note names it."""
    frame = inspect.currentframe().f_back
    return f"{__file__}:{frame.f_lineno + offset}, in {frame.f_code.co_name}"


def test_each_call_returns_its_result(device, kernels):
    data, out = np.arange(MIB, dtype=np.float32), np.zeros(MIB, np.float32)
    x, y = device.from_host(data), device.empty(MIB, np.float32)
    assert device.launch(kernels["scale"], MIB, x, y, 2) is None
    assert device.memcpy(out, y) is None
    assert (out == 2 * data).all()
    device.launch(kernel=kernels["empty"], size=1)
    device.fill(y[:2], 7)
    assert device.to_host(y[:3]).tolist() == [7, 7, 4]
    assert device.call(divmod, 7, 2) == (3, 1)
    assert device.barrier() is device.settled(x, out) is device.drain() is None
    assert device.stats().pending == 0
    assert device.info == aioze.devices()[0]
    assert device.native_handles.context
    assert repr(device).startswith("<aioze.blocking.Device ")
    assert kernels["add"].name == "add" and "add" in kernels
    assert {kernels["add"], kernels["add"], kernels["push"]} == {kernels["add"], kernels["push"]}


def test_a_call_keeps_nothing_once_it_has_returned(device):
    x, array = device.zeros(MIB, np.uint8), np.zeros(MIB, np.uint8)
    device.memcpy(array, x)
    references = weakref.ref(array), weakref.ref(device.to_host(x))
    del array, x
    assert [each() for each in references] == [None, None]
    assert device.stats().bytes_in_use == 0


def test_bad_input_raises_the_usual_errors(device):
    with pytest.raises(aioze.DeviceNotFoundError):
        blocking.open_device("cpu:99")
    with pytest.raises(ValueError, match="max_pending"):
        blocking.open_device(max_pending=0)
    with pytest.raises(aioze.BuildError):
        device.compile("kernel nonsense")
    with pytest.raises(ValueError, match="shape"):
        device.memcpy(device.empty(3, np.int32), np.zeros(4, np.int32))
    with pytest.raises(TypeError, match="after takes operations"):
        device.barrier([None])
    with pytest.raises(TypeError, match="fallback is a Queue"):
        device.queue(fallback=device)
    with pytest.raises(ValueError, match="nbytes"):
        device.reserve(-1)
    with pytest.raises(AttributeError, match="blocked"):
        aioze.blocked  # noqa: B018


def test_memory_calls(device):
    x = device.zeros(4, np.int32, alignment=4096)
    assert x.address % 4096 == 0 and device.buffer_at(x.address + 4) is x
    x.free()
    assert device.trim() >= 16
    array = np.frombuffer(mmap.mmap(-1, MIB), np.uint8)
    if device.info.has("pinning"):
        with device.pin(array) as pinned:
            device.fill(pinned, 1)
        assert array.all()
    else:
        with pytest.raises(aioze.UnsupportedError, match="pinning"):
            device.pin(array)


@pytest.mark.beyond_pocl
def test_module_calls(device):
    source = "global int out; int twice(int); kernel void k(void) { out = twice(21); }"
    caller = device.compile(source, partial=True, options=["-cl-std=CL2.0"])
    module = device.link(caller, device.compile("int twice(int n) { return 2 * n; }", partial=True))
    for each in module, device.load(module.native_binary()):
        device.launch(each["k"], 1)
        assert device.to_host(each.variable("out", np.int32))[0] == 42
    kernel = module["k"]
    assert kernel.argument_count == 0 and kernel.native_handle
    if device.info.has("cooperative_launch"):
        assert kernel.max_cooperative_groups(1) >= 1
    module.unload()
    with pytest.raises(aioze.ClosedError, match="unloaded"):
        device.launch(kernel, 1)


def test_queues(device, kernels, pool):
    x, event = device.zeros(1, np.int64), device.event()
    quiet = device.queue(discard=True)
    assert quiet.ordered and quiet.idle
    for digit in 1, 2, 3:
        assert quiet.launch(kernels["push"], 1, x, digit, after=[event]) is None
    last = quiet.last
    assert not last.done() and not quiet.idle
    event.set()
    assert last.wait() is quiet.drain() is None
    assert device.queue().to_host(x)[0] == 123

    event, spare = device.event(), device.queue()
    narrow = device.queue(max_pending=1, fallback=spare)
    waiting = pool.submit(narrow.barrier, [event])
    wait_until(lambda: not narrow.idle)
    assert narrow.call(lambda: spare.idle) is False
    event.set()
    waiting.result()

    quiet.call(boom)
    with pytest.raises(ExceptionGroup) as caught:
        quiet.drain()
    assert caught.group_contains(BoomError)


def test_graphs(device, kernels):
    x, graph, inner = device.zeros(1, np.int64), device.graph(), device.graph()
    first = graph.launch(kernels["push"], 1, x, 1)
    inner.launch(kernels["push"], 1, x, 2)
    read = graph.to_host(x, after=[graph.subgraph(inner, after=[first])])
    assert graph.replay() is None
    assert read.result()[0] == 12
    first.update(kernels["push"], 1, x, 3)
    graph.replay()
    assert read.result()[0] == 1232
    assert graph.to_dot().startswith("digraph")


def test_events(device, pool):
    x, event = device.zeros(1, np.int32), device.event()
    filling = pool.submit(device.fill, x, 1, after=[event])
    wait_until(lambda: device.stats().pending == 2)
    with pytest.raises(RuntimeError, match="pending"):
        event.result()
    event.set()
    assert event.done() and event.exception() is None
    filling.result()
    assert device.to_host(x)[0] == 1
    assert blocking.gather(event, event) == [None, None]

    failed, withdrawn = device.event(), device.event()
    failed.fail(BoomError())
    with pytest.raises(aioze.DependencyError):
        device.fill(x, 2, after=[failed])
    with pytest.raises(BoomError):
        failed.wait()
    assert withdrawn.withdraw()
    with pytest.raises(aioze.WithdrawnError):
        withdrawn.result()


def test_a_generator_in_after_may_call_the_device(device):
    def ready():
        device.drain()
        event = device.event()
        event.set()
        yield event

    assert device.call(int, "5", after=ready()) == 5


def test_two_devices_share_their_order(device, pool):
    array, event = np.zeros(4, np.int32), device.event()
    with blocking.open_device() as other:
        device.queue(discard=True).fill(array, 5, after=[event])
        reading = pool.submit(other.from_host, array)
        wait_until(lambda: other.stats().pending)
        event.set()
        assert other.to_host(reading.result()).tolist() == [5] * 4


def test_a_failure_names_the_callers_line(device):
    with pytest.raises(BoomError) as caught:
        device.queue().call(boom)
    assert caught.value.__notes__ == [f"The call was submitted at {this_line(-1)}"]
    graph = device.graph()
    graph.call(boom)
    with pytest.raises(BoomError) as caught:
        graph.replay()
    recorded, replayed = caught.value.__notes__
    assert recorded.endswith(this_line(-4)) and replayed.endswith(this_line(-2))
    spoiled = device.zeros(4, np.int32)
    with pytest.raises(BoomError):
        device.call(boom, spoiled)
    with pytest.raises(aioze.DependencyError) as caught:
        device.from_host(spoiled)
    assert caught.value.__notes__[0].endswith(this_line(-1))


def test_a_warning_names_the_callers_line(device, kernels):
    with pytest.warns(RuntimeWarning, match="groups") as caught:
        device.launch(kernels["empty"], 10007)
    assert this_line(-1).startswith(f"{caught[0].filename}:{caught[0].lineno},")


def test_a_trace_names_the_thread_and_the_line(tmp_path):
    with blocking.open_device(profile=True) as device:
        with blocking.Trace(device) as trace:
            device.call(int)
            place = this_line(-1)
        device.call(int)
    trace.save_perfetto(tmp_path / "trace.json")
    text = (tmp_path / "trace.json").read_text()
    assert place in text and threading.current_thread().name in text
    assert repr(trace).endswith(" of 1 operations>")
    with pytest.raises(TypeError, match="blocking devices"):
        blocking.Trace(device.info)


def test_threads_share_a_device(device, kernels, pool):
    total = device.zeros(1, np.int32)

    def work(number):
        mine = device.from_host(np.full(8, number, np.int32))
        for _ in range(25):
            device.launch(kernels["add"], 8, mine, 1)
            device.launch(kernels["add"], 1, total, 1)
        return device.to_host(mine).tolist()

    assert list(pool.map(work, range(4))) == [[number + 25] * 8 for number in range(4)]
    assert device.to_host(total)[0] == 100


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_thread_that_runs_a_loop_may_block(backend, monkeypatch):
    monkeypatch.setattr(blocking._device, "_INTERRUPTED_CLOSE_SECONDS", PATIENCE)

    async def cell():
        with pytest.raises(KeyboardInterrupt), blocking.open_device() as device:
            assert device.to_host(device.from_host([1, 2])).tolist() == [1, 2]
            device.call(anyio.sleep, 0)
            raise KeyboardInterrupt
        assert repr(device).endswith(" closed>")

    anyio.run(cell, backend=backend)


def test_a_host_task_may_call_the_device(device):
    x, y = device.zeros(2, np.int32), device.zeros(2, np.int32)

    def task(given):
        assert given is device
        given.fill(y, 3)
        return given.call(given.call, int, "4")

    with pytest.raises(RuntimeError, match="would wait for the host task"):
        device.call(device.to_host, x)
    assert device.call(task, device) == 4
    assert device.to_host(y).tolist() == [3, 3]


@pytest.mark.parametrize("name", ["drain", "barrier", "close"])
def test_a_host_task_cannot_wait_for_itself(device, name):
    with pytest.raises(RuntimeError, match="would wait for the host task"):
        device.call(getattr(device, name))
    assert device.call(int) == 0


def test_a_host_task_that_fails_inside_with_does_not_hang(device):
    def task():
        with device:
            boom()

    with pytest.raises(BoomError):
        device.call(task)


def test_waiting_host_tasks_do_not_use_up_the_threads(device):
    device._inner._runtime.task_threads._limit = 2

    def descend(depth):
        return depth and 1 + device.call(descend, depth - 1)

    assert descend(6) == 6


def test_code_that_the_device_waits_for_cannot_block(device, kernels):
    async def on_the_loop():
        assert device.stats().pending == 1
        device.drain()

    with pytest.raises(RuntimeError, match="coroutine host task"):
        device.call(on_the_loop)
    with pytest.raises(RuntimeError, match="given to native"):
        device.native(lambda _: device.launch(kernels["empty"], 1))


def test_a_host_task_cannot_end_the_loop(device):
    async def leave():
        raise SystemExit(3)

    async def cancelled():
        raise asyncio.CancelledError

    with pytest.raises(SystemExit):
        device.call(leave)
    with pytest.raises(aioze.Error, match="cancelled"):
        device.call(cancelled)
    assert device.call(int) == 0


def test_a_host_task_has_the_callers_context(device):
    variable = contextvars.ContextVar("variable")
    variable.set("mine")
    assert device.call(variable.get) == "mine"
    device.call(variable.set, "theirs")
    assert variable.get() == "mine"


def test_a_reservation_belongs_to_its_thread(pool):
    with blocking.open_device(memory_limit=4 * MIB) as device:
        entered = threading.Event()

        def reserve():
            with device.reserve(4 * MIB):
                entered.set()

        with device.reserve(3 * MIB):
            with pytest.raises(aioze.OutOfMemoryError):
                pool.submit(device.empty, 2 * MIB, np.uint8).result()
            device.empty(2 * MIB, np.uint8).free()
            device.call(device.empty, 2 * MIB, np.uint8).free()
            waiting = pool.submit(reserve)
            wait_until(lambda: device._inner._runtime.allocator.budget.line)
            for _ in range(2):  # An inner one borrows from the outer, ahead of the line.
                with device.reserve(3 * MIB), device.reserve(2 * MIB):
                    device.empty(2 * MIB, np.uint8).free()
            assert not entered.is_set()
        waiting.result(PATIENCE)
        with (once := device.reserve(4 * MIB)):
            with pytest.raises(RuntimeError, match="entered once"), once:
                pass
            with pytest.raises(aioze.OutOfMemoryError):
                pool.submit(device.empty, MIB, np.uint8).result()


def test_closing_waits_wakes_and_may_be_repeated(pool):
    device, array, go = blocking.open_device(), np.zeros(1), threading.Event()
    event = device.event()
    waiting = pool.submit(event.wait)
    queue = device.queue(discard=True)
    queue.call(go.wait, PATIENCE)
    queue.fill(array, 1)
    waiting.add_done_callback(lambda _: go.set())
    device.close()
    assert array[0] == 1
    assert isinstance(waiting.exception(), aioze.ClosedError)
    device.close()
    with pytest.raises(aioze.ClosedError):
        device.fill(array, 2)


def test_closing_raises_unseen_failures_but_replaces_no_exception(caplog):
    with pytest.raises(ExceptionGroup) as caught, blocking.open_device() as device:
        device.queue(discard=True).call(boom)
    assert caught.group_contains(BoomError)
    with pytest.raises(KeyError), blocking.open_device() as device:
        device.queue(discard=True).call(boom)
        wait_until(lambda: not device.stats().pending)
        raise KeyError
    assert len(caplog.records) == 2


def test_a_dropped_device_warns_and_closes(driver):
    device = blocking.open_device()
    queue = device.queue()
    del device
    assert queue.call(int) == 0
    with pytest.warns(ResourceWarning, match="never closed"):
        del queue
