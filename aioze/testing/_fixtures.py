"""The fixtures of the pytest plugin."""

from collections.abc import Iterator

import pytest

from ._driver import Driver


@pytest.fixture
def aioze_shape() -> str | None:
    """The shape of `aioze_driver`. Parametrize or override it to choose one."""
    return None


@pytest.fixture
def aioze_driver(aioze_shape: str | None) -> Iterator[Driver]:
    """An `aioze.testing.Driver`, which has every device that is opened during the test."""
    with Driver(aioze_shape) as driver:
        yield driver
