"""Random programs give what a sequential model does, and a runtime with a fault does not."""

import asyncio
import importlib.util
import itertools
import random
from contextlib import AsyncExitStack
from types import SimpleNamespace

import numpy as np
import pytest
import random_programs
from random_programs import ACTIONS, open_world
from sequential import MismatchError
from support import require, run_python

import aioze
from aioze._commands import commands
from aioze._ze.lists import Lists


# trio registers its generator with Hypothesis, which cannot see what refers to a frozen object.
@pytest.mark.filterwarnings("ignore:It looks like `register_random`")
def test_the_state_machine_matches_the_model():
    require(importlib.util.find_spec("hypothesis"), "Hypothesis")
    from hypothesis import HealthCheck, Phase, seed, settings, stateful
    from hypothesis import strategies as st

    chances, worlds = st.integers(0, 2**32).map(random.Random), []

    class Machine(stateful.RuleBasedStateMachine):
        """The loop runs only within a rule, and commands stay pending from one to the next."""

        def __init__(self):
            super().__init__()
            self.runner, self.stack = asyncio.Runner(), AsyncExitStack()

        def run(self, coroutine):
            async def close_on_failure():
                async with self.stack:
                    result = await coroutine
                    kept = self.stack.pop_all()
                self.stack = kept
                return result

            return self.runner.run(close_on_failure())

        @stateful.initialize(chance=chances, failing=st.booleans())
        def open(self, chance, failing):
            opening = open_world(chance)
            self.world = self.runner.run(self.stack.enter_async_context(opening))
            self.world.failing = failing
            worlds.append(self.world)
            self.run(self.world.act(chance, 50))  # Hypothesis may leave out any of the rules.

        @stateful.rule(chance=chances, action=st.sampled_from(sorted(set(ACTIONS))))
        def act_once(self, chance, action):
            self.run(getattr(self.world, action)(chance))

        @stateful.rule(chance=chances, count=st.sampled_from((3, 20, 60)))
        def act_in_a_burst(self, chance, count):
            self.run(self.world.act(chance, count))

        @stateful.rule(chance=chances)
        def start_a_task(self, chance):
            self.run(self.world.spawn(chance))

        @stateful.rule(chance=chances)
        def compare_with_the_model(self, chance):
            self.run(self.world.settle(chance))

        def teardown(self):
            with self.runner:
                self.runner.run(self.stack.aclose())

    # No shrinking: the order in which threads finish is not Hypothesis's to repeat.
    chosen = settings(
        max_examples=5,
        stateful_step_count=30,
        phases=[Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    stateful.run_state_machine_as_test(seed(1)(Machine), settings=chosen)
    assert sum(world.commands for world in worlds) > 100


async def run_until_caught(prepare=lambda world: None, **options):
    for seed in range(20):
        chance = random.Random(seed)
        async with open_world(chance, **options) as world:
            prepare(world)
            for _ in range(10):
                await world.act(chance, 100)
                await world.settle(chance)


@pytest.mark.asyncio
@pytest.mark.once
async def test_a_dropped_hazard_edge_is_caught():
    def forget_readers(command):
        """A write no longer waits for the kernels that read what it replaces."""
        command.earlier[:] = [
            other
            for other in command.earlier
            if other.title != "launch"
            or any(map(other.writes_to, (*command.reads, *command.writes)))
            or not any(map(command.writes_to, other.reads))
            or other.queue.ordered
        ]

    def prepare(world):
        observer = SimpleNamespace(submitted=forget_readers, finished=lambda command: None)
        world.device._scheduler.observers.append(observer)

    with pytest.raises(MismatchError):
        await run_until_caught(prepare, profile=True)  # Observers hear only of profiled commands.


@pytest.mark.asyncio
@pytest.mark.once
@pytest.mark.cpu_driver
async def test_an_event_that_is_reused_early_is_caught(monkeypatch, driver):
    create_events = Lists.create_events
    monkeypatch.setattr(
        Lists, "create_events", lambda self, _, timed: create_events(self, 4, timed)
    )
    with pytest.raises((MismatchError, aioze.DeviceLostError)):
        await run_until_caught()
    assert "a pending command signals" in driver.take_misuse()


@pytest.mark.asyncio
@pytest.mark.once
async def test_a_skipped_commit_is_caught(monkeypatch):
    plan, downloads = commands.plan_to_host, itertools.count(1)

    def sometimes_skip(runtime, buffer):
        command = plan(runtime, buffer)
        if not next(downloads) % 50:
            command.value = np.full_like(command.value, 7)  # The download goes to another array.
        return command

    monkeypatch.setattr(commands, "plan_to_host", sometimes_skip)
    with pytest.raises(MismatchError, match="wrong data"):
        await run_until_caught()


@pytest.mark.once
def test_the_long_run_says_how_many_commands_it_ran():
    done = run_python(random_programs.__file__, "--commands", 500)
    assert (done.returncode, done.stderr) == (0, "")
    assert int(done.stdout.split()[0]) >= 500
