"""The package's logger."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from logging import Logger


def logger() -> "Logger":
    """Return the logger, importing `logging` only now.

    That import would slow down `import aioze`. By the time that anything is logged, the event
    loop's library has made it anyway.
    """
    import logging

    return logging.getLogger("aioze")
