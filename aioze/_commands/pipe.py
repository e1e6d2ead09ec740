"""`Pipe`: the host's end of a stream of items to or from kernels."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any, Literal, NoReturn, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._loop.exiting import finalizer
from .._memory.elements import as_element
from .._memory.pipe_slots import PipeArgument
from .._programs.signature import Parameter
from .._settings import count
from .channel import Channel

Direction: TypeAlias = Literal["host", "device"]

_ITEMS_PER_CHECKPOINT = 32


def _as_item(value: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Convert a value to one item. Like `fill`, refuse what NumPy would silently cut or wrap."""
    if not dtype.names and np.shape(value) != dtype.shape:
        raise ValueError(
            f"an item of this pipe has the shape {dtype.shape}, not {np.shape(value)}; "
            "send_many takes several"
        )
    try:
        if not dtype.shape:
            return as_element(value, dtype)
        values = np.asarray(value)
        if values.dtype != dtype.base:
            values = np.array([as_element(each, dtype.base) for each in values.flat])
        return values.reshape(dtype.shape)
    except TypeError as error:
        raise TypeError(f"the item does not suit a pipe of {dtype}: {error}") from None


class Pipe(PipeArgument):
    """A stream of items between the host and kernels, from `Device.pipe`.

    A kernel takes it as an `aioze_pipe`, from `<aioze/pipe.h>`. Launches that take the same pipe
    run one after another, and one that does not succeed breaks the pipe. Any number of the loop's
    tasks may use it. `async for` receives until it is closed and empty, and leaving `async with`
    closes it, as does dropping it.
    """

    __slots__ = (
        *("__weakref__", "_capacity", "_channel", "_device", "_dtype", "_to"),
        *("_arrived", "_checkpoint_at", "_has_raised_failure", "_received"),
    )

    def __init__(
        self, device: object, channel: Channel, dtype: np.dtype[Any], capacity: int, to: Direction
    ) -> None:
        self._device = device  # A device that nothing refers to closes itself.
        self._channel = channel
        self._dtype, self._capacity, self._to = dtype, capacity, to
        self._arrived: NDArray[Any] = np.empty(0, dtype)
        """Items that were copied out of the pipe slots. Tasks have taken the first `_received`."""
        self._received = 0
        self._checkpoint_at = 0
        """Up to this index, `async for` takes items without letting other tasks run."""
        self._has_raised_failure = False

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of its items."""
        return self._dtype

    @property
    def capacity(self) -> int:
        """The most items that it holds."""
        return self._capacity

    def _bind(self, parameter: Parameter, allocator: object, label: str) -> tuple[int, Channel]:
        """Check the pipe as a kernel's argument, and return the address to pass and its channel."""
        channel = self._channel
        if parameter.dtypes and not self._C_TYPE.match(parameter.type_name):
            raise TypeError(
                f"{label} takes a Buffer; for a Pipe, include <aioze/pipe.h> and declare the "
                "parameter as aioze_pipe"
            )
        if channel.state._allocation.owner is not allocator:
            raise ValueError(f"{label} is a pipe of another device; make one on the kernel's")
        # A closed pipe to the device is accepted, as it may still have items for the kernel.
        if self._to == "host" and channel.closed:
            error = channel.closed_error()
            raise type(error)(f"{label}: {error}")
        return channel.state._region.address, channel

    def _check_direction(self, to: Direction, action: str) -> None:
        self._channel.poller.check_loop()
        if self._to != to:
            raise TypeError(f"{action} needs a pipe made with to={to!r}, not to={self._to!r}")

    def _raise_if_broken(self) -> None:
        if (error := self._channel.failure()) is not None:
            self._has_raised_failure = True
            self._channel.close()
            raise error

    async def _await_items(self) -> bool:
        """Return True once `_arrived` has an item to take, or False if no more can come.

        It takes no item itself, so cancelling it loses none.
        """
        self._check_direction("host", "receiving")
        channel = self._channel
        await channel.poller.checkpoint()
        while self._received == len(self._arrived):
            if (items := channel.read()) is not None:
                self._arrived, self._received, self._checkpoint_at = items, 0, 0
            elif channel.is_exhausted():
                self._raise_if_broken()
                return False
            else:
                await channel.wait(channel.slots.has_arrivals)
        if not channel.poller.always_yields:
            self._checkpoint_at = min(self._received + _ITEMS_PER_CHECKPOINT, len(self._arrived))
        return True

    async def receive(self) -> Any:
        """Wait for the next item, and return it as a NumPy value.

        Once the pipe is closed and empty, it raises `ClosedError`. If it is broken, it raises the
        launch's failure instead, or `TypeError` or `UnsupportedError` for what a kernel did wrong.
        Cancelling loses no item.
        """
        if not await self._await_items():
            raise self._channel.closed_error()
        self._received += 1
        self._channel.slots.raise_limit(1)
        return self._arrived[self._received - 1]

    async def receive_many(self, most: int | None = None) -> NDArray[Any]:
        """Wait for the next item, and return an array of it and those that came with it.

        It raises what `receive` does. Cancelling loses no item.
        """
        wanted = self._capacity if most is None else count(most, "most", 1)
        if not await self._await_items():
            raise self._channel.closed_error()
        items = self._arrived[self._received : self._received + min(wanted, self._capacity)]
        self._received += len(items)
        self._channel.slots.raise_limit(len(items))
        return items

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if self._received >= self._checkpoint_at and not await self._await_items():
            raise StopAsyncIteration
        at = self._received
        self._received = at + 1
        self._channel.slots.raise_limit(1)
        return self._arrived[at]

    async def send(self, item: Any) -> None:
        """Wait for room, and add one item for kernels to read.

        It raises `ClosedError` if the pipe is closed, what `receive` does if it is broken, and
        `TypeError`, `ValueError` or `OverflowError` for an item that does not fit the dtype. A
        cancelled call has sent nothing.
        """
        self._check_direction("device", "sending")
        await self._send(_as_item(item, self._dtype)[None])

    async def send_many(self, items: Iterable[Any]) -> None:
        """Send each of the items in turn. An array with the pipe's dtype is by far the fastest.

        It raises what `send` does. A cancelled call may have sent some of the first items.
        """
        self._check_direction("device", "sending")
        dtype = self._dtype
        if not isinstance(items, np.ndarray):
            for item in items:
                await self._send(_as_item(item, dtype)[None])
        elif items.dtype != dtype.base:
            raise TypeError(f"the pipe takes {dtype.base}, not {items.dtype}; convert with astype")
        elif not items.ndim or items.shape[1:] != dtype.shape:
            raise ValueError(f"the pipe takes rows of the shape {dtype.shape}, not {items.shape}")
        else:
            await self._send(items)

    async def _send(self, items: NDArray[Any]) -> None:
        channel = self._channel
        slots = channel.slots
        while True:
            await channel.poller.checkpoint()
            self._raise_if_broken()
            if channel.is_closed():
                raise channel.closed_error()
            if not len(items):
                return
            if not slots.room(1):
                await channel.wait(partial(slots.room, 1))
                continue
            items = items[slots.write(items) :]
            channel.note_activity()
            if not len(items):
                return

    async def aclose(self) -> None:
        """Let no more items in, and let waiting kernels and tasks go on.

        The items that are in it can still be taken out. It waits for no kernel, closes even if it
        is cancelled, and is harmless on a closed pipe. It raises what a kernel did wrong, unless
        another call has.
        """
        channel = self._channel
        channel.poller.check_loop()
        channel.close()
        await channel.poller.checkpoint()
        if not self._has_raised_failure and (error := channel.misuse()) is not None:
            self._has_raised_failure = True
            raise error

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            await self.aclose()
        elif self._channel.poller.on_loop():
            self._channel.close()

    @finalizer
    def __del__(self) -> None:
        if not self._channel.closed:
            self._channel.poller.post(self._channel.close)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Pipe cannot be pickled or copied")

    def __repr__(self) -> str:
        state = " closed" * self._channel.is_closed()
        return f"<aioze.Pipe of {self._capacity} {self._dtype} to the {self._to}{state}>"
