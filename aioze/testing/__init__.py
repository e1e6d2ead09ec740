"""The CPU driver's controls, for tests of code that uses aioze. It is also a pytest plugin.

PYTEST_DONT_REWRITE: without this word, pytest warns if the module was imported before pytest began.
"""

from ._driver import SHAPES, Command, Driver

__all__ = ["SHAPES", "Command", "Driver"]

pytest_plugins = ["aioze.testing._fixtures"]  # Only pytest reads this, so only it imports them.

Command.__module__ = Driver.__module__ = __name__
