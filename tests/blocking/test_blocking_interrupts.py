"""The blocking mode under Ctrl-C, at exit, and across fork."""

import _thread
import itertools
import signal
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from support import MIB, PATIENCE, BoomError, boom, run_python, run_script, wait_until

import aioze
from aioze import blocking


def send_sigint():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@contextmanager
def interrupted(when, how=send_sigint):
    """Interrupt the block once `when()` is true, and expect it to raise KeyboardInterrupt."""

    def interrupt():
        wait_until(when)
        how()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may ignore it.
    thread = threading.Thread(target=interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            thread.start()
            yield
    finally:
        thread.join()
        signal.signal(signal.SIGINT, previous)


def interrupt_at(line_count, function):
    """Interrupt the function after so many lines of aioze.blocking. Return whether it got there."""
    lines_run = itertools.count()

    def trace(frame, event, _):
        if frame.f_globals.get("__package__") != "aioze.blocking":
            return None
        if event == "line" and next(lines_run) == line_count:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


@pytest.mark.parametrize("how", [send_sigint, _thread.interrupt_main])
def test_an_interrupted_command_goes_on_until_it_is_settled(how):
    with blocking.open_device() as device:
        x, out, event = device.from_host(np.ones(4)), np.zeros(4), device.event()
        with interrupted(lambda: device.stats().pending == 2, how):
            device.memcpy(out, x, after=[event])
        assert not out.any()
        event.set()
        device.settled(out)
        assert out.all()


def test_the_failure_of_an_interrupted_command_is_reported():
    seen, started, go = [], threading.Event(), threading.Event()

    def task():
        started.set()
        go.wait(PATIENCE)
        boom()

    with blocking.open_device(on_error=seen.append) as device:
        with interrupted(started.is_set):
            device.call(task)
        go.set()
        wait_until(lambda: seen)
    assert [type(error) for error in seen] == [BoomError]


def test_a_failure_that_arrives_with_the_interruption_is_reported(monkeypatch):
    def wait_then_interrupt(call):
        assert wait(call)
        raise KeyboardInterrupt

    seen, wait = [], blocking._calls.LoopRequest.wait
    with blocking.open_device(on_error=seen.append) as device, monkeypatch.context() as patch:
        patch.setattr(blocking._calls.LoopRequest, "wait", wait_then_interrupt)
        with pytest.raises(KeyboardInterrupt):
            device.call(boom)
    assert [type(error) for error in seen] == [BoomError]


def test_an_interrupted_reservation_leaves_the_line():
    with blocking.open_device(memory_limit=MIB) as device:
        line = device._inner._runtime.allocator.budget.line
        with device.empty(MIB, np.uint8), interrupted(lambda: line), device.reserve(MIB):
            pytest.fail("there is no room")
        with device.reserve(MIB):
            assert not line


def test_an_interruption_at_any_line_leaks_nothing():
    def work():
        with device.reserve(MIB):
            device.from_host(np.zeros(MIB, np.uint8))

    with blocking.open_device(memory_limit=MIB) as device:
        budget = device._inner._runtime.allocator.budget
        for line_count in itertools.count():
            if not interrupt_at(line_count, work):
                break
            device.drain()
            wait_until(lambda: not device.stats().bytes_in_use and not budget.promised)
        assert line_count > 50


@pytest.mark.parametrize("inside", ["a command", "close", "finally"])
def test_closing_under_ctrl_c_withdraws_and_does_not_wait(inside, monkeypatch):
    monkeypatch.setattr(blocking._device, "_INTERRUPTED_CLOSE_SECONDS", 0.01)
    device, array = blocking.open_device(), np.zeros(1)
    started, go = threading.Event(), threading.Event()
    queue = device.queue(discard=True)
    queue.call(lambda: started.set() or go.wait(PATIENCE))
    queue.fill(array, 1)
    fill = queue.last
    assert started.wait(PATIENCE)
    with interrupted(lambda: device.stats().pending == 3 or " closed" in repr(device)):
        if inside == "finally":
            try:
                device.barrier()
            finally:
                device.close()
        with device:
            if inside == "a command":
                device.barrier()
    with pytest.raises(aioze.WithdrawnError):
        fill.wait()
    assert device.stats().pending == 1
    go.set()
    device.close()
    assert array[0] == 0


@pytest.mark.once
@pytest.mark.cpu_driver
def test_ctrl_c_ends_a_script_during_an_endless_kernel():
    script = """
import os, signal, threading, time, aioze, numpy as np
signal.signal(signal.SIGINT, signal.default_int_handler)
source = "kernel void spin(global volatile int *x) { x[1] = 1; while (!x[0]); }"
def interrupt():
    global began
    while not seen[1]:
        time.sleep(0.001)
    began = time.monotonic()
    os.kill(os.getpid(), signal.SIGINT)
try:
    with aioze.blocking.open_device() as device:
        flags = device.zeros(2, np.int32, kind="host")
        seen = flags.numpy()
        threading.Thread(target=interrupt).start()
        device.launch(device.compile(source)["spin"], 1, flags)
finally:
    print(time.monotonic() - began)
"""
    done = run_python("-W", "error", "-c", script)
    assert done.returncode == -signal.SIGINT and done.stderr.count("Traceback") == 1, done.stderr
    # A busy machine adds to the wait, so only the constant has a tight upper bound. Without any
    # limit, the script would never end.
    assert 0.9 < blocking._device._INTERRUPTED_CLOSE_SECONDS <= 1
    assert 0.9 < float(done.stdout) < PATIENCE


@pytest.mark.once
def test_a_device_left_open_reports_its_failures_and_lets_the_process_exit():
    script = """
import atexit, threading, aioze
def late():
    device.close()
    thread.join()
    try:
        device.drain()
    except RuntimeError as error:
        print(error)
atexit.register(late)
device = aioze.blocking.open_device(on_error=lambda error: print(repr(error)))
aioze.blocking._thread._PARKING_SECONDS = 1000  # The exit waits only for the loop.
atexit.register(lambda: print(device.call(int, "7")))
failed, never = device.event(), device.event()
failed.fail(KeyError("unseen"))
thread = threading.Thread(target=never.wait, daemon=True)
thread.start()
device.queue(discard=True).call(threading.Event().wait)
device.call(int)  # Python 3.12 would not start a second thread at exit.
"""
    done = run_python("-W", "always::ResourceWarning", "-c", script)
    assert done.returncode == 0 and len(done.stderr.splitlines()) == 2, done.stderr
    assert "was never closed" in done.stderr
    early, unseen, late = done.stdout.splitlines()
    assert (early, unseen) == ("7", "KeyError('unseen')") and "exiting" in late


@pytest.mark.once
def test_a_forked_child_is_refused_and_leaves_the_parent_alone():
    script = """
    import warnings
    warnings.simplefilter("error")
    warnings.simplefilter("ignore", DeprecationWarning)
    with aioze.blocking.open_device() as device:
        x = device.zeros(1, np.int32)
        with device.reserve(1):
            if not (child := os.fork()):
                for call in lambda: device.fill(x, 1), device.close, aioze.blocking.open_device:
                    try:
                        call()
                    except RuntimeError as error:
                        print("spawn" in str(error))
                sys.exit(5)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print(status, device.to_host(x))
    """
    assert run_script(script).splitlines() == ["True"] * 3 + ["5 [0]"]


@pytest.mark.once
def test_it_is_imported_on_demand():
    script = """
import sys, threading, aioze
assert "blocking" in dir(aioze) and not {"aioze.blocking", "asyncio"} & set(sys.modules)
assert aioze.blocking.open_device and threading.active_count() == 1
"""
    done = run_python("-c", script)
    assert (done.returncode, done.stderr) == (0, "")
