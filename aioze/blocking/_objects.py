"""The blocking forms of the objects that commands take as arguments.

Each class derives from the awaitable one, and replaces the methods that need the loop.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from .._commands import events
from .._graphs import graph
from .._order import operation
from .._programs import module
from ._calls import on_loop, wait_for
from ._mirrors import Wrapper, documented_as, runs

T_co = TypeVar("T_co", covariant=True)


class Operation(operation.Operation[T_co]):
    """An operation that no call has waited for: from `event`, `watch` or `Queue.last`."""

    __slots__ = ()

    def wait(self) -> T_co:  # type: ignore[override]
        """Block until it is done, and return its result or raise its failure.

        Ctrl-C ends only the wait.
        """
        result: T_co = wait_for(lambda: self)
        return result

    @documented_as(operation.Operation.result)
    def result(self) -> T_co:
        result: T_co = on_loop(super().result)
        return result

    exception = runs(operation.Operation.exception)
    withdraw = runs(operation.Operation.withdraw)


class Event(Operation[None], events.Event):
    """An operation that the host ends, from `Device.event`. The first `set` or `fail` counts."""

    __slots__ = ()

    set = runs(events.Event.set)
    fail = runs(events.Event.fail)


def gather(*operations: operation.Operation[Any]) -> list[Any]:
    """Wait for all the operations, then raise the first failure or return the results in order."""
    results: list[Any] = wait_for(partial(operation.gather, *operations))
    return results


class Node(graph.Node):
    """A recorded command. Later ones of its graph may name it in `after`."""

    __slots__ = ()

    update = runs(graph.Node.update)


class Kernel(module.Kernel, Wrapper[module.Kernel]):
    """A kernel of a `Module`. Any number of threads may launch it."""

    # A launch refuses subclasses of `module.Kernel`, so a kernel cannot be recast. This class wraps
    # it instead, and `__getattr__` fetches from it the attributes that inherited properties read.
    __slots__ = ("_inner",)

    max_cooperative_groups = runs(module.Kernel.max_cooperative_groups)

    def __init__(self, inner: module.Kernel) -> None:
        self._inner = inner

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            return getattr(object.__getattribute__(self, "_inner"), name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Kernel) and other._inner is self._inner

    def __hash__(self) -> int:
        return hash(self._inner)


class Module(module.Module):
    """A built program. Index it by a kernel's name, or iterate over the names."""

    __slots__ = ()

    variable = runs(module.Module.variable)
    unload = runs(module.Module.unload)

    @documented_as(module.Module.native_binary)
    def native_binary(self) -> bytes:  # type: ignore[override]
        binary: bytes = wait_for(super().native_binary)
        return binary

    @documented_as(module.Module.__getitem__)
    def __getitem__(self, name: str) -> Kernel:
        return Kernel(super().__getitem__(name))
