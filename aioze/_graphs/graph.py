"""`Graph` and `Node`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from copy import copy
from sys import _getframe
from typing import TYPE_CHECKING, Any, NoReturn

from .._commands.command import plan_barrier
from .._commands.commands import Commands
from .._commands.operation import After, Operation
from .._commands.scheduler import Place
from .._commands.submitter import Plan, Submitter
from .dot import to_dot
from .replay import Program
from .steps import Site, Step, plan_nothing


class _Recorder(Submitter):
    """It keeps what it is given, and submits nothing."""

    def __init__(self, device: Commands) -> None:
        super().__init__(device._scheduler, device._scheduler.own_queue)
        self.device = device  # A device that nothing refers to closes itself.
        self.steps: list[Step] = []
        self.changed = True
        self._barrier: Step | None = None
        self._covered = 0
        """How many steps a barrier has already waited for."""

    def check(self) -> None:
        self.scheduler.poller.check_loop()
        self.scheduler.check_usable()

    def steps_of(self, after: Any) -> list[Step]:
        if isinstance(after, Node):
            raise TypeError("after takes an iterable of nodes: write after=[node]")
        steps = []
        for node in () if after is None else after:
            if not isinstance(node, Node):
                raise TypeError(
                    f"in a graph, after takes its nodes, not {type(node).__name__}; "
                    "give operations to replay(after=...)"
                )
            if node._recorder is not self:
                raise ValueError("after names a node of another graph")
            steps.append(node._step)
        return steps

    def submit(self, plan: Plan, arguments: tuple[Any, ...], after: After, frame: Place) -> Any:
        self.check()
        needs, site = self.steps_of(after), Site(frame.f_code, frame.f_lasti)
        if plan is not plan_barrier:
            return self.add(Step(self.scheduler, plan, arguments, site), needs)
        # A barrier of the device's own would also wait for work outside the graph.
        step = Step(self.scheduler, plan_nothing, ("barrier",), site)
        if after is None:
            step.follows, self._covered = self.steps[self._covered :], len(self.steps)
        node, self._barrier = self.add(step, needs), step
        return node

    def add(self, step: Step, needs: list[Step]) -> Node:
        step.needs += needs
        step.follows += filter(None, [self._barrier])
        self.steps.append(step)
        self.changed = True
        return Node(self, step)


class _Updater(Commands):
    """Its commands return the plan and the arguments that they would have submitted."""

    __slots__ = ()

    def __init__(self) -> None:
        self._target = self  # type: ignore[assignment]

    def submit(self, plan: Plan, arguments: tuple[Any, ...], after: After, frame: Place) -> Any:
        if after is not None:
            raise TypeError("update changes a command's arguments, not its after")
        return plan, arguments


_UPDATER = _Updater()


class Node:
    """A recorded command. Later ones of its graph may name it in `after`."""

    __slots__ = ("_recorder", "_step")

    def __init__(self, recorder: _Recorder, step: Step) -> None:
        self._recorder = recorder
        self._step = step

    def update(self, *args: Any, **options: Any) -> None:
        """Give the command new arguments, written as for the call that recorded it.

        Replays that were already submitted keep the old ones.
        """
        recorder, step = self._recorder, self._step
        recorder.check()
        if step.plan is plan_nothing:
            raise TypeError(f"a {step.name} has no arguments to update")
        step.set(recorder.scheduler, *getattr(_UPDATER, step.name)(*args, **options))
        recorder.changed = True

    def result(self) -> Any:
        """What a `to_host` or a `call` gave in the latest replay that succeeded."""
        if not self._step.results:
            raise RuntimeError("no replay of this node has succeeded yet; await graph.replay()")
        return self._step.results[0]

    def __await__(self) -> NoReturn:
        raise TypeError("a recorded command has not run; await graph.replay() instead")

    def __repr__(self) -> str:
        return f"<aioze.Node {self._step.name}>"


class Graph(Commands):
    """It has the commands of an unordered queue, but records them, and each returns a `Node`.

    It is made by `Device.graph`, and keeps the buffers, arrays and kernels that it names alive.
    """

    __slots__ = ("__weakref__", "_program")

    _target: _Recorder

    if TYPE_CHECKING:
        memcpy: Callable[..., Node]  # type: ignore[assignment]
        to_host: Callable[..., Node]  # type: ignore[assignment]
        fill: Callable[..., Node]  # type: ignore[assignment]
        launch: Callable[..., Node]  # type: ignore[assignment]
        prefetch: Callable[..., Node]  # type: ignore[assignment]
        advise: Callable[..., Node]  # type: ignore[assignment]
        barrier: Callable[..., Node]  # type: ignore[assignment]
        call: Callable[..., Node]  # type: ignore[assignment]
        native: Callable[..., Node]  # type: ignore[assignment]

    def __init__(self, device: Commands) -> None:
        self._scheduler = device._scheduler
        self._target = _Recorder(device)
        self._program: Program | None = None

    def subgraph(self, graph: Graph, *, after: Iterable[Node] | None = None) -> Node:
        """Record a copy of another graph as it is now. The node ends when all of that has."""
        recorder, frame = self._target, _getframe(1)
        recorder.check()
        if not isinstance(graph, Graph):
            raise TypeError(f"subgraph takes a Graph, not {type(graph).__name__}")
        if graph._scheduler is not self._scheduler:
            raise ValueError("the subgraph belongs to another device")
        needs, site = recorder.steps_of(after), Site(frame.f_code, frame.f_lasti)
        closer = Step(self._scheduler, plan_nothing, ("subgraph",), site)
        copies = {step: copy(step) for step in graph._target.steps}
        for step in copies.values():
            step.needs = [copies[other] for other in step.needs]
            step.follows = [copies[other] for other in step.follows]
            step.within = closer, *(copies[other] for other in step.within)
            step.results = []
            recorder.add(step, needs)
        return recorder.add(closer, [*needs, *copies.values()])

    def replay(self, *, after: After = ()) -> Operation[None]:
        """Submit the recorded commands. The operation raises the first of their failures."""
        recorder = self._target
        if recorder.changed or self._program is None:
            recorder.check()
            self._program, recorder.changed = Program(recorder.steps, self._program), False
        return self._program.replay(self._scheduler, after, _getframe(1))

    def to_dot(self) -> str:
        """Graphviz's DOT. A solid arrow is a hazard, and a dashed one `after` or a barrier."""
        self._target.check()
        return to_dot(self._scheduler, self._target.steps)

    def __repr__(self) -> str:
        count = len(self._target.steps)
        return f"<aioze.Graph of {count} command{'s' * (count != 1)}>"
