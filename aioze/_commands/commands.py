"""The public methods that submit commands. Each hands a plan and its arguments to a `Submitter`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from sys import _getframe
from typing import Any, Literal, NoReturn, SupportsIndex, TypeAlias, TypeVar, overload

from numpy.typing import NDArray

from .._memory.buffer import Buffer
from .._memory.image import Image
from .._memory.semaphores import Semaphore
from .._order.operation import After, Operation
from .._order.scheduler import Scheduler
from .._programs.module import Kernel
from .apply import Applicable, plan_apply
from .barrier import plan_barrier
from .copy.choose import plan_memcpy, plan_to_host
from .enqueue import plan_enqueue
from .files import File, plan_read_file, plan_write_file
from .fill import plan_fill
from .hints import Advice, plan_advise, plan_prefetch
from .host_task import plan_call
from .launch import copied_options, plan_launch, plan_special_launch
from .native import plan_native
from .runtime import Runtime
from .semaphores import plan_signal_semaphore, plan_wait_semaphore
from .submitter import Submitter

_CALLER = int(__file__.endswith(".py"))
"""How far up the stack the user's frame is. A compiled function has no frame of its own."""

T = TypeVar("T")
Extent: TypeAlias = SupportsIndex | Sequence[SupportsIndex]


class Commands:
    """The commands of a `Device`, a `Queue` and a `Graph`.

    Each checks its arguments, submits the work at once, and returns an `Operation`. `after` names
    operations that must succeed first.

    Each call raises `TypeError` or `ValueError` for a wrong argument, `ClosedError` for a freed
    buffer or a closed device, `DeviceLostError` for a lost one, and `OverloadedError` past
    `max_pending`. Any later failure is raised by the await. Cancelling an await ends only that
    wait; `Operation.withdraw` takes back a command that has not started.
    """

    __slots__ = ("_runtime", "_scheduler", "_target")

    _runtime: Runtime
    _scheduler: Scheduler
    _target: Submitter

    def memcpy(self, dst: Any, src: Any, *, after: After = None) -> Operation[None]:
        """Do `dst[...] = src`, without broadcasting or casting.

        Each side is a `Buffer`, an `Image`, a NumPy array or an object with the buffer protocol.
        The source may also be a CPU tensor, a PIL image, or anything else that offers NumPy an
        array. A host array belongs to the operation until that is done.

        It raises `ValueError` if the shapes differ or `dst` is read-only, and `TypeError` if the
        dtypes differ in more than byte order.

            await device.memcpy(x[:4], np.arange(4))
        """
        return self._target.submit(plan_memcpy, (dst, src), after, _getframe(_CALLER))

    def to_host(self, buffer: Buffer | Image, *, after: After = None) -> Operation[NDArray[Any]]:
        """Copy a buffer or an image to a new C-ordered array, which is the operation's result.

        Awaiting it raises `DependencyError` if a failed command left the buffer's bytes invalid.
        """
        return self._target.submit(plan_to_host, (buffer,), after, _getframe(_CALLER))

    def fill(self, dst: Any, value: Any, *, after: After = None) -> Operation[None]:
        """Set every element of a buffer or a host array to the value.

        It raises `OverflowError` or `ValueError` for a value that does not fit the dtype.

        It warns, and shows what is stored, for a time that is finer than the dtype's unit, and for
        a boolean other than 0 and 1.
        """
        return self._target.submit(plan_fill, (dst, value), after, _getframe(_CALLER))

    def read_file(
        self, dst: Any, file: File, offset: SupportsIndex = 0, *, after: After = None
    ) -> Operation[None]:
        """Fill a contiguous buffer or array with the bytes of a file, from `offset` on.

        `file` is a path or an open file, whose position does not matter. Hazards order commands by
        their memory, and not by their files. Awaiting it raises `EOFError` if the file is too
        short, and `OSError` if it cannot be opened or read.

        An open file is flushed and its descriptor is duplicated, so it may be closed at once. A
        file that appends or compresses is refused.
        """
        return self._target.submit(plan_read_file, (dst, file, offset), after, _getframe(_CALLER))

    def write_file(
        self, file: File, src: Any, offset: SupportsIndex = 0, *, after: After = None
    ) -> Operation[None]:
        """Write the bytes of a contiguous buffer or array into a file, from `offset` on.

        `file` is as for `read_file`. A path is created if it is missing, and never truncated.
        Awaiting it raises `OSError` if the file cannot be opened or written.
        """
        return self._target.submit(plan_write_file, (file, src, offset), after, _getframe(_CALLER))

    def launch(
        self,
        kernel: Kernel,
        size: Extent,
        *args: Any,
        group: Extent | None = None,
        offset: Extent | None = None,
        cooperative: bool = False,
        constants: Mapping[int, float] | None = None,
        reaches: Iterable[Buffer] | None = None,
        cache: Literal["local", "data"] | None = None,
        cluster: Extent | None = None,
        after: After = None,
    ) -> Operation[None]:
        """Run exactly `size` work-items, where `size[i]` belongs to `get_global_id(i)`.

        `group` must divide the size; by default aioze picks. The arguments are captured now.
        `offset` is added to the global ids, `cooperative` runs all groups at the same time,
        `constants` specializes the kernel, `reaches` names the buffers that it finds through
        stored pointers, and `cache` says which on-chip memory to favour. `cluster` gives the
        shape, counted in groups, of clusters whose groups can reach each other's local memory.

        It raises `TypeError`, `ValueError` or `OverflowError` for an argument or a size that does
        not fit the kernel, and `UnsupportedError` for an option that the device lacks.

        A pointer to a struct or a typedef is not checked in SPIR-V or PTX from another tool, or
        where the CPU's runtime compiles the source itself. A native binary from another tool takes
        a buffer over 4 GiB only if `load` was given `-ze-opt-greater-than-4GB-buffer-required`. On
        NVIDIA, a `printf` of more than 32 numbers is printed in pieces.

            device.launch(module["add"], x.size, x, 1)
        """
        is_plain = offset is None and constants is None and reaches is None and cache is None
        if is_plain and cooperative is False and cluster is None:
            return self._target.submit(
                plan_launch, (kernel, size, group, args), after, _getframe(_CALLER)
            )
        arguments = kernel, size, group, args, *copied_options(offset, constants, reaches, cluster)
        return self._target.submit(
            plan_special_launch, (*arguments, cooperative, cache), after, _getframe(_CALLER)
        )

    def prefetch(self, buffer: Buffer, *, after: After = None) -> Operation[None]:
        """Move shared memory to the device ahead of its use. It is a hint, and counts as a read.

        It raises `ValueError` for memory of another kind or of another device.
        """
        return self._target.submit(plan_prefetch, (buffer,), after, _getframe(_CALLER))

    def advise(self, buffer: Buffer, advice: Advice, *, after: After = None) -> Operation[None]:
        """Tell the driver how shared memory will be used. It is a hint, and counts as a read.

        It raises `ValueError` for an unknown advice or for memory of another kind or device, and
        `UnsupportedError` for an advice that the driver is too old for.

        The advice is "read_mostly", "prefer_device", "prefer_host" or "non_atomic_mostly", each
        undone by the same with `clear_` in front, or "cached" or "uncached".
        """
        return self._target.submit(plan_advise, (buffer, advice), after, _getframe(_CALLER))

    def native(
        self, function: Callable[[int], T], *buffers: Buffer, after: After = None
    ) -> Operation[T]:
        """Give `function` a fresh `ze_command_list_handle_t` to append to, then run that list.

        It is called in a worker thread, in dependency order, and holds up the device's launches
        until it returns. The buffers count as for `call`. Its result is the operation's.

        It raises `TypeError` for a coroutine function. Awaiting it raises what the function did.
        """
        return self._target.submit(plan_native, (function, buffers), after, _getframe(_CALLER))

    def barrier(self, after: After = None) -> Operation[None]:
        """End when all earlier commands have ended or, given `after`, when those have.

        Later commands wait for it. A device's barrier covers its queues too. Awaiting it raises
        `DependencyError` if an operation in `after` has failed.
        """
        return self._target.submit(plan_barrier, (after is None,), after, _getframe(_CALLER))

    def wait_semaphore(
        self, semaphore: Semaphore, value: SupportsIndex, *, after: After = None
    ) -> Operation[None]:
        """End when the semaphore is at `value` or above.

        It holds up only the rest of an ordered queue, barriers, and what names it in `after`. It
        can be withdrawn until it ends. Awaiting it raises `ClosedError` if the device closes first.
        """
        arguments = semaphore, value
        return self._target.submit(plan_wait_semaphore, arguments, after, _getframe(_CALLER))

    def signal_semaphore(
        self, semaphore: Semaphore, value: SupportsIndex, *, after: After = None
    ) -> Operation[None]:
        """Raise the semaphore to `value`, unless it is there or above already.

        It touches no memory, so it follows only an ordered queue, barriers and `after`. It raises
        `ValueError` for a semaphore of another device, and `ClosedError` for a freed one.
        """
        arguments = semaphore, value
        return self._target.submit(plan_signal_semaphore, arguments, after, _getframe(_CALLER))

    @overload
    def call(
        self, function: Callable[..., Awaitable[T]], *args: Any, after: After = None
    ) -> Operation[T]: ...
    @overload
    def call(self, function: Callable[..., T], *args: Any, after: After = None) -> Operation[T]: ...
    def call(self, function: Callable[..., Any], *args: Any, after: After = None) -> Operation[Any]:
        """Run `function(*args)` in dependency order. Its result is the operation's.

        A coroutine function runs on the loop, and a plain one in a worker thread. Arguments that
        are buffers or arrays count as read and written, or as read if they are read-only.

        Awaiting it raises what the function did. Cancelling that await does not stop the function.

        The function runs in a copy of the caller's context.
        """
        return self._target.submit(plan_call, (function, args), after, _getframe(_CALLER))

    def enqueue(self, function: Callable[..., T], *args: Any, after: After = None) -> Operation[T]:
        """Run `function(*args)` in a worker thread, to queue another library's device work.

        The arguments count as for `call`, and the function may export those that are buffers. The
        operation ends when the work has ended, and its result is the function's. On NVIDIA, a
        stream of aioze's is PyTorch's and CuPy's current stream inside the function.

        It raises `TypeError` for a coroutine function. Awaiting it raises what the function did.

            device.enqueue(lambda x: torch.from_dlpack(x).mul_(2), x)
        """
        return self._target.submit(plan_enqueue, (function, args), after, _getframe(_CALLER))

    def apply(
        self, function: Applicable, *inputs: Any, out: Any = None, after: After = None
    ) -> Operation[Any]:
        """Run a `Model` or a fused function on buffers or arrays, which count as read.

        The result is a new NumPy array, or a tuple of them. With `out`, which is a buffer, an array
        or a tuple of those, the result goes there and the operation's is None. It raises
        `ValueError` for a shape that the function does not take or give, and `TypeError` for a
        dtype. A fused function also takes numbers.

            scores = await device.apply(model, images)
        """
        return self._target.submit(plan_apply, (function, inputs, out), after, _getframe(_CALLER))

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} cannot be pickled or copied")
