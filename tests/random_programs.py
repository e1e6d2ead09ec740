"""Random programs, whose every outcome is compared with a sequential model.

For a long run, on the device that AIOZE_DEVICE names:

    python tests/random_programs.py --commands 100000
"""

import argparse
import asyncio
import gc
import random
import time
import warnings
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from unittest.mock import patch

import numpy as np
from sequential import MAYBE, NO, YES, Entry, Memory, Step, View, check, compare, expect
from support import PATIENCE, BoomError

import aioze
from aioze._cpu_controls import CpuControls
from aioze._engine import dispatcher
from aioze._engine.resources import STRIP_COPY_LIMIT

SOURCE = """
kernel void mix(global uint *y, global const uint *x, uint a) {
    size_t i = get_global_id(0);
    y[i] = 31 * y[i] + x[i] + a;
}
"""
LONG = 1 << 17  # elements; half of that is the most that the loop stages itself
LIMIT = 64 << 20
FAILING = "boom", "withdraw", "refuse"


def _weighted(**weights):
    return [name for name, weight in weights.items() for _ in range(weight)]


STEPS = _weighted(launch=50, memcpy=40, fill=15, to_host=15, call=8, look=4, boom=1)
RECORDED = [name for name in STEPS if name != "boom"]
ACTIONS = _weighted(submit=200, barrier=4, gate=6, hold=2, allocate=2, free=2, withdraw=2)
ACTIONS += _weighted(record=2, update=1, replay=20, wait=6, cancel=4, pause=6, refuse=1, storm=1)
ACTIONS += _weighted(stall=2)


def _shaped(chance, count):
    """A length, and a function that cuts a view with this size or shape out of so many elements."""
    if isinstance(count, tuple):
        rows, columns = count
        pitch, step = columns + chance.randrange(3), chance.choice((1, 1, -1))
        return rows * pitch, lambda x: x.reshape(rows, pitch)[::step, :columns]
    # Invalid bytes are exact only up to that many runs.
    step = chance.choice((1, 1, 1, 1, 1, 2, 3, -1, -2) if 0 < count <= 1 << 14 else (1, 1, -1))
    return (count - 1) * abs(step) + 1, lambda x: x[::step]


def _whole(x):
    return x


def _on_host(x):
    return x.numpy() if isinstance(x, aioze.Buffer) else x


def _stir(x):
    _on_host(x)[...] = 3 * _on_host(x) + 1


async def _stir_slowly(x):
    before = _on_host(x).copy()
    await asyncio.sleep(0)
    _on_host(x)[...] = 3 * before + 1


def _look(x):
    return _on_host(x).copy()


def _boom(x):
    raise BoomError


class World:
    """A device with its buffers, queues and graphs, a neighbour, and the log of their commands.

    Each action takes a `random.Random`. `settle` ends a round, and compares it with the model.
    """

    def __init__(self, devices, mix, driver):
        self.device, self.devices, self.mix, self.driver = devices[0], devices, mix, driver
        self.queues = [*devices, *(self.device.queue(ordered) for ordered in (True, True, False))]
        with suppress(aioze.UnsupportedError):
            self.queues.append(self.device.queue(priority="high"))
        self.memories, self.graphs, self.tasks = [], [], []
        self.commands = self.failures = 0
        self.failing = self.refusing = False
        self._begin_round()

    def _begin_round(self):
        self.log, self.latest, self.any_seen = [], {}, False
        for memory in self.memories:
            if memory.writers is not None:
                memory.writers[:] = -1

    async def furnish(self, chance):
        for size in (96, 96, LONG):
            array = self._noise(chance, size)
            self.memories.append(Memory(array, array))
        for kind, size in (("device", LONG), ("device", 96), ("host", 96), ("shared", 96)):
            await self._add(chance, self.device, kind, size)
        self.fixed = len(self.memories)
        for _ in range(3):
            await self.allocate(chance)

    def _noise(self, chance, size):
        return np.arange(size, dtype=np.uint32) * 2654435761 + chance.getrandbits(32)

    def _choose(self, chance, names):
        while True:
            name = names[int(chance.random() * len(names))]
            if self.failing or name not in FAILING:
                return name

    def _view(self, chance, shape, fits=lambda memory: True, plain=False, readonly=False):
        length, cut = (shape, _whole) if plain else _shaped(chance, shape)
        while True:
            memory = self.memories[int(chance.random() * len(self.memories))]
            if (len(memory.values) > 96) == (length > 96) and fits(memory):
                break
        start = int(chance.random() * (len(memory.values) - length + 1))
        span, real = slice(start, start + length), memory.real
        view = cut(real[span])
        if not plain and getattr(real, "kind", None) == "host" and chance.random() < 0.3:
            view = view.numpy()
        if readonly and isinstance(view, aioze.Buffer):
            view = view.readonly()
        elif readonly:
            view.flags.writeable = False
        return View(memory, span, cut, view)

    def _step(self, chance, name):
        if chance.random() < 0.003 and name in ("memcpy", "fill", "to_host"):
            shape = chance.choice(
                (chance.randrange(4000, 1 << 14), chance.randrange(LONG), (250, 400))
            )
        elif chance.random() < 0.1:
            shape = chance.randint(1, 5), chance.randint(1, 12)
        else:
            shape = chance.randint(0, 32)
        number = chance.getrandbits(32)
        if name == "launch":
            count = 1 << chance.randrange(6)
            while True:
                y, x = (self._view(chance, count, self._is_own, plain=True) for _ in range(2))
                if y.memory is not x.memory or abs(y.span.start - x.span.start) >= count:
                    break
            arguments = self.mix, count, y.real, x.real, number
            return Step(name, arguments, y, (y, x), lambda y, x: 31 * y + x + number)
        if name == "memcpy":
            dst, src = self._view(chance, shape), self._view(chance, shape)
            return Step(name, (dst.real, src.real), dst, (src,), np.copy)
        if name == "fill":
            dst = self._view(chance, shape)
            return Step(name, (dst.real, number), dst, (), lambda: number)
        if name == "to_host":
            length, cut = _shaped(chance, shape)
            src = self._view(chance, length, lambda memory: memory.owner, plain=True)
            src = src._replace(cut=cut, real=cut(src.real))
            return Step(name, (src.real,), None, (src,), np.copy)
        view = self._view(chance, shape, self._is_visible, readonly=name == "look")
        if view.memory in self.memories[self.fixed :]:  # A freed buffer would give no array.
            view = view._replace(real=_on_host(view.real))
        if name == "look":
            return Step("call", (_look, view.real), None, (view,), np.copy)
        function = _boom if name == "boom" else chance.choice((_stir, _stir_slowly))
        arguments = function, view.real
        return Step("call", arguments, view, (view,), lambda x: 3 * x + 1, name == "boom")

    def _is_own(self, memory):
        return memory.owner is self.device

    def _is_visible(self, memory):
        return getattr(memory.real, "kind", None) != "device"

    def _some(self, chance, share):
        if not self.log or chance.random() >= share:
            return []
        return chance.choices(self.log[-12:], k=chance.randint(1, 2))

    def _enter(self, submit, queue, after, steps, is_replay=False):
        """`submit` takes the operations of `after`."""
        arrays = [v for step in steps for v in step.sources if v.memory.writers is not None]
        places = {at for v in arrays for at in v.memory.writers[v.covered()].tolist()}
        fed_by = [self.log[at] for at in places if at >= 0 and not self.log[at].operation.done()]
        entry = Entry(submit([each.operation for each in after]), steps, is_replay, after)
        entry.fed_by, entry.any_seen = fed_by, self.any_seen
        entry.raises = any(step.raises for step in steps)
        device = queue if queue in self.devices else self.device
        entry.follows = [self.latest[each] for each in (queue, device) if each in self.latest]
        if getattr(queue, "ordered", False):
            entry.ordered_queue, self.latest[queue] = queue, entry
        for step in steps:
            if step.dst is not None and step.dst.memory.writers is not None:
                step.dst.memory.writers[step.dst.covered()] = len(self.log)
        self.log.append(entry)
        self.commands += max(len(steps), 1)
        return entry

    def _start(self, coroutine):
        self.tasks.append(asyncio.create_task(coroutine))

    async def _later(self, turns, function, *args):
        for _ in range(turns):
            await asyncio.sleep(0)
        function(*args)

    async def storm(self, chance):
        """Enough launches in a row to take several lanes, or for a thread to append them."""
        for _ in range(chance.choice((0, 40, 40, 200))):
            await self.submit(chance, "launch", self.queues[:1])

    async def submit(self, chance, name=None, queues=None):
        step = self._step(chance, name or self._choose(chance, STEPS))
        queue = chance.choice(queues or self.queues)
        if step.name == "launch" and queue in self.devices:
            queue = self.device
        method = getattr(queue, step.name)
        self._enter(
            lambda after: method(*step.arguments, after=after or None),
            queue,
            self._some(chance, 0.15),
            [step],
        )

    async def barrier(self, chance):
        queue, after = chance.choice(self.queues), self._some(chance, 0.3)
        entry = self._enter(lambda after: queue.barrier(after or None), queue, after, [])
        self.latest[queue] = entry

    async def gate(self, chance):
        """An event that is set some turns later, with a command behind it."""
        event, fails = self.device.event(), self.failing and chance.random() < 0.05
        self.log.append(entry := Entry(event, raises=fails))
        end = (event.fail, BoomError()) if fails else (event.set,)
        self._start(self._later(chance.randrange(30), *end))
        step = self._step(chance, chance.choice(("launch", "memcpy")))
        method = getattr(self.device, step.name)
        self._enter(
            lambda after: method(*step.arguments, after=after), self.device, [entry], [step]
        )

    async def hold(self, chance):
        if self.driver is not None:
            self.driver.hold(chance.choice(("launch", "copy", "fill")))
            self._start(self._later(chance.randrange(30), self._release))

    async def refuse(self, chance):
        if self.driver is not None:
            self.refusing = True
            self.driver.fail("zeCommandListAppendLaunchKernel", skip=chance.randrange(60))

    def _release(self):
        self.driver.hold()
        self.driver.release()

    async def _add(self, chance, device, kind, size):
        values = self._noise(chance, size)
        if chance.random() < 0.5:
            buffer = await device.from_host(values, kind=kind)
            self.memories.append(Memory(buffer, values, device))
            return
        # Written at once, so that a block which is reused too early meets its old commands.
        memory = Memory(await device.empty(size, np.uint32, kind=kind), values, device)
        self.memories.append(memory)
        view = View(memory, slice(0, size), _whole, memory.real)
        step = Step("memcpy", (), view, (), lambda: values)
        self._enter(lambda _: device.memcpy(memory.real, values), device, [], [step])

    async def allocate(self, chance):
        if len(self.memories) < self.fixed + 5:
            kind = chance.choice(("device", "device", "device", "host", "shared"))
            await self._add(chance, chance.choice((self.device, *self.devices)), kind, 96)

    async def free(self, chance):
        if len(self.memories) > self.fixed:
            memory = self.memories.pop(chance.randrange(self.fixed, len(self.memories)))
            memory.freed = True
            memory.real.free()
            await self.allocate(chance)

    async def record(self, chance):
        graph, nodes, steps = self.device.graph(), [], []
        names = RECORDED + ["launch"] * chance.choice((0, 400))
        for _ in range(chance.randrange(10)):
            after = chance.sample(nodes, min(len(nodes), chance.random() < 0.2))
            other, _, others = chance.choice(self.graphs) if self.graphs else (None, None, [])
            if chance.random() < 0.06:
                nodes.append(graph.barrier(after or None))
            elif chance.random() < 0.05 and 0 < len(others) < 10:
                nodes.append(graph.subgraph(other, after=after))
                steps += [[None, step] for _, step in others]
            else:
                step = self._step(chance, chance.choice(names))
                nodes.append(getattr(graph, step.name)(*step.arguments, after=after))
                steps.append([nodes[-1], step])
        self.graphs[:] = *self.graphs[-2:], (graph, nodes, steps)

    async def update(self, chance):
        pairs = [pair for _, _, steps in self.graphs for pair in steps if pair[0] is not None]
        if pairs:
            pair = chance.choice(pairs)
            pair[1] = self._step(chance, pair[1].name)
            pair[0].update(*pair[1].arguments)

    async def replay(self, chance):
        if not self.graphs:
            await self.record(chance)
        graph, _, pairs = chosen = chance.choice(self.graphs)
        steps = [step for _, step in pairs]
        views = [view for step in steps for view in step.views()]
        if any(view.memory.freed and isinstance(view.real, aioze.Buffer) for view in views):
            self.graphs.remove(chosen)
            with suppress(aioze.ClosedError):
                graph.replay()
                expect(False, "a graph with a freed buffer was replayed")
            return
        after = self._some(chance, 0.2)
        self._enter(lambda after: graph.replay(after=after), self.device, after, steps, True)

    async def withdraw(self, chance):
        for entry in self._some(chance, 1):
            if not isinstance(entry.operation, aioze.Event) and entry.operation.withdraw():
                entry.withdrawn = True
                for _ in range(chance.randrange(4)):  # while what followed it is on its way back
                    await self.submit(chance)

    async def _await(self, entry):
        try:
            await entry.operation
        except (aioze.Error, BoomError):
            self.any_seen = True
        else:
            ahead = entry.after + entry.follows * bool(entry.steps or not entry.is_replay)
            expect(all(each.operation.done() for each in ahead), "overtook", entry.steps)

    async def wait(self, chance):
        for entry in self._some(chance, 1):
            await self._await(entry)

    async def cancel(self, chance):
        for entry in self._some(chance, 1):
            task = asyncio.create_task(self._await(entry))
            self.tasks.append(task)
            self._start(self._later(chance.randrange(3), task.cancel))

    async def pause(self, chance):
        await asyncio.sleep(0)

    async def stall(self, chance):
        """The loop is blocked for a moment, and the dispatcher goes on without it."""
        time.sleep(chance.random() / 1000)

    async def act(self, chance, count):
        for _ in range(count):
            await getattr(self, self._choose(chance, ACTIONS))(chance)

    async def spawn(self, chance):
        """Another task, which acts beside this one."""
        self._start(self.act(random.Random(chance.random()), chance.randrange(60)))

    async def settle(self, chance):
        async with asyncio.timeout(4 * PATIENCE):
            while self.tasks:
                task = self.tasks.pop()
                await asyncio.wait([task])
                if not task.cancelled():
                    task.result()
            for entry in reversed(self.log):
                await self._await(entry)
            check(self.log, self.refusing)
            self.failures += sum(entry.failed for entry in self.log)
            self._begin_round()
            for memory in self.memories:
                if len(memory.values) == 96 or chance.random() < 0.1:
                    await self._verify(chance, memory)
        self.failing = chance.random() < 0.25

    async def _read(self, memory, span):
        if memory.owner is None:
            await self.device.settled(memory.real)
            return memory.real[span]
        try:
            return await self.device.to_host(memory.real[span])
        except aioze.DependencyError:
            return None

    async def _verify(self, chance, memory):
        """Compare it with the model, and overwrite what is not sound."""
        edges = np.flatnonzero(memory.invalid[1:] != memory.invalid[:-1]) + 1
        edges = [0, *edges.tolist(), len(memory.values)]
        for at, span in enumerate(map(slice, edges[:100], edges[1:])):
            got, invalid = await self._read(memory, span), memory.invalid[edges[at]]
            expect(invalid == MAYBE or (got is None) == (invalid == YES), "validity", span, got)
            if got is not None:
                compare(got, memory.values[span], memory.known[span], "at the end of a round")
        if memory.touched_by_failure:
            memory.values[:] = self._noise(chance, len(memory.values))
            memory.invalid[:], memory.known[:], memory.touched_by_failure = NO, True, False
            await self.device.memcpy(memory.real, memory.values)


@asynccontextmanager
async def open_world(chance, **options):
    """On the CPU driver, independent commands finish in a random order, and nothing may leak."""
    reports, driver = [], CpuControls()
    before = driver.counts()[:3]
    asyncio.get_running_loop().set_exception_handler(lambda _, context: reports.append(context))
    options = {"profile": chance.random() < 0.2, "staging_chunks": 2, **options}
    options["concurrent_kernels"] = chance.choice((None, None, 2, 1))
    options |= {"staging_chunk": STRIP_COPY_LIMIT, "memory_limit": LIMIT}
    options["on_error"] = lambda error: reports.append(type(error))  # An error holds arrays.
    async with AsyncExitStack() as stack:
        stack.enter_context(patch.object(dispatcher, "SPARE_CORES", chance.choice((1, 4, 4))))
        devices = [await stack.enter_async_context(aioze.open_device(**options))]
        if chance.random() < 0.3:
            devices.append(await stack.enter_async_context(aioze.open_device(**options)))
        devices[0]._runtime.engines.runs_ahead |= not options["profile"] and chance.random() < 0.3
        on_cpu = driver.counts().handles > before[0]
        module = await devices[0].compile(SOURCE)
        world = World(devices, module["mix"], driver if on_cpu else None)
        stack.callback(driver.reset)
        stack.callback(lambda: [task.cancel() for task in world.tasks])
        driver.shuffle(chance.getrandbits(63) + 1 if on_cpu else 0)
        await world.furnish(chance)
        yield world
        await world.settle(chance)
        for memory in world.memories:
            await world._verify(chance, memory)
            if memory.owner is not None:
                memory.real.free()
        world.memories.clear()
        world.graphs.clear()
        for device in devices:
            await _wait_for_all_memory(device)
    # A replay raises one failure, and reports those of its other commands that have other causes.
    expect(all(each in (aioze.DependencyError, aioze.DriverError) for each in reports), reports)
    expect(not (misuse := driver.take_misuse()), "the driver was misused", misuse)
    expect(driver.counts()[:3] == before, "leaked", driver.counts())


async def _wait_for_all_memory(device):
    """A failure's traceback leads to arrays, in cycles that only a lack of memory may cut."""

    async def reserve():
        async with device.reserve(LIMIT):
            pass

    task, deadline = asyncio.create_task(reserve()), time.monotonic() + PATIENCE
    while (await asyncio.wait([task], timeout=0.01))[1]:
        expect(time.monotonic() < deadline, "memory is still in use", device.stats())
        gc.collect()
    task.result()


async def run_world(seed, commands, **options):
    """Run at least that many commands."""
    chance = random.Random(seed)
    async with open_world(chance, **options) as world:
        while world.commands < commands:
            for _ in range(chance.randrange(3)):
                await world.spawn(chance)
            await world.act(chance, chance.choice((20, 100, 100, 600)))
            await world.settle(chance)
    return world


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--commands", type=int, default=100_000, help="run at least so many")
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    arguments = parser.parse_args()
    warnings.simplefilter("error")
    gc.freeze()
    seed, ran, failed, began = arguments.seed, 0, 0, time.monotonic()
    while ran < arguments.commands:
        try:
            world = asyncio.run(run_world(seed, min(10_000, arguments.commands - ran)))
        except BaseException as error:
            error.add_note(f"The program had --seed {seed}")
            raise
        seed, ran, failed = seed + 1, ran + world.commands, failed + world.failures
    print(
        f"{ran} commands in {seed - arguments.seed} programs matched the model on "
        f"{world.device.info.name}, in {time.monotonic() - began:.0f} s; "
        f"{failed} operations failed, were skipped or were withdrawn, as the model allowed"
    )


if __name__ == "__main__":
    main()
