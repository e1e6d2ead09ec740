"""`SharedHandle`: a file descriptor, and what another process must know to attach it."""

from __future__ import annotations

import os
import sys
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np

from .._errors import ClosedError
from .._ze.context import MemoryKind
from .._ze.descriptors import Descriptor, file_behind
from .region import Region, Shape

T_co = TypeVar("T_co", covariant=True)


class SharedAllocation(NamedTuple):
    """One shareable allocation, as every process knows it."""

    key: bytes
    """Random bytes that name it, so that a device notices when it attaches it a second time."""
    device_name: str
    device_uuid: bytes
    kind: MemoryKind
    size: int


class Shareable(NamedTuple):
    """One process's mapping of a `SharedAllocation`."""

    memory: SharedAllocation
    descriptor: Descriptor
    base: int
    """The address of its first byte in this process."""


class SharedView(NamedTuple):
    """Where a buffer lies in a `SharedAllocation`. A handle carries it to the other process."""

    memory: SharedAllocation
    offset: int
    shape: Shape
    strides: Shape | None
    dtype: np.dtype[Any]
    readonly: bool


class SharedHandle(Generic[T_co]):
    """Stands for a buffer or a semaphore in other processes. `share()` makes one.

    It can be pickled, so `multiprocessing` can send it, and `Device.attach` takes it. It keeps what
    it stands for alive until it is closed or dropped. A pickle keeps nothing alive: if the sender
    has let go or ended before it is loaded, the handle is stale. Any thread may use it.

    It holds one file descriptor, and a shareable buffer holds two more. A pickle holds a random
    secret, with which its receiver fetches the descriptor from a thread of the sender. Programs
    that a process starts inherit none of these descriptors, and a fork inherits all. A pool's
    worker that returns a handle must keep a reference to it.
    """

    __slots__ = ("_copies", "_descriptor", "_view", "_why_stale")

    def __init__(
        self, view: SharedView | None, descriptor: Descriptor | None, why_stale: str = ""
    ) -> None:
        """A semaphore's handle has no `view`. A stale handle has no descriptor, and says why."""
        self._view = view
        self._descriptor = descriptor
        self._why_stale = why_stale
        self._copies: list[Descriptor] = []
        """Copies of the descriptor for `fileno`, so that a caller who closes one cannot harm the
        buffer. There is more than one only if threads raced, and then all of them get the first."""

    def _open_descriptor(self) -> Descriptor:
        descriptor = self._descriptor
        if descriptor is None:
            raise ClosedError(f"the handle is stale: {self._why_stale}")
        if not all(each.is_intact() for each in (descriptor, *self._copies)):
            raise ClosedError("the handle is stale: other code has closed its descriptor")
        return descriptor

    def fileno(self) -> int:
        """Its descriptor, for `import_memory` or `import_semaphore` at the end of another route.

        The descriptor stays the handle's. A stale handle raises `ClosedError`.
        """
        descriptor, copies = self._open_descriptor(), self._copies
        if not copies:
            copies.append(Descriptor.copy_of(descriptor.number))
        return copies[0].number

    def close(self) -> None:
        """Let go of what it stands for. What was attached through it stays.

        It may be repeated, and raises nothing.
        """
        self._why_stale = self._why_stale or "it was closed"
        self._descriptor, self._copies = None, []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        descriptor = self._open_descriptor()
        context = sys.modules.get("multiprocessing.context")
        if context is not None and context.get_spawning_popen() is not None:
            from multiprocessing.reduction import DupFd  # The new process starts with it open.

            return _load_inherited, (self._view, DupFd(self.fileno()), descriptor.file)
        from .vouchers import issue

        return _load_received, (self._view, issue(descriptor))

    def __repr__(self) -> str:
        view = self._view
        what = "semaphore" if view is None else f"{view.dtype} {view.shape}"
        return f"<aioze.SharedHandle {what}{' stale' * (self._descriptor is None)}>"


# These two load a pickle. Each returns a stale handle and never raises, because an error would lose
# the rest of the message, and end a pool's worker.


def _load_inherited(
    view: SharedView | None, passed: Any, file: tuple[int, int]
) -> SharedHandle[Any]:
    """The handle in a process that `multiprocessing` started with the descriptor open."""
    number = passed.detach()
    if file_behind(number) != file:
        return SharedHandle(view, None, "it was closed before this process started")
    os.set_inheritable(number, False)
    return SharedHandle(view, Descriptor(number))


def _load_received(view: SharedView | None, voucher: Any) -> SharedHandle[Any]:
    """The handle in any other process, which fetches the descriptor from the sender."""
    from .vouchers import redeem

    try:
        return SharedHandle(view, redeem(voucher))
    except ClosedError as error:
        return SharedHandle(view, None, str(error))


def handle_for_memory(shareable: Shareable, region: Region, readonly: bool) -> SharedHandle[Any]:
    offset = region.address - shareable.base
    view = SharedView(
        shareable.memory, offset, region.shape, region.strides, region.dtype, readonly
    )
    return SharedHandle(view, shareable.descriptor)
