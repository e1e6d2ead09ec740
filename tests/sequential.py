"""What commands must do, worked out with NumPy one at a time, in the order of the calls.

Beside its value, each element has a state. A failed replay does not tell which of its commands ran,
so what it names is only doubtful: a buffer's element is then invalid or right, and an array's is
unknown, like all that is computed from it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from support import BoomError

import aioze

NO, MAYBE, YES = range(3)


class MismatchError(AssertionError):
    pass


def expect(condition, *details):
    if not condition:
        raise MismatchError(*details)


class Memory:
    """A buffer or a host array, and the model of its elements."""

    def __init__(self, real, values, owner=None):
        self.real, self.owner, self.freed = real, owner, False
        self.values = values.copy()
        self.known = np.ones(len(values), bool)
        self.invalid = np.full(len(values), NO, np.int8)
        self.touched_by_failure = False
        """Until then, all is known and valid."""
        self.writers = np.full(len(values), -1) if owner is None else None
        """For a host array: the place in the log of the latest command whose range covers it."""


class View(NamedTuple):
    memory: Memory
    span: slice
    cut: Callable[[Any], Any]
    """Applied to the span, of the real memory or of its model."""
    real: Any

    def of(self, name):
        return self.cut(getattr(self.memory, name)[self.span])

    def covered(self):
        """From a host array's first element to its last, which is what orders commands."""
        origin = self.memory.real.ctypes.data
        low, high = np.lib.array_utils.byte_bounds(self.real) if self.real.size else (origin,) * 2
        return slice((low - origin) // self.real.itemsize, (high - origin) // self.real.itemsize)

    def __repr__(self):
        kind = getattr(self.memory.real, "kind", "array")
        return f"{kind}@{id(self.memory):x}[{self.span.start}:{self.span.stop}]{self.real.shape}"


class Step(NamedTuple):
    """`dst[...] = compute(*sources)`. Without a `dst`, that is the operation's result."""

    name: str
    arguments: tuple
    dst: View | None
    sources: tuple[View, ...]
    compute: Callable[..., Any]
    raises: bool = False

    def __repr__(self):
        return f"{self.name}({self.dst}, {self.sources})"

    def views(self):
        return filter(None, (self.dst, *self.sources))

    def reads_invalid(self):
        views = (view for view in self.sources if view.memory.touched_by_failure)
        return max((view.of("invalid").max(initial=NO) for view in views), default=NO)

    def apply(self, failed):
        """Return its result, and which elements of that are known."""
        value = self.compute(*(view.of("values") for view in self.sources))
        known = True
        for view in self.sources:
            if view.memory.touched_by_failure:
                known = known & view.of("known")
        if (dst := self.dst) is None:
            return value, known
        if failed != YES:
            dst.of("values")[...] = value
        if failed or known is not True or dst.memory.touched_by_failure:
            dst.memory.touched_by_failure = True
            if failed != YES:
                dst.of("known")[...] = known
            if dst.memory.owner is not None:
                dst.of("invalid")[...] = failed
            elif failed == MAYBE:
                dst.of("known")[...] = False
        return value, known


@dataclass(eq=False)
class Entry:
    """One operation, and what was so when it was submitted."""

    operation: aioze.Operation
    steps: list[Step] = field(default_factory=list)
    is_replay: bool = False
    after: list["Entry"] = field(default_factory=list)
    follows: list["Entry"] = field(default_factory=list)
    """What its queue and barriers make it wait for."""
    fed_by: list["Entry"] = field(default_factory=list)
    """The pending writers of the host arrays that it reads."""
    ordered_queue: object = None
    any_seen: bool = False
    withdrawn: bool = False
    raises: bool = False
    failed: bool = False

    def must_be_skipped(self, halted):
        reasons = [NO]
        reasons += (YES for other in self.after if other.failed)
        # A replay's commands end apart, and one of them may replace what the next one reads.
        failed = [other for other in self.fed_by if other.failed]
        reasons += (MAYBE if self.is_replay or other.is_replay else YES for other in failed)
        if self.ordered_queue in halted:
            reasons.append(MAYBE if self.any_seen else YES)
        for step in self.steps:  # In a replay, an earlier step may overwrite what is invalid.
            reasons.append(min(step.reads_invalid(), MAYBE if self.is_replay else YES))
        return max(reasons)


def check(log, refusing):
    """Bring the model up to date with finished operations, and compare their outcomes with it.

    If the driver was `refusing`, any launch may have failed.
    """
    halted, causes = set(), (BoomError, aioze.WithdrawnError, *[aioze.DriverError] * refusing)
    for at, entry in enumerate(log):
        error, where = entry.operation.exception(), (at, entry.steps)
        skip, entry.failed = entry.must_be_skipped(halted), error is not None
        if entry.withdrawn:
            expect(isinstance(error, aioze.WithdrawnError), "not withdrawn", error, where)
        elif isinstance(error, aioze.DependencyError):
            expect(skip != NO, "skipped without a reason", error, where)
            expect(isinstance(error.__cause__, causes), error, where)
        elif refusing and isinstance(error, aioze.DriverError):
            expect(skip != YES and "launch" in (step.name for step in entry.steps), error, where)
        else:
            expect(skip != YES, "not skipped", error, where)
            expect(isinstance(error, BoomError) if entry.raises else error is None, error, where)
        if entry.failed and not entry.withdrawn and entry.ordered_queue is not None:
            halted.add(entry.ordered_queue)
        failed = NO if not entry.failed else YES
        if failed and entry.is_replay and not entry.withdrawn:
            failed = MAYBE
        for step in entry.steps:
            expect(failed or step.reads_invalid() != YES, "read invalid bytes", where)
            value, known = step.apply(failed)
            if step.dst is None and not failed and not entry.is_replay:
                compare(entry.operation.result(), value, known, where)


def compare(got, wanted, known, where):
    wrong = (got != wanted) & known
    if wrong.any() or got.shape != wanted.shape:
        raise MismatchError("wrong data", where, got[wrong][:4], wanted[wrong][:4])
