"""The logger. `logging` is slow to import, and the event loop's library has done so by now."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from logging import Logger


def logger() -> "Logger":
    import logging

    return logging.getLogger("aioze")
