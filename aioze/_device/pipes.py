"""The method of `Device` that makes pipes."""

from __future__ import annotations

from typing import SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from .._commands.channel import Channel
from .._commands.pipe import Direction, Pipe
from .._engine.holds import Hold
from .._errors import UnsupportedError
from .._memory.pipe_slots import PipeSlots, words_for
from .._memory.region import plain_dtype
from .._settings import count
from .memory import Allocating

_MAX_CAPACITY = 1 << 28  # Kernels compare tickets by their difference, in 31 bits.
_MAX_ITEM_BYTES = 1 << 16


class Piping(Allocating):
    """The part of `Device` that makes pipes."""

    __slots__ = ()

    async def pipe(
        self, dtype: DTypeLike, capacity: SupportsIndex, *, to: Direction = "host"
    ) -> Pipe:
        """A new `Pipe` that holds up to `capacity` items on their way `to` "host" or "device".

        It raises `UnsupportedError` for one to a device that lacks "live_pipes", and otherwise what
        `zeros` does. Cancelling leaves nothing allocated.

            async with await device.pipe(np.int32, 1024) as results:
                device.launch(search, size, x, results)
                first = await results.receive()
        """
        element = plain_dtype(dtype)
        capacity = count(capacity, "capacity", 1, _MAX_CAPACITY)
        if not isinstance(to, str) or to not in ("host", "device"):
            raise ValueError(f"to is 'host' or 'device', not {to!r}")
        if not 0 < element.itemsize <= _MAX_ITEM_BYTES:
            raise ValueError(
                f"a pipe's item has 1 to {_MAX_ITEM_BYTES} bytes, not {element.itemsize}"
            )
        if not element.base.isnative:
            raise TypeError(f"a pipe takes native byte order, not {element}")
        is_live = self.info.has("live_pipes")
        if to == "device" and not is_live:
            raise UnsupportedError(
                f"{self.info.name} lacks the capability 'live_pipes', so a running kernel cannot "
                "be fed; give it a buffer instead"
            )
        words = await self.zeros(words_for(element, capacity), np.uint64, kind="host")
        try:
            slots = PipeSlots(words.numpy(), element, capacity, to == "device")
            state = await self.from_host(slots.first_state(is_live))
            self._scheduler.check_usable()
        except BaseException:
            words.free()
            raise
        channel = Channel(self._scheduler, slots, state, words, is_live)
        runtime, hardware = self._runtime, self._lifetime.context.hardware
        if is_live and "AIOZE_driver_cuda" in hardware.extensions:
            channel.hold = Hold(hardware, runtime.threads, runtime.poller.soon)
        runtime.pipes.add(channel)
        return Pipe(self, channel, element, capacity, to)
