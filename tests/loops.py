"""The event loops that the tests run under."""

import asyncio

import pytest
import uvloop


def new_eager_loop():
    loop = asyncio.SelectorEventLoop()
    loop.set_task_factory(asyncio.eager_task_factory)
    return loop


ASYNCIO_LOOPS = {"asyncio": asyncio.SelectorEventLoop, "uvloop": uvloop.new_event_loop}
"""What makes each loop, by its name in AIOZE_TEST_LOOP."""
if hasattr(asyncio, "eager_task_factory"):  # Python 3.12 has brought it.
    ASYNCIO_LOOPS["eager"] = new_eager_loop


def backends(*marks, **options):
    """Every loop, as a value for `anyio_backend`. The options are for the loops of asyncio.

    Eager tasks get no marks: `once` would keep them out of CI's only run on a Python that has them.
    """
    found = [pytest.param(("trio", {}), id="trio", marks=marks)]
    for name, factory in ASYNCIO_LOOPS.items():
        backend = "asyncio", {"loop_factory": factory, **options}
        found.append(pytest.param(backend, id=name, marks=() if name == "eager" else marks))
    return found
