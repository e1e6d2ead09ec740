"""Graphs: what a replay does, how it fails, and when it runs as one regular list."""

import asyncio
import gc
import random
from functools import partial

import numpy as np
import pytest
from support import KERNELS, MIB, BoomError, Gate, boom, turns, until

import aioze

pytestmark = pytest.mark.asyncio


def counting(device, kernels, x, digits=(1, 2, 3)):
    """Return a graph whose launches each append a decimal digit to `x`, and its nodes."""
    graph = device.graph()
    return graph, [graph.launch(kernels["push"], x.size, x, digit) for digit in digits]


async def first(device, x):
    return (await device.to_host(x))[0]


@pytest.mark.parametrize("kind", ["device", "host", "shared"])
@pytest.mark.parametrize("size", [64, MIB])
async def test_a_replay_does_what_the_commands_would(device, kernels, kind, size):
    data, out = np.zeros(size, np.float32), np.zeros(size, np.float32)
    x, y, z = [await device.empty(size, np.float32, kind=kind) for _ in range(3)]
    graph = device.graph()
    graph.memcpy(x, data)
    graph.fill(z, 5)
    graph.launch(kernels["scale"], size, x, y, 2.0)
    graph.memcpy(z[1:], y[1:])
    graph.launch(kernels["scale"], size, z, y, 3.0)
    graph.memcpy(out, y)
    total, fresh = graph.call(np.sum, out), graph.to_host(x)
    assert device.stats().pending == 0
    with pytest.raises(RuntimeError, match="no replay"):
        total.result()
    for value in (1, 2, 4):
        data[:] = value
        assert await graph.replay() is None
        assert out[0] == 15
        assert (out[1:] == 6 * value).all()
        assert total.result() == out.sum()
        assert np.array_equal(fresh.result(), data)


@pytest.mark.cpu_driver
@pytest.mark.parametrize("lists", ["immediate", "regular"])
async def test_later_replays_run_one_regular_list(driver, lists):
    async with aioze.open_device(lists=lists) as device:
        x, graph = await device.zeros(4, np.int32), device.graph()
        add = (await device.compile(KERNELS))["add"]
        for _ in range(100):
            graph.launch(add, 4, x, 1)
        await graph.replay()
        driver.fail("zeCommandListAppendLaunchKernel", times=1000)
        replays = [graph.replay() for _ in range(20)]
        assert device.stats().pending <= 20
        await aioze.gather(*replays)
        assert await first(device, x) == 2100
        handles = driver.counts().handles
        del graph
        await until(lambda: driver.counts().handles < handles)


async def test_replays_take_part_in_hazard_ordering(device, kernels):
    x = await device.zeros(4, np.int64)
    graph, _ = counting(device, kernels, x, (1, 2))
    for _ in range(2):
        device.fill(x, 0)
        gate = Gate(device, x)
        device.launch(kernels["push"], 4, x, 7)
        graph.replay()
        device.queue().launch(kernels["push"], 4, x, 8)
        replay = graph.replay()
        result = device.to_host(x)
        await turns()
        assert not replay.done()
        gate.open()
        assert (await result)[0] == 712812
        await device.drain()


async def test_buffers_and_scalars_change_between_replays(device, kernels):
    x, y = await device.zeros(4, np.int64), await device.zeros(4, np.int64)
    graph, nodes = counting(device, kernels, x)
    await graph.replay()
    gate = Gate(device, x)
    graph.replay()
    nodes[1].update(kernels["push"], 4, x, 9)
    nodes[2].update(kernels["push"], 2, y, 5, group=1)
    for _ in range(4):
        replay = graph.replay()
        gate.open()
        await replay
    assert await first(device, x) == 123123_19191919
    assert (await device.to_host(y)).tolist() == [5555, 5555, 0, 0]


async def test_a_refused_update_changes_nothing(device, kernels):
    x = await device.zeros(4, np.int64)
    graph, (node,) = counting(device, kernels, x, (3,))
    with pytest.raises(TypeError, match="takes an integer"):
        node.update(kernels["push"], 4, x, 1.5)
    with pytest.raises(TypeError, match="not its after"):
        node.update(kernels["push"], 4, x, 1, after=[])
    with pytest.raises(TypeError, match="a barrier has no arguments"):
        graph.barrier().update()
    await graph.replay()
    assert await first(device, x) == 3


async def test_values_are_captured_when_they_are_recorded(device):
    x, value, graph = await device.empty(4, int), np.array(3), device.graph()
    graph.fill(x, value)
    value[()] = 4
    await graph.replay()
    assert await first(device, x) == 3


async def test_after_and_barriers_order_unrelated_commands(device):
    graph, log, go = device.graph(), [], asyncio.Event()

    async def slow():
        await go.wait()
        log.append("slow")

    graph.call(log.append, "after", after=[graph.call(slow)])
    graph.call(log.append, "free")
    graph.barrier()
    graph.call(log.append, "last")
    outside, event = Gate(device), device.event()
    replay = graph.replay(after=[event])
    await turns()
    assert not log
    event.set()
    await until(lambda: log)
    go.set()
    await replay
    assert log == ["free", "slow", "after", "last"]
    outside.open()
    await outside.operation


async def test_a_subgraph_is_a_copy(device, kernels):
    x, seen = await device.zeros(4, np.int64, kind="host"), []
    inner, nodes = counting(device, kernels, x, (1, 2))
    middle, outer = device.graph(), device.graph()
    middle.subgraph(inner)
    middle.subgraph(middle)
    start = outer.call(lambda: seen.append(x.numpy()[0]))
    end = outer.subgraph(middle, after=[start])
    outer.call(lambda: seen.append(x.numpy()[0]), after=[end])
    nodes[0].update(kernels["push"], 4, x, 9)
    await outer.replay()
    await outer.replay()
    assert seen == [0, 1212, 1212, 12121212]


async def test_a_replay_raises_the_first_failure_once():
    reported = []
    async with aioze.open_device(on_error=reported.append) as device:
        x, y, graph = await device.zeros(4, int), await device.zeros(4, int), device.graph()
        graph.call(boom, x)
        graph.memcpy(y, x)
        with pytest.raises(BoomError) as caught:
            await graph.replay()
        assert "The call was submitted at" in caught.value.__notes__[0]
        with pytest.raises(aioze.DependencyError):
            await device.to_host(y)
        await device.fill(x, 0)
        graph.call(int, "another cause")
        graph.replay()
    assert sorted(type(each).__name__ for each in reported) == ["BoomError", "ValueError"]


async def test_a_recorded_fill_repairs_and_a_recorded_read_is_skipped(device, kernels):
    x, y = await device.zeros(4, np.int64), await device.zeros(4, np.int64)
    reading, _ = counting(device, kernels, x)
    repairing = device.graph()
    repairing.fill(x, 4)
    repairing.subgraph(reading)
    repairing.memcpy(y, x)
    await aioze.gather(reading.replay(), repairing.replay())
    failing = device.call(boom, x)
    for replay in (reading.replay, reading.replay):  # before the failure is known, and after
        with pytest.raises(aioze.DependencyError):
            await replay()
    assert isinstance(failing.exception(), BoomError)
    await repairing.replay()
    assert await first(device, y) == await first(device, x) == 4123


@pytest.mark.parametrize("encoded", [False, True])
async def test_a_replay_is_withdrawn_whole(device, kernels, encoded):
    x = await device.zeros(4, np.int64, kind="host")
    graph, _ = counting(device, kernels, x)
    if encoded:
        await graph.replay()
    before, gate = x.numpy()[0], Gate(device, x)
    replay = graph.replay()
    assert replay.withdraw()
    gate.open()
    with pytest.raises(aioze.WithdrawnError):
        await replay
    await device.drain()
    assert x.numpy()[0] == before


async def test_a_started_replay_is_not_withdrawn(device):
    graph, go = device.graph(), asyncio.Event()
    graph.call(int, after=[graph.call(go.wait)])
    replay = graph.replay()
    assert not replay.withdraw()
    go.set()
    await replay


async def test_a_graph_keeps_its_buffers_and_refuses_freed_ones(device, kernels):
    x = await device.zeros(4, np.int64)
    kept, _ = counting(device, kernels, await device.zeros(4, np.int64))
    graph, _ = counting(device, kernels, x)
    gc.collect()
    replay = graph.replay()
    x.free()
    await aioze.gather(replay, kept.replay(), kept.replay(), device.graph().replay())
    with pytest.raises(aioze.ClosedError, match="freed"):
        graph.replay()
    assert device.stats().pending == 0


async def test_a_replay_is_refused_whole():
    async with aioze.open_device(max_pending=3) as device:
        graph, x = device.graph(), await device.zeros(4, int)
        graph.call(int, after=[graph.call(int)])
        gate = Gate(device)
        with pytest.raises(aioze.OverloadedError):
            graph.replay()
        assert device.stats().pending == 1
        gate.open()
        await gate.operation
        graph.call(int)
        with pytest.raises(aioze.OverloadedError, match="takes 4 operations"):
            graph.replay()
    async with aioze.open_device() as device:
        graph, x, log = device.graph(), await device.zeros(4, int), []
        graph.call(log.append, "ran")
        graph.fill(x, 1)

        async def inside(x):
            graph.replay()

        with pytest.raises(RuntimeError, match="would wait for the host task"):
            await device.call(inside, x)
    assert not log
    with pytest.raises(aioze.ClosedError):
        graph.replay()


@pytest.mark.cpu_driver
async def test_a_failed_encoding_is_reported_and_replays_go_on(driver):
    reported = []
    async with aioze.open_device(on_error=reported.append) as device:
        x = await device.zeros(4, np.int64)
        graph, _ = counting(device, await device.compile(KERNELS), x)
        driver.fail("zeCommandListCreate")
        await graph.replay()
        await graph.replay()
        assert await first(device, x) == 123123
    assert [error.call for error in reported] == ["zeCommandListCreate"]


async def test_bad_recordings(device, kernels):
    graph, other = device.graph(), device.graph()
    node = other.barrier()
    with pytest.raises(TypeError, match="takes 2 arguments"):
        graph.launch(kernels["push"], 1)
    with pytest.raises(ValueError, match="another graph"):
        graph.barrier([node])
    with pytest.raises(TypeError, match=r"after=\[node\]"):
        other.barrier(node)
    with pytest.raises(TypeError, match=r"replay\(after"):
        graph.barrier([device.barrier()])
    with pytest.raises(TypeError, match="not Node"):
        graph.replay(after=[node])
    with pytest.raises(TypeError, match=r"graph\.replay"):
        await node
    with pytest.raises(TypeError, match="takes a Graph"):
        graph.subgraph(device)
    async with aioze.open_device() as elsewhere:
        with pytest.raises(ValueError, match="another device"):
            graph.subgraph(elsewhere.graph())
    assert repr(graph) == "<aioze.Graph of 0 commands>"


async def test_dot(device, kernels):
    def task():
        pass

    task.__name__ = 'a"];\n\\N'
    x = await device.zeros(4, np.int64)
    graph = device.graph()
    graph.fill(x, 0)
    graph.call(task, after=[graph.subgraph(counting(device, kernels, x, (1,))[0])])
    assert graph.to_dot().splitlines() == [
        "digraph aioze {",
        "  node [shape=box];",
        '  n0 [label="fill 32 bytes"];',
        '  subgraph cluster_2 { n1 [label="launch push"]; }',
        '  n2 [label="subgraph"];',
        r'  n3 [label="call a\"]; \\N"];',
        "  n0 -> n1;",
        "  n1 -> n2 [style=dashed];",
        "  n2 -> n3 [style=dashed];",
        "}",
    ]


@pytest.mark.cpu_driver
@pytest.mark.parametrize("seed", range(8))
async def test_random_graphs_and_queues_equal_a_sequential_model(driver, seed):
    rng = random.Random(seed)
    driver.shuffle(seed + 1)
    async with aioze.open_device(lists=("immediate", "regular")[seed % 2]) as device:
        add = (await device.compile(KERNELS))["add"]
        kinds = "device", "device", "host", "shared"
        real = [*[await device.zeros(32, np.int32, kind=k) for k in kinds], np.zeros(32, np.int32)]
        model = np.zeros((5, 32), np.int32)

        def command(name):
            """Return random arguments for the method, and a function that does it to the model."""
            i, j = rng.sample(range(4 if name == "launch" else 5), 2)
            to, origin = (slice(at, at + 8) for at in rng.sample(range(24), 2))
            dst, value = model[i, to], rng.randrange(1000)
            return {
                "launch": ((add, 8, real[i][to], value), partial(np.add, dst, value, dst)),
                "memcpy": (
                    (real[i][to], real[j][origin]),
                    partial(np.copyto, dst, model[j, origin]),
                ),
                "fill": ((real[i][to], value), partial(dst.fill, value)),
            }[name]

        names = ["launch"] * 4 + ["memcpy", "memcpy", "fill"]
        graphs = [(device.graph(), []) for _ in range(3)]
        for graph, nodes in graphs:
            for name in rng.choices(names, k=8):
                arguments, effect = command(name)
                nodes.append([getattr(graph, name)(*arguments), name, effect])
        queues = [device, device.queue(priority="high"), device.queue(False, priority="low")]
        for action in rng.choices(["replay", "submit", "update", "wait"], [8, 8, 1, 2], k=200):
            graph, nodes = rng.choice(graphs)
            node = rng.choice(nodes)
            arguments, effect = command(node[1])
            if action == "submit":
                getattr(rng.choice(queues), node[1])(*arguments)
                effect()
            elif action == "update":
                node[0].update(*arguments)
                node[2] = effect
            else:
                replay = graph.replay()
                for *_, effect in nodes:
                    effect()
                if action == "wait":
                    await replay
        await device.drain()
        assert np.array_equal([*[await device.to_host(each) for each in real[:4]], real[4]], model)


@pytest.mark.parametrize("lists", ["immediate", "regular"])
async def test_one_subgraph_twice_keeps_two_lists(lists):
    async with aioze.open_device(lists=lists) as device:
        x, kernels = await device.zeros(4, np.int64), await device.compile(KERNELS)
        inner, _ = counting(device, kernels, x, (1, 2))
        graph = device.graph()
        graph.fill(x, 0)
        graph.call(int)
        graph.subgraph(inner)
        between = graph.launch(kernels["empty"], 0)
        graph.subgraph(inner)
        for _ in range(4):
            await graph.replay()
            between.update(kernels["empty"], 0)
        assert await first(device, x) == 1212


@pytest.mark.parametrize("encoded", [False, True])
async def test_a_skipped_barrier_still_orders(device, kernels, encoded):
    graph, go, failing, log = device.graph(), asyncio.Event(), [], []
    waits = [graph.call(go.wait), graph.call(lambda: failing and boom())]
    graph.barrier(waits)
    for _ in range(2 * encoded):
        graph.launch(kernels["empty"], 1)
    graph.call(lambda: log.append(go.is_set()))
    go.set()
    await graph.replay()
    go.clear()
    failing.append(True)
    replay = graph.replay()
    await until(lambda: device.stats().pending == 3)  # The barrier has been skipped.
    await turns()
    go.set()
    with pytest.raises(BoomError):
        await replay
    assert log == [True, True]


async def test_a_failure_that_was_seen_downstream_is_not_reported():
    async with aioze.open_device() as device:
        x, graph = await device.zeros(4, int), device.graph()
        graph.call(boom, x)
        graph.fill(await device.zeros(4, int), 1)
        graph.replay()
        with pytest.raises(aioze.DependencyError):
            await device.to_host(x)


@pytest.mark.cpu_driver
async def test_a_lost_device_fails_a_replay_once_and_after_its_host_tasks(driver):
    async with aioze.open_device() as device:
        x, graph, go = await device.zeros(4, int), device.graph(), asyncio.Event()
        held = graph.call(go.wait)
        for _ in range(5):
            graph.memcpy(x, np.ones(4, int), after=[held])
        replay = graph.replay()
        driver.fail("zeMemAllocDevice", "DEVICE_LOST")
        with pytest.raises(aioze.DeviceLostError):
            await device.empty(MIB, int)
        await turns()
        assert not replay.done()
        go.set()
        with pytest.raises(aioze.DeviceLostError):
            await replay


@pytest.mark.cpu_driver
async def test_closing_waits_for_a_list_whose_batch_was_refused(driver):
    device = await aioze.open_device(lists="regular")
    graph, _ = counting(device, await device.compile(KERNELS), await device.zeros(4, np.int64))
    await graph.replay()
    with driver.holding():
        driver.fail("zeCommandQueueExecuteCommandLists", skip=1)
        with pytest.raises(aioze.DeviceLostError):
            await graph.replay()
        closing = asyncio.create_task(device.aclose())
        await until(lambda: device._lifetime.state.name == "RELEASING")
        await turns()
        assert not closing.done()
    await closing


async def test_an_unloaded_kernel_is_refused_in_a_regular_list(device, kernels):
    graph, _ = counting(device, kernels, await device.zeros(4, np.int64))
    await graph.replay()
    kernels.unload()
    with pytest.raises(aioze.ClosedError, match="unloaded"):
        graph.replay()


async def test_only_what_is_overwritten_whole_need_not_be_valid(device):
    x, y = await device.zeros(8, np.int32), await device.zeros(8, np.int32)
    graphs = device.graph(), device.graph()
    for graph, spans in zip(graphs, ([(4, 8), (0, 2), (1, 4)], [(4, 8), (0, 3)]), strict=True):
        for start, stop in spans:
            graph.fill(x[start:stop], 1)
        graph.memcpy(y, x)
        await graph.replay()
    failing = [device.call(boom, x)]
    await graphs[0].replay()
    failing.append(device.call(boom, x))
    with pytest.raises(aioze.DependencyError):
        await graphs[1].replay()
    assert all(each.exception() for each in failing)


@pytest.mark.cpu_driver
async def test_a_replay_whose_list_begins_with_a_barrier_cannot_be_withdrawn_once_it_runs(
    device, kernels, driver
):
    x, graph = await device.zeros(4, np.int32), device.graph()
    graph.barrier()
    for _ in range(2):
        graph.launch(kernels["add"], 4, x, 1)
    graph.call(id, x)
    for _ in range(2):
        await graph.replay()
    with driver.holding("launch"):
        replay = graph.replay()
        await until(driver.pending)
        assert not replay.withdraw()
    await replay
