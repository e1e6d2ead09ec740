"""Turns what another library offers into a buffer."""

from __future__ import annotations

import warnings
from types import FrameType

from .._commands.copy.choose import SmallDownload
from .._commands.events import Foreign, Outside
from .._commands.exports import AwaitedOnHost
from .._commands.runtime import Runtime
from .._errors import outside_aioze
from .._memory.allocation import Allocation, Block, Claim, Lease
from .._memory.buffer import Buffer
from .._memory.loans import Loan
from .._memory.offers import Offer
from .._memory.region import Region
from .._native._binding import lib
from .._order.command import Command
from .._order.deadlocks import refuse_deadlock
from .._order.operation import Operation, wait_for_ends
from .._order.scheduler import Scheduler
from .._ze.hardware import Hardware
from .lifetime import Lifetime


def _view(lease: Lease, allocation: Allocation, offer: Offer) -> Buffer:
    at = offer.region
    region = Region(at.address, at.shape, at.strides, at.dtype, allocation, at.slow)
    return Buffer(lease, allocation, region, offer.readonly, root=True)


def _own_claim(lifetime: Lifetime, region: Region) -> Claim | None:
    """The claim on a buffer that the memory is a part of, so that both keep one order."""
    for each in lifetime._neighbours():
        allocator = each.runtime.allocator
        allocator.collect()
        allocator.host_index.admit_revealed()
        found = None if allocator.detached else allocator.find(region.low)
        if found is None:
            continue
        inside = region.high <= found.block.address + found.nbytes
        if found.pages is not None and not (inside and found.pages.in_service):
            continue  # The host's ledger orders a pin with all that overlaps it.
        if each is not lifetime:
            raise ValueError("the array is a buffer of another open device; copy it with memcpy")
        if not inside or (claim := allocator.claim_on(found)) is None:
            raise BufferError("the array reaches past the end of a buffer, or into a freed one")
        return claim
    return None


async def _wait_for_producer(scheduler: Scheduler, offer: Offer, caller: FrameType) -> None:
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
    scheduler, region = lifetime.scheduler, offer.region
    allocator = lifetime.runtime.allocator
    await _wait_for_producer(scheduler, offer, caller)
    scheduler.check_usable()
    if not region.nbytes:
        lease = await allocator.allocate("host" if offer.on_host else "device", 0)
    elif (claim := _own_claim(lifetime, region)) is not None:
        lease = allocator.lease_again(claim)
    else:
        if offer.sycl_work is None:
            _warn_if_only_imitated(allocator.hardware)
        await _forget_closed_buffer(lifetime.runtime, region)
        lease = await _borrow(lifetime.runtime, offer)
    assert lease.claim is not None
    return _view(lease, lease.claim.allocation, offer)


def _warn_if_only_imitated(hardware: Hardware) -> None:
    if "AIOZE_driver_cpu" in hardware.extensions and hardware.type == lib.ZE_DEVICE_TYPE_GPU:
        warnings.warn(
            f"this array is in pageable host memory: the {hardware.name} imports it, but the GPU "
            "that it imitates raises UnsupportedError; use device.from_host() or device.pin()",
            RuntimeWarning,
            stacklevel=outside_aioze(),
        )


async def _forget_closed_buffer(runtime: Runtime, region: Region) -> None:
    """An array from a closed device is ordered by its old buffer's ledger, and a loan by the
    host's. Once the first is empty, the array becomes an ordinary one, and both use the second."""
    index = runtime.allocator.host_index
    while (found := index.find(region.low)) is not None and found.owner.detached:
        pending = [] if found.ledger is None else found.ledger.conflicts(0, 1 << 64, True)
        if commands := [each for each in pending if not each.done]:
            refuse_deadlock(commands, "from_dlpack()")
            await wait_for_ends(commands)
            runtime.scheduler.check_usable()
        else:
            index.removed.append(found.block.address)


async def _borrow(runtime: Runtime, offer: Offer) -> Lease:
    scheduler, allocator, region = runtime.scheduler, runtime.allocator, offer.region
    loan = Loan(allocator.context, offer)
    block = Block(loan.kind, region.high - region.low, region.low)
    allocation = Allocation(allocator, block, block.size)
    allocation.pages = loan
    # Two imports may overlap in any way, so their hazards are kept by address alone.
    allocation.ledger = scheduler.domain.host
    lease = allocator.loans.borrow(allocation, offer.owner)
    try:
        # Planned before the loan, these have a delayed commit that a kernel could overtake.
        writers = scheduler.conflicts([region], ())
        downloads: list[Command] = [each for each in writers if isinstance(each, SmallDownload)]
        refuse_deadlock(downloads, "from_dlpack()")
        await wait_for_ends(downloads)
        await allocator.loans.make(allocation)
    except BaseException:
        lease.claim = None
        raise
    return lease
