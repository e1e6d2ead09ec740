"""`Graph` and `Node`."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from copy import copy
from sys import _getframe
from typing import TYPE_CHECKING, Any, NoReturn

from .._commands.barrier import plan_barrier
from .._commands.commands import Commands
from .._commands.submitter import Plan, Submitter
from .._order.command import Command
from .._order.operation import After, Operation, Unsubmitted
from .._order.scheduler import CallSite
from .calls import Call, SavedCallSite, plan_nothing, plan_wait
from .dot import to_dot
from .replay import SEGMENT_SIZE, Segment, Snapshot
from .waits import Waits


class _Recorder(Submitter):
    """A graph's submitter, which keeps each command as a call and submits nothing."""

    def __init__(self, device: Commands) -> None:
        super().__init__(device._runtime, device._scheduler.own_queue)
        self.device = device  # A device that nothing refers to closes itself.
        self.calls: list[Call] = []
        self.segments: list[Segment] = []
        self.has_changed = True
        """Whether the graph's snapshot is out of date."""
        self.node_type = Node
        self.is_ordered = False
        """Whether it records an ordered queue, whose order then holds between replays too."""
        self.waits = Waits()
        self.waits_are_stale = False
        """Whether an update may have changed which calls are behind which waits."""
        self._barrier: Call | None = None
        """The latest barrier, which every later call follows."""
        self._covered = 0
        """How many calls a barrier has already waited for."""

    def check(self) -> None:
        self.scheduler.poller.check_loop()
        self.scheduler.check_usable()

    def calls_of(self, after: Any) -> list[Call]:
        """Check an `after`, and return the calls of its nodes."""
        if isinstance(after, Node):
            raise TypeError("after takes an iterable of nodes: write after=[node]")
        calls = []
        for node in () if after is None else after:
            if not isinstance(node, Node):
                raise TypeError(
                    f"in a graph, after takes its nodes, not {type(node).__name__}; "
                    "give operations to replay(after=...)"
                )
            if node._recorder is not self:
                raise ValueError("after names a node of another graph; join the two with subgraph")
            calls.append(node._call)
        return calls

    def submit(self, plan: Plan, arguments: tuple[Any, ...], after: After, frame: CallSite) -> Any:
        self.check()
        return self.record(plan, arguments, frame, self.calls_of(after), after is None, [])

    def record(
        self,
        plan: Plan,
        arguments: tuple[Any, ...],
        frame: CallSite,
        needs: list[Call],
        covers_earlier: bool,
        outside: list[Command],
    ) -> Node:
        """Add a command to the graph.

        With `covers_earlier`, a barrier waits for all earlier calls. `outside` are commands of the
        device that must succeed first.
        """
        site = SavedCallSite(frame.f_code, frame.f_lasti)
        is_barrier = plan is plan_barrier
        if is_barrier:  # A barrier of the device's own would also wait for work outside the graph.
            plan, arguments = plan_nothing, ("barrier",)
        call = Call(self.runtime, plan, arguments, site)
        if outside := [each for each in outside if not each.done or each.failure is not None]:
            wait = Call(self.runtime, plan_wait, (outside,), site)
            self.add(wait, [])
            needs = [*needs, wait]
        if is_barrier and covers_earlier:
            call.follows = self.calls[self._covered :]
            self._covered = len(self.calls)
        node = self.add(call, needs)
        if is_barrier:
            self._barrier = call
        return node

    def add(self, call: Call, needs: list[Call]) -> Node:
        call.needs += needs
        if self._barrier is not None:
            call.follows.append(self._barrier)
        self.waits.place(call)
        if not len(self.calls) % SEGMENT_SIZE:
            if self.segments:  # Grouping a full segment now spares the first replay that time.
                self.segments[-1].group(self.runtime)
            self.segments.append(Segment())
        segment = self.segments[-1]
        self.calls.append(call)
        segment.calls.append(call)
        self.has_changed = True
        segment.stretches = None
        return self.node_type(self, call, segment)

    def snapshot(self) -> Snapshot:
        if self.waits_are_stale:
            self.waits, self.waits_are_stale = Waits(), False
            for segment in self.segments:
                for call in segment.calls:
                    if self.waits.place(call):
                        segment.stretches = None
        return Snapshot(self.runtime, self.segments)


class _Updater(Commands):
    """Stands in for a graph during `update`, to parse the arguments as the recording method did.

    Its methods return the plan and the arguments that they would have submitted.
    """

    __slots__ = ()

    def __init__(self) -> None:
        self._target = self  # type: ignore[assignment]

    def submit(self, plan: Plan, arguments: tuple[Any, ...], after: After, frame: CallSite) -> Any:
        if after is not None:
            raise TypeError("update changes a command's arguments, not its after")
        return plan, arguments


_UPDATER = _Updater()


def not_run(node: Node) -> str:
    """Return the message for an attempt to use a node as an operation."""
    return (
        f"this {node._call.name} was recorded into a graph and has not run; "
        "await graph.replay() instead, once the recording has ended"
    )


class Node(Unsubmitted):
    """A recorded command. Later ones of its graph may name it in `after`."""

    __slots__ = ("_call", "_recorder", "_segment")

    def __init__(self, recorder: _Recorder, call: Call, segment: Segment) -> None:
        self._recorder = recorder
        self._segment = segment
        self._call = call

    def update(self, *args: Any, **options: Any) -> None:
        """Give the command new arguments, written as for the call that recorded it.

        Replays that were already submitted keep the old ones. It raises what that call would, and
        `TypeError` for a barrier or a subgraph, or if it is given `after`.
        """
        recorder, call = self._recorder, self._call
        recorder.check()
        if call.plan is plan_nothing:
            raise TypeError(f"a {call.name} has no arguments to update")
        was_open_ended, accesses = call.is_open_ended, call.accesses()
        call.assign(recorder.runtime, *getattr(_UPDATER, call.name)(*args, **options))
        has_moved = recorder.waits.count and call.accesses() != accesses
        if has_moved or call.is_open_ended != was_open_ended:
            recorder.waits_are_stale = True
        recorder.has_changed = True
        self._segment.stretches = None

    def result(self) -> Any:
        """What a `to_host`, an `apply` or a host task gave in the latest replay that succeeded.

        It raises `RuntimeError` if none has.
        """
        if not self._call.results:
            raise RuntimeError("no replay of this node has succeeded yet; await graph.replay()")
        return self._call.results[0]

    def __await__(self) -> NoReturn:
        raise TypeError(not_run(self))

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            message = f"{type(self).__name__!r} object has no attribute {name!r}"
            if not name.startswith("_") and hasattr(Operation, name):
                message += f": {not_run(self)}"
            raise AttributeError(message, name=name, obj=self)

    def __repr__(self) -> str:
        return f"<aioze.Node {self._call.name}>"


class Graph(Commands):
    """It has the commands of an unordered queue, but records them, and each returns a `Node`.

    It is made by `Device.graph`, and keeps the buffers, arrays and kernels that it names alive.
    """

    __slots__ = ("__weakref__", "_replays", "_snapshot")

    _target: _Recorder

    if TYPE_CHECKING:
        memcpy: Callable[..., Node]  # type: ignore[assignment]
        to_host: Callable[..., Node]  # type: ignore[assignment]
        fill: Callable[..., Node]  # type: ignore[assignment]
        read_file: Callable[..., Node]  # type: ignore[assignment]
        write_file: Callable[..., Node]  # type: ignore[assignment]
        launch: Callable[..., Node]  # type: ignore[assignment]
        prefetch: Callable[..., Node]  # type: ignore[assignment]
        advise: Callable[..., Node]  # type: ignore[assignment]
        barrier: Callable[..., Node]  # type: ignore[assignment]
        call: Callable[..., Node]  # type: ignore[assignment]
        enqueue: Callable[..., Node]  # type: ignore[assignment]
        apply: Callable[..., Node]  # type: ignore[assignment]
        native: Callable[..., Node]  # type: ignore[assignment]
        wait_semaphore: Callable[..., Node]  # type: ignore[assignment]
        signal_semaphore: Callable[..., Node]  # type: ignore[assignment]

    def __init__(self, device: Commands) -> None:
        self._runtime, self._scheduler = device._runtime, device._scheduler
        self._target = _Recorder(device)
        self._snapshot: Snapshot | None = None
        self._replays: deque[Command] = deque()
        """The replays that may not be done, if the graph was recorded from an ordered queue."""

    def subgraph(self, graph: Graph, *, after: Iterable[Node] | None = None) -> Node:
        """Record a copy of another graph as it is now. The node ends when all of that has.

        It raises `ValueError` for a graph of another device.
        """
        recorder, frame = self._target, _getframe(1)
        recorder.check()
        if not isinstance(graph, Graph):
            raise TypeError(f"subgraph takes a Graph, not {type(graph).__name__}")
        if graph._scheduler is not self._scheduler:
            raise ValueError("the subgraph belongs to another device; record it on this one")
        needs = recorder.calls_of(after)
        site = SavedCallSite(frame.f_code, frame.f_lasti)
        closer = Call(self._runtime, plan_nothing, ("subgraph",), site)
        copies = {call: copy(call) for call in graph._target.calls}
        for call in copies.values():
            call.needs = [copies[other] for other in call.needs]
            call.follows = [copies[other] for other in call.follows]
            call.subgraphs = closer, *(copies[other] for other in call.subgraphs)
            call.results = []
            recorder.add(call, needs)
        return recorder.add(closer, [*needs, *copies.values()])

    def replay(self, *, after: After = ()) -> Operation[None]:
        """Submit the recorded commands. The operation raises the first of their failures.

        A replay of an ordered queue's recording needs the one that is still pending to succeed.

        The first replay submits the commands one by one, and encodes command lists off the loop
        meanwhile. A list holds up to 512 neighbouring launches, and device copies and fills of up
        to 64 KiB. Kernels that print or take a pipe are submitted afresh each time.
        """
        recorder = self._target
        if recorder.has_changed or self._snapshot is None:
            recorder.check()
            self._snapshot, recorder.has_changed = recorder.snapshot(), False
        if not recorder.is_ordered:
            return self._snapshot.replay(after, _getframe(1), None)
        recorder.check()
        replays = self._replays
        while replays and replays[0].done:
            replays.popleft()
        while replays and replays[-1].done:
            replays.pop()
        operation = self._snapshot.replay(after, _getframe(1), replays[-1] if replays else None)
        replays.append(operation._command)
        return operation

    def to_dot(self) -> str:
        """Graphviz's DOT. A solid arrow is a hazard, and a dashed one `after` or a barrier.

        It raises `ClosedError` or `DeviceLostError` for the device.
        """
        self._target.check()
        return to_dot(self._runtime, self._target.calls)

    def __repr__(self) -> str:
        count = len(self._target.calls)
        return f"<aioze.Graph of {count} command{'s' * (count != 1)}>"
