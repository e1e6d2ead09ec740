"""Ctrl-C and SIGTERM at seeded moments. `interrupted.py` tries any number of them by hand."""

from pathlib import Path

import pytest
from support import run_python

pytestmark = [pytest.mark.once, pytest.mark.cpu_driver]


def interrupt(count, *styles):
    done = run_python(Path(__file__).with_name("interrupted.py"), 0, count, *styles)
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_a_first_ctrl_c_and_an_unhandled_sigterm_end_the_process_quietly():
    assert interrupt(2, "asyncio", "trio", "blocking", "killed") == ""


def test_a_handler_that_raises_ends_the_process():
    interrupt(1, "twice", "sigterm")  # asyncio may print the tasks that it left behind.
