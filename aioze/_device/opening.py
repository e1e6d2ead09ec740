"""`open_device`, and the checks of its settings."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from .. import _environment
from .._discovery.selectors import Selector
from .._engine.resources import STRIP_COPY_LIMIT
from .._settings import Settings, count, error_handler
from . import exit  # noqa: F401 (it registers an exit function)
from .device import Device
from .lifetime import Lifetime


class _Opening:
    """What `open_device` returns. Each `await` or `async with` on it opens a device."""

    def __init__(self, selector: Selector, settings: Settings) -> None:
        self._selector = selector
        self._settings = settings
        self._entered: list[Device] = []

    async def _open(self) -> Device:
        return Device(await Lifetime.open(self._selector, self._settings))

    def __repr__(self) -> str:
        return f"<aioze.open_device({self._selector!r}), which needs `await` or `async with`>"

    def __await__(self) -> Generator[Any, Any, Device]:
        return self._open().__await__()

    if not TYPE_CHECKING:

        def __enter__(self) -> NoReturn:
            raise TypeError(
                "write `async with aioze.open_device()`, or `with aioze.blocking.open_device()` "
                "where there is no event loop"
            )

        __exit__ = None

    async def __aenter__(self) -> Device:
        self._entered.append(await self._open())
        return self._entered[-1]

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        await self._entered.pop().__aexit__(kind, error, trace)


def _kernels_at_once(given: int | None) -> int | None:
    if given is not None:
        return count(given, "concurrent_kernels", 1)
    return _environment.limit("AIOZE_CONCURRENT_KERNELS")


def open_device(
    selector: Selector = None,
    *,
    memory_limit: int | None = None,
    max_pending: int = 1_000_000,
    profile: bool = False,
    on_error: Callable[[BaseException], object] | None = None,
    lists: Literal["auto", "immediate", "regular"] | None = None,
    serial: bool | None = None,
    staging_chunk: int = 2 << 20,
    staging_chunks: int = 16,
    concurrent_kernels: int | None = None,
    guard: bool | None = None,
) -> _Opening:
    """Open a device. Use it with `async with`, or await it and await `device.aclose()` later.

    `selector` is "gpu", "cpu", "intel", "cuda", an id, a `DeviceInfo`, or a function that scores
    one. None reads `AIOZE_DEVICE`, or else takes the best device. `memory_limit` bounds the bytes
    of all buffers, and `max_pending` the operations. `on_error` is given, on the loop, each failure
    that nothing saw. `profile` makes `Operation.profile` work.

    `lists` overrides the kind of command list that is chosen for the device. `serial` is for
    debugging: each command ends before the next starts. None reads `AIOZE_LISTS` and
    `AIOZE_SERIAL`. Large host copies pass through `staging_chunks` pinned chunks of
    `staging_chunk` bytes in each direction.

    `concurrent_kernels` is how many unrelated kernels may run at once. None reads
    `AIOZE_CONCURRENT_KERNELS`, or else takes what the device allows.

    `guard` is for debugging, and None reads `AIOZE_GUARD`. A kernel that writes up to 4 KiB before
    or after the allocation of an argument then fails its launch with an `aioze.Error`, which names
    the kernel and the parameter. Launches are slower, and those that share an allocation run one at
    a time. Only memory that this device allocated, and that is not shareable, is guarded.

    The call raises `TypeError` or `ValueError` for a wrong argument. Opening raises
    `DeviceNotFoundError` if no device matches, and `DriverError` if the driver refuses. Cancelling
    it leaves nothing open.
    """
    kind = (_environment.word("AIOZE_LISTS") or "auto") if lists is None else lists
    if kind not in ("auto", "immediate", "regular"):
        name = "AIOZE_LISTS" if lists is None else "lists"
        raise ValueError(f"{name} is 'auto', 'immediate' or 'regular', not {kind!r}")
    if serial is None:
        serial = _environment.switch("AIOZE_SERIAL")
    settings = Settings(
        memory_limit=None if memory_limit is None else count(memory_limit, "memory_limit", 0),
        max_pending=count(max_pending, "max_pending", 1),
        on_error=error_handler(on_error),
        profile=bool(profile),
        lists=kind,
        serial=bool(serial),
        guard=_environment.switch("AIOZE_GUARD") if guard is None else bool(guard),
        concurrent_kernels=_kernels_at_once(concurrent_kernels),
        staging_chunk=count(staging_chunk, "staging_chunk", STRIP_COPY_LIMIT, 1 << 30),
        staging_chunks=count(staging_chunks, "staging_chunks", 1, 1024),
    )
    return _Opening(selector, settings)
