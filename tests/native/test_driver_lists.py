"""Regular lists, queues, fences and priorities on the CPU driver."""

import pytest
from raw import FOREVER, NO_WAITS, NULL, raw_fixture  # noqa: F401
from support import wait_until

import aioze
from aioze._native._binding import ffi, lib
from aioze._ze.lists import ListKind

pytestmark = pytest.mark.cpu_driver

NOT_READY = lib.ZE_RESULT_NOT_READY
LOW, HIGH = lib.ZE_COMMAND_QUEUE_PRIORITY_PRIORITY_LOW, lib.ZE_COMMAND_QUEUE_PRIORITY_PRIORITY_HIGH


def filling(raw, memory, *values, signal=NULL, **options):
    """Return a closed list that fills the memory with each value."""
    cmdlist = raw.regular(**options)
    assert not any(raw.fill(cmdlist, memory, bytes([value]), signal=signal) for value in values)
    return raw.closed(cmdlist)


def test_batches_chained_by_events(raw):
    queue, a, b, c = raw.queue(), raw.memory(), raw.memory("device"), raw.memory()
    first, second, fence = raw.regular(), raw.regular(), raw.fence(queue)
    sent, back = raw.event(), raw.event()
    for turn in b"x", b"y":
        before = raw.driver.counts()
        assert not raw.copy(first, b, a, signal=sent)
        assert not raw.copy(second, c, b, signal=back, waits=[sent])
        a[0] = turn  # The source is read at execution.
        assert raw.driver.counts() == before
        with raw.driver.holding("copy"):
            assert not raw.execute(queue, raw.closed(first))
            assert not raw.execute(queue, raw.closed(second), fence=fence)
            assert [(p.kind, p.held) for p in raw.driver.pending()] == [("copy", True)] * 2
            assert raw.ze.zeFenceQueryStatus(fence) == raw.ze.zeEventQueryStatus(sent) == NOT_READY
        assert not raw.ze.zeFenceHostSynchronize(fence, FOREVER)
        assert (c[0], raw.ze.zeEventQueryStatus(back)) == (turn, 0)
        assert raw.driver.counts()[3:] == (before.appended + 2, before.executed + 2)
        assert not raw.ze.zeFenceReset(fence)
        assert not any(map(raw.ze.zeEventHostReset, [sent, back]))
        assert not any(map(raw.ze.zeCommandListReset, [first, second]))
    assert not raw.execute(queue, raw.closed(first), fence=fence)
    assert not raw.ze.zeFenceQueryStatus(fence)


@pytest.mark.beyond_pocl
def test_a_replay_uses_the_arguments_of_the_append(raw):
    queue, cmdlist, kernel, memory = raw.queue(), raw.regular(), raw.kernel("add"), raw.memory()
    numbers, set_argument = ffi.cast("int *", memory), raw.ze.zeKernelSetArgumentValue
    numbers[0] = 0
    assert not raw.ze.zeKernelSetGroupSize(kernel, 1, 1, 1)
    assert not set_argument(kernel, 0, 8, ffi.new("void **", memory))
    for amount in 1, 10:
        assert not set_argument(kernel, 1, 4, ffi.new("int *", amount))
        assert not raw.ze.zeCommandListAppendLaunchKernel(
            cmdlist, kernel, [[1, 1, 1]], NULL, *NO_WAITS
        )
        assert not raw.barrier(cmdlist)
    raw.closed(cmdlist)
    for total in 11, 22:
        assert not raw.execute(queue, cmdlist)
        raw.finish()
        assert numbers[0] == total
    raw.context.modules.destroy(*raw.context.modules._modules)
    raw.refused(raw.execute(queue, cmdlist), "destroyed after a list recorded it")


def test_only_barriers_and_the_flag_order_lists(raw):
    queue, memory, barrier = raw.queue(), raw.memory(), raw.regular()
    assert not raw.barrier(barrier)
    one, two = filling(raw, memory, 1), filling(raw, memory, 2)

    def final_values(*lists):
        seen = set()
        for seed in range(1, 12):
            raw.driver.shuffle(seed)
            assert not raw.execute(queue, *lists)
            wait_until(lambda: not raw.driver.pending())
            seen.add(memory[0][0])
        return seen

    assert final_values(one, two) == final_values(filling(raw, memory, 1, 2)) == {1, 2}
    assert final_values(one, raw.closed(barrier), two) == {2}
    if raw.hardware.version >= (1, 7):
        assert final_values(
            filling(raw, memory, 1, 2, flags=lib.ZE_COMMAND_LIST_FLAG_IN_ORDER)
        ) == {2}
    else:
        with pytest.raises(aioze.DriverError):
            raw.regular(flags=lib.ZE_COMMAND_LIST_FLAG_IN_ORDER)
        assert "needs API version 1.7" in raw.driver.take_misuse()


def test_a_replay_through_an_immediate_list(raw):
    cmdlist, memory, gate, done = raw.list(), raw.memory(), raw.event(), raw.event()
    graph = filling(raw, memory, 7)
    result = raw.replay(cmdlist, graph, signal=done, waits=[gate])
    if raw.hardware.version < (1, 9):
        raw.refused(result, "needs API version 1.9")
        return
    assert [p.kind for p in raw.driver.pending()] == ["barrier", "fill", "barrier"]
    raw.refused(raw.replay(cmdlist, graph), "still running")
    raw.refused(raw.replay(raw.regular(), graph), "not immediate")
    assert not raw.ze.zeEventHostSignal(gate)
    assert not raw.ze.zeEventHostSynchronize(done, FOREVER)
    assert memory[0] == b"\7"
    raw.refused(raw.replay(cmdlist, graph, signal=done), "not reset")
    assert not raw.driver.pending()


def test_a_running_list_is_left_alone(raw):
    queue, memory = raw.queue(), raw.memory()
    cmdlist, fence = filling(raw, memory, 1), raw.fence(queue)
    raw.driver.hold("fill")
    assert not raw.execute(queue, cmdlist, fence=fence)
    raw.refused(raw.execute(queue, cmdlist), "still running")
    raw.refused(raw.ze.zeCommandListReset(cmdlist), "busy")
    raw.refused(raw.ze.zeCommandListDestroy(cmdlist), "busy")
    raw.refused(raw.ze.zeFenceReset(fence), "running list")
    raw.refused(raw.ze.zeFenceDestroy(fence), "running list")
    raw.refused(raw.ze.zeCommandQueueDestroy(queue), "destroyed before")
    raw.refused(raw.ze.zeMemFree(raw.handle, memory), "pending command")
    raw.finish()
    raw.refused(raw.execute(queue, cmdlist, fence=fence), "not reset")


def test_what_cannot_be_executed(raw):
    queue, memory, event = raw.queue(), raw.memory(), raw.event()
    good = filling(raw, memory, 1)
    raw.refused(raw.execute(queue, raw.regular()), "not closed")
    raw.refused(raw.execute(queue, raw.list()), "immediate")
    raw.refused(raw.ze.zeCommandListClose(raw.list()), "immediate")
    raw.refused(raw.fill(good, memory, b"a"), "is closed")
    raw.refused(raw.execute(queue, good, fence=raw.fence(raw.queue())), "another queue")
    for group in raw.hardware.groups[1:]:
        raw.refused(raw.execute(raw.queue(group.ordinal), good), "another ordinal")
    before = raw.driver.counts()[3:]
    twice = filling(raw, memory, 2, 3, signal=event)
    raw.refused(raw.execute(queue, good, twice), "a pending command signals it")
    assert (raw.driver.pending(), raw.driver.counts()[3:]) == ([], before)
    raw.context.free(int(ffi.cast("uintptr_t", memory)))
    raw.memory()
    raw.refused(raw.execute(queue, good), "freed after a list recorded it")


def test_a_hang_leaves_the_fence_pending(raw):
    queue = raw.queue()
    fence = raw.fence(queue)
    raw.driver.hang()
    assert not raw.execute(queue, filling(raw, raw.memory(), 1), fence=fence)
    assert raw.ze.zeFenceHostSynchronize(fence, 1000) == NOT_READY
    assert raw.ze.zeDeviceGetStatus(raw.hardware.device) == lib.ZE_RESULT_ERROR_DEVICE_LOST


def test_an_engine_prefers_higher_priorities(raw):
    memory = raw.memory()
    for order in (LOW, 0, HIGH), (HIGH, 0, LOW):
        with raw.driver.holding():
            for priority in order:
                assert not raw.execute(raw.queue(priority=priority), filling(raw, memory, priority))
            assert not raw.fill(raw.list(priority=HIGH), memory, b"h")
            names = [{LOW: "low", 0: "normal", HIGH: "high"}[p] for p in (*order, HIGH)]
            assert [p.priority for p in raw.driver.pending()] == names
        raw.finish()
        assert memory[0][0] == LOW
    with pytest.raises(aioze.DriverError):
        raw.queue(priority=3)
    assert "no such priority" in raw.driver.take_misuse()


def launch(raw, cmdlist, kernel, memory, number, signal, groups=1):
    """Launch a kernel that takes a pointer and a number."""
    assert not raw.ze.zeKernelSetGroupSize(kernel, 1, 1, 1)
    assert not raw.ze.zeKernelSetArgumentValue(kernel, 0, 8, ffi.new("void **", memory))
    assert not raw.ze.zeKernelSetArgumentValue(kernel, 1, ffi.sizeof(number[0:1]), number)
    append = raw.ze.zeCommandListAppendLaunchKernel
    assert not append(cmdlist, kernel, [[groups, 1, 1]], signal, *NO_WAITS)


def zeroed(raw):
    memory = ffi.cast("int *", raw.memory())
    memory[0:4] = [0] * 4
    return memory


@pytest.mark.beyond_pocl
def test_a_held_launch_holds_only_its_own_compute_queue(raw):
    kernel, count = raw.kernel("add"), raw.hardware.groups[0].engines
    sums, events = [zeroed(raw) for _ in range(count)], [raw.event() for _ in range(count)]
    with raw.driver.holding("launch"):
        for index in range(count):
            amount = ffi.new("int[]", [index + 1])
            launch(raw, raw.list(index=index), kernel, sums[index], amount, events[index])
        for index in reversed(range(count)):
            assert raw.ze.zeEventQueryStatus(events[index]) == NOT_READY
            raw.driver.release(raw.driver.pending()[index])
            assert not raw.ze.zeEventHostSynchronize(events[index], FOREVER)
    assert [memory[0] for memory in sums] == list(range(1, count + 1))
    with pytest.raises(aioze.DriverError):
        raw.list(index=count)
    assert "no such index" in raw.driver.take_misuse()


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.beyond_pocl
def test_a_short_launch_ends_beside_a_long_one_of_the_same_kernel(raw, groups):
    kernel, count = raw.kernel("spin"), raw.hardware.groups[0].engines
    flags, events = [zeroed(raw) for _ in range(count)], [raw.event() for _ in range(count)]
    try:
        for index in range(count - 1):
            bound = ffi.new("long[]", [1 << 40])
            launch(raw, raw.list(index=index), kernel, flags[index], bound, events[index])
            wait_until(lambda started=flags[index]: started[1])
        last = raw.list(index=count - 1)
        launch(raw, last, kernel, flags[-1], ffi.new("long[]", [0]), events[-1], groups)
        wait_until(lambda: not raw.ze.zeEventQueryStatus(events[-1]))
        assert len(raw.driver.pending()) == count - 1
    finally:
        for memory in flags:
            memory[0] = 1
        raw.finish()
    assert [memory[2] for memory in flags] == [1] * (count - 1) + [0]


@pytest.mark.parametrize("timed", [False, True])
def test_a_list_is_in_order_unless_it_is_timed_or_its_driver_is_old(raw, monkeypatch, timed):
    api, flags = raw.context.api, []

    def create(name, kind, *args, real=api.create):
        if name == "zeCommandListCreateImmediate":
            flags.append(args[-1].flags)
        return real(name, kind, *args)

    monkeypatch.setattr(api, "create", create)
    raw.context.lists.create(ListKind(0, 0, timed=timed), 1)
    in_order = raw.hardware.version >= (1, 7) and not timed
    assert flags == [lib.ZE_COMMAND_QUEUE_FLAG_IN_ORDER * in_order]
