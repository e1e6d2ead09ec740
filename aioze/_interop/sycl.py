"""Waits on the host for the libraries that run on SYCL, whose queues aioze cannot join."""

from .._ze.hardware import Hardware
from .._ze.sycl import QueuedWork


def wait_for_sycl(result: object, hardware: Hardware | None = None) -> None:
    """Block until the SYCL work has ended that a function, which returned `result`, has queued."""
    QueuedWork(hardware, result if isinstance(result, tuple | list) else (result,)).wait()
