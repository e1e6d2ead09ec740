"""A pytest plugin for a run behind the current loader with its checkers on."""

import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def checkers():
    import aioze

    assert aioze.devices()[0]._hardware.api.path == "libze_loader.so.1"
    # This process's loader has read the variable by now. Its children must not: the leak checker
    # prints its table even when all is well, and the tests expect nothing on a child's stderr.
    del os.environ["ZEL_ENABLE_BASIC_LEAK_CHECKER"]
