"""The CPU driver's clock, and the times that it gives to events."""

import time

import pytest
from raw import raw_fixture  # noqa: F401
from support import MIB, TESTS, run_script, wait_until

from aioze._native._binding import ffi, lib

pytestmark = pytest.mark.cpu_driver


def clock_limits(raw):
    """Return the ticks in a second, and where the device's and the kernels' clocks wrap."""
    out = ffi.new("ze_device_properties_t *", [lib.ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES_1_2])
    raw.api.call("zeDeviceGetProperties", raw.hardware.device, out)
    return out.timerResolution, 2**out.timestampValidBits, 2**out.kernelTimestampValidBits


def test_the_clock_keeps_the_hosts_pace_across_a_wrap(raw):
    rate, wrap, _ = clock_limits(raw)
    raw.driver.set_clock(-600 * rate)
    assert wrap > raw.clocks()[1] >= -600 * rate % wrap
    raw.driver.set_clock(-rate // 200)
    before = time.clock_gettime_ns(time.CLOCK_MONOTONIC_RAW)
    host, ticks = raw.clocks()
    assert before <= host <= time.clock_gettime_ns(time.CLOCK_MONOTONIC_RAW)
    wait_until(lambda: raw.clocks()[1] < wrap // 2)
    later_host, later_ticks = raw.clocks()
    assert (later_ticks - ticks) % wrap == pytest.approx((later_host - host) * rate / 1e9, abs=1)


def test_events_time_their_commands(raw):
    _, _, wrap = clock_limits(raw)
    cmdlist, memory = raw.list(), raw.memory(size=MIB)
    first, second = raw.event(timed=True), raw.event(timed=True)
    raw.driver.set_clock(2**33)
    for _ in range(2):
        with raw.driver.holding():
            assert not raw.fill(cmdlist, memory, b"a", MIB, signal=first)
            assert not raw.copy(cmdlist, memory, memory + 64, signal=second, waits=[first])
            released = raw.clocks()[1] % wrap
        ticks = [released, *raw.times(first), *raw.times(second), raw.clocks()[1] % wrap]
        assert ticks == sorted(ticks)
        assert ticks[1] < ticks[2]
        assert not any(map(raw.ze.zeEventHostReset, [first, second]))


def test_the_signal_of_a_replay_spans_its_list(raw):
    graph, inner, outer = raw.regular(), raw.event(timed=True), raw.event(timed=True)
    raw.driver.set_clock(0)
    assert not raw.fill(graph, raw.memory(size=MIB), b"a", MIB, signal=inner)
    result = raw.replay(raw.list(), raw.closed(graph), signal=outer)
    if raw.hardware.version < (1, 9):
        raw.refused(result, "needs API version")
        return
    (start, end), (inner_start, inner_end) = raw.times(outer), raw.times(inner)
    assert start <= inner_start < inner_end <= end


def test_events_without_times(raw):
    query, event = raw.ze.zeEventQueryKernelTimestamp, raw.event(timed=True)
    out = ffi.new("ze_kernel_timestamp_result_t *")
    raw.refused(query(raw.event(), out), "keeps no timestamps")
    assert query(event, out) == lib.ZE_RESULT_NOT_READY
    assert not raw.ze.zeEventHostSignal(event)
    raw.refused(query(event, out), "host's signal")


@pytest.mark.once
def test_an_imitated_clock_starts_just_below_its_wrap():
    script = """
    from contextlib import ExitStack
    from raw import Raw
    with ExitStack() as stack:
        print(Raw(None, stack).clocks()[1])
    """
    ticks = int(run_script(script, cwd=TESTS, AIOZE_CPU_SHAPE="discrete"))
    assert 0 < 2**36 - ticks < 19_200_000
