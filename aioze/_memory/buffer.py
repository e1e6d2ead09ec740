"""`Buffer`: a region of an allocation, and the lease that says whether it is still open."""

from __future__ import annotations

import math
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn, Self, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .._errors import ClosedError, outside_aioze
from .._ze.context import MemoryKind
from .allocation import Allocation, Block, Claim, Lease, Owner, allocation_of
from .arrays import ArrayBase, array_over
from .handles import SharedHandle, handle_for_memory
from .region import BufferBase, Index, Region, Shape, as_shape, plain_dtype
from .task_claims import TaskClaim, callers_claim

_CLOSED_LEASE = Lease(None)

DEVICE_OF: weakref.WeakKeyDictionary[Owner, Callable[[], object]] = weakref.WeakKeyDictionary()
"""For each allocator, a weak reference to the device as its user holds it."""


def _warn_of_values(fact: str, advice: str) -> None:
    message = f"{fact}, whatever it holds: read its values with device.to_host(buffer); {advice}"
    warnings.warn(message, RuntimeWarning, stacklevel=outside_aioze())


class Buffer(BufferBase):
    """An array in device, pinned host or shared memory, or a view of one.

    Its attributes, views, `numpy()`, exports and `free()` work from any thread. None of them
    waits, so there is nothing to cancel. Once it is freed or its device is closed, all but `free()`
    and the attributes that describe it raise `ClosedError`.

    An export by DLPack raises `BufferError` while commands on the bytes are pending. For a
    `readonly()` view or with `copy=True`, only commands that write count. It also refuses invalid
    bytes, a module's globals, dtypes that DLPack lacks, and a read-only view for a consumer older
    than DLPack 1.0. On NVIDIA, PyTorch takes shared memory through `torch.as_tensor(buffer,
    device="cuda")`.
    """

    __slots__ = ("__weakref__", "_cuda_export")

    _cuda_export: ArrayBase
    """Keeps the memory alive once `__cuda_array_interface__` has been read."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The extent of each dimension."""
        return self._region.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the elements."""
        return self._region.dtype

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._region.shape)

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self._region.shape)

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return self._region.dtype.itemsize

    @property
    def strides(self) -> tuple[int, ...]:
        """The bytes from one element to the next, in each dimension."""
        return self._region.full_strides()

    @property
    def device(self) -> Any:
        """The `Device` that made it, which in blocking mode is the blocking one.

        A buffer does not keep its device open. This raises `ClosedError` if the program has dropped
        the device.
        """
        device = DEVICE_OF[self._allocation.owner]()
        if device is None:
            raise ClosedError("the buffer's device is closed, since nothing refers to it any more")
        return device

    @property
    def nbytes(self) -> int:
        """The bytes of its elements, without the gaps of a strided view."""
        return self._region.nbytes

    @property
    def kind(self) -> MemoryKind:
        """Where it lies: in "device", "host" (pinned) or "shared" memory."""
        return self._allocation.kind

    @property
    def address(self) -> int:
        """The pointer to the first element, as the driver and kernels know it.

        It raises `ClosedError` once the buffer is freed.
        """
        region, peer = self._open_region(), self._allocation.owner.peer
        # The caller may use the address on a stream that aioze knows nothing of, so the copy of a
        # `from_host` that has already returned must end first.
        if peer is not None:
            peer.await_arrival()
        return region.address

    def _closed(self) -> ClosedError:
        if self._allocation.owner.detached:
            return ClosedError("the buffer's device is closed")
        return ClosedError("the buffer was freed")

    def _claim(self) -> Claim | None:
        """The claim that keeps the memory alive for the caller, or None if the buffer is closed.

        A host task that was given the buffer has a claim even after `free()`.
        """
        return self._lease.claim or callers_claim(self._allocation)

    def _task_claim(self) -> TaskClaim | None:
        """A claim for a host task. A module's variable needs none: it lives with its module."""
        allocation, lease = self._allocation, self._lease
        return allocation.owner.claim_for_task(lease) if type(allocation.block) is Block else None

    def _open_region(self) -> Region:
        """Its region. This raises `ClosedError` if the buffer is closed for the caller."""
        if (self._lease.claim is None and self._claim() is None) or self._allocation.owner.detached:
            raise self._closed()
        return self._region

    def _own_region(self, allocator: object, command: str) -> Region:
        """Like `_open_region`, for a command that takes only its own device's buffers."""
        region = self._open_region()
        if self._allocation.owner is not allocator:
            raise ValueError(
                f"{command} was given a buffer of another device; use that device, or memcpy"
            )
        return region

    def _derive(self, region: Region) -> Buffer:
        return Buffer(self._lease, self._allocation, region, self._readonly, root=False)

    def __getitem__(self, index: Index) -> Buffer:
        """A view, by NumPy's basic indexing. A single element is a view with no dimensions.

        It raises `IndexError` for an index out of bounds, and `TypeError` for an array or a mask.
        """
        return self._derive(self._open_region().index(index))

    if not TYPE_CHECKING:

        def __setitem__(self, index: object, value: object) -> NoReturn:
            raise TypeError(
                "a Buffer is written by commands; await device.fill(buffer[index], value), "
                "or device.memcpy(buffer[index], array)"
            )

    def __len__(self) -> int:
        """The extent of the first dimension. It raises `TypeError` if there is none."""
        if not self._region.shape:
            raise TypeError("a Buffer with no dimensions has no length; read it with to_host")
        return self._region.shape[0]

    def __iter__(self) -> Iterator[Buffer]:
        """Views along the first dimension. It raises `TypeError` if there is none."""
        return map(self.__getitem__, range(len(self)))

    def transpose(self, *axes: SupportsIndex | tuple[int, ...] | list[int] | None) -> Buffer:
        """A view with its axes in the given order, or else reversed. It never copies.

        Copies take such a view, but a kernel takes only contiguous ones. It raises `ValueError`
        unless each axis is named once.
        """
        region, given = self._open_region(), axes[0] if len(axes) == 1 else axes or None
        order = as_shape(range(self.ndim)[::-1] if given is None else given)
        return self._derive(region.transpose(order))

    @property
    def T(self) -> Buffer:
        """A view with its axes reversed. It raises `ClosedError` once the buffer is freed."""
        return self.transpose()

    def reshape(self, *shape: SupportsIndex | tuple[int, ...] | list[int]) -> Buffer:
        """A view with another shape. One extent may be -1. It never copies.

        It raises `ValueError` if the sizes differ, or if a strided view would need a copy.
        """
        wanted = as_shape(shape[0] if len(shape) == 1 else shape)
        return self._derive(self._open_region().reshape(wanted))

    def view(self, dtype: DTypeLike) -> Buffer:
        """A view of the same bytes as another element type.

        It raises `TypeError` for a type that holds Python objects, and `ValueError` if the item
        size changes and the last axis is strided or cannot be divided by it.
        """
        return self._derive(self._open_region().view(plain_dtype(dtype)))

    def readonly(self) -> Buffer:
        """A view that commands count as read, so that they may use it together.

        A copy or a fill into it raises `ValueError`.
        """
        return Buffer(self._lease, self._allocation, self._open_region(), True, root=False)

    def numpy(self) -> NDArray[Any]:
        """Host or shared memory as an array, with no copy. It does not wait for commands.

        The array keeps the memory alive, even after `free()` or the closing of the device. It
        raises `TypeError` for device memory, and `ClosedError` once the buffer is freed.
        """
        if self.kind == "device":
            raise TypeError("the host cannot see device memory; await device.to_host(buffer)")
        claim, region = self._claim(), self._region
        if claim is None or self._allocation.owner.detached:
            raise self._closed()
        return array_over(ArrayBase(claim, self._readonly), region)

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """The memory, for another library's `from_dlpack`, which then keeps it alive too.

        It raises `BufferError` while commands on the buffer are pending. For a read-only view or a
        copy, only those that write count. Inside `enqueue`, `stream` waits for its dependencies.
        """
        from .export import to_capsule

        return to_capsule(self, max_version, dl_device, copy, stream)

    def __dlpack_device__(self) -> tuple[int, int]:
        from .export import places

        return places(self._allocation)[0]

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Once this is read, the memory lives as long as this object, even after `free()`."""
        from .export import cuda_interface

        return cuda_interface(self)

    def share(self) -> SharedHandle[Buffer]:
        """A handle for `Device.attach` in another process. It does not wait for commands.

        A view is attached as the same view, although its handle gives access to the whole buffer.
        It raises `ValueError` unless the buffer was allocated with `shareable=True` or was
        attached, and `ClosedError` once it is freed.
        """
        # Read this before the check below, since the loop may be closing the buffer.
        shareable = self._allocation.sharing
        region = self._open_region()
        if shareable is None:
            raise ValueError("the buffer cannot be shared: allocate it with shareable=True")
        return handle_for_memory(shareable, region, self._readonly)

    def free(self) -> None:
        """Close this buffer and its views or, if it is a view, only itself.

        The memory goes back once no operation uses it, and a host task that was given the buffer
        can still use it. So this is always safe. It may be repeated, and raises nothing.
        """
        if self._root:
            self._lease.claim = None
        self._lease = _CLOSED_LEASE

    def __enter__(self) -> Self:
        self._open_region()
        return self

    def __exit__(self, *exception: object) -> None:
        self.free()

    def __bool__(self) -> bool:
        if self.size == 1:  # The caller probably meant to test its value.
            _warn_of_values("a Buffer is always true", "to test for a buffer, write `is not None`")
        return True

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int | float | complex | np.number | np.bool_):
            _warn_of_values("a Buffer never equals a number", "`==` compares buffers by identity")
            return False
        return True if other is self else NotImplemented

    __hash__ = BufferBase.__hash__

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        # Without this, NumPy would wrap the buffer in an array of objects.
        raise TypeError("a Buffer is not an array; await device.to_host(buffer), or use .numpy()")

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Buffer cannot be pickled or copied; copy its values with memcpy")

    def __repr__(self) -> str:
        closed = self._lease.claim is None or self._allocation.owner.detached
        state = " closed" if closed else " readonly" if self._readonly else ""
        return f"<aioze.Buffer {self.kind} {self.dtype} {self.shape}{state}>"


def whole_buffer(lease: Lease, shape: Shape, strides: Shape | None, dtype: np.dtype[Any]) -> Buffer:
    """The buffer that stands for all of a lease's memory."""
    assert lease.claim is not None
    allocation = lease.claim.allocation
    region = Region(allocation.block.address, shape, strides, dtype, allocation)
    buffer = Buffer(lease, allocation, region, False, True)
    allocation.whole = weakref.ref(buffer), weakref.ref(lease), shape, strides, dtype
    return buffer


def buffer_over(lease: Lease, place: Region, readonly: bool = False) -> Buffer:
    """A buffer at `place` in a lease's memory, whose `free` ends the lease.

    Unlike a `whole_buffer`, it may cover only a part, and `buffer_at` does not find it.
    """
    allocation = allocation_of(lease)
    region = Region(place.address, place.shape, place.strides, place.dtype, allocation, place.slow)
    return Buffer(lease, allocation, region, readonly, root=True)


def open_buffer_of(allocation: Allocation | None) -> Buffer | None:
    """The allocation's whole buffer, or None if that is closed. If only views of it are left, it is
    made again."""
    if allocation is None or allocation.whole is None:
        return None
    buffer_ref, lease_ref, *layout = allocation.whole
    if (lease := lease_ref()) is None or lease.claim is None:
        return None
    buffer: Buffer | None = buffer_ref()
    return whole_buffer(lease, *layout) if buffer is None else buffer
