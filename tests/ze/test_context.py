"""A context frees memory only when its last user is done."""

import pytest

import aioze
from aioze._ze.context import Context

pytestmark = [pytest.mark.once, pytest.mark.cpu_driver]


@pytest.mark.parametrize("borrower_is_first", [True, False])
def test_memory_that_is_both_spared_and_borrowed_waits_for_both(driver, borrower_is_first):
    """An export outlives its device, while a lost peer may still be reading the same buffer."""
    hardware = aioze.devices("cpu")[0]._hardware
    lender, borrower = Context(hardware), Context(hardware)
    address = lender.allocate("device", 64)
    borrower.borrow(lender, address)
    assert lender.close(spared={address}) == []
    releases = [borrower.close, lambda: lender.free_spared(address)]
    first, second = releases if borrower_is_first else reversed(releases)
    assert not first()
    assert driver.memory(address) is not None
    assert not second()
    assert driver.memory(address) is None
