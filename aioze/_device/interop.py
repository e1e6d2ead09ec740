"""The device's side of `from_dlpack`: turns another library's `Offer` into a buffer."""

from __future__ import annotations

import warnings
from types import FrameType

from .._commands.copy.choose import SmallDownload
from .._commands.events import Foreign, Outside
from .._commands.exports import AwaitedOnHost
from .._commands.runtime import Runtime
from .._errors import outside_aioze
from .._memory.allocation import Allocation, Block, Claim, Lease
from .._memory.buffer import Buffer, buffer_over
from .._memory.offers import Loan, Offer
from .._memory.region import Region
from .._native._binding import lib
from .._order.command import Command
from .._order.deadlocks import refuse_deadlock
from .._order.operation import Operation, wait_for_ends
from .._order.scheduler import Scheduler
from .._ze.hardware import Hardware
from .lifetime import Lifetime


def _claim_if_own_buffer(lifetime: Lifetime, region: Region) -> Claim | None:
    """The claim on the device's buffer that the region is a part of, or None if there is none.

    An array that came from a buffer must share its allocation, so that hazards order both.
    """
    for other in lifetime.on_same_loop():
        allocator = other.runtime.allocator
        allocator.collect()
        allocator.host_index.admit_revealed()
        found = None if allocator.detached else allocator.find(region.low)
        if found is None:
            continue
        inside = region.high <= found.block.address + found.nbytes
        if found.user_memory is not None and not (inside and found.user_memory.in_service):
            continue  # The host's ledger orders a pin with all that overlaps it.
        if other is not lifetime:
            raise ValueError("the array is a buffer of another open device; copy it with memcpy")
        if not inside or (claim := allocator.claim_on(found)) is None:
            raise BufferError("the array reaches past the end of a buffer, or into a freed one")
        return claim
    return None


async def _wait_for_producer(scheduler: Scheduler, offer: Offer, caller: FrameType) -> None:
    """Wait for the work that the library had queued when it made the offer."""
    command: Outside
    if offer.mark is not None:
        command = Foreign(offer.mark.event, offer.mark)
    elif offer.sycl_work is not None:
        command = AwaitedOnHost(offer.sycl_work)
    else:
        await scheduler.poller.checkpoint()
        return
    scheduler.adopt(command, caller)
    try:
        await Operation(command)
    finally:
        command.withdraw("")


async def accept(lifetime: Lifetime, offer: Offer, caller: FrameType) -> Buffer:
    """Wait for the producer's work, and return a buffer over the offered memory."""
    scheduler, region = lifetime.scheduler, offer.region
    allocator = lifetime.runtime.allocator
    await _wait_for_producer(scheduler, offer, caller)
    scheduler.check_usable()
    if not region.nbytes:
        lease = await allocator.allocate("host" if offer.on_host else "device", 0)
    elif (claim := _claim_if_own_buffer(lifetime, region)) is not None:
        lease = allocator.lease_again(claim)
    else:
        if offer.sycl_work is None:
            _warn_if_only_imitated(allocator.hardware)
        await _forget_closed_buffer(lifetime.runtime, region)
        lease = await _take_loan(lifetime.runtime, offer)
    return buffer_over(lease, region, offer.readonly)


def _warn_if_only_imitated(hardware: Hardware) -> None:
    """Warn if the CPU driver imitates a GPU, since a real GPU would refuse the pageable array."""
    if "AIOZE_driver_cpu" in hardware.extensions and hardware.type == lib.ZE_DEVICE_TYPE_GPU:
        warnings.warn(
            f"this array is in pageable host memory: the {hardware.name} imports it, but the GPU "
            "that it imitates raises UnsupportedError; use device.from_host() or device.pin()",
            RuntimeWarning,
            stacklevel=outside_aioze(),
        )


async def _forget_closed_buffer(runtime: Runtime, region: Region) -> None:
    """If the region lies in a buffer of a closed device, make it ordinary host memory.

    Commands on such an array are ordered by the old buffer's ledger, and those on a loan by the
    host's. So this waits until the old ledger is empty, and takes the buffer out of the index. From
    then on both use the host's ledger.
    """
    index = runtime.allocator.host_index
    while (found := index.find(region.low)) is not None and found.owner.detached:
        if commands := [each for each in found.pending_commands() if not each.done]:
            refuse_deadlock(commands, "from_dlpack()")
            await wait_for_ends(commands)
            runtime.scheduler.check_usable()
        else:
            index.removed.append(found.block.address)


async def _take_loan(runtime: Runtime, offer: Offer) -> Lease:
    scheduler, allocator, region = runtime.scheduler, runtime.allocator, offer.region
    loan = Loan(allocator.context, offer)
    block = Block(loan.kind, region.high - region.low, region.low)
    allocation = Allocation(allocator, block, block.size)
    allocation.user_memory = loan
    # Loans may overlap in any way, so the host's ledger orders them all by address.
    allocation.ledger = scheduler.domain.host
    lease = allocator.loans.add(allocation, offer.keep_alive)
    try:
        # A small download that was planned before the loan writes the array only after its event
        # has fired, and a kernel on the loan could overtake that.
        writers = scheduler.conflicts([region], ())
        downloads: list[Command] = [each for each in writers if isinstance(each, SmallDownload)]
        refuse_deadlock(downloads, "from_dlpack()")
        await wait_for_ends(downloads)
        await allocator.loans.activate(allocation)
    except BaseException:
        lease.claim = None
        raise
    return lease
